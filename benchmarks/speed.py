"""Compares prefill and decode speed with llama.cpp, ik_llama.cpp and OpenVINO GenAI, in one run."""

import json
import statistics
import sys
from pathlib import Path

from common import N_THREADS, create_parser, describe_cpu, print_row, run_command

N_PROMPT = 512
N_NEW = 64
REPETITIONS = 3


def build_size_flags(depth: int, n_prompt: int = N_PROMPT, repetitions: int = REPETITIONS) -> list[object]:
    return ["-n", N_NEW, "-r", repetitions, *(["-p", 0, "-d", depth] if depth else ["-p", n_prompt])]


def measure_ov_frontend(model: Path, flags: list[object]) -> list[float]:
    result = json.loads(run_command(sys.executable, "-m", "ov_frontend", "bench", model, "--json", *flags))
    return [speed for name, speed in result.items() if name.startswith(("pp", "tg"))]


def measure_llama_cpp(model: Path, llama_directory: Path, flags: list[object]) -> list[float]:
    rows = json.loads(run_command(llama_directory / "llama-bench", "-m", model, "-t", N_THREADS, "-o", "json", *flags))
    return [statistics.median(row["samples_ts"]) for row in rows]


def measure_genai(
    model: Path, python: Path, attention_backend: str = "", n_prompt: int = N_PROMPT, repetitions: int = REPETITIONS
) -> list[float]:
    script = Path(__file__).with_name("genai_speed.py")
    backend_arguments = [attention_backend] if attention_backend else []
    output = run_command(python, script, model, n_prompt, N_NEW, repetitions, *backend_arguments)
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--genai", type=Path, help="a Python interpreter with openvino-genai")
    parser.add_argument("--ik", type=Path, help="the bin directory of a native ik_llama.cpp build")
    parser.add_argument("--rounds", type=int, default=3, help="the number of runs of each runtime")
    parser.add_argument(
        "--depth", type=int, default=0, help="tokens already in the context; skips prefill, and GenAI ignores it"
    )
    parser.add_argument("--prompt", type=int, default=N_PROMPT, help="the number of tokens to prefill")
    parser.add_argument("--repetitions", type=int, default=REPETITIONS, help="in each run, after a warm-up")
    options, flags = parser.parse_known_args()  # any other flag is for `ov-frontend bench`
    sizes = build_size_flags(options.depth, options.prompt, options.repetitions)
    runtimes = {
        "ov-frontend": lambda model: measure_ov_frontend(model, sizes + flags),
        "llama.cpp": lambda model: measure_llama_cpp(model, options.llama, sizes),
    }
    if options.ik:
        runtimes["ik_llama.cpp"] = lambda model: measure_llama_cpp(model, options.ik, [*sizes, "-rtr", 1])
    if options.genai:
        runtimes["OpenVINO GenAI"] = lambda model: measure_genai(
            model, options.genai, "", options.prompt, options.repetitions
        )

    print(f"{describe_cpu()}. Tokens a second, and how many times as fast ov-frontend is.\n")
    print_row(
        "File", "Runtime", *[f"Prompt of {options.prompt}"] * (not options.depth), f"Generation of {N_NEW}", header=True
    )
    for model in options.models:
        speeds: dict[str, list[list[float]]] = {name: [] for name in runtimes}
        for _ in range(options.rounds):  # alternating, so that drift in the machine's speed affects all equally
            for name in list(speeds):
                try:
                    speeds[name].append(runtimes[name](model))
                except RuntimeError as error:
                    print(f"{name} cannot run {model.name}: {error}", file=sys.stderr)
                    del speeds[name]
        medians = {name: list(map(statistics.median, zip(*rounds, strict=True))) for name, rounds in speeds.items()}
        for name, runtime_speeds in medians.items():
            pairs = zip(medians["ov-frontend"], runtime_speeds, strict=True)
            print_row(
                model.stem,
                name,
                *(
                    f"{speed:.1f}" + f" ({baseline / speed:.2f}×)" * (name != "ov-frontend")
                    for baseline, speed in pairs
                ),
            )


if __name__ == "__main__":
    main()
