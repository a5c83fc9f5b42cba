import pytest

import ov_frontend as ovf
from op_table import ggml
from tests.support.graphs import (
    assert_parameter_raises_format_error,
    assert_symbolic_length_matches_static,
    compute_nmse,
    convert_graph,
    count_emitted_ops,
    create_f32_leaf,
    create_leaf,
    create_random_array,
    create_random_input,
    evaluate_tensor,
)


def create_kernel(*ne, dtype="f2"):
    return create_leaf(create_random_array(*ne[::-1], seed=1).astype(dtype), role="weight")


def to_channels_last(x):
    return ggml.permute(ggml.cont(ggml.permute(x, 1, 2, 0, 3)), 2, 0, 1, 3)


def build_channels_last_depthwise():
    weights = ggml.permute(ggml.cont(ggml.permute(create_kernel(3, 2, 1, 9), 2, 3, 1, 0)), 3, 2, 0, 1)
    return ggml.conv_2d_dw_direct(weights, to_channels_last(create_random_input(7, 6, 9, 2)), 2, 1, 1, 0, 1, 2)


CASES = {
    "im2col 1d": lambda: ggml.im2col(
        create_kernel(3, 4), create_random_input(20, 4, 2), 3, 0, 3, 0, 2, 0, False, "f16"
    ),
    "im2col of f16": lambda: ggml.im2col(
        create_kernel(3, 4), create_random_input(9, 4, dtype="f2"), 1, 0, 1, 0, 1, 0, False, "f16"
    ),
    "im2col 2d": lambda: ggml.im2col(
        create_kernel(3, 2, 4), create_random_input(9, 8, 4, 2), 1, 3, 3, 0, 2, 1, True, "f32"
    ),
    "im2col of patches": lambda: ggml.im2col(
        create_kernel(3, 2, 4), create_random_input(10, 8, 4), 3, 2, 0, 0, 1, 1, True, "f16"
    ),
    "im2col with a kernel longer than the input": lambda: ggml.im2col(
        create_kernel(5, 2), create_random_input(3, 2), 3, 0, 0, 0, 1, 0, False, "f32"
    ),
    "im2col 3d": lambda: ggml.im2col_3d(
        create_kernel(3, 2, 2, 3), create_random_input(7, 6, 5, 6), 3, 1, 2, 3, 0, 1, 2, 2, 1, 3, "f16"
    ),
    "col2im with overlap": lambda: ggml.col2im_1d(create_random_input(15, 11), 2, 3, 1),
    "col2im with gaps": lambda: ggml.col2im_1d(create_random_input(6, 9, dtype="f2"), 3, 3, 0),
    "col2im of one row": lambda: ggml.col2im_1d(create_random_input(12, 1), 2, 3, 0),
    "conv_1d": lambda: ggml.conv_1d_ph(create_kernel(3, 4, 5), create_random_input(21, 4, 2), 2, 1),
    "conv_1d_dw": lambda: ggml.conv_1d_dw(create_kernel(5, 1, 6), create_random_input(21, 6), 2, 2, 2),
    "conv_2d through im2col": lambda: ggml.conv_2d(
        create_kernel(3, 2, 4, 5), create_random_input(9, 8, 4, 2), 2, 1, 1, 2, 1, 2
    ),
    "conv_2d": lambda: ggml.conv_2d_direct(
        create_kernel(3, 2, 4, 5), create_random_input(9, 8, 4, 2), 2, 3, 4, 2, 2, 1
    ),
    "conv_2d with negative padding": lambda: ggml.conv_2d_direct(
        create_kernel(3, 2, 4, 5), create_random_input(9, 8, 4), 1, 1, -1, 1, 1, 1
    ),
    "conv_2d of a view": lambda: ggml.conv_2d_direct(
        create_kernel(1, 1, 4, 5), to_channels_last(create_random_input(5, 3, 4)), *[1] * 6
    ),
    "depthwise": lambda: ggml.conv_2d_dw_direct(
        create_kernel(3, 2, 1, 9, dtype="f4"), create_random_input(7, 6, 9, 2), 2, 1, 1, 0, 1, 2
    ),
    "depthwise with channels innermost": build_channels_last_depthwise,
    "conv_3d": lambda: ggml.conv_3d_direct(
        create_kernel(3, 2, 2, 12), create_random_input(7, 6, 5, 6), 1, 2, 3, 0, 1, 2, 2, 1, 3, 3, 2, 4
    ),
    "conv_3d with an empty kernel": lambda: ggml.conv_3d_direct(
        create_kernel(1, 0, 1), create_random_input(2, 2, 2), 1, 1, 1, 0, 0, 0, *[1] * 6
    ),
    "transposed 1d": lambda: ggml.conv_transpose_1d(create_kernel(5, 3, 7), create_random_input(13, 7), 2),
    "transposed 1d with gaps": lambda: ggml.conv_transpose_1d(
        create_kernel(2, 3, 2, dtype="f4"), create_random_input(3, 2), 3
    ),
    "transposed 2d": lambda: ggml.conv_transpose_2d_p0(create_kernel(3, 2, 4, 5), create_random_input(6, 7, 5, 2), 2),
}


