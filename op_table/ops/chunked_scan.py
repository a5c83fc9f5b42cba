"""Chunked scans for recurrences whose state decays by one scalar per head.

Within a chunk, such a scan is attention with a decay mask, so the recurrence runs only between chunks.
"""

from op_table.emit import exp, matmul, maximum, multiply, reduce, squeeze, unsqueeze, where
from op_table.ggml.dims import minimum
from op_table.ops.solve import invert_lower_triangle
from op_table.scan import scan
from op_table.value import Value, arange, emit_vector, node

_CHUNK_SIZE = 64
_MIN_LOG_DECAY = -200  # its exponential is 0 in f32, and its sum over a chunk does not overflow f16


def scan_in_chunks(
    state: Value, x: Value, log_decay: Value, b: Value, c: Value, beta: Value | None = None, *, unrolled: bool
) -> tuple[Value, Value]:
    """Compute S = exp(log_decay) S + x bᵀ and y = S c. With `beta`, use the delta rule: x becomes β (x - S b)."""
    n_seqs, n_tokens, _, width = x.shape
    _, _, n_groups, d_state = b.shape
    chunk_size = minimum(n_tokens, _CHUNK_SIZE)
    n_chunks = (n_tokens + _CHUNK_SIZE - 1) // _CHUNK_SIZE

    def split_chunks(x: Value) -> Value:
        """Reshape `x` to [sequences * groups, heads per group, chunks, tokens per chunk, size]."""
        heads_per_group = x.shape[2] // n_groups
        size = x.shape[3]
        if (padding := n_chunks * chunk_size - n_tokens) != 0:
            padded_shape = (n_seqs, n_chunks * chunk_size, *x.shape[2:])
            pads_end = emit_vector([0, padding, 0, 0])
            x = node("Pad", x, emit_vector([0] * 4), pads_end, shape=padded_shape, pad_mode="constant")
        # The GPU plugin can transpose the middle axes incorrectly if the last axis has size 1.
        head_major = x.reshape(n_seqs, 1, *x.shape[1:3]).swapaxes() if size == 1 else x.swapaxes(1, 2)
        return head_major.reshape(n_seqs * n_groups, heads_per_group, n_chunks, chunk_size, size)

    indices = arange(chunk_size)
    masks = [where(mask, 1, 0) for mask in (indices[:, None] >= indices, indices[:, None] > indices)]
    log_decay = maximum(log_decay, _MIN_LOG_DECAY) if unrolled else log_decay
    operands = [split_chunks(operand) for operand in (x, log_decay, b, c, beta) if operand]
    grouped_state = state.reshape(n_seqs * n_groups, -1, width, d_state)
    y, final_state = scan(_process_chunk, grouped_state, operands, masks, axis=2, unrolled=unrolled)
    y = y.reshape(n_seqs, x.shape[2], n_chunks * chunk_size, width).swapaxes(1, 2)
    return y[:, :n_tokens], final_state.reshape(*state.shape)


def _process_chunk(state: Value, *operands: Value) -> tuple[Value, Value]:
    *chunk, causal_mask, strict_causal_mask = operands
    x, log_decay, b, c, *betas = (squeeze(operand, 2) for operand in chunk)
    # Sum each span separately: a difference of cumulative sums would lose a small decay that follows a large one.
    decay = exp(matmul(causal_mask, log_decay * strict_causal_mask))
    decay_from_start = exp(matmul(causal_mask, log_decay))
    decay_to_end = exp(matmul(strict_causal_mask, log_decay, transpose_a=True))

    def read_state(keys: Value) -> Value:
        return multiply(matmul(keys, state, transpose_b=True), decay_from_start)

    for beta in betas:  # a token's update depends on the updates of all earlier tokens
        key_similarities = matmul(b, b, transpose_b=True) * strict_causal_mask
        system_matrix = multiply(decay * key_similarities, beta) + (causal_mask - strict_causal_mask)
        x = matmul(invert_lower_triangle(system_matrix), multiply(x - read_state(b), beta))
    y = matmul(decay * (matmul(c, b, transpose_b=True) * causal_mask), x) + read_state(c)
    state_update = matmul(multiply(x, decay_to_end), b, transpose_a=True)
    return unsqueeze(y, 2), multiply(state, exp(reduce("Sum", log_decay, -2))) + state_update
