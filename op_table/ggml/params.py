"""Named access to the 16 words of an op's `op_params`."""

import struct
from types import SimpleNamespace

from op_table.errors import InputError

N_WORDS = 16

_LAYOUTS: dict[str, list[tuple[str, str]]] = {}


def declare(ops: str, layout: str) -> None:
    """Name the parameter words of each of `ops`. In `layout`, `n` is an int32, `x:f` is a float, and `_` is unused."""
    for op in ops.split():
        _LAYOUTS[op] = [
            (name, format_code or "i") for name, _, format_code in (word.partition(":") for word in layout.split())
        ]


def decode_params(op: str, words: tuple[int, ...]) -> SimpleNamespace:
    pairs = zip(_LAYOUTS.get(op, ()), words, strict=False)
    return SimpleNamespace(
        **{name: _reinterpret_bits(word, "i", format_code) for (name, format_code), word in pairs if name != "_"}
    )


def encode_params(op: str, values: dict[str, float]) -> tuple[int, ...]:
    layout = _LAYOUTS.get(op, [])
    if unknown := values.keys() - dict(layout).keys():
        raise InputError(f"{op} has no parameter named {', '.join(sorted(unknown))}")
    try:
        words = tuple(int(_reinterpret_bits(values.get(name, 0), format_code, "i")) for name, format_code in layout)
    except struct.error, OverflowError:
        raise InputError(f"{op}: a parameter in {values} does not fit its 32-bit type") from None
    return words + (0,) * (N_WORDS - len(words))


def _reinterpret_bits(value: float, source_format: str, target_format: str) -> float:
    return struct.unpack(target_format, struct.pack(source_format, value))[0]
