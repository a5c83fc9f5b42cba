"""Compares `embed` with llama-embedding: texts per second, excluding loading, and the embeddings' cosine similarity.

ov-frontend's time includes tokenization. llama.cpp's is the model evaluation time that it reports.
"""

import json
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from common import N_THREADS, create_parser, describe_cpu, print_row

import ov_frontend as ovf

type EmbeddingResult = tuple[float, np.ndarray]  # seconds and vectors


def sample_texts(source: Path, count: int) -> list[str]:
    """Return `count` random excerpts of `source`, of 4 to 24 words each."""
    words = re.findall(r"[A-Za-z]+[,.]?", source.read_text("utf-8"))
    rng = np.random.default_rng(0)
    return [" ".join(words[start : start + rng.integers(4, 25)]) for start in rng.integers(0, len(words) - 24, count)]


def measure_ov_frontend(model_path: Path, texts: list[str]) -> EmbeddingResult:
    """Time the first call of a new model, whose word and shape caches are empty."""
    model = ovf.load(model_path)
    start = time.perf_counter()
    vectors = model.embed(texts)
    return time.perf_counter() - start, vectors


def measure_llama_cpp(program: Path, model_path: Path, texts: list[str], batch_size: int) -> EmbeddingResult:
    with tempfile.TemporaryDirectory() as directory:
        (texts_path := Path(directory, "texts")).write_text("\n".join(texts), "utf-8")
        command = [
            program,
            "-m",
            model_path,
            "-f",
            texts_path,
            "-t",
            str(N_THREADS),
            "-b",
            str(batch_size),
            "-c",
            str(batch_size),
        ]
        for _ in range(50):  # llama-embedding often exits before it has flushed its log queue
            process = subprocess.run([*command, "--embd-output-format", "array", "-v"], capture_output=True, text=True)
            if match := re.search(r"prompt eval time = +([\d.]+) ms", process.stderr):
                return float(match[1]) / 1000, np.array(json.loads(process.stdout))
    raise RuntimeError(f"{program} failed: {process.stderr[-400:]}")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--text", type=Path, required=True, help="English prose to sample the texts from")
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--llama-batch", type=int, default=2048, help="llama.cpp's default")
    parser.add_argument("--rounds", type=int, default=3, help="the number of runs of each runtime")
    options = parser.parse_args()
    texts = sample_texts(options.text, options.count)
    program = options.llama / "llama-embedding"

    print(f"{describe_cpu()}. {len(texts)} texts.\n")
    print_row("Model", "ov-frontend", "llama.cpp", "Ratio", "Least cosine", "Mean cosine", header=True)
    for model_path in options.models:
        # The runtimes alternate, so that drift in the machine's speed affects both equally.
        rounds = [
            (measure_ov_frontend(model_path, texts), measure_llama_cpp(program, model_path, texts, options.llama_batch))
            for _ in range(options.rounds)
        ]
        ov_frontend_speed, llama_cpp_speed = (
            len(texts) / statistics.median(seconds for seconds, _ in results) for results in zip(*rounds, strict=True)
        )
        cosines = (rounds[0][0][1] * rounds[0][1][1]).sum(1)
        cells = (
            f"{ov_frontend_speed:,.0f}",
            f"{llama_cpp_speed:,.0f}",
            f"{ov_frontend_speed / llama_cpp_speed:.2f}",
            f"{cosines.min():.5f}",
            f"{cosines.mean():.5f}",
        )
        print_row(model_path.name, *cells)


if __name__ == "__main__":
    main()
