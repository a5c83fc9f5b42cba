"""SIGINT and SIGTERM, sent once the command prints that it has reached a given state."""

import os
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Ctrl-C would reach every process in the console")

# `block_in_native_call` simulates a long native call, during which Python's signal handler cannot run.
# With PyDLL it holds the GIL, so other threads cannot run either.
PROGRAM = """
import ctypes, signal, sys
import ov_frontend.cli

def block_in_native_call(path, library):
    path.write_text("partial")
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
    print("working", flush=True)
    library(None).sleep(600)

{patch}
if __name__ == "__main__":
    ov_frontend.cli.main()
"""
BLOCK_IN_WEIGHT_CACHE = """
from ov_frontend.formats.atomic import create_temporary_directory
from ov_frontend.runtime.backend import weight_cache
create_temporary_directory()
weight_cache._write_weights = lambda matrices, target, path: block_in_native_call(path, ctypes.CDLL)
"""
BLOCK_IN_EXPORT = "ov_frontend.export = lambda folder, **_: block_in_native_call(folder / 'model.bin', ctypes.PyDLL)"


@pytest.fixture
def interrupter(tmp_path):
    """A function that signals a command after its first output line, and returns (exit status, remaining output)."""

    def interrupt_command(*arguments, patch="", signal_number=signal.SIGINT):
        (script := tmp_path / "command.py").write_text(PROGRAM.format(patch=patch))
        (temporary_directory := tmp_path / "temporary").mkdir()
        with subprocess.Popen(
            [sys.executable, script, *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"TMPDIR": str(temporary_directory)},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # pytest may be a background job
        ) as process:
            try:
                first_line = process.stdout.readline()
                process.send_signal(signal_number)
                remaining_output = process.communicate(timeout=60)[0]
            finally:
                process.kill()
        assert first_line.startswith((b"working", b"Serving"))
        assert not [*tmp_path.rglob("*.part"), *temporary_directory.iterdir()]
        return process.returncode, remaining_output

    return interrupt_command


def test_sigint_exits_during_native_call(interrupter, llama_path):
    assert interrupter("run", llama_path, "hi", patch=BLOCK_IN_WEIGHT_CACHE) == (130, b"")


@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_convert_exits_during_native_call_that_holds_gil(interrupter, llama_path, tmp_path, signal_number, status):
    assert interrupter(
        "convert", llama_path, "-o", tmp_path / "out", patch=BLOCK_IN_EXPORT, signal_number=signal_number
    ) == (
        status,
        b"",
    )
    assert not (tmp_path / "out").exists()


def test_sigint_stops_server(interrupter, llama_path):
    assert interrupter("serve", llama_path, "--port", "0", "--config", "INFERENCE_NUM_THREADS=1") == (130, b"")
