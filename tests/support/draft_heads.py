"""Tiny models of two layers and a multi-token prediction layer."""

import numpy as np

from tests.support import families, hybrids
from tests.support.families import N_EMBD, N_FF, name_weights
from tests.support.tiny_models import N_VOCAB

INPUT_PROJECTION = name_weights("nextn.enorm nextn.hnorm", N_EMBD) | name_weights("nextn.eh_proj", N_EMBD, 2 * N_EMBD)
HEAD_NORM = name_weights("nextn.shared_head_norm", N_EMBD)
HEAD_MATRICES = name_weights("nextn.embed_tokens nextn.shared_head_head", N_VOCAB, N_EMBD)
# Without an entry, an architecture's head has only HEAD_NORM.
OPTIONAL_TENSORS = {"glm4moe": HEAD_NORM | HEAD_MATRICES, "deepseek2": HEAD_MATRICES, "qwen3next": {}}


def write_draft_head_model(path, architecture, tensors=None):
    """`tensors` overrides the random values. The head is layer 2."""
    head = INPUT_PROJECTION | OPTIONAL_TENSORS.get(architecture, HEAD_NORM)
    settings = {"block_count": 3, "nextn_predict_layers": 1}
    if architecture in families.TINY_MODELS:
        rng = np.random.default_rng(1)
        head_tensors = {
            f"blk.2.{name}": ("norm" in name) + rng.standard_normal(shape) / shape[-1] ** 0.5
            for name, shape in (families.TINY_MODELS[architecture].layers[-1] | head).items()
        }
        return families.write_family(path, architecture, settings, head_tensors | (tensors or {}))
    first, second, third = hybrids.HYBRIDS[architecture][1]
    layers = [first, second, second | head]
    if architecture == "nemotron_h_moe":
        layers = [first, second, second | third | hybrids.POST_NORM | head]
        settings |= {"attention.head_count_kv": [0, 2, 2], "feed_forward_length": [0, 0, N_FF]}
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    return hybrids.write_hybrid(path, architecture, metadata, layers=layers, tensors=tensors)


def write_counting_model(path):
    """Write a Qwen3.5 whose likeliest next token is the last token id plus 1, as is that of its head.

    Its layers only perturb the embeddings, and are wide enough that a token of the head costs a tenth of a step.
    """
    rng = np.random.default_rng(2)
    embeddings = rng.standard_normal((N_VOCAB, N_EMBD))
    embeddings *= 4 * N_EMBD**0.5 / np.linalg.norm(embeddings, axis=1, keepdims=True)
    tensors = {"token_embd.weight": embeddings, "output.weight": np.roll(embeddings, 1, 0) / 28}
    tensors["blk.2.nextn.eh_proj.weight"] = np.hstack([4 * np.eye(N_EMBD), np.eye(N_EMBD) / 4])
    width = 4096
    for name, shape in (
        name_weights("ffn_up ffn_gate", width, N_EMBD) | name_weights("ffn_down", N_EMBD, width)
    ).items():
        tensors[f"blk.0.{name}"] = rng.standard_normal(shape) / shape[-1] ** 0.5
    return write_draft_head_model(path, "qwen35", tensors)
