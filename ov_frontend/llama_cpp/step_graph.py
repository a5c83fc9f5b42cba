"""Rewrites a llama.cpp graph so that the caches stay in llama.cpp's memory and later steps have the same structure.

The compiled model takes only the cache rows that are in use, and outputs only the new rows.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from op_table import ggml
from op_table.ggml import to_int
from op_table.ggml.blocks import Array
from op_table.ggml.dims import Dim
from op_table.ggml.graph import Graph
from op_table.ggml.tensor import Tensor
from ov_frontend.llama_cpp.reader import LiveGraph
from ov_frontend.translate.converter import get_input_leaves

N_ROWS = ggml.symbol("n_rows")
# The operand indices of FLASH_ATTN_EXT.
_KEYS = 1
_VALUES = 2
_MASK = 3
_ROW_LISTS = 5

type OperandUse = tuple[Tensor, int]  # a node and an operand index


class RowWrite(NamedTuple):
    cache: Array  # [rows, width]
    indices: Array


class StepGraph:
    """The graph of one step. Its outputs are the new rows for `row_writes`, then the values for `destinations`."""

    def __init__(self, live_graph: LiveGraph) -> None:
        self.logits_index = len(live_graph.results) - 1  # in `destinations`
        self._nodes = _remove_cache_casts([node for node in live_graph.nodes if node.size != 0])
        self.fills = [(live_graph.view_array(node), node.params.value) for node in self._extract_initial_fills()]
        uses = _collect_uses(self._nodes)
        writes = find_row_writes(self._nodes)
        caches = dict.fromkeys(node.owner for node in writes)
        self.row_writes = [
            RowWrite(live_graph.view_array(node.owner)[0, 0], live_graph.view_array(_get_operand(node, 1))[0, 0, 0])
            for node in writes
        ]
        self.states = live_graph.written_states
        self.weights = live_graph.weights
        full_outputs = [*live_graph.results, *(leaf for leaf in self.states if leaf not in caches)]
        self.destinations = [live_graph.view_array(tensor) for tensor in full_outputs]
        leaf_arrays = {
            leaf: live_graph.view_array(leaf)
            for leaf in live_graph.struct_by_tensor
            if leaf.is_leaf and leaf.role != "weight"
        }

        reads = {
            cache: [(node, operand_index) for node, operand_index in uses[cache] if node not in writes]
            for cache in caches
        }
        self.has_dynamic_rows = _is_read_only_by_attention([use for cache in caches for use in reads[cache]], uses)
        if self.has_dynamic_rows:
            _make_attention_rows_dynamic(use for cache in caches for use in reads[cache])
            row_counts: dict[Tensor, Dim] = dict.fromkeys(caches, N_ROWS)
        else:
            row_counts = {cache: _count_accessed_rows(cache, reads[cache]) for cache in caches}
        new_rows = {node: ggml.cast(_get_operand(node, 0), node.type) for node in writes}
        for node, cast in new_rows.items():
            node.src = (cast, node.src[1], node.owner)
            for matrix in (node, node.owner):
                _resize_tensor(matrix, node.ne[0], row_counts[node.owner])
        nodes = [new_node for node in self._nodes for new_node in (new_rows.get(node), node) if new_node]
        self.graph = Graph(nodes, [*new_rows.values(), *full_outputs])
        self.inputs = {leaf: leaf_arrays[leaf] for leaf in get_input_leaves(self.graph)}

    def compute_key(self) -> Hashable:
        """Return a key that is equal for graphs that can share a compiled model."""
        tensor_indices = {leaf: index for index, leaf in enumerate(self.inputs)}

        def describe_tensor(tensor: Tensor | None) -> Hashable:
            if tensor is None:
                return None
            owner = tensor.owner
            strides = (*(stride for size, stride in zip(tensor.ne, tensor.nb, strict=True) if size != 1),)
            tensor_id = self.weights.get(owner) or tensor_indices.setdefault(owner, len(tensor_indices))
            return tensor_id, tensor.type.id, tensor.ne, strides, tensor.view_offs

        computed = (node for node in self.graph.nodes if node.is_compute_op)
        nodes = [(node.op, node.op_params, *map(describe_tensor, (node, *node.src))) for node in computed]
        return *nodes, *map(describe_tensor, (*self.inputs, *self.graph.outputs))

    def _extract_initial_fills(self) -> list[Tensor]:
        """Remove and return the FILL nodes that clear a state before it is read.

        Only a sequence's first step has them. Running them on the host avoids compiling a model for that step.
        """
        fills = []
        read_tensors = set[Tensor]()
        for node in (node for node in self._nodes if node.is_compute_op):
            if node.op == "FILL" and node.owner.role == "state" and node.owner not in read_tensors:
                fills.append(node)
            else:
                read_tensors.update(source.owner for source in node.src if source)
        self._nodes = [node for node in self._nodes if node not in fills]
        return fills


def find_row_writes(nodes: list[Tensor]) -> dict[Tensor, None]:
    """Return the writes to the caches that are updated only in full rows, at indices that are a graph input."""
    writes = [node for node in nodes if node.has_effect and node.owner.role == "state"]

    def is_row_write(node: Tensor) -> bool:
        covers_cache = (node.ne, node.nb) == (node.owner.ne, node.owner.nb) and node.ne[2:] == (1, 1)
        return node.op == "SET_ROWS" and covers_cache and _get_operand(node, 1).role == "input"

    other_caches = {node.owner for node in writes if not is_row_write(node)}
    return dict.fromkeys(node for node in writes if node.owner not in other_caches)


def _remove_cache_casts(nodes: list[Tensor]) -> list[Tensor]:
    """Remove the casts of an f32 cache to f16, which only llama.cpp's attention kernels need."""
    uses = _collect_uses(nodes)
    removed_casts = set()
    last_write = {node.owner: node_index for node_index, node in enumerate(nodes) if node.is_compute_op}
    for node_index, cast in enumerate(nodes):
        if cast.op == "CPY" and len(cast.src) == 1 and (source := _get_operand(cast, 0)).owner.role == "state":
            is_attention_input = all(
                _is_key_or_value_operand(node, operand_index) and node.src[operand_index] is cast
                for node, operand_index in uses[cast]
            )
            if uses[cast] and is_attention_input and last_write.get(source.owner, 0) < node_index:
                removed_casts.add(cast)
                for node, _ in uses[cast]:
                    node.src = tuple(source if operand is cast else operand for operand in node.src)
    return [node for node in nodes if node not in removed_casts]


