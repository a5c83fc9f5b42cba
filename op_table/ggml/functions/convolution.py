"""Convolutions. `a` is the kernel and `b` the input; `s`, `p` and `d` are strides, paddings and dilations."""

from types import SimpleNamespace

from op_table.ggml.dims import Dim, divide_dims, multiply_dims, to_int
from op_table.ggml.functions.arithmetic import mul_mat
from op_table.ggml.functions.movement import cont
from op_table.ggml.functions.sliding_window import compute_covered_length, create_kernel_windows
from op_table.ggml.functions.views import permute, reshape
from op_table.ggml.params import declare
from op_table.ggml.tensor import Tensor, check_argument, node
from op_table.ggml.types import BF16, F16, F32, Type

__all__ = [
    "col2im_1d", "conv_1d", "conv_1d_dw", "conv_1d_ph", "conv_2d", "conv_2d_direct", "conv_2d_dw_direct",
    "conv_3d_direct", "conv_transpose_1d", "conv_transpose_2d_p0", "im2col", "im2col_3d",
]  # fmt: skip

declare("IM2COL", "s0 s1 p0 p1 d0 d1 is_2d")
declare("IM2COL_3D", "s0 s1 s2 p0 p1 p2 d0 d1 d2 channels")
declare("COL2IM_1D", "s0 channels p0")
declare("CONV_2D CONV_2D_DW", "s0 s1 p0 p1 d0 d1")
declare("CONV_3D", "s0 s1 s2 p0 p1 p2 d0 d1 d2 channels batch out_channels")
declare("CONV_TRANSPOSE_1D", "s0 p0 d0")
declare("CONV_TRANSPOSE_2D", "s0")


def im2col(
    a: Tensor, b: Tensor, s0: int, s1: int, p0: int, p1: int, d0: int, d1: int, is_2d: bool, type: Type | str
) -> Tensor:
    """Return one row per kernel position, with the values of `b` in that window. Only the shape of `a` is used."""
    rank = 2 if is_2d else 1
    params = _expand_axis_params(s=(s0, s1), p=(p0, p1), d=(d0, d1))
    _check_kernel_shape(a.ne[rank] == b.ne[rank] and (is_2d or b.ne[3] == 1), "IM2COL", a, b)
    ne = (multiply_dims(a.ne[: rank + 1]), *_compute_output_sizes("IM2COL", a, b, rank, params), b.ne[rank + 1])
    return node("IM2COL", type, ne, a, b, **params, is_2d=is_2d)


