"""The computation and value-size limits for one rendering of a chat template.

Both are measured in characters and scale with the input, so that a long chat renders and an unbounded template fails.
"""

import math
import re
from collections.abc import Callable, ItemsView, Iterable, KeysView, ValuesView
from typing import Any

OPERATION_COST = 32  # the cost of one operation or one list item, in characters

_BASE_WORK = 32_000_000
_WORK_PER_INPUT_CHARACTER = 256
_BASE_SIZE = 1_000_000
_SIZE_PER_INPUT_CHARACTER = 8
_MAX_INTEGER_BITS = 512
_MAX_FORMAT_LENGTH = 4096
_CONTAINER_TYPES = (list, tuple, KeysView, ValuesView, ItemsView)


class BudgetExceededError(Exception):
    pass


class RenderBudget:
    """Every operation reduces `remaining_work`, which also bounds total memory. `max_size` bounds a single value."""

    def __init__(self, inputs: Any) -> None:
        input_size = _measure_size(inputs, math.inf)
        self.remaining_work = _BASE_WORK + _WORK_PER_INPUT_CHARACTER * input_size
        self.max_size = _BASE_SIZE + _SIZE_PER_INPUT_CHARACTER * input_size

    def charge_work(self, work: int) -> None:
        self.remaining_work -= work
        if self.remaining_work < 0:
            raise BudgetExceededError("it exceeds the computation limit")

    def charge_allocation(self, size: int) -> None:
        """Charge for a value of `size` characters before it is allocated."""
        self._check_size(size)
        self.charge_work(OPERATION_COST + max(size, 0))

    def charge_traversal(self, value: Any) -> None:
        """Charge for traversing `value`. Lists can share items, so a small list can have a very large `repr`."""
        self.charge_allocation(len(value) if type(value) is str else _measure_size(value, self.max_size))

    def join_chunks(self, chunks: Iterable[str]) -> str:
        """Concatenate `chunks`, and raise BudgetExceededError as soon as the total length exceeds `max_size`."""
        parts = []
        size = 0
        for chunk in chunks:
            size += len(chunk)
            self._check_size(size)
            parts.append(chunk)
        return "".join(parts)

    def _check_size(self, size: int) -> None:
        if size > self.max_size:
            raise BudgetExceededError(f"it creates a value larger than {self.max_size:,} characters")


def _measure_size(value: Any, limit: float) -> int:
    """Return the recursive size of `value`. Traversal stops once it exceeds `limit`, so a cycle terminates."""
    total = 0
    pending = [value]
    while pending and total <= limit:
        item = pending.pop()
        if isinstance(item, str):
            total += len(item)
        elif isinstance(item, dict):
            total += 2 * OPERATION_COST * len(item)
            pending += item
            pending += item.values()
        elif isinstance(item, int):
            if item.bit_length() > _MAX_INTEGER_BITS:
                raise BudgetExceededError(f"it uses an integer of more than {_MAX_INTEGER_BITS} bits")
        elif isinstance(item, range):
            total += len(item)
        elif isinstance(item, _CONTAINER_TYPES):
            total += OPERATION_COST * len(item)
            pending += item
    return total


def _estimate_padding_cost(_text: Any, width: int = 80, *_fill: Any) -> int:
    return width


def _estimate_replace_cost(text: Any, old: Any, new: Any, count: Any = None) -> int:
    return str(text).count(str(old)) * len(str(new))


def _estimate_join_cost(items: Any, d: Any = "", attribute: Any = None) -> int:
    # The parameter names match Jinja's `join` filter.
    return len(items) * len(str(d))


def _estimate_indent_cost(text: Any, width: int | str = 4, first: bool = False, blank: bool = False) -> int:
    return (len(str(text).splitlines()) + 2) * (len(width) if isinstance(width, str) else width)


def _estimate_search_cost(text: Any, chars: Any = None, *_args: Any) -> int:
    # Stripping, and searching from the right, can compare all of `chars` at every offset.
    return len(str(text)) * len(str(chars)) // 256


def _estimate_format_cost(pattern: Any, *values: Any, **kwargs: Any) -> int:
    if not isinstance(pattern, str):
        return 0
    if len(pattern) > _MAX_FORMAT_LENGTH:
        raise BudgetExceededError(f"it uses a format string longer than {_MAX_FORMAT_LENGTH} characters")
    if re.search(r"[%)][-+ #.\d]*\*|\{[^{}:\[]*(?:\[|:[^{}]*\{)", pattern):
        raise BudgetExceededError("it uses a format string with a dynamic width or an index")
    total_width = sum(map(int, re.findall(r"\d+", pattern)))
    return total_width + (pattern.count("{") + pattern.count("%")) * _measure_size((values, kwargs), math.inf)


def _estimate_sum_cost(items: Any, attribute: Any = None, start: Any = 0) -> int:
    return (
        len(items) * _measure_size((items, start), math.inf) // OPERATION_COST if isinstance(start, list | tuple) else 0
    )


def _estimate_repeat_cost(left: Any, right: Any) -> int:
    count = left if isinstance(left, int) else right
    repeated = right if isinstance(left, int) else left
    return count * _measure_size(repeated, math.inf) if isinstance(count, int) else 0


def _estimate_power_cost(base: Any, exponent: Any) -> int:
    if isinstance(base, int) and isinstance(exponent, int) and base.bit_length() * exponent > 2 * _MAX_INTEGER_BITS:
        raise BudgetExceededError(f"it uses an integer of more than {_MAX_INTEGER_BITS} bits")
    return 0


# The filters, tests, methods and operators whose cost can far exceed the size of their arguments, by name.
# Each estimator takes the operation's arguments, receiver first, and returns that cost.
COST_ESTIMATORS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill"), _estimate_padding_cost),
    **dict.fromkeys(("trim", "strip", "lstrip", "rstrip", "rfind", "rindex", "rpartition"), _estimate_search_cost),
    # These three Jinja tests apply `%` to their operand, which can be a string.
    **dict.fromkeys(("%", "format", "divisibleby", "even", "odd"), _estimate_format_cost),
    "rsplit": lambda text, sep=None, maxsplit=-1: _estimate_search_cost(text, sep),
    "replace": _estimate_replace_cost,
    "join": _estimate_join_cost,
    "indent": _estimate_indent_cost,
    "round": lambda _value, precision=0, method="common": _estimate_power_cost(10, abs(precision)),
    "sum": _estimate_sum_cost,
    "*": _estimate_repeat_cost,
    "**": _estimate_power_cost,
}
