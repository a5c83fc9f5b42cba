"""LoRA adapters with random weights."""

import numpy as np

from tests.support.gguf_files import write_gguf


def create_lora_factors(tensors, rank, seed=0):
    """Return random (A, B) factors for each weight matrix, in the layout of llama.cpp's converter."""
    rng = np.random.default_rng(seed)
    pairs = {}
    for name, values in tensors.items():
        if values.ndim > 1 and name.endswith(".weight"):
            *expert_dimensions, row_count, column_count = values.shape
            shapes = (
                [(row_count, rank), (column_count, rank)]
                if name == "token_embd.weight"
                else [(rank, column_count), (row_count, rank)]
            )
            pairs[name] = [(rng.standard_normal((*expert_dimensions, *shape)) / 10).astype("f2") for shape in shapes]
    return pairs


def write_adapter(path, pairs, metadata=None, tensors=None):
    adapter_tensors = {
        f"{name}.lora_{part}": (factor, "f16")
        for name, pair in pairs.items()
        for part, factor in zip("ab", pair, strict=True)
    }
    adapter_tensors = {
        name: values for name, values in (adapter_tensors | (tensors or {})).items() if values is not None
    }
    return write_gguf(path, {"general.type": "adapter", "adapter.type": "lora"} | (metadata or {}), adapter_tensors)
