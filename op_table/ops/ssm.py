"""Mamba's convolution and selective scan."""

from functools import partial

from op_table import ggml
from op_table.context import Op
from op_table.emit import concat, exp, gather, reduce, repeat_interleave, softplus, unsqueeze
from op_table.ggml.dims import multiply_dims, to_int
from op_table.ops.chunked_scan import scan_in_chunks
from op_table.registry import translates
from op_table.scan import (
    scan,
    scan_with_snapshots,
    should_unroll_scan,
    to_column_vector,
    to_row_vector,
    to_token_layout,
)
from op_table.value import Value, is_arange


@translates("SSM_CONV")
def ssm_conv(op: Op) -> Value:
    """Convolve each channel along the tokens with a short kernel, as a sum of shifted rows."""
    # If the operand is a transposed view of rows of channels, the plugin eliminates both transposes.
    x, kernel = (operand.swapaxes() for operand in op.get_validated_inputs(ggml.ssm_conv, 2))
    first_term, *other_terms = (
        x.slice(2, i, op.shape[2]) * kernel.slice(2, i, 1) for i in range(to_int(kernel.shape[2]))
    )
    return sum(other_terms, first_term)


@translates("SSM_SCAN")
def ssm_scan(op: Op) -> list[Value]:
    """Compute Mamba's scan: S = exp(dt A) S + dt x Bᵀ, then y = S C. It is chunked if A is one scalar per head."""
    states, x, dt, a, b, c, ids = op.get_validated_inputs(ggml.ssm_scan, 7)
    ids = ids.reshape(-1)
    dt = softplus(dt[0, ..., None])
    state = states if ids.size == states.shape[0] == 1 or is_arange(ids, states.shape[0]) else gather(states, ids, 0)
    recurrence = partial(_emit_selective_scan, a[0, 0], should_unroll_scan(op, x.shape[1]))
    return scan_with_snapshots(recurrence, state, [x * dt, dt, b, c], op.params.n_states)


def _emit_selective_scan(
    a: Value, unrolled: bool, state: Value, x: Value, dt: Value, b: Value, c: Value
) -> tuple[Value, Value]:
    def process_token(state: Value, x: Value, dt: Value, b: Value, c: Value, a: Value) -> tuple[Value, Value]:
        state = state * exp(to_row_vector(dt) * unsqueeze(a, 1)) + to_column_vector(x) * to_row_vector(b)
        return to_token_layout(reduce("Sum", state * to_row_vector(c))), state

    # Only the paged-attention transformation fuses a token loop into SelectiveSSM, and it fails on state slots.
    if a.shape[1] == 1 and x.shape[1] != 1:
        return scan_in_chunks(state, x, dt * a, b, c, unrolled=unrolled)
    b, c = (groups if groups.shape[2] == 1 else repeat_interleave(groups, 2, x.shape[2]) for groups in (b, c))
    if not unrolled or x.shape[1] == 1:
        return scan(process_token, state, [x, dt, b, c], invariants=[a])
    update = x[..., None] * b[..., None, :]
    states = _compute_all_states(state, exp(dt * a)[..., None, :].broadcast_to(*update.shape), update)
    return reduce("Sum", states * c[..., None, :])[..., 0], states[:, -1]


def _compute_all_states(initial_state: Value, decay: Value, update: Value) -> Value:
    """Compute S = decay S + update for all tokens with a parallel prefix scan, whose span doubles at each level."""
    shape = update.shape
    initial_state, decay, update = (
        x.reshape(shape[0], -1, multiply_dims(shape[2:4]), shape[4]) for x in (initial_state, decay, update)
    )
    update = concat([update[:, :1] + decay[:, :1] * initial_state, update[:, 1:]], 1)
    for level in range((to_int(shape[1]) - 1).bit_length()):
        span = 1 << level
        update = concat([update[:, :span], update[:, span:] + decay[:, span:] * update[:, :-span]], 1)
        decay = concat([decay[:, :span], decay[:, span:] * decay[:, :-span]], 1)
    return update.reshape(*shape)
