"""Compares the speed of `graphs="llama.cpp"` with that of llama.cpp's OpenVINO backend, in one run."""

import json
import os
import statistics
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

from common import N_THREADS, create_parser, describe_cpu, print_row, run_command
from speed import N_NEW, N_PROMPT, build_size_flags, measure_ov_frontend


def measure_openvino_backend(model: Path, depth: int, llama_directory: Path, module: Path) -> list[float]:
    """Measure the backend's default mode. It needs flash attention, and OpenVINO on the library search path."""
    openvino_directory = Path(find_spec("openvino").origin).parent / "libs"
    environment = {"GGML_BACKEND_PATH": str(module.resolve()), "GGML_OPENVINO_DEVICE": "CPU"}
    environment |= {"PATH" if os.name == "nt" else "LD_LIBRARY_PATH": str(openvino_directory)}
    command = (
        llama_directory / "llama-bench",
        "-m",
        model,
        "-t",
        N_THREADS,
        "-fa",
        1,
        *build_size_flags(depth),
        "-o",
        "json",
    )
    with patch.dict(os.environ, environment):
        rows = json.loads(run_command(*command))
    if not all("OPENVINO" in row["backends"] for row in rows):
        raise RuntimeError(f"llama-bench did not load {module}")
    return [statistics.median(row["samples_ts"]) for row in rows]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--backend", type=Path, required=True, help="the ggml-openvino module of that llama.cpp")
    parser.add_argument("--rounds", type=int, default=3, help="the number of runs of each runtime")
    parser.add_argument("--depth", type=int, default=0, help="the number of tokens already in the context")
    options = parser.parse_args()
    os.environ["OV_FRONTEND_LLAMA_CPP"] = str(options.llama)

    print(f"{describe_cpu()}. Tokens a second, and how many times as fast ov-frontend is.\n")
    print_row("File", "Runtime", f"Prompt of {N_PROMPT}", f"Generation of {N_NEW}", header=True)
    for model in options.models:
        rounds = [  # the runtimes alternate, so that drift in the machine's speed affects both equally
            measure_ov_frontend(model, [*build_size_flags(options.depth), "--graphs", "llama.cpp"])
            + measure_openvino_backend(model, options.depth, options.llama, options.backend)
            for _ in range(options.rounds)
        ]
        medians = [statistics.median(speeds) for speeds in zip(*rounds, strict=True)]
        pairs = list(zip(medians[:2], medians[2:], strict=True))
        print_row(model.stem, "ov-frontend, llama.cpp's graphs", *(f"{speed:.1f}" for speed, _ in pairs))
        print_row(
            model.stem,
            "llama.cpp's OpenVINO backend",
            *(f"{backend_speed:.1f} ({speed / backend_speed:.2f}×)" for speed, backend_speed in pairs),
        )


if __name__ == "__main__":
    main()
