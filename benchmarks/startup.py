"""Measures the time from process start to the first token, and peak memory. It requires Linux."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import N_THREADS, create_parser, describe_cpu, print_row

PROMPT = "The capital of France is"
ROUNDS = 3
OV_FRONTEND_SCRIPT = "import sys, ov_frontend as f; f.load(sys.argv[1]).generate(sys.argv[2], max_tokens=1)"
GENAI_SCRIPT = (
    "import sys; sys.modules['openvino_telemetry'] = None; import openvino_genai as g; "
    "g.LLMPipeline(sys.argv[1], 'CPU').generate(sys.argv[2], max_new_tokens=1, apply_chat_template=False)"
)


def measure_process(*command: object, **environment: str) -> tuple[float, float]:
    """Return the wall time of `command` in seconds, including process exit, and its peak RSS in GB."""
    start = time.perf_counter()
    null_streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    process = subprocess.Popen([str(part) for part in command], env=os.environ | environment, **null_streams)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command[0]} failed with wait status {status}")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--genai", type=Path, required=True, help="a Python interpreter with openvino-genai")
    options = parser.parse_args()
    print(f"{describe_cpu()}\n")
    print_row("File", "Runtime", "Seconds", "Peak GB", header=True)
    for model in options.models:
        rounds = []
        for _ in range(ROUNDS):
            with tempfile.TemporaryDirectory() as cache_directory:
                cold, warm = (
                    measure_process(
                        sys.executable, "-c", OV_FRONTEND_SCRIPT, model, PROMPT, OV_FRONTEND_CACHE=cache_directory
                    )
                    for _ in "12"
                )
            flags = "-m", model, "-t", N_THREADS, "-p", PROMPT, "-n", 1, "-c", 512, "-no-cnv"
            llama_cpp_result = measure_process(options.llama / "llama-completion", *flags)
            rounds.append(
                (cold, warm, measure_process(options.genai, "-c", GENAI_SCRIPT, model, PROMPT), llama_cpp_result)
            )
        names = "ov-frontend, cold", "ov-frontend, warm", "OpenVINO GenAI", "llama.cpp"
        for name, results in zip(names, zip(*rounds, strict=True), strict=True):
            print_row(model.stem, name, *(f"{statistics.median(column):.2f}" for column in zip(*results, strict=True)))


if __name__ == "__main__":
    main()
