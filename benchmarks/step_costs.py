"""Measures how much longer a step takes with draft tokens, which is what `StepCost` estimates."""

import argparse
import statistics
import time
from pathlib import Path

from common import describe_cpu, print_row

import ov_frontend as ovf

CACHED_TOKEN_COUNT = 128
TOKEN_COUNTS = (1, 2, 3, 4, 8, 16, 32)
ROUNDS = 5


def measure_step_times(model: ovf.TextModel) -> list[float]:
    """Return the median seconds for each token count. The first round also compiles, and is not counted."""
    sequence = model.sequence()
    sequence.extend(range(CACHED_TOKEN_COUNT))

    def measure_step(token_count: int) -> float:
        start = time.perf_counter()
        sequence.extend(range(len(sequence), len(sequence) + token_count), "all")
        return time.perf_counter() - start

    rounds = [[*map(measure_step, TOKEN_COUNTS)] for _ in range(ROUNDS + 1)]
    return [*map(statistics.median, zip(*rounds[1:], strict=True))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="GGUF files")
    parser.add_argument("--kernels", default="auto")
    options = parser.parse_args()
    print(f"{describe_cpu()}. The time of a step, in steps of one token.\n")
    print_row("File", "Milliseconds for 1", *TOKEN_COUNTS[1:], header=True)
    for path in options.models:
        with ovf.load(path, kernels=options.kernels) as model:
            single_time, *times = measure_step_times(model)
        print_row(path.stem, f"{1000 * single_time:.1f}", *(f"{seconds / single_time:.1f}" for seconds in times))


if __name__ == "__main__":
    main()