def im2col_3d(
    a: Tensor, b: Tensor, channels: int,
    s0: int, s1: int, s2: int, p0: int, p1: int, p2: int, d0: int, d1: int, d2: int, type: Type | str,
) -> Tensor:  # fmt: skip
    """Apply `im2col` in three dimensions. Dimension 3 of `b` holds the `channels` of each batch item."""
    params = _expand_axis_params(s=(s0, s1, s2), p=(p0, p1, p2), d=(d0, d1, d2))
    check_argument(
        channels > 0 and divide_dims(b.ne[3], channels) is not None,
        "IM2COL_3D",
        f"ne[3] of {b!r} is not a multiple of channels = {channels}",
    )
    width, height, depth = _compute_output_sizes("IM2COL_3D", a, b, 3, params)
    ne = (multiply_dims(a.ne[:3]) * channels, width, height, depth * (b.ne[3] // channels))
    return node("IM2COL_3D", type, ne, a, b, **params, channels=channels)


def col2im_1d(a: Tensor, s0: int, channels: int, p0: int) -> Tensor:
    """Overlap-add the rows of `a`, `s0` apart, and crop `p0` from both ends. A row has one segment per channel."""
    kernel_size = divide_dims(a.ne[0], channels)
    check_argument(
        kernel_size is not None and a.ne[2:] == (1, 1), "COL2IM_1D", f"{a!r} is not a matrix of {channels} channels"
    )
    check_argument(p0 >= 0, "COL2IM_1D", f"p0 = {p0} is negative")
    length = compute_covered_length("COL2IM_1D", a.ne[1], a.ne[0] // channels, s0) - 2 * p0
    return node("COL2IM_1D", a.type, (length, channels), a, s0=s0, channels=channels, p0=p0)


def conv_1d(a: Tensor, b: Tensor, s0: int, p0: int, d0: int) -> Tensor:
    """Convolve `b`, [length, in, batch], with `a`, [kernel size, in, out], using IM2COL and MUL_MAT."""
    columns = im2col(a, b, s0, 0, p0, 0, d0, 0, False, _get_im2col_type(a))
    result = reshape(_multiply_by_kernels(columns, a), *columns.ne[1:3], a.ne[2])
    return cont(permute(result, 0, 2, 1, 3))


def conv_1d_ph(a: Tensor, b: Tensor, s0: int, d0: int) -> Tensor:
    """Apply `conv_1d` with a padding of half the kernel size."""
    return conv_1d(a, b, s0, to_int(a.ne[0]) // 2, d0)


def conv_1d_dw(a: Tensor, b: Tensor, s0: int, p0: int, d0: int) -> Tensor:
    """Convolve `b`, [length, channels], depthwise with `a`, [kernel size, 1, channels]."""
    columns = im2col(a, reshape(b, b.ne[0], 1, *b.ne[1:3]), s0, 0, p0, 0, d0, 0, False, _get_im2col_type(a))
    return reshape(mul_mat(columns, a), *columns.ne[1:3])


def conv_2d(a: Tensor, b: Tensor, s0: int, s1: int, p0: int, p1: int, d0: int, d1: int) -> Tensor:
    """Compute `conv_2d_direct` using IM2COL and MUL_MAT."""
    columns = im2col(a, b, s0, s1, p0, p1, d0, d1, True, _get_im2col_type(a))
    result = reshape(_multiply_by_kernels(columns, a), *columns.ne[1:], a.ne[3])
    return cont(permute(result, 0, 1, 3, 2))


def conv_2d_direct(a: Tensor, b: Tensor, s0: int, s1: int, p0: int, p1: int, d0: int, d1: int) -> Tensor:
    """Convolve `b`, [width, height, in, batch], with `a`, [width, height, in, out]."""
    params = _expand_axis_params(s=(s0, s1), p=(p0, p1), d=(d0, d1))
    _check_kernel_shape(a.ne[2] == b.ne[2], "CONV_2D", a, b)
    return node(
        "CONV_2D", b.type, (*_compute_output_sizes("CONV_2D", a, b, 2, params), a.ne[3], b.ne[3]), a, b, **params
    )


def conv_2d_dw_direct(a: Tensor, b: Tensor, s0: int, s1: int, p0: int, p1: int, d0: int, d1: int) -> Tensor:
    """Convolve `b`, [width, height, channels, batch], depthwise with `a`, [width, height, 1, channels]."""
    params = _expand_axis_params(s=(s0, s1), p=(p0, p1), d=(d0, d1))
    _check_kernel_shape(a.ne[2:] == (1, b.ne[2]), "CONV_2D_DW", a, b)
    result = node(
        "CONV_2D_DW", b.type, (*_compute_output_sizes("CONV_2D_DW", a, b, 2, params), *b.ne[2:]), a, b, **params
    )
    if b.nb[2] == b.type.block_bytes != b.nb[0]:  # a channels-last input gives a channels-last result
        pixel_bytes = b.ne[2] * b.type.block_bytes
        result.nb = (pixel_bytes, pixel_bytes * result.ne[0], b.type.block_bytes, result.nb[3])
    return result


def conv_3d_direct(
    a: Tensor, b: Tensor, s0: int, s1: int, s2: int, p0: int, p1: int, p2: int, d0: int, d1: int, d2: int,
    channels: int, batch: int, out_channels: int,
) -> Tensor:  # fmt: skip
    """Convolve `b`, [width, height, depth, in * batch], with `a`, [width, height, depth, in * out]."""
    params = _expand_axis_params(s=(s0, s1, s2), p=(p0, p1, p2), d=(d0, d1, d2))
    _check_kernel_shape((a.ne[3], b.ne[3]) == (channels * out_channels, channels * batch), "CONV_3D", a, b)
    ne = (*_compute_output_sizes("CONV_3D", a, b, 3, params), out_channels * batch)
    return node("CONV_3D", F32, ne, a, b, **params, channels=channels, batch=batch, out_channels=out_channels)


def conv_transpose_1d(a: Tensor, b: Tensor, s0: int) -> Tensor:
    """Apply the transposed convolution `a`, [kernel size, out, in], to `b`, [length, in].

    ggml supports no padding or dilation for this op.
    """
    _check_kernel_shape(a.ne[2:] == (b.ne[1], 1) and b.ne[2:] == (1, 1), "CONV_TRANSPOSE_1D", a, b)
    length = compute_covered_length("CONV_TRANSPOSE_1D", b.ne[0], a.ne[0], s0)
    return node("CONV_TRANSPOSE_1D", F32, (length, a.ne[1]), a, b, s0=s0, d0=1)


def conv_transpose_2d_p0(a: Tensor, b: Tensor, stride: int) -> Tensor:
    """Apply the transposed convolution `a`, [width, height, out, in], to `b`, [width, height, in, batch]."""
    _check_kernel_shape(a.ne[3] == b.ne[2], "CONV_TRANSPOSE_2D", a, b)
    sizes = (compute_covered_length("CONV_TRANSPOSE_2D", b.ne[i], a.ne[i], stride) for i in (0, 1))
    return node("CONV_TRANSPOSE_2D", F32, (*sizes, a.ne[2], b.ne[3]), a, b, s0=stride)


def _expand_axis_params(**values_by_prefix: tuple[int, ...]) -> dict[str, int]:
    return {f"{name}{i}": value for name, values in values_by_prefix.items() for i, value in enumerate(values)}


def _compute_output_sizes(op: str, a: Tensor, b: Tensor, rank: int, params: dict[str, int]) -> list[Dim]:
    return [window.count for window in create_kernel_windows(op, a.ne, b.ne, rank, SimpleNamespace(**params))]


def _check_kernel_shape(is_valid: bool, op: str, a: Tensor, b: Tensor) -> None:
    check_argument(is_valid, op, f"{a!r} is not a kernel for {b!r}")


def _get_im2col_type(kernel: Tensor) -> Type:
    return F32 if kernel.type == BF16 else F16


def _multiply_by_kernels(columns: Tensor, a: Tensor) -> Tensor:
    width = columns.ne[0]
    return mul_mat(*(reshape(matrix, width, matrix.size // width) for matrix in (columns, a)))
