"""ggml buffers represented as OpenVINO values. A write replaces the value, and later reads return the new one."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from op_table import access
from op_table.emit import concat
from op_table.ggml.dims import Dim, compute_upper_bound, is_at_most
from op_table.ggml.geometry import View
from op_table.value import Value


@dataclass
class _Region:
    start: Dim
    value: Value
    cached_reads: dict[View, Value] = field(default_factory=dict)

    def contains_view(self, view: View) -> bool:
        return is_at_most(self.start, view.offset) and is_at_most(view.end, self.start + self.value.size)


class Buffer:
    """Consecutive regions with one value each, so that a write to one region does not copy the others."""

    def __init__(self, values: Sequence[Value], always_scatter: bool = False) -> None:
        values = [value for value in values if value.size != 0]
        starts = accumulate((value.size for value in values), initial=0)
        self._regions = [_Region(start, value) for start, value in zip(starts, values, strict=False)]
        self._always_scatter = always_scatter
        self._merged_region: _Region | None = None  # the concatenation of all regions, for a view that spans several

    def read_view(self, view: View) -> Value:
        region = self._find_region(view)
        if view not in region.cached_reads:
            region.cached_reads[view] = access.read_view(region.value, view.shift_offset(-region.start))
        return region.cached_reads[view]

    def write_view(self, view: View, update: Value) -> None:
        region = self._find_region(view)
        region.value = access.write_view(region.value, view.shift_offset(-region.start), update, self._always_scatter)
        region.cached_reads.clear()
        if region is self._merged_region:
            self._regions = [region]
        self._merged_region = None

    def _find_region(self, view: View) -> _Region:
        candidates = self._regions
        if len(candidates) == 1:
            return candidates[0]
        if isinstance(view.offset, int) and isinstance(candidates[-1].start, int):
            index = (
                bisect_right(candidates, float(view.offset), key=lambda region: compute_upper_bound(region.start)) - 1
            )
            candidates = [candidates[index]]
        for region in candidates:
            if region.contains_view(view):
                return region
        if self._merged_region is None:
            self._merged_region = _Region(0, concat([region.value.reshape(-1) for region in self._regions]))
        return self._merged_region


class AppendBuffer:
    """A cache that grows along ggml's dimension 1. Its only write appends new rows to the past ones."""

    def __init__(self, append_rows: Callable[[Value], Value], cache_view: View) -> None:
        self._append_rows = append_rows
        self._cache_view = cache_view
        self.value: Value | None = None

    def read_view(self, view: View) -> Value:
        if self.value is None:
            raise ValueError("an append cache is read before it is written")
        return access.read_view(self.value, view)

    def write_view(self, view: View, update: Value) -> None:
        batch_size, n_heads, length, width = self._cache_view.shape
        n_past = length - view.shape[2]
        tail = View((batch_size, n_heads, view.shape[2], width), self._cache_view.strides, n_past * width)
        if self.value is not None or view != tail:
            raise ValueError("an append cache supports only one write, which must target its last rows")
        self.value = self._append_rows(update.reshape(*view.shape))


def split_into_regions(value: Value, accesses: Iterable[View]) -> list[Value]:
    """Split a leaf's `value` at offsets that none of `accesses` spans, such as between Whisper's cache layers."""
    size = value.size
    if not isinstance(size, int):
        return [value]
    spans = [view.row_aligned_range for view in accesses]
    boundaries = {0, size}
    max_end = 0.0
    for start, end in sorted(
        (max(-compute_upper_bound(-start), 0), min(compute_upper_bound(end), size)) for start, end in spans
    ):
        if start >= max_end:
            boundaries |= {int(max_end), int(start)}
        max_end = max(max_end, end)
    boundaries.add(int(max_end))
    if len(boundaries) <= 2:
        return [value]
    return [value.reshape(-1)[start:end] for start, end in pairwise(sorted(boundaries))]
