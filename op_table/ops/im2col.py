"""IM2COL and COL2IM, which express a convolution as a matmul."""

from op_table.context import Op
from op_table.emit import gather, reduce
from op_table.ggml.dims import Dim, multiply_dims, to_int
from op_table.ggml.functions.sliding_window import SlidingWindow, compute_covered_length
from op_table.ops.conv import get_kernel_windows
from op_table.ops.pad import pad_axes
from op_table.registry import translates
from op_table.value import Value, arange


@translates("IM2COL")
def im2col(op: Op) -> Value:
    """Copy the values in each kernel window to one row, with one Gather per dimension."""
    rank = 2 if op.params.is_2d else 1
    return _unfold_input(op, op.src(1).ne[rank], get_kernel_windows(op, rank))


@translates("IM2COL_3D")
def im2col_3d(op: Op) -> Value:
    """Copy the values in each kernel window to one row, over width, height and depth."""
    return _unfold_input(op, op.params.channels, get_kernel_windows(op, 3))


@translates("COL2IM_1D")
def col2im_1d(op: Op) -> Value:
    """Overlap-add the rows, one stride apart, and crop both ends."""
    stride = op.params.s0
    channels = op.params.channels
    crop = op.params.p0
    x = op.input(0).reshape(op.src(0).ne[1], channels, -1)
    n_rows = x.shape[0]
    kernel_size = to_int(x.shape[2])
    length = compute_covered_length(op.node.op, n_rows, kernel_size, stride)
    if crop < 0:
        raise ValueError(f"p0 = {crop} is negative")
    # Split each row into segments of one stride. The n-th segments of all rows do not overlap, so they form a layer.
    n_layers = -(-kernel_size // stride)
    segments = pad_axes(x, [(0, n_layers * stride - kernel_size)]).reshape(n_rows, channels * n_layers, stride)
    x = segments.swapaxes(0, 1).reshape(channels, n_layers, n_rows * stride)
    if n_layers > 1:
        # Reshaping to rows that are one stride shorter shifts each layer by one stride relative to the previous one.
        row_length = (n_rows + n_layers - 1) * stride
        flattened = pad_axes(x, [(0, n_layers * stride)]).reshape(channels, -1)
        x = reduce("Sum", flattened[:, : n_layers * row_length].reshape(channels, n_layers, row_length), 1)
    return x.slice(-1, crop, length - 2 * crop)


def _unfold_input(op: Op, channels: Dim, windows: list[SlidingWindow]) -> Value:
    """Unfold [batch, channels, *lengths] to [batch, *positions, channels, *kernel sizes], using at most four axes."""
    x = op.round_to_storage_type(op.get_stored_input(1))  # round first, because unfolding duplicates values
    x = x.reshape(-1, channels, multiply_dims(window.length for window in windows))
    batch = x.shape[0]
    if batch * channels * multiply_dims(window.count * window.kernel_size for window in windows) != op.node.size:
        raise ValueError(f"the parameters {vars(op.params)} do not produce ne = {list(op.node.ne)}")
    x = x.swapaxes()  # with channels innermost, a Gather copies long contiguous ranges
    for window in windows:
        x = _gather_windows(x.reshape(batch, window.length, -1), window).swapaxes()
        batch *= window.count
    return x


def _gather_windows(x: Value, window: SlidingWindow) -> Value:
    """Unfold [batch, length, inner] to [batch, positions, kernel size, inner]."""
    x = pad_axes(x, [(window.pad_before, window.pad_after), (0, 0)])
    if window.kernel_size == window.span == window.stride:
        covered = x.slice(1, 0, window.count * window.kernel_size)
        return covered.reshape(x.shape[0], window.count, window.kernel_size, x.shape[2])
    return gather(x, arange(window.count)[:, None] * window.stride + arange(window.kernel_size) * window.dilation, 1)
