"""Linear attention, whose state is one matrix per head. Operands are [sequences, tokens, heads, head size]."""

from functools import partial

from op_table import ggml
from op_table.context import Op
from op_table.emit import exp, matmul, reduce, repeat_interleave, squeeze, tile_to, unsqueeze
from op_table.ggml.dims import to_int
from op_table.ops.chunked_scan import scan_in_chunks
from op_table.registry import translates
from op_table.scan import (
    Recurrence,
    scan,
    scan_with_snapshots,
    should_unroll_scan,
    to_column_vector,
    to_row_vector,
    to_token_layout,
)
from op_table.value import Value, constant, node


@translates("GATED_DELTA_NET")
def gated_delta_net(op: Op) -> list[Value]:
    """Compute the delta rule: S *= exp(g), S += β (v - S k) kᵀ, y = S q / √d. Plugins fuse it if g is per head."""
    *operands, state = op.get_validated_inputs(ggml.gated_delta_net, 6)
    return scan_with_snapshots(partial(_emit_delta_rule, op), state, operands, op.params.n_states)


@translates("RWKV_WKV6")
def rwkv_wkv6(op: Op) -> list[Value]:
    """Compute the RWKV 6 recurrence: y = r (S + u k vᵀ), then S = w S + k vᵀ."""

    def process_token(state: Value, r: Value, decay: Value, k: Value, v: Value) -> tuple[Value, Value]:
        y = to_token_layout(matmul(to_row_vector(r), state))
        return y, state * to_column_vector(decay) + to_column_vector(k) * to_row_vector(v)

    k, v, r, bonus, decay, state = op.get_validated_inputs(ggml.rwkv_wkv6, 6)
    y, state = _scan_sequences(process_token, state, r, decay, k, v)
    return [y.reshape(*v.shape) + reduce("Sum", r * bonus.reshape(*k.shape[2:]) * k) * v, state]


@translates("RWKV_WKV7")
def rwkv_wkv7(op: Op) -> list[Value]:
    """Compute the RWKV 7 recurrence: S = S w + S a bᵀ + v kᵀ, then y = S r."""

    def process_token(
        state: Value, r: Value, decay: Value, k: Value, v: Value, a: Value, b: Value
    ) -> tuple[Value, Value]:
        state = (
            state * to_row_vector(decay)
            + _multiply_state(state, a) * to_row_vector(b)
            + to_column_vector(v) * to_row_vector(k)
        )
        return to_token_layout(_multiply_state(state, r)), state

    *operands, state = op.get_validated_inputs(ggml.rwkv_wkv7, 7)
    return _scan_sequences(process_token, state, *operands)


@translates("GATED_LINEAR_ATTN")
def gated_linear_attn(op: Op) -> list[Value]:
    """Compute linear attention with a per-channel decay: S = g S + k vᵀ, then y = scale q S."""

    def process_token(state: Value, q: Value, decay: Value, k: Value, v: Value) -> tuple[Value, Value]:
        state = state * to_column_vector(decay) + to_column_vector(k) * to_row_vector(v)
        return to_token_layout(matmul(to_row_vector(q), state)), state

    k, v, q, decay, state = op.get_validated_inputs(ggml.gated_linear_attn, 5)
    return _scan_sequences(process_token, state, q * op.params.scale, decay, k, v)


def _emit_delta_rule(
    op: Op, state: Value, q: Value, k: Value, v: Value, gate: Value, beta: Value
) -> tuple[Value, Value]:
    def process_token(state: Value, q: Value, k: Value, v: Value, decay: Value, beta: Value) -> tuple[Value, Value]:
        state = state * to_row_vector(decay)
        state = state + (to_column_vector(v) - _multiply_state(state, k)) * to_row_vector(beta) * to_row_vector(k)
        return to_token_layout(_multiply_state(state, q)), state

    q, k = (tile_to(repeat_interleave(x, 0, v.shape[0]), v.shape) for x in (q, k))
    if gate.shape[-1] == 1 and should_unroll_scan(op, v.shape[1]):
        return scan_in_chunks(state, v, gate, k, q * to_int(q.shape[-1]) ** -0.5, beta, unrolled=True)
    # If q, k and v are all rearrangements of one node, the fusion drops the rearrangement.
    if gate.shape[-1] == 1 and gate.shape[1] != 1 and len({_find_source_node_id(x) for x in (q, k, v)}) > 1:
        return _emit_fusable_delta_rule(state, q, k, v, gate, beta)
    return scan(process_token, state, [q * to_int(q.shape[-1]) ** -0.5, k, v, exp(gate), beta])


def _emit_fusable_delta_rule(
    state: Value, q: Value, k: Value, v: Value, gate: Value, beta: Value
) -> tuple[Value, Value]:
    """Emit the exact pattern that the GatedDeltaNet fusion matches: heads before tokens, and a transposed state."""

    def sum_over_keys(x: Value, keep_dims: bool) -> Value:
        return node(
            "ReduceSum", x, constant(-2), shape=(*x.shape[:2], *[1] * keep_dims, x.shape[3]), keep_dims=keep_dims
        )

    def process_token(state: Value, q: Value, k: Value, v: Value, gate: Value, beta: Value) -> tuple[Value, Value]:
        q, k = (unsqueeze(squeeze(x, 2), -1) for x in (q, k))
        state = state * unsqueeze(exp(gate), -1)
        state = state + k * unsqueeze((squeeze(v, 2) - sum_over_keys(state * k, False)) * beta, -2)
        return sum_over_keys(state * q, True), state

    q, k, v, gate, beta = (x.swapaxes(1, 2) for x in (q, k, v, gate[..., 0], beta[..., 0]))
    sizes = node("ShapeOf", q, output_type="i64")
    width = node("Gather", sizes, constant(3), constant(0), batch_dims=0).astype("f32")
    y, state = scan(process_token, state.swapaxes(), [q / width**0.5, k, v, gate, beta], axis=2, fusable=True)
    return y.swapaxes(1, 2), state.swapaxes()


def _find_source_node_id(x: Value) -> int:
    source = x.output.get_node()
    while source.get_type_name() in ("Broadcast", "Gather", "Reshape", "Squeeze", "Transpose", "Unsqueeze"):
        source = source.input_value(0).get_node()
    return source.get_instance_id()


def _scan_sequences(step_function: Recurrence, state: Value, *operands: Value) -> list[Value]:
    """Scan `operands` that hold the tokens of all sequences along one axis."""
    n_seqs = state.shape[2]
    n_tokens, n_heads, width = operands[0].shape[1:]
    if n_tokens == 0:
        return [operands[0], state]
    tokens = [x.reshape(n_seqs, -1, n_heads, width) for x in operands]
    return list(scan(step_function, state.reshape(n_seqs, n_heads, width, width), tokens))


def _multiply_state(state: Value, x: Value) -> Value:
    return matmul(state, to_column_vector(x))
