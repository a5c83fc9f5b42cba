"""Convolutions, as OpenVINO's convolution operations."""

from op_table.context import Op
from op_table.emit import full
from op_table.ggml.dims import Dim
from op_table.ggml.functions.sliding_window import SlidingWindow, compute_covered_length, create_kernel_windows
from op_table.ops.pad import pad_axes
from op_table.registry import translates
from op_table.value import Value, node


@translates("CONV_2D")
def conv_2d(op: Op) -> Value:
    """Convolve over width and height, as a Convolution."""
    kernel = op.input(0)
    return _emit_convolution("Convolution", op.input(1), kernel, kernel.shape[0], get_kernel_windows(op, 2))


@translates("CONV_2D_DW")
def conv_2d_dw(op: Op) -> Value:
    """Convolve each channel with a separate kernel, as a GroupConvolution."""
    kernel = op.input(0)
    return _emit_convolution(
        "GroupConvolution", op.input(1), kernel[:, None], kernel.shape[0], get_kernel_windows(op, 2)
    )


@translates("CONV_3D")
def conv_3d(op: Op) -> Value:
    """Convolve over width, height and depth, as a Convolution."""
    params = op.params
    kernel = op.input(0)
    x = op.input(1)
    kernel = kernel.reshape(params.out_channels, params.channels, *kernel.shape[1:])
    return _emit_convolution(
        "Convolution",
        x.reshape(params.batch, params.channels, *x.shape[1:]),
        kernel,
        params.out_channels,
        get_kernel_windows(op, 3),
    )


@translates("CONV_TRANSPOSE_1D")
def conv_transpose_1d(op: Op) -> Value:
    """Compute a transposed convolution along each row, as a ConvolutionBackpropData."""
    if (op.params.p0, op.params.d0) != (0, 1):
        raise ValueError(f"expected p0 = 0 and d0 = 1, not p0 = {op.params.p0} and d0 = {op.params.d0}")
    return _emit_transposed_convolution(op, op.input(1)[0], op.input(0)[0])


@translates("CONV_TRANSPOSE_2D")
def conv_transpose_2d(op: Op) -> Value:
    """Compute a transposed convolution over width and height, as a ConvolutionBackpropData."""
    return _emit_transposed_convolution(op, op.input(1), op.input(0))


def get_kernel_windows(op: Op, rank: int) -> list[SlidingWindow]:
    """Return the sliding windows of the kernel (operand 0) over operand 1, in NumPy's axis order."""
    return create_kernel_windows(op.node.op, op.src(0).ne, op.src(1).ne, rank, op.params)[::-1]


def _emit_convolution(op_type: str, x: Value, kernel: Value, out_channels: Dim, windows: list[SlidingWindow]) -> Value:
    shape = (x.shape[0], out_channels, *(window.count for window in windows))
    if kernel.size == 0:
        return full(shape, 0)
    # A plugin's convolution pads at no cost, but cannot crop.
    x = pad_axes(x, [(min(window.pad_before, 0), min(window.pad_after, 0)) for window in windows])
    attributes = {
        "strides": [window.stride for window in windows],
        "dilations": [window.dilation for window in windows],
        "pads_begin": [max(window.pad_before, 0) for window in windows],
        "pads_end": [max(window.pad_after, 0) for window in windows],
    }
    return node(op_type, x, kernel, shape=shape, auto_pad="explicit", **attributes)


def _emit_transposed_convolution(op: Op, x: Value, kernel: Value) -> Value:
    stride = op.params.s0
    rank = len(x.shape) - 2
    sizes = [
        compute_covered_length(op.node.op, *pair, stride) for pair in zip(x.shape[2:], kernel.shape[2:], strict=True)
    ]
    attributes = {"strides": [stride] * rank, "dilations": [1] * rank, "pads_begin": [0] * rank, "pads_end": [0] * rank}
    shape = (x.shape[0], kernel.shape[1], *sizes)
    return node("ConvolutionBackpropData", x, kernel, shape=shape, auto_pad="explicit", **attributes)
