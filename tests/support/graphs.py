"""Helpers for tests that build graphs."""

from collections import Counter

import numpy as np
import pytest

import ov_frontend as ovf
from op_table import ggml
from op_table.ggml.blocks import decode_blocks
from op_table.ggml.types import get_type
from op_table.target import Target
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.device import Device
from ov_frontend.translate.converter import Converter


def create_leaf(values, name="", role="input", **options):
    return ggml.from_numpy(values, name, role=role, **options)


def create_random_array(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, "f4")


def create_quantized_weight(type_name, *ne, seed=0):
    """Return a weight of random bytes, sampling only blocks whose largest magnitude is between 1e-2 and 1e3."""
    type_ = get_type(type_name)
    rng = np.random.default_rng(seed)
    block_count = int(np.prod(ne)) // type_.block_size
    valid_blocks = []
    while sum(map(len, valid_blocks)) < block_count:
        blocks = rng.integers(0, 256, (4 * block_count + 64, type_.block_bytes), "u1")
        with np.errstate(all="ignore"):
            max_magnitude = abs(decode_blocks(type_, blocks[:, None])).max(1)
        valid_blocks.append(blocks[(max_magnitude > 1e-2) & (max_magnitude < 1e3)])
    return ggml.new_tensor(
        type_, ne, type_name, role="weight", data=np.concatenate(valid_blocks)[:block_count].reshape(-1)
    )


def evaluate_tensor(result, precision="exact"):
    """Return the values of `result` as a 4-D array."""
    return ovf.run(ovf.Graph.of(result), precision=precision)[0]


def convert_graph(graph, precision="exact"):
    return Converter(Target(precision)).convert_graph(graph)


def compile_for_cpu(graph, precision="exact"):
    """Return a compiled model, which takes a dict of 4-D arrays and an int32 for each free symbol."""
    return Compiler(Device("CPU", Target(precision))).compile_model(convert_graph(graph, precision), {})


def count_emitted_ops(model):
    """Return the count of each op type in `model`."""
    return Counter(op.get_type_name() for op in model.get_ops())


def count_executed_ops(compiled_model):
    """Return the count of each layer type in the plugin's runtime model."""
    return Counter(op.get_rt_info()["layerType"].astype(str) for op in compiled_model.get_runtime_model().get_ops())


def create_f32_leaf(values):
    return create_leaf(np.array(values, "f4"))


def create_i32_leaf(values):
    return create_leaf(np.array(values, "i4"))


def create_random_input(*ne, dtype="f4", seed=0):
    """Return an input leaf of normally distributed values. `ne` is in ggml's order, innermost dimension first."""
    return create_leaf(create_random_array(*ne[::-1], seed=seed).astype(dtype))


def compute_nmse(expected, actual):
    """Return the mean squared error, normalized by the mean square of `expected`."""
    expected = np.asarray(expected, "f8")
    actual = np.asarray(actual, "f8")
    assert expected.shape == actual.shape
    return ((expected - actual) ** 2).sum() / max((expected**2).sum(), 1e-30)


def assert_symbolic_length_matches_static(build, lengths, *outer_sizes):
    """Assert that `build(x)` gives the same result whether `x.ne[0]` is a symbol or each of `lengths`."""
    model = compile_for_cpu(ovf.Graph.of(build(ggml.new_tensor("f32", [ggml.symbol("n"), *outer_sizes], "x"))))
    for length in lengths:
        x = create_random_array(1, 1, *outer_sizes or [1], length)
        assert compute_nmse(evaluate_tensor(build(create_leaf(x))), model({"x": x})[0]) < 1e-7


def assert_parameter_raises_format_error(result, parameter_index, value):
    """Assert that `result` raises FormatError once `op_params[parameter_index]` is `value`."""
    result.op_params = (*result.op_params[:parameter_index], value, *result.op_params[parameter_index + 1 :])
    with pytest.raises(ovf.FormatError, match=result.op):
        evaluate_tensor(result)
