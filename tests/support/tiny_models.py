"""Tiny language models with random weights and a real tokenizer."""

import numpy as np

from tests.support.gguf_files import write_gguf
from tests.text.vocabularies import make_bpe_file

VOCABULARY = make_bpe_file().metadata
N_VOCAB = len(VOCABULARY["tokenizer.ggml.tokens"])


def create_tiny_model_tensors(architecture="llama", type_name="f32", n_embd=64, n_heads=4, n_kv_heads=2, n_layers=2):
    rng = np.random.default_rng(0)
    head_size = n_embd // n_heads

    def create_matrix(row_count, column_count):
        return rng.standard_normal((row_count, column_count)) / column_count**0.5 * 1.5, type_name

    def create_gains(size):
        return 1 + rng.standard_normal(size) / 10

    tensors = {"token_embd.weight": create_matrix(N_VOCAB, n_embd), "output.weight": create_matrix(N_VOCAB, n_embd)}
    tensors["output_norm.weight"] = create_gains(n_embd)
    row_counts = {
        "attn_q": n_embd,
        "attn_k": n_kv_heads * head_size,
        "attn_v": n_kv_heads * head_size,
        "attn_output": n_embd,
    }
    for layer in range(n_layers):
        layer_tensors = {
            f"{name}.weight": create_matrix(count, n_embd)
            for name, count in (row_counts | {"ffn_gate": 96, "ffn_up": 96}).items()
        }
        layer_tensors |= {
            "ffn_down.weight": create_matrix(n_embd, 96),
            "attn_norm.weight": create_gains(n_embd),
            "ffn_norm.weight": create_gains(n_embd),
        }
        layer_tensors |= {f"attn_{part}.bias": create_gains(row_counts[f"attn_{part}"]) - 1 for part in "qkv"}
        if architecture == "qwen3":
            layer_tensors |= {
                "attn_q_norm.weight": create_gains(head_size),
                "attn_k_norm.weight": create_gains(head_size),
            }
        tensors |= {f"blk.{layer}.{name}": values for name, values in layer_tensors.items()}
    return tensors


def write_tiny_model(path, architecture="llama", settings=None, metadata=None, tensors=None, **sizes):
    """Write a tiny language model to `path`. `settings`, `metadata` and `tensors` override its defaults."""
    hyperparameters = {
        "block_count": sizes.get("n_layers", 2),
        "context_length": 256,
        "embedding_length": sizes.get("n_embd", 64),
        "feed_forward_length": 96,
        "attention.head_count": sizes.get("n_heads", 4),
        "attention.head_count_kv": sizes.get("n_kv_heads", 2),
        "attention.layer_norm_rms_epsilon": 1e-5,
    } | (settings or {})
    return write_model(
        path,
        architecture,
        hyperparameters,
        create_tiny_model_tensors(architecture, **sizes) | (tensors or {}),
        metadata,
    )


def write_model(path, architecture, settings, tensors, metadata=None):
    """Write a model with the test vocabulary. `settings` keys get the architecture's prefix; None omits an entry."""
    all_metadata = {f"{architecture}.{key}": value for key, value in settings.items() if value is not None}
    all_metadata |= VOCABULARY | {"general.architecture": architecture} | (metadata or {})
    return write_gguf(path, all_metadata, {name: values for name, values in tensors.items() if values is not None})


def create_token_ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()
