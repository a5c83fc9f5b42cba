"""Converts a checkpoint's tensors in chunks of rows, which bounds peak memory."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from op_table.errors import FormatError, UnsupportedError
from op_table.ggml.types import F32, Type
from ov_frontend.formats.checkpoint.plan import Plan, TensorMapping
from ov_frontend.formats.checkpoint.quantize import quantize_values
from ov_frontend.formats.checkpoint.safetensors import CheckpointTensor
from ov_frontend.progress import create_progress_bar

_VALUES_PER_CHUNK = 1 << 17  # small enough for the temporaries to fit in the CPU cache


def convert_tensors(
    name: str, types: dict[TensorMapping, Type], weights: dict[str, CheckpointTensor]
) -> Iterator[tuple[TensorMapping, Iterator[memoryview]]]:
    """Yield each tensor in `types` with an iterator over its encoded chunks, under one progress bar."""
    value_count = sum(math.prod(tensor.shape) for tensor in types)
    with create_progress_bar(f"Importing {name}", value_count, unit=" weights", unit_scale=True) as bar:

        def encode_chunks(tensor: TensorMapping) -> Iterator[memoryview]:
            for rows in _read_transformed_rows(tensor, weights[tensor.source]):
                yield _encode_rows(rows, types[tensor], weights[tensor.source]).data
                bar.update(rows.size)

        for tensor in types:
            yield tensor, encode_chunks(tensor)


def select_tensors(name: str, plan: Plan, weights: dict[str, CheckpointTensor]) -> list[TensorMapping]:
    """Validate `plan.tensors` against `weights`, and return them without the duplicates of tied tensors."""
    sources = {tensor.source for tensor in plan.tensors}
    if extra := [source for source in weights if source not in sources and not plan.ignored_tensors.search(source)]:
        raise UnsupportedError(f"{name}: the tensor {extra[0]} is not part of the {plan.architecture} architecture")
    tensors = []
    for tensor in plan.tensors:
        if tensor.source in weights:
            weights[tensor.source].check_layout(tensor.source_shape)
            if not (tensor.tied_to and _has_equal_values(weights[tensor.source], weights[tensor.tied_to])):
                tensors.append(tensor)
        elif not tensor.tied_to:
            raise FormatError(f"{name}: the checkpoint lacks the tensor {tensor.source}")
    return tensors


def _has_equal_values(first: CheckpointTensor, second: CheckpointTensor) -> bool:
    return all(map(np.array_equal, first.read_rows(256), second.read_rows(256), strict=False))


def _read_transformed_rows(tensor: TensorMapping, weight: CheckpointTensor) -> Iterator[NDArray[np.float32]]:
    row_length = math.prod(tensor.shape[1:])
    row_count = tensor.interleaved_head_size or max(1, _VALUES_PER_CHUNK // row_length)
    chunks = weight.read_rows(row_count)
    if tensor.is_transposed or tensor.skipped_rows:  # these tensors are small enough to read in one chunk
        (source_matrix,) = weight.read_rows(weight.shape[0])
        matrix = np.ascontiguousarray(source_matrix.T if tensor.is_transposed else source_matrix[tensor.skipped_rows :])
        chunks = (matrix[start : start + row_count] for start in range(0, len(matrix), row_count))
    for rows in chunks:
        if tensor.interleaved_head_size:
            rows = np.stack(np.split(rows, 2), axis=1).reshape(rows.shape)
        yield rows if tensor.scale == 1 else rows * np.float32(tensor.scale)


def _encode_rows(rows: NDArray[np.float32], type_: Type, weight: CheckpointTensor) -> NDArray[Any]:
    max_magnitude = np.abs(rows).max()
    if not np.isfinite(max_magnitude):
        raise FormatError(f"{weight.path}: {weight.name} contains NaN or infinity")
    if type_ != F32 and max_magnitude > np.finfo(np.float16).max:
        raise UnsupportedError(f"{weight.path}: {weight.name} contains {max_magnitude:g}, which overflows float16")
    return quantize_values(rows, type_)
