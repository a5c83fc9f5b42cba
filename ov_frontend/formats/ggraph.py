"""Reads and writes `.ggraph` files. docs/graphs.md specifies the format."""

import graphlib
import json
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from op_table.errors import InputError, UnsupportedError
from op_table.ggml.blocks import Array, decode_blocks
from op_table.ggml.dims import is_at_most, to_int
from op_table.ggml.graph import Graph
from op_table.ggml.params import N_WORDS
from op_table.ggml.tensor import Bytes, Tensor
from op_table.ggml.types import get_type
from ov_frontend.formats.archive import open_archive, read_member
from ov_frontend.formats.atomic import replace_atomically
from ov_frontend.formats.magic import read_leading_bytes

VERSION = 1
MAX_JSON_BYTES = 32 << 20  # over 100,000 tensors; parsed JSON can take 25 times its size
MAX_ELEMENTS = 2**31 - 1  # per tensor: OpenVINO's plugins use 32-bit indices
MAX_DUPLICATES = 256  # in `nodes` and `outputs`, where each two-byte entry can cost a translation
# data.bin may inflate to the larger of MAX_INFLATED_BYTES and MAX_INFLATION_RATIO times the file size.
MAX_INFLATED_BYTES = 1 << 30
MAX_INFLATION_RATIO = 20
_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can encode a lone surrogate, but OpenVINO accepts only UTF-8


@dataclass(frozen=True, eq=False, repr=False)
class RecordedGraph(Graph):
    """A graph with optional results from ggml: each node's values when it ran, and each output's final values."""

    results: Mapping[Tensor, Bytes] = field(default_factory=dict)  # contiguous, in the tensor's type

    def result(self, tensor: Tensor) -> Array:
        """Return the decoded values that ggml computed for `tensor`."""
        if tensor.size == 0:
            return np.zeros(0, "f4")
        block_shape = [*map(to_int, tensor.shape[:3]), -1, tensor.type.block_bytes]
        return decode_blocks(tensor.type, self.results[tensor].reshape(block_shape))


def is_zip_file(path: Path) -> bool:
    """Return whether `path` starts with the zip magic. `zipfile.is_zipfile` scans the end, where weights can match."""
    return read_leading_bytes(path).startswith(b"PK")


def load_graph[G: RecordedGraph](graph_class: type[G], path: str | PathLike[str]) -> G:
    path = Path(path).expanduser()
    with open_archive(path, "a .ggraph file") as archive:
        document = json.loads(read_member(archive, "graph.json", MAX_JSON_BYTES))
        if (version := document["format"]) != VERSION:
            raise UnsupportedError(f"{path} is a graph in format {version!r:.20}; this release reads format {VERSION}")
        data = read_member(archive, "data.bin", max(MAX_INFLATED_BYTES, MAX_INFLATION_RATIO * path.stat().st_size))
        return _parse_graph(graph_class, document, np.frombuffer(data, np.uint8))


