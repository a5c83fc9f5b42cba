"""Applies GGUF LoRA adapters to a model file. An adapted weight W gets two tensors A and B, and acts as W + BA."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from op_table.errors import FormatError, InputError, UnsupportedError
from op_table.ggml.blocks import Array, decode_blocks
from op_table.ggml.types import F32
from ov_frontend.formats.gguf_file import GGUFFile, StoredTensor, read_gguf

type AdapterPath = str | PathLike[str]
type Adapters = AdapterPath | Mapping[Any, float] | Iterable[AdapterPath | tuple[AdapterPath, float]] | None

LORA_A_SUFFIX = ".lora_a"  # the projection down to the adapter's rank
LORA_B_SUFFIX = ".lora_b"  # the projection up from it
_EMBEDDING_NAME = "token_embd.weight"  # its rows are gathered, so its A has one row per token


def apply_adapters(model: GGUFFile, adapters: Adapters) -> GGUFFile:
    """Return `model` with the tensors of `adapters`, scaled and concatenated into one higher-rank pair per weight."""
    pairs_by_weight = defaultdict(list)
    for path, scale in parse_adapters(adapters):
        for name, lora_a, lora_b in _read_lora_pairs(read_gguf(path), model, scale):
            pairs_by_weight[name].append((lora_a, lora_b))
    if not pairs_by_weight:
        return model
    digest = hashlib.sha256()
    lora_tensors = {}
    for name, pairs in sorted(pairs_by_weight.items()):
        a_matrices, b_matrices = zip(*pairs, strict=True)
        a_rank_axis = -1 if name == _EMBEDDING_NAME else -2
        merged = {LORA_A_SUFFIX: np.concatenate(a_matrices, a_rank_axis), LORA_B_SUFFIX: np.concatenate(b_matrices, -1)}
        for suffix, values in merged.items():
            ne = (*values.shape[::-1], 1)
            lora_tensors[name + suffix] = StoredTensor(name + suffix, F32, ne, values.reshape(-1).view("u1"))
            digest.update(values.data)
    # A file's fingerprint covers all of its architecture's metadata, but only a sample of each tensor.
    lora_metadata = {f"{model.get_metadata('general.architecture', str)}.lora_digest": digest.hexdigest()}
    return replace(model, metadata=model.metadata | lora_metadata, tensors=model.tensors | lora_tensors)


def parse_adapters(adapters: Adapters) -> list[tuple[Path, float]]:
    """Return `adapters` as a validated list of (path, scale) pairs."""
    pairs = []
    items: Any = [] if adapters is None else adapters.items() if isinstance(adapters, Mapping) else adapters
    for item in items if isinstance(items, Iterable) and not isinstance(items, str | bytes) else [items]:
        path, scale = item if isinstance(item, tuple | list) and len(item) == 2 else (item, 1)
        if not isinstance(path, str | PathLike):
            raise InputError(f"lora takes paths, or pairs of a path and a scale, not {item!r}")
        if not (isinstance(scale, Real) and math.isfinite(scale)):
            raise InputError(f"the scale of the adapter {path} must be a finite number, not {scale!r}")
        pairs.append((Path(path).expanduser(), float(scale)))
    return pairs


def _read_lora_pairs(adapter: GGUFFile, model: GGUFFile, scale: float) -> Iterator[tuple[str, Array, Array]]:
    """Yield the name of each adapted weight, its A and its scaled B, both shaped [experts, rows, columns]."""
    _check_adapter_metadata(adapter, model)
    alpha = adapter.get_metadata("adapter.lora.alpha", float, 0.0)
    # llama.cpp's converter may copy norm weights into an adapter, and llama.cpp ignores them.
    names = [name for name in adapter.tensors if not name.endswith("_norm.weight")]
    if not names:
        raise FormatError(f"the adapter {adapter.path} has no tensors")
    if unexpected := [name for name in names if not name.endswith((LORA_A_SUFFIX, LORA_B_SUFFIX))]:
        raise UnsupportedError(f"{adapter.path}: the tensor {unexpected[0]!r} is not part of a low-rank pair")
    for name in dict.fromkeys(name.rpartition(".")[0] for name in names):
        lora_a = _decode_tensor(adapter, name + LORA_A_SUFFIX)
        lora_b = _decode_tensor(adapter, name + LORA_B_SUFFIX)
        if name not in model.tensors:
            raise InputError(f"{adapter.path} is an adapter for another model: {model.path.name} has no {name}")
        rank = lora_b.shape[-1]
        n_columns, n_rows, n_experts, _ = model.tensors[name].ne
        if name == _EMBEDDING_NAME:
            expected_shapes = [(n_experts, n_rows, rank), (n_experts, n_columns, rank)]
        else:
            expected_shapes = [(n_experts, rank, n_columns), (n_experts, n_rows, rank)]
        if [lora_a.shape, lora_b.shape] != expected_shapes:
            reason = f"its factors of {name} do not match ne={list(model.tensors[name].ne)}"
            raise InputError(f"{adapter.path} is an adapter for another model: {reason}")
        yield name, lora_a, lora_b * np.float32(scale * alpha / rank if alpha else scale)


def _check_adapter_metadata(adapter: GGUFFile, model: GGUFFile) -> None:
    if (file_type := adapter.get_metadata("general.type", str, "")) != "adapter":
        raise FormatError(f"{adapter.path} is not an adapter: general.type = {file_type!r}")
    if (adapter_type := adapter.get_metadata("adapter.type", str)) != "lora":
        raise UnsupportedError(f"{adapter.path}: adapter.type = {adapter_type!r} is not supported")
    if adapter.metadata.get("adapter.alora.invocation_tokens"):
        raise UnsupportedError(f"{adapter.path}: adapter.alora.invocation_tokens (activated LoRA) is not supported")
    adapter_architecture = adapter.get_metadata("general.architecture", str)
    model_architecture = model.get_metadata("general.architecture", str)
    if adapter_architecture != model_architecture:
        reason = f"a {adapter_architecture} architecture, not {model_architecture}"
        raise InputError(f"{adapter.path} is an adapter for another model: {reason}")


def _decode_tensor(adapter: GGUFFile, name: str) -> Array:
    tensor = adapter.tensors.get(name)
    if tensor is None or 0 in tensor.ne:
        raise FormatError(f"{adapter.path} lacks the tensor {name}")
    if tensor.type.is_integer:
        raise UnsupportedError(f"{adapter.path}: {name} has the integer type {tensor.type}, which is not a weight type")
    blocks = tensor.data.reshape(-1, tensor.ne[1], tensor.ne[0] // tensor.type.block_size, tensor.type.block_bytes)
    return decode_blocks(tensor.type, blocks).astype("f4")