@pytest.mark.parametrize("case", CASES)
def test_matches_ggml(case, reference):
    result = CASES[case]()
    assert compute_nmse(reference.compute_tensor(result), evaluate_tensor(result)) < 1e-7


SQUARE = [[1, 2, 3], [4, 5, 6], [7, 8, 9]]
CUBE = [[[1, 2], [3, 4]], [[5, 6], [7, 8]]]
# Strides, paddings and dilations.
DEFAULTS_2D = (1, 1, 0, 0, 1, 1)
DEFAULTS_3D = (1, 1, 1, 0, 0, 0, 1, 1, 1)
EXAMPLES = {
    "IM2COL": (
        lambda: ggml.im2col(
            create_kernel(2, 2), create_f32_leaf([[1, 2, 3], [4, 5, 6]]), 2, 0, 1, 0, 1, 0, False, "f32"
        ),
        [[0, 1, 0, 4], [2, 3, 5, 6]],
    ),
    "IM2COL_3D": (
        lambda: ggml.im2col_3d(create_kernel(1, 2, 2), create_f32_leaf(CUBE), 1, *DEFAULTS_3D, "f32"),
        [[1, 3, 5, 7], [2, 4, 6, 8]],
    ),
    "COL2IM_1D": (lambda: ggml.col2im_1d(create_f32_leaf(SQUARE), 2, 1, 1), [2, 7, 5, 13, 8]),
    "CONV_2D": (
        lambda: ggml.conv_2d_direct(create_f32_leaf([[1, 0], [0, 10]]), create_f32_leaf(SQUARE), *DEFAULTS_2D),
        [[51, 62], [84, 95]],
    ),
    "CONV_2D_DW": (
        lambda: ggml.conv_2d_dw_direct(
            create_f32_leaf([[[[1, 10]]], [[[1, -1]]]]), create_f32_leaf(CUBE), *DEFAULTS_2D
        ),
        [[21, 43], [-1, -1]],
    ),
    "CONV_3D": (
        lambda: ggml.conv_3d_direct(create_f32_leaf([[[1]], [[10]]]), create_f32_leaf(CUBE), *DEFAULTS_3D, 1, 1, 1),
        [[51, 62], [73, 84]],
    ),
    "CONV_TRANSPOSE_1D": (
        lambda: ggml.conv_transpose_1d(create_f32_leaf([1, 2, 3]), create_f32_leaf([1, 10]), 2),
        [1, 2, 13, 20, 30],
    ),
    "CONV_TRANSPOSE_2D": (
        lambda: ggml.conv_transpose_2d_p0(create_f32_leaf([[1, 2], [3, 4]]), create_f32_leaf([1, 10]), 1),
        [[1, 12, 20], [3, 34, 40]],
    ),
}


@pytest.mark.parametrize("op", EXAMPLES)
def test_known_values(op):
    build, expected = EXAMPLES[op]
    assert evaluate_tensor(build()).squeeze().tolist() == expected


@pytest.mark.parametrize(
    "build",
    [
        lambda x: ggml.conv_1d_ph(create_kernel(3, 4, 5), x, 2, 1),
        lambda x: ggml.conv_2d_direct(create_kernel(3, 2, 1, 5), x, 2, 1, 1, 0, 1, 1),
        lambda x: ggml.conv_transpose_1d(create_kernel(3, 5, 4), x, 2),
        lambda x: ggml.col2im_1d(ggml.cont(ggml.transpose(x)), 3, 1, 1),
    ],
)
def test_symbolic_length_matches_static(build):
    assert_symbolic_length_matches_static(build, (7, 12), 4)


def test_im2col_emits_no_per_element_index_constant():
    weights = ggml.new_tensor("f16", (3, 3, 64, 1))
    image = ggml.new_tensor("f32", (512, 512, 64))
    model = convert_graph(ovf.Graph.of(ggml.im2col(weights, image, 1, 1, 1, 1, 1, 1, True, "f16")))
    assert sum(op.get_byte_size() for op in model.get_ops() if op.get_type_name() == "Constant") < 8192


def test_im2col_of_patches_emits_no_gather():
    assert count_emitted_ops(convert_graph(ovf.Graph.of(CASES["im2col of patches"]())))["Gather"] == 0


@pytest.mark.parametrize(
    ("case", "parameter_index", "value"),
    [
        ("im2col 2d", 0, 0),
        ("im2col 2d", 2, 2**31 - 1),
        ("im2col 3d", 9, 0),
        ("col2im with overlap", 0, -1),
        ("col2im with overlap", 1, 4),
        ("conv_2d", 4, 0),
        ("conv_2d", 2, 0),
        ("conv_3d", 10, 3),
        ("transposed 1d", 1, 1),
        ("transposed 2d", 0, 0),
    ],
)
def test_invalid_parameter_raises_format_error(case, parameter_index, value):
    assert_parameter_raises_format_error(CASES[case](), parameter_index, value)


def test_incompatible_kernel_raises_input_error():
    with pytest.raises(ovf.InputError, match="is not a kernel for"):
        ggml.conv_1d(create_kernel(3, 4, 5), create_random_input(9, 3), 1, 0, 1)
    with pytest.raises(ovf.InputError, match="does not fit"):
        ggml.conv_1d(create_kernel(5, 4, 5), create_random_input(3, 4), 1, 0, 1)
