"""Op parameters that are enumerations."""

from collections.abc import Sequence

from op_table.ggml.tensor import check_argument


def encode_enum(op: str, name: str, names: Sequence[str]) -> int:
    """Return the parameter word for `name`, which is its index in `names`."""
    check_argument(name in names, op, f"{name!r} is not one of {', '.join(names)}")
    return names.index(name)


def decode_enum(op: str, word: int, names: Sequence[str]) -> str:
    check_argument(0 <= word < len(names), op, f"the parameter value {word} is not an index of {', '.join(names)}")
    return names[word]
