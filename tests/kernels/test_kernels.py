"""Each weight type and instruction set, against dequantized weights."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from llvmlite import ir

from op_table.ggml.blocks import decode_blocks
from op_table.ggml.types import get_type
from op_table.kernels.executable import Executable
from op_table.kernels.instruction_sets import INSTRUCTION_SETS
from op_table.kernels.loop_nest import build_matmul_stage
from op_table.kernels.machine_code import get_host_features, optimize_module
from op_table.kernels.matrix import Kernel, KernelMatrix, MatrixShape, pack_matrix
from op_table.kernels.program import describe_matmul
from op_table.kernels.selection import create_exact_activations, create_random_blocks
from op_table.kernels.weight_formats import SUPPORTED_TYPES, WeightFormat

pytestmark = pytest.mark.skipif(not get_host_features(), reason="needs an x86-64 CPU")

ISAS = {isa.name: isa for isa in INSTRUCTION_SETS}


@cache
def compile_kernel(type_name, isa_name, is_portable=False):
    """Use the instruction set's intrinsics if this CPU has them, and otherwise their portable definitions."""
    isa = ISAS[isa_name]
    is_portable = is_portable or not get_host_features().issuperset(isa.features)
    return Kernel(WeightFormat(get_type(type_name), replace(isa, is_portable=is_portable)))


def create_matrix(kernel, blocks):
    """Return the kernel's matrix and its dequantized values."""
    weights = decode_blocks(kernel.format.type, blocks).astype("f8")
    return KernelMatrix(kernel, MatrixShape(*weights.shape), pack_matrix(kernel.format, blocks)), weights


def create_random_matrix(kernel, shape, random):
    return create_matrix(kernel, create_random_blocks(kernel.format.type, MatrixShape(*shape), random))


def run_matmul(matrix, *arrays):
    """`arrays` are the inputs, any expert ids, and the outputs."""
    counts = (arrays[1].shape[1], arrays[0].shape[1]) if len(arrays) == 3 else ()
    Executable(describe_matmul(*matrix.shape[1:], *counts), [matrix]).run_tokens(arrays)


def multiply_rows(matrix, inputs):
    """Also check that nothing is written after the last output."""
    memory = np.full(len(inputs) * matrix.shape.row_count + 64, 7, "f4")
    run_matmul(matrix, inputs, memory[:-64])
    assert (memory[-64:] == 7).all()
    return memory[:-64].reshape(len(inputs), -1)


def assert_matches_dequantized(matrix, weights, inputs):
    error = abs(multiply_rows(matrix, inputs) - inputs @ weights[0].T)
    assert (error <= 1e-5 * (abs(inputs) @ abs(weights[0]).T)).all()


@pytest.mark.parametrize("isa_name", ISAS)
@pytest.mark.parametrize("type_name", sorted(SUPPORTED_TYPES))
def test_random_shapes_match_dequantized_weights(type_name, isa_name):
    kernel = compile_kernel(type_name, isa_name)
    random = np.random.default_rng(list(kernel.format.name.encode()))
    for token_count in (*range(1, 8), 49, 130):
        column_count = int(random.integers(1, 5)) * kernel.format.type.block_size
        matrix, weights = create_random_matrix(kernel, (1, int(random.integers(1, 100)), column_count), random)
        assert_matches_dequantized(matrix, weights, create_exact_activations(token_count, column_count, random))


@pytest.mark.parametrize("isa_name", ISAS)
@pytest.mark.parametrize("type_name", sorted(SUPPORTED_TYPES))
def test_extreme_codes_do_not_overflow_the_integer_sums(type_name, isa_name):
    kernel = compile_kernel(type_name, isa_name)
    type_ = kernel.format.type
    blocks = np.repeat(np.arange(256, dtype="u1"), type_.block_bytes).reshape(1, 256, 1, -1)
    scale_offsets = {"q2_K": [80, 82], "q3_K": [108], "q6_K": [208], "mxfp4": []}.get(type_name, [0])
    for offset in [0, 2] if type_name in ("q4_1", "q5_1", "q4_K", "q5_K") else scale_offsets:
        blocks[..., offset : offset + 2] = np.array([1], "f2").view("u1")
    if type_name == "mxfp4":
        blocks[..., 0] = 127
    matrix, weights = create_matrix(kernel, blocks)
    assert_matches_dequantized(matrix, weights, np.outer([127, -127], np.ones(type_.block_size)).astype("f4"))


@pytest.mark.parametrize("type_name", ["q4_0", "iq4_nl"])
def test_portable_definitions_equal_the_intrinsics(type_name, host_isa):
    inputs = np.random.default_rng(0).standard_normal((5, 64), "f4")
    actual, expected = (
        multiply_rows(create_random_matrix(kernel, (1, 20, 64), np.random.default_rng(1))[0], inputs)
        for kernel in (compile_kernel(type_name, host_isa.name, is_portable) for is_portable in (True, False))
    )
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("isa_name", "cpu_name", "instruction"),
    [
        ("avx2", "haswell", "vpmaddubsw"),
        ("avx_vnni", "alderlake", "{vex}\tvpdpbusd"),
        ("avx512_vnni", "icelake-client", "vpdpbusd"),
    ],
)
def test_intrinsics_compile_for_their_cpus(isa_name, cpu_name, instruction):
    build_matmul_stage(module := ir.Module(), WeightFormat(get_type("mxfp4"), ISAS[isa_name]))
    optimized, machine = optimize_module(module, cpu_name)
    assembly = machine.emit_assembly(optimized)
    assert instruction in assembly and "vpshufb" in assembly
    assert ("%zmm" in assembly) == (isa_name == "avx512_vnni")


