"""Runs a ggml graph once, on the data that its leaves hold."""

from collections.abc import Mapping

import numpy as np
import openvino as ov
from numpy.typing import ArrayLike

from op_table.errors import InputError
from op_table.ggml.blocks import Array, decode_blocks, to_bf16
from op_table.ggml.graph import Graph
from op_table.ggml.tensor import Tensor
from op_table.ggml.types import BF16, I64
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.memory_budget import check_results_fit
from ov_frontend.runtime.backend.precision import select_graph_properties
from ov_frontend.runtime.runners.int64_encoding import create_int64_dictionary
from ov_frontend.translate.converter import get_input_leaves
from ov_frontend.translate.ports import assign_port_names


def run_graph(graph: Graph, compiler: Compiler, inputs: Mapping[str, ArrayLike]) -> list[Array]:
    """Return the graph's outputs. `inputs` replaces the data of leaves, by port name."""
    if graph.symbols:
        raise InputError(f"to run a graph, first bind its symbols: {', '.join(graph.symbols)}")
    if any(leaf.cache == "append" for leaf in graph.leaves):
        raise InputError("an append cache is OpenVINO state that lasts between calls: use convert for this graph")
    names = assign_port_names(graph)
    leaves = {names[leaf]: leaf for leaf in get_input_leaves(graph)}
    if unknown := inputs.keys() - leaves.keys():
        raise InputError(f"the graph has no input {', '.join(sorted(unknown))}; it has {', '.join(leaves)}")
    if not graph.outputs:
        return []
    check_results_fit(graph)
    arrays = {leaf: _resolve_input(leaf, inputs.get(name)) for name, leaf in leaves.items()}
    if dictionary := create_int64_dictionary(graph, arrays):
        arrays |= {leaf: dictionary.encode_int64(array) for leaf, array in arrays.items() if leaf.type == I64}
        outputs = _compute_outputs(dictionary.encode_weights(graph), compiler, arrays)
        return [dictionary.decode_int64(output) if output.dtype == "i8" else output for output in outputs]
    return _compute_outputs(graph, compiler, arrays)


def compile_graph(graph: Graph, compiler: Compiler) -> ov.CompiledModel:
    model = compiler.create_converter().convert_graph(graph)
    return compiler.compile_model(model, select_graph_properties(compiler.device))


def _compute_outputs(graph: Graph, compiler: Compiler, arrays: Mapping[Tensor, Array]) -> list[Array]:
    request = compile_graph(graph, compiler).create_infer_request()
    with compiler.device.translate_errors("run"):
        for tensor, (leaf, values) in zip(request.input_tensors, arrays.items(), strict=True):
            _write_input(tensor, leaf, values)
        request.infer(share_outputs=True)
        return [_read_output(tensor) for tensor in request.output_tensors]


def _resolve_input(leaf: Tensor, override: ArrayLike | None) -> Array:
    values = decode_blocks(leaf.type, leaf.read_blocks()) if override is None else np.asarray(override)
    if np.squeeze(values).shape != tuple(size for size in leaf.shape if size != 1):
        raise InputError(f"{leaf!r} needs an array shaped {leaf.shape}, not {values.shape}")
    if values.dtype.kind not in ("biu" if leaf.type.is_integer else "biuf"):
        raise InputError(f"{leaf!r} cannot take an array of {values.dtype}")
    return values


def _write_input(tensor: ov.Tensor, leaf: Tensor, values: Array) -> None:
    if leaf.type == BF16:  # OpenVINO exposes bf16 to NumPy as float16
        values = to_bf16(values).view("f2")
    tensor.data[...] = values.reshape(tensor.data.shape)


def _read_output(tensor: ov.Tensor) -> Array:
    if tensor.element_type == ov.Type.bf16:
        return decode_blocks(BF16, tensor.data[..., None].view("u1"))
    return np.array(tensor.data)
