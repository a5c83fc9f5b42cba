"""Arithmetic, norms, rows, RoPE and attention."""

import itertools

import numpy as np
import pytest

import ov_frontend as ovf
from op_table import ggml
from op_table.ggml import RopeMode
from op_table.ops.unary import UNARY_FUNCTIONS
from tests.support.graphs import compute_nmse, create_i32_leaf, create_leaf, create_random_array, evaluate_tensor


def create_normal_leaf(*shape, dtype="f4", seed=0):
    return create_leaf(create_random_array(*shape, seed=seed).astype(dtype))


def create_mask(*shape):
    values = create_random_array(*shape)
    values[..., 1:][values[..., 1:] < -0.5] = -np.inf
    return create_leaf(values.astype("f2"))


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: ggml.round(create_leaf([0.5, -2.5, 0.49999997, 8388609.0])), [1, -3, 0, 8388609]),
        (lambda: ggml.exp(create_leaf([88.5, 89.0, -200.0])), [np.exp(88.5), np.inf, 0]),
        (lambda: ggml.elu(create_leaf([-1e-6, 2.0])), [-1e-6, 2]),
        (lambda: create_leaf([1.0, 2, 3, 4]) * create_leaf([10.0, 100]), [10, 200, 30, 400]),
        (lambda: ggml.reglu(create_leaf([-1.0, 2, 3, 4]), swapped=True), [-3, 8]),
        (lambda: ggml.rms_norm(create_leaf([1.0, 7]), 0), [0.2, 1.4]),
        (lambda: ggml.group_norm(create_leaf(np.array([1.0, 3, 5]).reshape(3, 1, 1)), 2, 1e-9), [-1, 1, 0]),
        (lambda: ggml.count_equal(create_i32_leaf([1, 2, 3]), create_i32_leaf([1, 0, 3])), [2]),
        (lambda: ggml.mul_mat(create_leaf([[[1.0]], [[2.0]]]), create_leaf(np.ones((4, 1, 1)))), [1, 1, 2, 2]),
        (lambda: ggml.acc(create_leaf([1.0, 1, 1]), create_leaf([5.0]), 4, 4, 4, 8), [1, 1, 6]),
        (
            lambda: ggml.set_rows(create_leaf(np.zeros((3, 1))), create_leaf([[7.0], [8.0]]), create_i32_leaf([2, 0])),
            [8, 0, 7],
        ),
        (lambda: ggml.rope(create_leaf([1.0, 0, 5, 6]), create_i32_leaf([1]), n_dims=2), [np.cos(1), np.sin(1), 5, 6]),
        (
            lambda: ggml.soft_max(
                create_leaf([0.0, 0, 9]), create_leaf([0, 0, -np.inf]), sinks=create_leaf([np.log(2)])
            ),
            [0.25, 0.25, 0],
        ),
        (
            lambda: ggml.flash_attn_ext(
                *[create_leaf([[1.0], [2.0]])] * 3, create_leaf([[-np.inf] * 2, [-np.inf, 0]]), 1
            ),
            [0, 2],
        ),
    ],
)
def test_known_values(build, expected):
    np.testing.assert_allclose(evaluate_tensor(build()).ravel(), expected, rtol=1e-5)


def build_rope_cases():
    modes = [(0, ()), (2, ()), (8, (4, 6, 6, 0)), (40, (6, 5, 5, 0)), (24, (8, 8, 0, 0)), (24, (3, 0, 4, 2))]
    for (mode, sections), ext_factor, has_factors in itertools.product(modes, (0, 0.75), (False, True)):
        yield ggml.rope(
            create_normal_leaf(2, 5, 3, 64),
            create_i32_leaf(np.arange(20 if sections else 5) * 23 % 200),
            create_leaf(1 + abs(create_random_array(32))) if has_factors else None,
            n_dims=32,
            n_offs=0 if mode == RopeMode.VISION else 16,
            mode=mode,
            sections=sections,
            n_ctx_orig=128,
            freq_scale=0.25,
            ext_factor=ext_factor,
            attn_factor=1.1,
        )


def build_attention_cases():
    for max_bias, softcap, has_sinks, has_kv_rows in itertools.product((0, 8), (0, 5), (False, True), (False, True)):
        kv_rows = create_i32_leaf([[3, 0, 6, 5], [1, 2, -1, 4]]) if has_kv_rows else None
        k, v = (create_normal_leaf(1 if has_kv_rows else 2, 2, 7, size) for size in (32, 16))
        mask = create_mask(2, 1, 3, 4 if has_kv_rows else 7)
        yield ggml.flash_attn_ext(
            create_normal_leaf(2, 6, 3, 32),
            k,
            v,
            mask,
            0.2,
            max_bias,
            softcap,
            create_normal_leaf(6) if has_sinks else None,
            kv_rows,
        )
        yield ggml.soft_max(
            create_normal_leaf(2, 6, 3, 7),
            create_mask(1, 3, 5, 7),
            0.2,
            max_bias,
            create_normal_leaf(6) if has_sinks else None,
        )


