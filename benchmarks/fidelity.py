"""Measures the mean KL divergence of each runtime's next-token distribution from f32 inference on the same weights."""

import inspect
import pydoc_data.topics
import tempfile
import textwrap
from pathlib import Path

import numpy as np
from common import create_parser, describe_cpu, print_row, run_command

import ov_frontend as ovf

N_SCORED = 384
# Natural text that ships with every Python installation.
TEXTS = {
    "manual": pydoc_data.topics.topics["objects"] + pydoc_data.topics.topics["types"],
    "licence": (Path(inspect.getfile(inspect)).with_name("LICENSE.txt")).read_text(),
    "code": inspect.getsource(textwrap),
}


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype("f8") - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def compute_mean_kl(reference: np.ndarray, logits: np.ndarray) -> float:
    p = log_softmax(reference)
    q = log_softmax(logits)
    return float((np.exp(p) * (p - q)).sum(1).mean())


def compute_ov_frontend_logits(model: ovf.TextModel, token_ids: list[int]) -> np.ndarray:
    """Prefill half of `token_ids` and decode the rest one by one, since one pass would hide the cache's precision."""
    sequence = model.sequence()
    n_prefill = len(token_ids) // 2
    parts = [
        sequence.extend(token_ids[:n_prefill], "all"),
        *(sequence.extend([token]) for token in token_ids[n_prefill:]),
    ]
    return np.concatenate(parts)[-N_SCORED:]


def compute_llama_cpp_logits(program: Path, model: Path, token_ids: list[int], temp_directory: Path) -> np.ndarray:
    np.array(token_ids, "i4").tofile(temp_directory / "ids")
    run_command(program, model, temp_directory / "ids", temp_directory / "logits")
    return np.fromfile(temp_directory / "logits", "f4").reshape(len(token_ids), -1)[-N_SCORED:].copy()


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--after", type=int, default=0, help="the number of tokens before the scored tokens")
    options = parser.parse_args()
    print(f"{describe_cpu()}\n")
    print_row("File", "Text", "ov-frontend", "llama.cpp", header=True)
    for path in options.models:
        model = ovf.load(path)
        with tempfile.TemporaryDirectory() as directory:
            temp_directory = Path(directory)
            f32_path = temp_directory / "exact.gguf"
            run_command(options.llama / "llama-quantize", "--allow-requantize", "--pure", path, f32_path, "F32")
            for name, text in TEXTS.items():
                token_ids = model.tokenize(text)[: options.after + N_SCORED]
                reference = compute_llama_cpp_logits(
                    options.llama / "llama-logits", f32_path, token_ids, temp_directory
                )
                llama_cpp_logits = compute_llama_cpp_logits(
                    options.llama / "llama-logits", path, token_ids, temp_directory
                )
                divergences = [
                    compute_mean_kl(reference, logits)
                    for logits in (compute_ov_frontend_logits(model, token_ids), llama_cpp_logits)
                ]
                print_row(path.stem, name, *(f"{divergence:.3g}" for divergence in divergences))


if __name__ == "__main__":
    main()
