"""The translation of each ggml op to OpenVINO."""

import sys

# Importing openvino sends telemetry through this package, or uses a silent stub if the package cannot be imported.
# Every module of the project imports `op_table` first.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