def build_arithmetic_cases():
    x = create_leaf(abs(create_random_array(2, 3, 4, 16)) * 3)
    yield from (
        getattr(ggml, op.lower())(x if op in ("LOG", "SQRT") else create_normal_leaf(3, 64)) for op in UNARY_FUNCTIONS
    )
    yield from (glu(x) for glu in (ggml.reglu, ggml.swiglu, ggml.geglu, ggml.geglu_erf, ggml.geglu_quick))
    yield from (
        ggml.swiglu_oai(x, None, 1.7, 2),
        ggml.swiglu_clamp(x, x, 2),
        ggml.xielu(create_normal_leaf(64), 4, 20, 0.5, -1e-6),
    )
    yield from (norm(x, 1e-3) for norm in (ggml.norm, ggml.rms_norm, ggml.l2_norm))
    yield from (ggml.group_norm(x, 2, 1e-3), ggml.sum(x), ggml.sum_rows(x), ggml.mean(x), ggml.cumsum(x))
    yield from (
        ggml.mul_mat(create_normal_leaf(2, 3, 5, 16), create_normal_leaf(4, 6, 2, 16)),
        ggml.out_prod(create_normal_leaf(1, 3, 4, 5), x),
    )
    yield from (
        ggml.set(x, create_normal_leaf(2, 3), 128, 256, 256, 20),
        ggml.repeat(create_normal_leaf(3, 1, 4), 8, 2, 3, 2),
    )
    yield ggml.get_rows(x, create_i32_leaf(np.arange(12).reshape(2, 3, 2) % 4))
    yield ggml.set_rows(
        create_normal_leaf(2, 4, 5, 8), create_normal_leaf(2, 4, 2, 8), create_leaf(np.array([[0, 3], [4, 1]]))
    )


def build_rope_back_cases():
    for node in build_rope_cases():
        node.op = "ROPE_BACK"
        yield ggml.cont(ggml.view_2d(node, 64, 5, node.nb[2], 0))  # one head of each token keeps the recording small


def build_elementwise_cases():
    x = create_normal_leaf(2, 3, 4, 16)
    divisor = create_leaf(1 + abs(create_random_array(3, 1, 8)))
    yield from (operation(x, divisor) for operation in (ggml.add, ggml.sub, ggml.mul, ggml.div))
    yield from (ggml.scale(x, 0.3, -2), ggml.clamp(x, -0.5, 0.8), ggml.leaky_relu(x, 0.1))
    yield ggml.count_equal(
        create_i32_leaf(np.arange(24).reshape(4, 6) % 3), create_i32_leaf(np.arange(24).reshape(4, 6) % 4)
    )


def build_copy_cases():
    x = create_normal_leaf(2, 3, 4, 5)
    permuted = ggml.permute(x, 2, 0, 3, 1)
    yield from (ggml.dup(permuted), ggml.cont(permuted, 12, 10), ggml.cast(permuted, "f16"), ggml.fill(x, 1.5))
    yield from (ggml.concat(x, create_normal_leaf(2, 3, 4, 5, seed=1), dimension) for dimension in range(4))
    yield ggml.acc(x, create_normal_leaf(2, 3), 40, 240, 480, 24)


@pytest.mark.parametrize(
    "build_cases",
    [
        build_rope_cases,
        build_rope_back_cases,
        build_attention_cases,
        build_arithmetic_cases,
        build_elementwise_cases,
        build_copy_cases,
    ],
)
def test_matches_ggml(build_cases, reference):
    graph = ovf.Graph.of(*build_cases())
    for tensor, expected, actual in zip(
        graph.outputs, reference.compute_graph(graph), ovf.run(graph, precision="exact"), strict=True
    ):
        limit = 1e-6 if "GELU" in tensor.op or "GEGLU" in tensor.op else 1e-9  # ggml has an f16 table for GELU
        assert compute_nmse(expected, actual) < limit, (tensor, tensor.params)


@pytest.mark.parametrize("head_size", [64, 128, 192])
@pytest.mark.parametrize("head_count", [1, 4])
@pytest.mark.parametrize(
    "postprocess", [ggml.dup, lambda x: ggml.leaky_relu(x, 0.1), lambda x: x * create_normal_leaf(*x.shape[:3], 1)]
)
def test_fused_attention_matches_unfused(head_size, head_count, postprocess):
    q, k, v = (create_normal_leaf(head_count, n, head_size, seed=seed) for seed, n in enumerate((75, 113, 113)))
    mask = create_mask(75, 113)
    decomposed = ggml.mul_mat(ggml.cont(ggml.transpose(v)), ggml.soft_max(ggml.mul_mat(k, q), mask, 0.1))
    graph = ovf.Graph.of(postprocess(ggml.flash_attn_ext(q, k, v, mask, 0.1)), postprocess(decomposed))
    unfused = ovf.run(graph, precision="exact", config={"SNIPPETS_MODE": "DISABLE"})
    for expected, actual in zip(unfused, ovf.run(graph, precision="exact"), strict=True):
        assert compute_nmse(expected, actual) < 1e-7
