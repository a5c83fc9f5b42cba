"""A recurrence over tokens as one Loop, and helpers for the translators of recurrent ops."""

from collections.abc import Callable, Sequence

import openvino as ov

from op_table.context import Op
from op_table.emit import concat, full, gather, scatter, squeeze, unsqueeze
from op_table.ggml.dims import Dim, to_int
from op_table.value import Value, constant, emit_scalar, parameter

# Takes a state, then operands of one or more tokens. Returns the outputs of those tokens, and the final state.
type Recurrence = Callable[..., tuple[Value, Value]]


def should_unroll_scan(op: Op, n_tokens: Dim) -> bool:
    """Return whether to unroll a scan of `n_tokens` instead of emitting a Loop.

    An NPU's compiler unrolls a Loop token by token, and the GPU plugin can compute incorrect states in one.
    """
    return not op.target.supports_loops and isinstance(n_tokens, int) and n_tokens > 1


def scan(
    step_function: Recurrence,
    state: Value,
    operands: Sequence[Value],
    invariants: Sequence[Value] = (),
    axis: int = 1,
    fusable: bool = False,
    unrolled: bool = False,
) -> tuple[Value, Value]:
    """Run `step_function(state, *token, *invariants)` for each token along `axis`; return the outputs and final state.

    Each token and its output keep `axis`, with size 1. The Loop body is a separate model, so `step_function` can use
    only its arguments and cannot read a symbol's value. `fusable` collects the outputs in the pattern that the plugins'
    fusions match; if it is not fused, that pattern copies all outputs for each token.
    """
    n_tokens = operands[0].shape[axis]
    if n_tokens == 1:
        return step_function(state, *operands, *invariants)
    if unrolled:
        parts = []
        for token_index in range(to_int(n_tokens)):
            part, state = step_function(state, *(x.slice(axis, token_index, 1) for x in operands), *invariants)
            parts.append(part)
        return concat(parts, axis), state

    index = parameter("", "i32", [])
    body_state = _create_body_parameter(state)
    position = unsqueeze(index, 0)
    outer_inputs = [*operands, *invariants]
    body_inputs = [_create_body_parameter(x) for x in outer_inputs]
    # The body gathers the token itself, because the GPU plugin computes a Loop's sliced inputs incorrectly.
    token_operands = [gather(x, position, axis) for x in body_inputs[: len(operands)]]
    output, next_state = step_function(body_state, *token_operands, *body_inputs[len(operands) :])
    shape = (*output.shape[:axis], n_tokens, *output.shape[axis + 1 :])
    carried = [(body_state, state, next_state)]
    if fusable:
        collected = parameter("", output.dtype, shape)
        output = scatter(collected, position, output, axis)
        carried.append((collected, full(shape, 0), output))

    # The fusions depend on the order of the inputs, the body's results and the outputs.
    results = [ov.op.Result(x.output) for x in (constant(True, "boolean"), next_state, output)]
    parameters = [x.output.get_node() for x in (index, *body_inputs, *(body_input for body_input, _, _ in carried))]
    loop = ov.op.loop(emit_scalar(n_tokens).output, constant(True, "boolean").output)
    loop.set_function(ov.Model(results, parameters))
    loop.set_special_body_ports([0, 0])
    for body_input, outer_input in zip(body_inputs, outer_inputs, strict=True):
        loop.set_invariant_input(body_input.output.get_node(), outer_input.output)
    for body_input, initial_value, next_value in carried:
        loop.set_merged_input(body_input.output.get_node(), initial_value.output, next_value.output)
    if fusable:
        outputs = loop.get_iter_value(output.output, -1)
    else:
        outputs = loop.get_concatenated_slices(output.output, 0, 1, 1, -1, axis)
    final_state = loop.get_iter_value(next_state.output, -1)
    loop.validate_and_infer_types()
    return Value(outputs, shape), Value(final_state, state.shape)


def scan_with_snapshots(recurrence: Recurrence, state: Value, operands: Sequence[Value], n_states: int) -> list[Value]:
    """Return all outputs of `recurrence`, then the last `n_states` states, newest first. Tokens lie along axis 1.

    A token of zeros must leave the state unchanged: `n_states - 1` such tokens are prepended, so that there are always
    enough states.
    """
    n_tokens = operands[0].shape[1]
    n_padding = n_states - 1
    if n_tokens == 0:
        return [state] * n_states
    if n_padding:
        operands = [concat([full((x.shape[0], n_padding, *x.shape[2:]), 0), x], 1) for x in operands]
    spans: list[tuple[Dim, Dim]] = [(0, n_tokens), *((n_tokens + i, 1) for i in range(n_padding))]
    outputs = []
    states = []
    for start, size in spans:
        output, state = recurrence(state, *(x.slice(1, start, size) for x in operands))
        outputs.append(output)
        states.append(state)
    return [concat(outputs, 1).slice(1, n_padding, n_tokens), *states[::-1]]


def to_row_vector(x: Value) -> Value:
    """Reshape one token, [sequences, 1, heads, size], to a row vector for each head."""
    return unsqueeze(squeeze(x, 1), -2)


def to_column_vector(x: Value) -> Value:
    return unsqueeze(squeeze(x, 1), -1)


def to_token_layout(x: Value) -> Value:
    """Invert `to_row_vector` or `to_column_vector`."""
    return unsqueeze(squeeze(x, -1 if x.shape[-1] == 1 else -2), 1)


def _create_body_parameter(x: Value) -> Value:
    return parameter("", x.dtype, x.shape)
