"""Compares speculative decoding and batched generation with llama.cpp, in one run."""

import inspect
import json
import random
import re
import statistics
import textwrap
import time
from pathlib import Path

from common import N_THREADS, create_parser, describe_cpu, print_row, run_command

import ov_frontend as ovf

N_NEW = 160
N_SEQUENCES = 8
N_BATCH_PROMPT = 128
N_BATCH_NEW = 32
LICENSE_TEXT = " ".join(Path(inspect.getfile(inspect)).with_name("LICENSE.txt").read_text().split()[6:170])
CODE = inspect.getsource(textwrap.indent)
TASKS = {
    "Editing code": f"Rename the variable `text` to `source`. Give the whole code.\n\n{CODE}",
    "Editing prose": f"Correct the spelling, and give the whole text.\n\n{LICENSE_TEXT.replace(' the ', ' teh ', 4)}",
    "Free prose": "Write a story about a lighthouse keeper who finds a message in a bottle.",
}


def measure_decode_speeds(model: ovf.TextModel, task: str, rounds: int) -> list[float]:
    """Return the decode speeds without and with speculation."""

    def measure_reply(speculate: bool) -> float:
        messages = [{"role": "user", "content": task}]
        timings = model.chat(messages, max_tokens=N_NEW, temperature=0, speculate=speculate).timings
        return (timings.generated_tokens - 1) / timings.generation_seconds

    return [
        *map(statistics.median, zip(*((measure_reply(False), measure_reply(True)) for _ in range(rounds)), strict=True))
    ]


def measure_llama_cpp_speeds(llama_directory: Path, path: Path, task: str, n_prompt: int) -> list[float]:
    """Return the decode speeds of llama-bench at a depth of `n_prompt`, and of llama-lookup."""
    common_flags = "-m", path, "-t", N_THREADS
    (bench_result,) = json.loads(
        run_command(
            llama_directory / "llama-bench", *common_flags, "-p", 0, "-n", 64, "-d", n_prompt, "-r", 2, "-o", "json"
        )
    )
    prompt = f"<|im_start|>user\n{task}<|im_end|>\n<|im_start|>assistant\n"
    flags = "-p", prompt, "-n", N_NEW, "--temp", 0, "-c", 2048, "--spec-draft-n-max", 16
    log = run_command(llama_directory / "llama-lookup", *common_flags, *flags, include_stderr=True)
    return [bench_result["avg_ts"], float(re.findall(r"decoded.*speed: *([\d.]+)", log)[0])]


def measure_batch_speeds(model: ovf.TextModel, llama_directory: Path, rounds: int) -> list[float]:
    def measure_ov_frontend() -> float:
        prompts = [random.choices(range(model.n_vocab), k=N_BATCH_PROMPT) for _ in range(N_SEQUENCES)]
        start = time.perf_counter()
        model.generate_many(prompts, max_tokens=N_BATCH_NEW, ignore_eos=True, speculate=False)
        return N_SEQUENCES * (N_BATCH_PROMPT + N_BATCH_NEW) / (time.perf_counter() - start)

    def measure_llama_cpp() -> float:
        flags = "-c", 2048, "-npp", N_BATCH_PROMPT, "-ntg", N_BATCH_NEW, "-npl", N_SEQUENCES, "--output-format", "jsonl"
        log = run_command(
            llama_directory / "llama-batched-bench", "-m", model.path, "-t", N_THREADS, *flags, include_stderr=True
        )
        return float(re.findall(r'"speed": *([\d.]+)', log)[0])

    return [
        *map(
            statistics.median, zip(*((measure_ov_frontend(), measure_llama_cpp()) for _ in range(rounds)), strict=True)
        )
    ]


def main() -> None:
    parser = create_parser(__doc__ + " The models must use the ChatML template, as SmolLM2 does.")
    parser.add_argument("--f32", action="store_true", help="for ONEDNN_MAX_CPU_ISA=AVX2_VNNI")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{describe_cpu()}. Tokens a second.\n")
    print_row("File", "Work", "ov-frontend", "Without speculation", "llama.cpp", "llama-lookup", header=True)
    for path in options.models:
        model = ovf.load(path, config={"INFERENCE_PRECISION_HINT": "f32"} if options.f32 else None)
        for name, task in TASKS.items():
            baseline_speed, speculative_speed = measure_decode_speeds(model, task, options.rounds)
            other_speeds = [
                baseline_speed,
                *measure_llama_cpp_speeds(options.llama, path, task, len(model.tokenize(task))),
            ]
            print_row(
                path.stem,
                name,
                f"{speculative_speed:.1f}",
                *(f"{speed:.1f} ({speculative_speed / speed:.2f}×)" for speed in other_speeds),
            )
        batch_speed, llama_cpp_batch_speed = measure_batch_speeds(model, options.llama, options.rounds)
        print_row(
            path.stem,
            f"{N_SEQUENCES} sequences",
            f"{batch_speed:.1f}",
            "",
            f"{llama_cpp_batch_speed:.1f} ({batch_speed / llama_cpp_batch_speed:.2f}×)",
            "",
        )


if __name__ == "__main__":
    main()
