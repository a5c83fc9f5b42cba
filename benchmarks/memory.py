"""Measures resident memory over many replies, and over many loads and closes, to detect leaks."""

import argparse
import random
from collections.abc import Callable
from pathlib import Path

import psutil
from common import print_row

import ov_frontend as ovf

N_REPLIES = 1000
N_LOADS = 50
N_SAMPLES = 5


def read_resident_megabytes() -> str:
    return f"{psutil.Process().memory_info().rss / 1e6:.0f}"


def sample_memory(count: int, action: Callable[[], object]) -> list[str]:
    samples = []
    for _ in range(N_SAMPLES):
        for _ in range(count // N_SAMPLES):
            action()
        samples.append(read_resident_megabytes())
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF language model")
    path = parser.parse_args().model
    rng = random.Random(0)
    closed_models = []

    def generate_reply(model: ovf.TextModel) -> None:
        model.generate([rng.randrange(model.n_vocab) for _ in range(rng.randint(1, 100))], max_tokens=8)

    def load_and_close_model() -> None:
        with ovf.load(path) as model:
            generate_reply(model)
        closed_models.append(model)  # the reference ensures that close() frees the memory, not garbage collection

    print_row("Resident MB after each fifth of", *range(1, N_SAMPLES + 1), header=True)
    with ovf.load(path) as model:
        print_row(f"{N_REPLIES} replies", *sample_memory(N_REPLIES, lambda: generate_reply(model)))
    print_row(f"{N_LOADS} loads and closes", *sample_memory(N_LOADS, load_and_close_model))


if __name__ == "__main__":
    main()
