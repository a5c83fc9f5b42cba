"""Prints the latency that the NPU compiler predicts for each step of a language model. Nothing is measured.

The estimator runs as `ESTIMATOR MODEL.xml --platform PLATFORM --set KEY=VALUE...`, and must print `estimated N us`.
docs/devices.md describes how to get that figure from the compiler.
"""

import argparse
import json
import re
import shlex
import tempfile
from pathlib import Path

from common import print_row, run_command
from npu_layouts import LAYOUT_NAMES, create_layout_compiler

from ov_frontend.exports.directory import write_export
from ov_frontend.model_file import open_model_file
from ov_frontend.runtime.backend.npu_properties import get_npu_properties

MAX_TILES = {"3720": 2, "4000": 6, "5010": 3}  # of the largest NPU of each platform
STEP_NAMES = ("decode", "prefill")


def estimate_milliseconds(estimator: list[str], model_path: Path, platform: str) -> float:
    properties = get_npu_properties(platform, MAX_TILES[platform])
    flags = [f"--set={key}={value}" for key, value in properties.items()]
    output = run_command(*estimator, model_path, "--platform", platform, *flags)
    if not (match := re.search(r"estimated ([\d.]+) us", output)):
        raise SystemExit(f"{estimator[0]} printed no 'estimated N us' for {model_path.name}: {output[-400:]}")
    return float(match[1]) / 1000


def estimate_step(estimator: list[str], directory: Path, step_name: str, platform: str) -> tuple[str, str]:
    """Return the total for a step of the export in `directory`, and its terms."""
    entries = json.loads((directory / "manifest.json").read_text(encoding="utf-8"))[step_name]
    terms = [
        (entry["count"], estimate_milliseconds(estimator, directory / entry["model"], platform)) for entry in entries
    ]
    return f"{sum(count * ms for count, ms in terms):.1f}", " + ".join(f"{count} x {ms:.3f}" for count, ms in terms)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="GGUF files")
    parser.add_argument("--estimator", type=shlex.split, required=True, help="the command that estimates one model")
    parser.add_argument("--platforms", nargs="+", choices=MAX_TILES, default=[*MAX_TILES])
    parser.add_argument("--layouts", nargs="+", choices=LAYOUT_NAMES, default=["rows"])
    parser.add_argument("--steps", nargs="+", choices=STEP_NAMES, default=STEP_NAMES)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--chunk", type=int, default=128, help="the number of tokens in a prefill step")
    options = parser.parse_args()
    print_row("File", "Layout", "NPU", "Step", "Predicted ms", "Calls x ms", header=True)
    for path in options.models:
        for layout in options.layouts:
            with tempfile.TemporaryDirectory() as directory, create_layout_compiler("NPU", layout) as compiler:
                write_export(open_model_file(path), compiler, Path(directory), options.context, options.chunk, False)
                for platform in options.platforms:
                    for step_name in options.steps:
                        cells = estimate_step(options.estimator, Path(directory), step_name, platform)
                        print_row(path.stem, layout, platform, step_name, *cells)


if __name__ == "__main__":
    main()
