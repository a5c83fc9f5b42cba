"""Files written by llama-quantize."""

import os
import re
import subprocess

import numpy as np

import ov_frontend as ovf
from tests.support.graphs import compute_nmse
from tests.support.tiny_models import create_token_ids, write_tiny_model

N_EMBD = 256  # the largest block size
# llama.cpp takes seconds to initialize each of the smallest IQ types, and all types together take minutes.
DEFAULT_TYPES = ["Q4_K_M", "IQ4_XS"]


def run_command(*command):
    subprocess.run(command, check=True, capture_output=True)


def test_quantized_file_matches_llama_cpp_logits(peers, llama_logits, tmp_path):
    """With OV_FRONTEND_EVERY_TYPE=1, this covers every type that llama-quantize lists."""
    quantize_tool = peers / "llama/bin/llama-quantize"
    rng = np.random.default_rng(0)
    ids = create_token_ids(8)
    text_path = tmp_path / "text"
    imatrix_path = tmp_path / "imatrix.gguf"
    dequantized_path = tmp_path / "dequantized.gguf"
    ffn = {f"blk.0.ffn_{part}.weight": rng.standard_normal((N_EMBD, N_EMBD)) / 16 for part in ("gate", "up", "down")}
    model_path = write_tiny_model(
        tmp_path / "tiny.gguf", "llama", {"feed_forward_length": N_EMBD}, {}, ffn, n_embd=N_EMBD, n_layers=1
    )
    text_path.write_text("".join(map(chr, rng.integers(32, 127, 600))))
    run_command(
        peers / "llama/bin/llama-imatrix", "-m", model_path, "-f", text_path, "-c", "128", "-t", "1", "-o", imatrix_path
    )
    usage = subprocess.run([quantize_tool, "--help"], capture_output=True, text=True).stdout
    type_names = re.findall(r"\d+ +or +(\w+) +: (?!alias)", usage)
    assert set(DEFAULT_TYPES) < set(type_names)
    for name in type_names if os.environ.get("OV_FRONTEND_EVERY_TYPE") else DEFAULT_TYPES:
        run_command(
            quantize_tool, "--imatrix", imatrix_path, model_path, quantized_path := tmp_path / f"{name}.gguf", name, "1"
        )
        # With quantized weights llama.cpp also quantizes activations, so the reference runs its dequantized file.
        run_command(quantize_tool, "--allow-requantize", quantized_path, dequantized_path, "F32", "1")
        expected = llama_logits(dequantized_path, ids)
        for precision, limit in (("exact", 1e-6), ("auto", 1e-3)):
            assert (
                compute_nmse(expected, ovf.load(quantized_path, precision=precision).sequence().extend(ids, "all"))
                < limit
            ), name