def save_graph(graph: Graph, path: str | PathLike[str]) -> None:
    if graph.symbols:
        raise InputError(f"a .ggraph file requires static shapes: first bind the symbols {', '.join(graph.symbols)}")
    indices = {tensor: index for index, tensor in enumerate(graph.tensors)}
    results = graph.results if isinstance(graph, RecordedGraph) else {}
    entries = []
    with (
        replace_atomically(Path(path).expanduser()) as temporary_path,
        zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        leaf_bytes = sum(to_int(leaf.nbytes) for leaf in graph.leaves if leaf.data is not None)
        if leaf_bytes + sum(map(len, results.values())) > MAX_INFLATED_BYTES:
            archive.compression = zipfile.ZIP_STORED  # a large zeroed cache would exceed MAX_INFLATION_RATIO
        with archive.open("data.bin", "w", force_zip64=True) as data:
            offset = 0
            for tensor in graph.tensors:
                entries.append(_serialize_tensor(tensor, indices))
                content = None if tensor.data is None else tensor.read_bytes()
                for key, values in (("data", content), ("result", results.get(tensor))):
                    if values is not None:
                        entries[-1][key] = [offset, size := data.write(values.data)]
                        offset += size
        document = {
            "format": VERSION,
            "description": graph.description,
            "nodes": [indices[tensor] for tensor in graph.nodes],
            "outputs": [indices[tensor] for tensor in graph.outputs],
            "tensors": entries,
        }
        if len(text := json.dumps(document)) > MAX_JSON_BYTES:
            raise InputError(f"a graph of {len(entries):,} tensors is too large for a .ggraph file")
        archive.writestr("graph.json", text)


def _serialize_tensor(tensor: Tensor, indices: dict[Tensor, int]) -> dict[str, Any]:
    entry = {"name": tensor.name, "op": tensor.op, "type": tensor.type.name, "ne": tensor.ne, "nb": tensor.nb}
    if tensor.is_leaf:
        return entry | {"role": tensor.role} | ({"cache": tensor.cache} if tensor.cache else {})
    sources = [source and indices[source] for source in tensor.src]
    if tensor.op == "CPY" and len(sources) == 1:
        sources.append(indices[tensor])
    view = {"view_src": indices[tensor.view_src], "view_offs": tensor.view_offs} if tensor.view_src else {}
    return entry | {"op_params": tensor.op_params, "src": sources} | view


def _parse_graph[G: RecordedGraph](graph_class: type[G], document: Any, data: Bytes) -> G:
    entries = document["tensors"]
    tensors = [_parse_tensor(entry, data, f"tensor {index}") for index, entry in enumerate(entries)]

    def get_tensor(index: Any) -> Tensor:
        _check_condition(type(index) is int and 0 <= index < len(tensors), f"{index!r} is not the index of a tensor")
        return tensors[index]

    dependencies = {}
    for index, (entry, tensor) in enumerate(zip(entries, tensors, strict=True)):
        sources = list(entry.get("src", []))
        if tensor.op == "CPY" and sources[1:2] == [index]:  # ggml's cast is a CPY whose destination is itself
            del sources[1:]
        tensor.src = tuple(None if source is None else get_tensor(source) for source in sources)
        if entry.get("view_src") is not None:
            tensor.view_src = get_tensor(entry["view_src"])
        dependencies[index] = {*sources, entry.get("view_src")} - {None}
    try:
        order = list(graphlib.TopologicalSorter(dependencies).static_order())
    except graphlib.CycleError as error:
        raise ValueError(f"tensors {error.args[1][:8]} form a cycle") from None
    for index in order:
        _resolve_view(tensors[index], f"tensor {index}")

    pairs = zip(tensors, entries, strict=True)
    results = {tensor: _parse_result(tensor, entry["result"], data) for tensor, entry in pairs if "result" in entry}
    nodes = [*map(get_tensor, document["nodes"])]
    outputs = [*map(get_tensor, document["outputs"])]
    duplicate_count = sum(len(tensor_list) - len(set(tensor_list)) for tensor_list in (nodes, outputs))
    _check_condition(
        duplicate_count <= MAX_DUPLICATES,
        f"it repeats {duplicate_count:,} nodes and outputs, above the limit of {MAX_DUPLICATES}",
    )
    graph = graph_class(nodes, outputs, str(document.get("description", "")), tensors, results)
    _check_node_order(graph)
    return graph


def _parse_tensor(entry: Any, data: Bytes, label: str) -> Tensor:
    _check_condition(isinstance(entry, dict), f"{label} is not an object")

    def parse_ints(key: str, values: Any, count: int, low: int = 0, high: int = 2**62) -> tuple[int, ...]:
        is_valid = len(values) == count and all(type(value) is int and low <= value <= high for value in values)
        _check_condition(is_valid, f"{label}: {key} should be {count} integers from {low} to {high}")
        return tuple(values)

    has_strings = all(isinstance(entry.get(key, ""), str) for key in ("op", "type", "name"))
    _check_condition(has_strings, f"{label}: op, type and name should be strings")
    ne = parse_ints("ne", entry["ne"], 4, high=MAX_ELEMENTS)
    nb = parse_ints("nb", entry["nb"], 4)
    tensor = Tensor(entry["op"], get_type(entry["type"]), ne, nb, name=entry.get("name", ""))
    tensor.op_params = parse_ints("op_params", entry.get("op_params", tensor.op_params), N_WORDS, -(2**31), 2**31 - 1)
    is_view = entry.get("view_src") is not None
    if is_view:
        (tensor.view_offs,) = parse_ints("view_offs", [entry.get("view_offs", 0)], 1)
    type_ = tensor.type
    offsets = (*nb, to_int(tensor.view_offs))
    is_aligned = ne[0] % type_.block_size == 0 and all(offset % type_.block_bytes == 0 for offset in offsets)
    _check_condition(is_aligned or tensor.size == 0, f"{label}: ne, nb or view_offs is not block-aligned for {type_}")
    extent = max(to_int(tensor.size), to_int(tensor.nbytes) // type_.block_bytes)
    _check_condition(extent <= MAX_ELEMENTS, f"{label} has {extent:,} elements, above the limit of {MAX_ELEMENTS:,}")
    _check_condition(not _SURROGATE.search(tensor.name + tensor.op), f"{label}: name or op is not valid Unicode")
    if is_view:
        return tensor
    # With overlaps a few bytes could describe a huge tensor, and with gaps a small node could span a huge buffer.
    gap_bytes = to_int(tensor.nbytes) - type_.count_bytes(to_int(tensor.size))
    has_valid_strides = gap_bytes == 0 or (gap_bytes > 0 and tensor.op == "NONE")
    _check_condition(has_valid_strides, f"{label} has strides that do not fit its shape: ne={ne}, nb={nb}")
    if tensor.op == "NONE":
        tensor.role = entry["role"]
        tensor.cache = entry.get("cache")
        _check_condition(tensor.role in ("weight", "input", "state"), f"{label} has an invalid role {tensor.role!r}")
        _check_condition(tensor.cache in (None, "append", "slots"), f"{label} has an invalid cache {tensor.cache!r}")
        if "data" in entry or (tensor.role == "weight" and tensor.size != 0):
            offset, size = parse_ints("data", entry["data"], 2)
            _check_condition(offset + size <= len(data), f"{label}: its data range is outside data.bin")
            _check_condition(size >= to_int(tensor.nbytes), f"{label} has {size} of {tensor.nbytes} bytes")
            tensor.data = data[offset : offset + size]
    return tensor


def _parse_result(tensor: Tensor, span: Any, data: Bytes) -> Bytes:
    offset, size = span
    expected_size = tensor.type.count_bytes(to_int(tensor.size))
    _check_condition(
        size == expected_size and 0 <= offset <= len(data) - size,
        f"the result of {tensor!r} is not a range of {expected_size} bytes in data.bin",
    )
    return data[offset : offset + size]


def _resolve_view(tensor: Tensor, label: str) -> None:
    """Point `view_src` at the tensor that owns the memory, and check that the view is within bounds."""
    if tensor.view_src:
        tensor.view_offs += tensor.view_src.view_offs
        tensor.view_src = tensor.view_src.owner
        is_in_bounds = is_at_most(tensor.view_offs + tensor.nbytes, tensor.view_src.nbytes)
        _check_condition(is_in_bounds or tensor.size == 0, f"{label} is a view that extends outside its buffer")
    else:
        _check_condition(tensor.is_compute_op or tensor.is_leaf, f"{label} is a {tensor.op} without a view_src")


def _check_node_order(graph: Graph) -> None:
    computed = set(graph.leaves)

    def check_computed(tensor: Tensor | None) -> None:
        if tensor and tensor.size != 0:
            _check_condition(tensor.owner in computed, f"{tensor.owner!r} is used before it is computed")

    for node in graph.nodes:
        for tensor in (*node.src, node.view_src) if node.is_compute_op else ():
            check_computed(tensor)
        computed.add(node)
    for tensor in graph.outputs:
        check_computed(tensor)


def _check_condition(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)
