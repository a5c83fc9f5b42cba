"""Converts a `ggml_cgraph` to a `Graph`."""

import ctypes
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from op_table.errors import InputError, UnsupportedError
from op_table.ggml import to_int
from op_table.ggml.blocks import Array
from op_table.ggml.graph import Graph, sort_topologically
from op_table.ggml.tensor import Bytes, Role, Tensor
from op_table.ggml.types import get_type
from ov_frontend.llama_cpp import structs
from ov_frontend.llama_cpp.library import SharedLibraries, open_ggml, require_library_directory

_EMPTY_BYTES = np.zeros(0, np.uint8)


@dataclass
class LiveGraph:
    """A graph whose leaves are views of ggml's memory. It is valid only while that memory is allocated."""

    nodes: list[Tensor]
    results: list[Tensor]  # the nodes that ggml flags as outputs, and the last node
    struct_by_tensor: dict[Tensor, Any]

    @property
    def written_states(self) -> list[Tensor]:
        written_tensors = (node.owner for node in self.nodes if node.has_effect)
        return [leaf for leaf in dict.fromkeys(written_tensors) if leaf.role == "state"]

    @property
    def graph(self) -> Graph:
        return Graph(self.nodes, [*self.results, *self.written_states])

    @property
    def weights(self) -> dict[Tensor, int]:
        """Each weight's address, which is the same in every graph of a model."""
        return {
            leaf: ctypes.addressof(struct) for leaf, struct in self.struct_by_tensor.items() if leaf.role == "weight"
        }

    def view_array(self, tensor: Tensor) -> Array:
        """Return a view of `tensor` in ggml's memory, with its stored type and NumPy's axis order."""
        if tensor.type.is_quantized:
            raise UnsupportedError(f"{tensor!r} is quantized, which is supported only for weights")
        if tensor.size == 0:
            return np.zeros([*map(to_int, tensor.shape)], tensor.type.dtype)
        array_arguments: Any = (
            tensor.shape,
            tensor.type.dtype,
            _view_tensor_bytes(self.struct_by_tensor[tensor].data, tensor),
            0,
            tensor.nb[::-1],
        )
        return np.ndarray(*array_arguments)


def read_graph(ggml: SharedLibraries, pointer: int) -> LiveGraph:
    node_addresses = (ctypes.c_void_p * ggml.ggml_graph_n_nodes(pointer)).from_address(ggml.ggml_graph_nodes(pointer))
    # A graph may contain branches that this run does not compute.
    computed_addresses = [
        address for address in node_addresses if structs.GgmlTensor.from_address(address).flags & structs.COMPUTE_FLAG
    ]
    tensors: dict[int | None, Tensor] = {}
    struct_by_tensor = {}
    for struct in map(structs.GgmlTensor.from_address, sort_topologically(computed_addresses, _list_source_addresses)):
        tensor = _convert_tensor(ggml, struct, tensors)
        tensors[ctypes.addressof(struct)] = tensor
        struct_by_tensor[tensor] = struct
    nodes = [tensors[address] for address in computed_addresses]
    written_tensors = {node.owner for node in nodes if node.is_compute_op}
    for leaf, struct in struct_by_tensor.items():
        if leaf.is_leaf:
            leaf.role = _infer_role(ggml, struct, leaf in written_tensors)
            leaf.data = _view_tensor_bytes(struct.data, leaf) if struct.data or leaf.size == 0 else None
    results = [node for node in nodes if struct_by_tensor[node].flags & structs.OUTPUT_FLAG or node is nodes[-1]]
    return LiveGraph(nodes, results, struct_by_tensor)


def copy_ggml_graph(pointer: Any, directory: Path | None) -> Graph:
    """Return a copy of the ggml_cgraph at `pointer`. `directory` contains the library that built it."""
    address = pointer if type(pointer) is int else None
    if isinstance(pointer, ctypes.c_void_p | ctypes._Pointer):
        address = ctypes.cast(pointer, ctypes.c_void_p).value
    if not address or address < 0:
        raise InputError(f"expected a pointer to a ggml_cgraph, not {pointer!r:.60}")
    ggml = open_ggml(directory or require_library_directory())
    live_graph = read_graph(ggml, address)
    for leaf, struct in live_graph.struct_by_tensor.items():
        if leaf.data is not None:
            if struct.buffer and not ggml.ggml_backend_buffer_is_host(struct.buffer):
                raise UnsupportedError(f"{leaf!r} is in device memory; only host memory can be read")
            leaf.data = leaf.read_bytes().copy()
    return live_graph.graph


def _list_source_addresses(address: int) -> list[int | None]:
    struct = structs.GgmlTensor.from_address(address)
    return [struct.view_src, *struct.src[:]]


def _convert_tensor(ggml: SharedLibraries, struct: Any, tensors_by_address: dict[int | None, Tensor]) -> Tensor:
    address = ctypes.addressof(struct)
    sources = struct.src[:]
    while sources and sources[-1] in (None, address):  # a cast is a CPY whose destination is itself
        sources.pop()
    return Tensor(
        ggml.ggml_op_desc(address).decode(),
        get_type(ggml.ggml_type_name(struct.type).decode()),
        tuple(struct.ne[:]),
        tuple(struct.nb[:]),
        tuple(map(tensors_by_address.get, sources)),
        tuple(struct.op_params[:]),
        tensors_by_address.get(struct.view_src),
        struct.view_offs,
        struct.name.decode(errors="replace"),
    )


def _infer_role(ggml: SharedLibraries, struct: Any, is_written: bool) -> Role:
    usage = struct.buffer and ggml.ggml_backend_buffer_get_usage(struct.buffer)
    if struct.flags & structs.INPUT_FLAG or usage == structs.COMPUTE_USAGE or not struct.data:
        return "input"
    if is_written:
        return "state"
    # A leaf in a weights buffer, or in no buffer, is a weight. Any other leaf may change between runs.
    return "weight" if usage in (None, structs.WEIGHTS_USAGE) else "input"


def _view_tensor_bytes(address: int, tensor: Tensor) -> Bytes:
    return view_bytes(address, to_int(tensor.nbytes))


def view_bytes(address: int, size: int) -> Bytes:
    """Return a view of the `size` bytes at `address`."""
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), np.uint8) if size else _EMPTY_BYTES
