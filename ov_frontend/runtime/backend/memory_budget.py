"""Estimates the memory that a model needs, before any weight is read."""

import logging
from typing import NamedTuple

import psutil

from op_table.errors import DeviceError
from op_table.ggml import to_int
from op_table.ggml.graph import Graph
from op_table.kernels.instruction_sets import InstructionSet
from op_table.kernels.matrix import MatrixShape
from op_table.kernels.selection import classify_weights
from op_table.target import WeightLayout
from op_table.weights.decompression import estimate_constant_bytes

log = logging.getLogger(__name__)

# A model with static shapes saves one or two milliseconds per token. Above this size, that is under 10% of a step.
_SMALL_MODEL_BYTES = 500e6
_BYTES_PER_ELEMENT = 16  # in f32: an operand, the result, its copy for the caller, and an index


class WeightBytes(NamedTuple):
    constants: int  # each compiled model repacks them into a copy
    kernels: int  # all compiled models share them

    @property
    def total(self) -> int:
        return self.constants + self.kernels


def count_weight_bytes(
    graph: Graph, isa: InstructionSet | None = None, layout: WeightLayout | None = None
) -> WeightBytes:
    constants, formats = classify_weights(graph, isa)
    return WeightBytes(
        sum(to_int(estimate_constant_bytes(leaf, layout)) for leaf in constants),
        sum(MatrixShape.from_tensor(weight).count_packed_bytes(format_) for weight, format_ in formats.items()),
    )


def select_weight_layout(graph: Graph, preferred: WeightLayout) -> WeightLayout:
    """Return `preferred`, unless it enlarges the weights of `graph` to more than half of the free memory."""
    byte_count = count_weight_bytes(graph, layout=preferred).total
    if byte_count <= count_weight_bytes(graph).total or can_copy_constants(byte_count):
        return preferred
    log.warning(
        "8-bit weights need %.1f GB, over half of the free memory; keeping the file's groups, which an NPU runs slower",
        byte_count / 1e9,
    )
    return WeightLayout.F16_SCALES


def check_weights_fit(size: WeightBytes, name: str, copy_count: int = 2) -> None:
    """A plugin keeps the constants in addition to its copy, unless they are memory-mapped."""
    _check_free_memory(copy_count * size.constants + size.kernels, name, "; a smaller quantization of it may fit")


def check_results_fit(graph: Graph) -> None:
    """A graph of a few bytes can declare a huge result, and converting it may build a table of that size."""
    sizes = {node: size for node in graph.nodes if isinstance(size := node.size, int)}
    if largest := max(sizes, key=sizes.__getitem__, default=None):
        _check_free_memory(_BYTES_PER_ELEMENT * sizes[largest], repr(largest))


def should_compile_decode_model(graph: Graph, size: WeightBytes) -> bool:
    """Return whether a second compiled model, for steps of one token, justifies another copy of the constants."""
    has_scan = any(node.op in ("SSM_SCAN", "GATED_DELTA_NET") for node in graph.nodes)  # one token needs no Loop
    is_faster = has_scan or size.constants < max(_SMALL_MODEL_BYTES, size.kernels)
    return is_faster and 3 * size.constants < psutil.virtual_memory().available / 2


def can_copy_constants(byte_count: int) -> bool:
    """Return whether another copy of the constants takes less than half of the free memory."""
    return 2 * byte_count < psutil.virtual_memory().available


def _check_free_memory(required_bytes: int, name: str, advice: str = "") -> None:
    if required_bytes > (free_bytes := psutil.virtual_memory().available):
        raise DeviceError(
            f"{name} needs about {required_bytes / 1e9:.1f} GB of memory, and {free_bytes / 1e9:.1f} GB is free{advice}"
        )
