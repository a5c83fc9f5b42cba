"""Compares an exported directory with the GGUF file itself, both in OpenVINO GenAI with paged attention."""

import argparse
import statistics
import tempfile
from pathlib import Path

from common import describe_cpu, print_row
from speed import N_NEW, N_PROMPT, measure_genai

import ov_frontend as ovf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="GGUF files")
    parser.add_argument("--genai", type=Path, required=True, help="a Python interpreter with openvino-genai")
    parser.add_argument("--rounds", type=int, default=3, help="the number of runs of each source")
    options = parser.parse_args()
    print(f"{describe_cpu()}, tokens a second\n")
    print_row("Model", "GenAI reads", f"Prompt of {N_PROMPT}", f"Generation of {N_NEW}", header=True)
    for model in options.models:
        with tempfile.TemporaryDirectory() as directory:
            ovf.export(model, directory)
            sources = {"The export": Path(directory), "The GGUF file": model}
            rounds = [
                [measure_genai(source, options.genai, "PA") for source in sources.values()]
                for _ in range(options.rounds)
            ]
        for name, results in zip(sources, zip(*rounds, strict=True), strict=True):
            print_row(model.stem, name, *(f"{statistics.median(column):.1f}" for column in zip(*results, strict=True)))


if __name__ == "__main__":
    main()
