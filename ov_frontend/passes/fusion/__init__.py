"""Replaces each run of quantized matmuls and row-wise nodes by one node, which the JIT-compiled kernels compute.

A call from OpenVINO to a kernel costs as much as a small matmul. Fused, a dense layer makes one call: from the output
of its attention to the queries, keys and values of the next layer.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from op_table import ggml
from op_table.ggml.dims import Dim
from op_table.ggml.graph import Graph
from op_table.ggml.tensor import Tensor
from op_table.kernels.program import ATTENTION, MATMUL, SCANS
from ov_frontend.passes.fusion.assembly import assemble_fused_node
from ov_frontend.passes.fusion.lowering import LoweredNode, lower_node
from ov_frontend.passes.fusion.rope_tables import RopeTables


@dataclass
class _Region:
    """The nodes to fuse, and the other nodes that must wait for them."""

    token_count: Dim = 0
    members: dict[Tensor, LoweredNode] = field(default_factory=dict)
    nodes: list[Tensor] = field(default_factory=list)  # both kinds, in order
    deferred_owners: set[Tensor] = field(default_factory=set)  # the memory that the other nodes compute or use

    def accepts_member(self, node: Tensor, lowered: LoweredNode) -> bool:
        return lowered.token_count == self.token_count and self.deferred_owners.isdisjoint(_list_owners(node))

    def must_precede(self, node: Tensor) -> bool:
        return any(owner in self.members or owner in self.deferred_owners for owner in _list_owners(node))

    def defer_node(self, node: Tensor, written_owners: set[Tensor]) -> None:
        self.nodes.append(node)
        if node.is_compute_op:  # the accesses to memory that is overwritten keep their order
            self.deferred_owners |= {node.owner, *written_owners.intersection(_list_owners(node))}


def fuse_kernel_regions(graph: Graph, has_kernel: Callable[[Tensor], object]) -> Graph:
    """`has_kernel` tells whether a node is a matmul with a kernel."""
    graph = graph.copy()
    read_counts = _count_reads(graph.nodes) + Counter(output.owner for output in graph.outputs)
    written_owners = {node.owner for node in graph.nodes if node.is_compute_op and node.view_src}
    nodes: list[Tensor] = []
    region = _Region()
    rope_tables = RopeTables()
    for node in graph.nodes:
        if written_owners.isdisjoint(_list_owners(node)) and (lowered := lower_node(node, has_kernel, rope_tables)):
            if not region.accepts_member(node, lowered):
                nodes += _replace_members(region, read_counts, rope_tables)
                region = _Region(lowered.token_count)
            region.members[node] = lowered
            region.nodes.append(node)
        elif region.must_precede(node):
            region.defer_node(node, written_owners)
        else:
            nodes.append(node)
    nodes += _replace_members(region, read_counts, rope_tables)
    return Graph(_remove_unused_views(nodes, graph), graph.outputs)


def _replace_members(region: _Region, read_counts: Counter[Tensor], rope_tables: RopeTables) -> Iterator[Tensor]:
    """Yield the fused node, a copy of each of its results that another node reads, and the deferred nodes."""
    members = dict(region.members)
    if not any(step.function in (MATMUL, ATTENTION, *SCANS) for lowered in members.values() for step in lowered.steps):
        yield from region.nodes
        return
    inner_read_counts = _count_reads(members)
    for node in reversed(region.members):
        # The plugin splits a result in place, while each output of the operation costs time.
        if node.op == "CONT" and not inner_read_counts[node]:
            del members[node]
            inner_read_counts -= _count_reads([node])
    outputs = [node for node in members if read_counts[node] > inner_read_counts[node]]
    fused = assemble_fused_node(members, outputs, region.token_count)
    yield from rope_tables.take_pending_nodes(fused.src)
    yield fused
    offset: Dim = 0
    for node in outputs:
        yield (view := ggml.view_1d(fused, node.size, offset))
        offset += node.nbytes
        node.op = "CONT"
        node.src = (view,)
        yield node
    yield from (node for node in region.nodes if node not in members)


def _remove_unused_views(nodes: list[Tensor], graph: Graph) -> list[Tensor]:
    used: set[Tensor | None] = {*graph.outputs}
    for node in reversed(nodes):
        if node.is_compute_op or node in used:
            used.update((node, *node.src))
    return [node for node in nodes if node in used]


def _count_reads(nodes: Iterable[Tensor]) -> Counter[Tensor]:
    return Counter(source.owner for node in nodes if node.is_compute_op for source in node.src if source)


def _list_owners(node: Tensor) -> list[Tensor]:
    return [tensor.owner for tensor in (node, *node.src) if tensor]
