"""The cheap f32 operations between matmuls. In a program, each saves a return to OpenVINO."""

import math
from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir

from op_table.kernels.codegen import F32, I64, POINTER, FunctionBuilder, IRValue
from op_table.kernels.floats import Floats, Lanes, broadcast_float, emit_row_loop, emit_row_sum

SCALAR_SUFFIX = "_SCALAR"  # in the name of a function whose second input has one element for each row


def _sigmoid(x: Floats) -> Floats:
    return 1 / ((-x).exp() + 1)


def _silu(x: Floats) -> Floats:
    return x / ((-x).exp() + 1)


def _gelu(x: Floats) -> Floats:
    """The tanh approximation, using `(1 + tanh(y)) / 2 == sigmoid(2 y)`."""
    return x * _sigmoid(x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))


def _gelu_erf(x: Floats) -> Floats:
    """Return `max(x, 0) - |x| erfc(|x| / sqrt(2)) / 2`, which has no cancellation for negative `x`."""
    magnitude = x.clamp_below(-x)
    return x.clamp_below(0) - magnitude * (magnitude * math.sqrt(0.5)).erfc() * 0.5


def _swiglu_oai(gate: Floats, up: Floats, alpha: Floats, limit: Floats) -> Floats:
    gate = gate.clamp_above(limit)
    return gate * _sigmoid(gate * alpha) * (up.clamp_above(limit).clamp_below(-limit) + 1)


def _emit_mean(builder: FunctionBuilder, length: IRValue, emit_terms: Callable[[Lanes], Floats]) -> Floats:
    return emit_row_sum(builder, length, emit_terms) / broadcast_float(builder, builder.sitofp(length, F32))


def _emit_mean_square(builder: FunctionBuilder, row: IRValue, length: IRValue) -> list[Floats]:
    return [_emit_mean(builder, length, lambda lanes: (x := lanes.load_floats(row)) * x)]


def _emit_mean_and_variance(builder: FunctionBuilder, row: IRValue, length: IRValue) -> list[Floats]:
    """In two passes, since the mean square minus the squared mean cancels when the mean is large."""
    mean = _emit_mean(builder, length, lambda lanes: lanes.load_floats(row))
    return [mean, _emit_mean(builder, length, lambda lanes: (x := lanes.load_floats(row) - mean) * x)]


def _normalize(x: Floats, mean_square: Floats, eps: Floats) -> Floats:
    return x * (1 / (mean_square + eps).sqrt())


class RowFunction(NamedTuple):
    input_count: int
    emit_values: Callable[..., Floats]  # of the inputs' elements, and then of the parameters
    parameter_names: tuple[str, ...] = ()  # in ggml's `op_params`
    # Reduces the first input's row. `emit_values` takes the results between the inputs and the parameters.
    emit_statistics: Callable[[FunctionBuilder, IRValue, IRValue], list[Floats]] | None = None
    accumulates: bool = False  # then its result is added to the output


ROW_FUNCTIONS = {  # by ggml op, except for the last two
    "CONT": RowFunction(1, lambda x: x),
    "ADD": RowFunction(2, lambda a, b: a + b),
    "MUL": RowFunction(2, lambda a, b: a * b),
    "DIV": RowFunction(2, lambda a, b: a / b),
    "CLAMP": RowFunction(1, lambda x, low, high: x.clamp_below(low).clamp_above(high), ("min", "max")),
    "SCALE": RowFunction(1, lambda x, scale, bias: x * scale + bias, ("scale", "bias")),
    "SQR": RowFunction(1, lambda x: x * x),
    "RELU": RowFunction(1, lambda x: x.clamp_below(0)),
    "SIGMOID": RowFunction(1, _sigmoid),
    "SILU": RowFunction(1, _silu),
    "GELU": RowFunction(1, _gelu),
    "GELU_ERF": RowFunction(1, _gelu_erf),
    "SOFTPLUS": RowFunction(1, Floats.softplus),
    "SWIGLU": RowFunction(2, lambda gate, up: _silu(gate) * up),
    "GEGLU": RowFunction(2, lambda gate, up: _gelu(gate) * up),
    "GEGLU_ERF": RowFunction(2, lambda gate, up: _gelu_erf(gate) * up),
    "SWIGLU_OAI": RowFunction(2, _swiglu_oai, ("alpha", "limit")),
    "RMS_NORM": RowFunction(1, _normalize, ("eps",), _emit_mean_square),
    "NORM": RowFunction(1, lambda x, mean, *others: _normalize(x - mean, *others), ("eps",), _emit_mean_and_variance),
    "MUL_ADD": RowFunction(2, lambda a, b: a * b, accumulates=True),
    "MUL_SUB": RowFunction(2, lambda a, b: -a * b, accumulates=True),
}


def build_row_function(module: ir.Module, name: str) -> None:
    """Build `name(output, a, b, length, parameters)`, which computes one row."""
    function = ROW_FUNCTIONS[name.removesuffix(SCALAR_SUFFIX)]
    builder = FunctionBuilder(module, name, POINTER, POINTER, POINTER, I64, POINTER)
    output, a, b, length, parameters = builder.function.args
    rows = [a, b][: function.input_count]

    def load_scalar(address: IRValue, index: int = 0) -> Floats:
        return broadcast_float(builder, builder.load_value(F32, address, 4 * index))

    scalars = [load_scalar(rows.pop())] if name.endswith(SCALAR_SUFFIX) else []
    if function.emit_statistics:
        scalars += function.emit_statistics(builder, a, length)
    scalars += [load_scalar(parameters, index) for index in range(len(function.parameter_names))]

    def write_values(lanes: Lanes) -> None:
        values = function.emit_values(*map(lanes.load_floats, rows), *scalars)
        lanes.store_floats(output, values + lanes.load_floats(output) if function.accumulates else values)

    emit_row_loop(builder, length, write_values)
    builder.ret_void()
