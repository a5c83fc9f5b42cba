"""Sliding-window geometry, shared by convolution and pooling."""

from dataclasses import dataclass
from types import SimpleNamespace

from op_table.ggml.dims import Dim, Shape, to_int
from op_table.ggml.tensor import check_argument


@dataclass(frozen=True)
class SlidingWindow:
    """A window of `kernel_size` points that slides over an axis of `length`, with padding at both ends."""

    length: Dim
    kernel_size: int
    stride: int
    pad_before: int
    pad_after: int
    dilation: int = 1

    @property
    def span(self) -> int:
        return self.dilation * (self.kernel_size - 1) + 1

    @property
    def count(self) -> Dim:
        """The number of window positions, which is the output length."""
        return (self.pad_before + self.length + self.pad_after - self.span + self.stride) // self.stride


def create_sliding_window(
    op: str, length: Dim, kernel_size: Dim, stride: int, padding: int, dilation: int = 1
) -> SlidingWindow:
    check_argument(stride > 0 and dilation > 0, op, f"stride = {stride} and dilation = {dilation} must be positive")
    window = SlidingWindow(length, to_int(kernel_size), stride, padding, padding, dilation)
    overhang = window.span - length - 2 * padding
    if not isinstance(overhang, int) or overhang <= 0:
        return window
    # ggml's division rounds toward zero, so a window that overhangs by less than `stride` still has one position.
    check_argument(
        overhang < stride, op, f"a window of {window.span} does not fit in {length} with a padding of {padding}"
    )
    return SlidingWindow(length, window.kernel_size, stride, padding, padding + overhang, dilation)


def create_kernel_windows(
    op: str, kernel: Shape, image: Shape, rank: int, params: SimpleNamespace
) -> list[SlidingWindow]:
    """Return a convolution's windows over the first `rank` ggml dimensions, innermost first."""
    return [
        create_sliding_window(op, image[i], kernel[i], *(getattr(params, f"{prefix}{i}") for prefix in "spd"))
        for i in range(rank)
    ]


def compute_covered_length(op: str, count: Dim, kernel_size: Dim, stride: int) -> Dim:
    """Return the length that `count` window positions cover, which is a transposed convolution's output length."""
    check_argument(stride > 0, op, f"stride = {stride} must be positive")
    return (count - 1) * stride + kernel_size
