"""The location of a view's elements in its buffer. All quantities are in elements, and in NumPy's axis order."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from op_table.ggml.dims import Dim, Shape, divide_dims, divmod_dims, evaluate_dim, is_at_most, multiply_dims

type Axis = tuple[Dim, Dim]  # size and stride


def compute_dense_strides(shape: Shape) -> Shape:
    return tuple(multiply_dims(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Box:
    """A view as slices: reshape the buffer from `origin` to `base_shape`, then slice `sizes` at `starts`."""

    origin: Dim
    base_shape: Shape
    starts: Shape
    sizes: Shape


@dataclass(frozen=True)
class View:
    shape: Shape
    strides: Shape
    offset: Dim = 0

    @property
    def size(self) -> Dim:
        return multiply_dims(self.shape)

    @property
    def end(self) -> Dim:
        """The index one past the last element."""
        return self.offset + 1 + sum((size - 1) * stride for size, stride in self._get_sorted_axes())

    @property
    def is_dense(self) -> bool:
        """Whether the elements are contiguous and in row-major order."""
        axes = zip(self.shape, self.strides, compute_dense_strides(self.shape), strict=True)
        return all(size == 1 or stride == dense_stride for size, stride, dense_stride in axes)

    @property
    def axis_order(self) -> tuple[int, ...]:
        """The axes by descending stride. Axes of size 1 keep their index."""
        non_unit_axes = [axis for axis, size in enumerate(self.shape) if size != 1]
        # Any large value orders symbolic strides: `to_box` then proves that each divides the previous one.
        sorted_axes = iter(sorted(non_unit_axes, key=lambda axis: -evaluate_dim(self.strides[axis], lambda _: 1 << 16)))
        return tuple(next(sorted_axes) if axis in non_unit_axes else axis for axis in range(len(self.shape)))

    @property
    def row_aligned_range(self) -> tuple[Dim, Dim]:
        """The range of the elements, expanded to multiples of the largest stride if those rows contain the view."""
        size, stride = next(iter(self._get_sorted_axes()), (1, 1))
        if not self.is_dense and stride != 0:
            start = divmod_dims(self.offset, stride)[0] * stride
            if is_at_most(self.end, start + size * stride):
                return start, start + size * stride
        return self.offset, self.end

    def shift_offset(self, distance: Dim) -> View:
        return replace(self, offset=self.offset + distance)

    def to_box(self, buffer_size: Dim) -> Box | None:
        """Return the view as slices of the buffer, or None if its rows may overlap, wrap around or not nest."""
        for axes in (self._get_sorted_axes(), _merge_contiguous_axes(self._get_sorted_axes())):
            if not axes or axes[-1][1] != 1:
                axes = [*axes, (1, 1)]
            for origin, length in self._iter_candidate_windows(axes[0], buffer_size):
                if box := _fit_box(axes, self.offset - origin, origin, length):
                    return box
        return None

    def _get_sorted_axes(self) -> list[Axis]:
        return [(self.shape[axis], self.strides[axis]) for axis in self.axis_order if self.shape[axis] != 1]

    def _iter_candidate_windows(self, outer: Axis, buffer_size: Dim) -> Iterator[tuple[Dim, Dim]]:
        """Yield the (origin, length) ranges to try: the entire buffer, then the minimal ranges of rows."""
        yield 0, buffer_size
        length = outer[0] * outer[1]
        for origin in (self.offset, self.end - length):
            if is_at_most(0, origin) and is_at_most(origin, self.offset) and is_at_most(origin + length, buffer_size):
                yield origin, length


def _merge_contiguous_axes(axes: list[Axis]) -> list[Axis]:
    merged: list[Axis] = []
    for size, stride in axes:
        outer = merged.pop()[0] if merged and merged[-1][1] == size * stride else 1
        merged.append((outer * size, stride))
    return merged


def _fit_box(axes: list[Axis], offset: Dim, origin: Dim, length: Dim) -> Box | None:
    base_shape: list[Dim] = []
    starts: list[Dim] = []
    remainder = offset
    for size, stride in axes:
        count = divide_dims(length, stride)
        if count is None:
            return None
        start, remainder = divmod_dims(remainder, stride)
        # A valid view lies inside its buffer, so only the inner axes of a symbolic one need a proof.
        is_in_bounds = is_at_most(start + size, count) and (is_at_most(0, start) or start * stride == offset)
        if not is_in_bounds and (base_shape or isinstance(start + size - count, int)):
            return None
        base_shape.append(count)
        starts.append(start)
        length = stride
    return Box(origin, tuple(base_shape), tuple(starts), tuple(size for size, _ in axes))
