"""Replaces each recurrent op and its state's write by one node, which only the JIT-compiled kernels can compute.

The state is then no longer part of the graph: the node has its index among the original graph's states.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from op_table import ggml
from op_table.ggml.blocks import decode_blocks
from op_table.ggml.dims import Dim, to_int
from op_table.ggml.graph import Graph
from op_table.ggml.params import declare, encode_params
from op_table.ggml.tensor import Bytes, Tensor
from op_table.kernels.codegen import find_largest_divisor
from op_table.kernels.floats import LANE_COUNT
from op_table.kernels.program import CONVOLUTION, DELTA_RULE, SCANS, SELECTIVE_SCAN, ScanShape

_MAX_CONVOLUTION_VECTORS = 32  # in one thread's share of the channels

declare(" ".join(SCANS), " ".join(("state_index", *ScanShape._fields)))

type _Readers = dict[Tensor, list[Tensor]]


class _Match(NamedTuple):
    function: str
    shape: ScanShape
    operands: list[Tensor]  # the first has the shape of the output
    state: Tensor
    new_state: Tensor  # the tensor whose memory ends in the new state


def replace_scans(graph: Graph, sequence_indices_name: str) -> Graph:
    """Every sequence has the same number of tokens. The input `sequence_indices_name` holds 0, 1, 2 and so on."""
    graph = graph.copy()
    readers: _Readers = defaultdict(list)
    for node in graph.nodes:
        for source in filter(None, node.src if node.is_compute_op else ()):
            readers[source.owner].append(node)
    matchers: dict[str, Callable[..., _Match | None]] = {
        "SSM_CONV": _match_convolution,
        "SSM_SCAN": partial(_match_selective_scan, sequence_indices_name),
        "GATED_DELTA_NET": _match_delta_rule,
    }
    states = [tensor for tensor in graph.outputs if tensor.cache == "slots"]
    replacements: dict[Tensor, list[Tensor]] = {}
    for node in graph.nodes:
        match = matchers[node.op](node, *node.src) if node.op in matchers else None
        if match and (write := _find_state_write(node, match, readers)):
            operands = [x if x.role == "weight" else ggml.cont(x) for x in match.operands]
            replacements |= {write: [], match.new_state: []}
            replacements[node] = [*(x for x in operands if not x.is_leaf), node]
            node.op = match.function
            node.op_params = encode_params(
                match.function, match.shape._asdict() | {"state_index": states.index(match.state.owner)}
            )
            node.ne = operands[0].ne
            node.nb = operands[0].nb
            node.src = tuple(operands)
    removed_states = {node.owner for node in replacements if node.op == "CPY"}
    nodes = [tensor for node in graph.nodes for tensor in replacements.get(node, [node])]
    return Graph(nodes, [tensor for tensor in graph.outputs if tensor not in removed_states])


def _match_convolution(node: Tensor, transposed: Tensor, kernel: Tensor) -> _Match | None:
    rows = transposed.owner
    channel_count = to_int(node.ne[0])
    if (transposed.op, transposed.src[0], rows.op) != ("TRANSPOSE", rows, "CONCAT") or rows.params.dim != 1:
        return None
    state, x = filter(None, rows.src)
    if channel_count % LANE_COUNT or kernel.role != "weight" or x.ne != node.ne:
        return None
    head_size = LANE_COUNT * find_largest_divisor(channel_count // LANE_COUNT, _MAX_CONVOLUTION_VECTORS)
    weights = ggml.new_tensor("f32", kernel.ne[1::-1], role="weight", data=partial(_transpose_weight, kernel))
    return _Match(
        CONVOLUTION, ScanShape(channel_count // head_size, head_size, to_int(state.ne[1])), [x, weights], state, rows
    )


def _match_selective_scan(
    sequence_indices_name: str,
    node: Tensor,
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    ids: Tensor,
) -> _Match | None:
    shape = ScanShape(*map(to_int, (x.ne[1], x.ne[0], *b.ne[:2], a.ne[0])))
    is_supported = ids.name == sequence_indices_name and a.role == "weight" and shape.state_size % LANE_COUNT == 0
    return (
        _Match(SELECTIVE_SCAN, shape, [x, dt, a, b, c], state, node)
        if is_supported and node.params.n_states == 1
        else None
    )


def _match_delta_rule(
    node: Tensor, q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor, state: Tensor
) -> _Match | None:
    shape = ScanShape(*map(to_int, (v.ne[1], v.ne[0], *k.ne[:2])))
    is_supported = q.ne == k.ne and q.ne[3] == v.ne[3] and gate.ne[0] == 1 and shape.state_size % LANE_COUNT == 0
    return (
        _Match(DELTA_RULE, shape, [v, q, k, gate, beta], state, node)
        if is_supported and node.params.n_states == 1
        else None
    )


def _find_state_write(node: Tensor, match: _Match, readers: _Readers) -> Tensor | None:
    """Return the CPY of the new state to the state, unless another node uses either of them."""
    state = match.state
    output_size = match.operands[0].size
    write = readers[state.owner][-1]
    if state.owner.cache != "slots" or readers[state.owner] != [match.new_state, write] or write.op != "CPY":
        return None
    source = write.src[0]
    if not source or source.owner is not match.new_state or write.elements != state.elements:
        return None
    start: Dim = output_size if match.new_state is node else output_size // match.new_state.ne[2]
    other_reads = [
        x
        for reader in readers[source.owner]
        if reader not in (write, node)
        for x in reader.src
        if x and x.owner is source.owner
    ]
    reads_only_outputs = all(match.new_state is node and x.elements.end == output_size for x in other_reads)
    return write if source.elements.offset == start and reads_only_outputs else None


def _transpose_weight(weight: Tensor) -> Bytes:
    return decode_blocks(weight.type, weight.read_blocks())[0, 0].T.astype("f4").ravel().view("u1")
