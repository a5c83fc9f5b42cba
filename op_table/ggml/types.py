"""ggml's element types."""

from dataclasses import dataclass

from op_table.errors import UnsupportedError


@dataclass(frozen=True)
class Type:
    """An element type. Values are stored in blocks; an unquantized type has a `block_size` of 1."""

    name: str
    id: int
    block_size: int
    block_bytes: int
    dtype: str | None = None  # the NumPy dtype of one stored element; None for a quantized type

    @property
    def is_quantized(self) -> bool:
        return self.dtype is None

    @property
    def is_integer(self) -> bool:
        return self.name in ("i8", "i16", "i32", "i64")

    def count_bytes(self, n_values: int) -> int:
        return n_values // self.block_size * self.block_bytes

    def __repr__(self) -> str:
        return self.name


F32 = Type("f32", 0, 1, 4, "f4")
F16 = Type("f16", 1, 1, 2, "f2")
BF16 = Type("bf16", 30, 1, 2, "u2")
I32 = Type("i32", 26, 1, 4, "i4")
I64 = Type("i64", 27, 1, 8, "i8")

TYPES = (
    F32,
    F16,
    BF16,
    Type("f64", 28, 1, 8, "f8"),
    Type("i8", 24, 1, 1, "i1"),
    Type("i16", 25, 1, 2, "i2"),
    I32,
    I64,
    Type("q1_0", 41, 128, 18),
    Type("q2_0", 42, 64, 18),
    Type("q4_0", 2, 32, 18),
    Type("q4_1", 3, 32, 20),
    Type("q5_0", 6, 32, 22),
    Type("q5_1", 7, 32, 24),
    Type("q8_0", 8, 32, 34),
    Type("q2_K", 10, 256, 84),
    Type("q3_K", 11, 256, 110),
    Type("q4_K", 12, 256, 144),
    Type("q5_K", 13, 256, 176),
    Type("q6_K", 14, 256, 210),
    Type("iq1_s", 19, 256, 50),
    Type("iq1_m", 29, 256, 56),
    Type("iq2_xxs", 16, 256, 66),
    Type("iq2_xs", 17, 256, 74),
    Type("iq2_s", 22, 256, 82),
    Type("iq3_xxs", 18, 256, 98),
    Type("iq3_s", 21, 256, 110),
    Type("iq4_nl", 20, 32, 18),
    Type("iq4_xs", 23, 256, 136),
    Type("tq1_0", 34, 256, 54),
    Type("tq2_0", 35, 256, 66),
    Type("mxfp4", 39, 32, 17),
    Type("nvfp4", 40, 64, 36),
    Type("f8_e4m3", 43, 1, 1),
)

# Q8_0 with larger blocks, which the CPU multiplies faster. It is not a ggml type: only a pass creates it.
Q8_WIDE = Type("q8_wide", -1, 128, 130)

_BY_KEY = {key: type_ for type_ in TYPES for key in (type_.name.lower(), type_.id)} | {"q8_wide": Q8_WIDE}


def get_type(key: Type | str | int) -> Type:
    """Return the type for `key`: a ggml type name (case-insensitive) or a GGUF type id."""
    if isinstance(key, Type):
        return key
    try:
        return _BY_KEY[key.lower() if isinstance(key, str) else key]
    except KeyError:
        raise UnsupportedError(f"the element type {key!r} is not supported") from None