@pytest.fixture
def matrix_and_weights():
    return create_random_matrix(compile_kernel("q4_0", "avx2"), (1, 40, 256), np.random.default_rng(0))


def test_activations_have_the_error_of_eight_bits(matrix_and_weights):
    matrix, weights = matrix_and_weights
    inputs = np.random.default_rng(0).standard_normal((200, 256), "f4") * np.logspace(-20, 20, 200, dtype="f4")[:, None]
    expected = inputs @ weights[0].T
    errors = np.linalg.norm(multiply_rows(matrix, inputs) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < 0.015


def test_zero_and_non_finite_activations_affect_only_their_token(matrix_and_weights):
    inputs = np.ones((5, 256), "f4")
    inputs[1] = 0
    inputs[2] = 1e-42
    inputs[3, 40] = np.nan
    inputs[4, 200] = -np.inf
    outputs = multiply_rows(matrix_and_weights[0], inputs)
    assert outputs[0].all() and np.isfinite(outputs[0]).all()
    assert not outputs[1:3].any()
    assert not np.isfinite(outputs[3:]).any()


def test_threads_share_a_matrix(matrix_and_weights):
    matrix, weights = matrix_and_weights

    def check_token_count(token_count):
        assert_matches_dequantized(
            matrix, weights, create_exact_activations(token_count, 256, np.random.default_rng(0))
        )

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check_token_count, range(1, 200, 3)))


@pytest.mark.parametrize("inputs_per_token", [1, 3])
def test_routed_slots_use_their_experts(inputs_per_token):
    random = np.random.default_rng(0)
    matrix, weights = create_random_matrix(compile_kernel("q4_K", "avx2"), (5, 21, 256), random)
    for token_count in (1, 2, 150, 600):
        ids = random.integers(-1, 5, (token_count, 3), "i4")
        inputs = create_exact_activations(token_count * inputs_per_token, 256, random).reshape(token_count, -1, 256)
        actual = np.full((token_count, 3, 21), np.nan, "f4")
        run_matmul(matrix, inputs, ids, actual)
        expected = np.where(ids[..., None] < 0, 0, (weights[ids] @ inputs[..., None])[..., 0])
        np.testing.assert_allclose(actual, expected, atol=1e-5 * abs(weights).max() * 256)


def test_expert_id_out_of_range_reads_no_other_memory():
    matrix, weights = create_random_matrix(compile_kernel("q4_K", "avx2"), (2, 8, 256), np.random.default_rng(0))
    actual = np.empty((1, 1, 8), "f4")
    run_matmul(matrix, np.ones((1, 1, 256), "f4"), np.array([[2**31 - 1]], "i4"), actual)
    np.testing.assert_allclose(actual[0, 0], weights[1].sum(1), rtol=1e-3)


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        (np.zeros(255, "f4"), np.zeros(40, "f4")),
        (np.zeros(512, "f4"), np.zeros(79, "f4")),
        (np.zeros(256, "f2"), np.zeros(40, "f4")),
        (np.zeros(256, "f4"), np.zeros(40, "f2")),
        (np.zeros(512, "f4")[::2], np.zeros(40, "f4")),
    ],
)
def test_invalid_buffers_are_rejected(matrix_and_weights, inputs, outputs):
    with pytest.raises((ValueError, TypeError), match=r"cannot hold|not C contiguous"):
        run_matmul(matrix_and_weights[0], inputs, outputs)


@pytest.mark.parametrize("changes", [{"input_widths": (255,)}, {"output_widths": (39,)}])
def test_program_that_exceeds_its_buffers_is_rejected(matrix_and_weights, changes):
    with pytest.raises(ValueError, match="exceed its width"):
        Executable(replace(describe_matmul(40, 256), **changes), matrix_and_weights[:1])


def test_packed_data_of_another_size_is_rejected():
    with pytest.raises(ValueError, match="are not a packed q4_0 matrix"):
        KernelMatrix(compile_kernel("q4_0", "avx2"), MatrixShape(1, 17, 32), np.zeros(16 * 18, "u1"))


@pytest.mark.parametrize("type_name", sorted(SUPPORTED_TYPES))
def test_packed_size_is_close_to_the_size_in_the_file(type_name):
    type_ = get_type(type_name)
    packed_bytes = MatrixShape(1, 32, 256).count_packed_bytes(WeightFormat(type_, ISAS["avx2"]))
    assert packed_bytes / type_.count_bytes(32 * 256) < (1.2 if type_name == "q2_K" else 1.04)