def _is_read_only_by_attention(reads: list[OperandUse], uses: dict[Tensor, list[OperandUse]]) -> bool:
    """Return whether every use in `reads` is a row-wise read by masked attention.

    The row count can then be dynamic: by the op's definition, it is one dimension of the keys, the values and the mask.
    """
    attention_nodes = {node for node, _ in reads}
    cache_reads = set(reads)

    def is_row_view(view: Tensor) -> bool:
        row_bytes = view.owner.nb[1]
        end_in_row = view.view_offs + view.nbytes - (view.ne[1] - 1) * row_bytes
        return view.nb[1] == row_bytes and to_int(end_in_row) <= to_int(row_bytes)

    def supports_dynamic_rows(node: Tensor) -> bool:
        mask = node.src[_MASK] if len(node.src) > _MASK else None
        has_caches = all(
            (node, operand_index) in cache_reads and is_row_view(_get_operand(node, operand_index))
            for operand_index in (_KEYS, _VALUES)
        )
        return bool(has_caches and mask and mask.role == "input" and not any(node.src[_ROW_LISTS:]))

    if not all(_is_key_or_value_operand(*use) for use in reads) or not all(map(supports_dynamic_rows, attention_nodes)):
        return False
    masks = {_get_operand(node, _MASK) for node in attention_nodes}
    return all(
        node in attention_nodes and operand_index == _MASK for mask in masks for node, operand_index in uses[mask]
    )


def _make_attention_rows_dynamic(reads: Iterable[OperandUse]) -> None:
    for node, operand_index in reads:
        view = _get_operand(node, operand_index)
        mask = _get_operand(node, _MASK)
        view.ne = (view.ne[0], N_ROWS, *view.ne[2:])
        _resize_tensor(mask, N_ROWS, *mask.ne[1:])


def _count_accessed_rows(cache: Tensor, reads: list[OperandUse]) -> Dim:
    end_offsets = [to_int(view.view_offs + view.nbytes) for view in (_get_operand(*use) for use in reads)]
    return -(-max(end_offsets) // to_int(cache.nb[1])) if end_offsets else cache.ne[1]


def _resize_tensor(tensor: Tensor, *ne: Dim) -> None:
    contiguous = ggml.new_tensor(tensor.type, ne)
    tensor.ne = contiguous.ne
    tensor.nb = contiguous.nb


def _collect_uses(nodes: list[Tensor]) -> dict[Tensor, list[OperandUse]]:
    """Return the uses of each tensor that owns memory, including uses through views."""
    uses = defaultdict(list)
    for node in (node for node in nodes if node.is_compute_op):
        for operand_index, source in enumerate(node.src):
            if source:
                uses[source.owner].append((node, operand_index))
    return uses


def _is_key_or_value_operand(node: Tensor, operand_index: int) -> bool:
    return node.op == "FLASH_ATTN_EXT" and operand_index in (_KEYS, _VALUES)


def _get_operand(node: Tensor, operand_index: int) -> Tensor:
    source = node.src[operand_index]
    assert source is not None
    return source
