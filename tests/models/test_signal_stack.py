"""A signal after other OpenVINO cores were freed. It runs in a subprocess, since a failure corrupts memory."""

import subprocess
import sys

import pytest

from tests.support.tiny_models import write_tiny_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the CPU plugin has a signal stack only on Linux")

PROGRAM = """
import signal, sys
import ov_frontend as ovf
import openvino as ov

def free_cores_in_creation_order():
    first, second = ov.Core(), ov.Core()
    for core in (first, second):
        core.get_property("CPU", "FULL_DEVICE_NAME")
    del core, first, second

signal.signal(signal.SIGINT, lambda *_: None)
models = [ovf.load(sys.argv[1])]
expected = models[0].sequence().extend(range(200), "all")
for _ in range(4):
    free_cores_in_creation_order()
    models.append(ovf.load(sys.argv[1]))
    signal.raise_signal(signal.SIGINT)
    assert (models[-1].sequence().extend(range(200), "all") == expected).all()
"""


def test_signal_does_not_overwrite_a_model(tmp_path):
    path = write_tiny_model(tmp_path / "model.gguf")
    subprocess.run([sys.executable, "-c", PROGRAM, path], check=True, timeout=120)
