"""A ggml tensor: a leaf, a view, or the result of an op."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from op_table.display import Displayed
from op_table.errors import InputError
from op_table.ggml import params
from op_table.ggml.dims import Dim, Shape, multiply_dims
from op_table.ggml.geometry import View
from op_table.ggml.types import Type, get_type

type Role = Literal["weight", "input", "state"]
type CacheType = Literal["append", "slots"]
type Bytes = NDArray[np.uint8]

# These ops compute nothing: their shape, strides and offset define the result.
VIEW_OPS = frozenset({"NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"})


@dataclass(eq=False, repr=False)
class Tensor(Displayed):
    """A tensor with ggml's fields: `ne` holds four sizes and `nb` four byte strides, innermost first."""

    op: str
    type: Type
    ne: Shape
    nb: Shape
    src: tuple[Tensor | None, ...] = ()
    op_params: tuple[int, ...] = (0,) * params.N_WORDS
    view_src: Tensor | None = None
    view_offs: Dim = 0
    name: str = ""
    role: Role | None = None
    cache: CacheType | None = None
    data: Bytes | Callable[[], Bytes] | None = None  # a leaf's contents; a pass defers its copy with a function
    origins: tuple[Tensor, ...] = ()  # the tensors that a pass derived this one from
    # `Graph.of` orders nodes by this index.
    creation_index: int = field(default_factory=itertools.count().__next__, init=False)

    @property
    def shape(self) -> Shape:
        """The sizes in NumPy's order."""
        return self.ne[::-1]

    @property
    def size(self) -> Dim:
        return multiply_dims(self.ne)

    @property
    def owner(self) -> Tensor:
        """The tensor that owns this tensor's memory."""
        return self.view_src or self

    @property
    def is_leaf(self) -> bool:
        return self.op == "NONE" and self.view_src is None

    @property
    def is_compute_op(self) -> bool:
        return self.op not in VIEW_OPS

    @property
    def has_effect(self) -> bool:
        """Whether the node computes at least one element. llama.cpp's graphs often contain empty nodes."""
        return self.is_compute_op and self.size != 0

    @property
    def params(self) -> SimpleNamespace:
        return params.decode_params(self.op, self.op_params)

    @property
    def blocks(self) -> View:
        """The location of the tensor's blocks in the owner's memory."""
        return self._create_view(self.ne[0] // self.type.block_size, 1)

    @property
    def elements(self) -> View:
        """The location of the tensor's elements among the owner's elements."""
        return self._create_view(self.ne[0], self.type.block_size)

    @property
    def nbytes(self) -> Dim:
        """The number of bytes from the first element to the end of the last."""
        return 0 if self.size == 0 else self.blocks.end * self.type.block_bytes - self.view_offs

    def _create_view(self, row_length: Dim, units_per_block: int) -> View:
        inner, *outer, offset = (n // self.type.block_bytes for n in (*self.nb, self.view_offs))
        return View(
            (*self.shape[:3], row_length),
            (*(n * units_per_block for n in outer[::-1]), inner),
            offset * units_per_block,
        )

    def read_bytes(self) -> Bytes:
        """Return the contents of a leaf."""
        if self.data is None:
            raise InputError(f"{self!r} has no data")
        return self.data() if callable(self.data) else self.data

    def read_blocks(self) -> Bytes:
        """Return the bytes of a leaf or of a view of one, shaped [ne3, ne2, ne1, blocks per row, bytes per block]."""
        shape: Any = (*self.blocks.shape, self.type.block_bytes)
        if self.size == 0:
            return np.zeros(shape, np.uint8)
        offset_and_strides: Any = (self.view_offs, (*self.nb[::-1], 1))
        return np.ndarray(shape, np.uint8, self.owner.read_bytes(), *offset_and_strides)

    def named(self, name: str) -> Tensor:
        self.name = name
        return self

    def __add__(self, other: Tensor) -> Tensor:
        return create_broadcast_node("ADD", self, other)

    def __sub__(self, other: Tensor) -> Tensor:
        return create_broadcast_node("SUB", self, other)

    def __mul__(self, other: Tensor) -> Tensor:
        return create_broadcast_node("MUL", self, other)

    def __truediv__(self, other: Tensor) -> Tensor:
        return create_broadcast_node("DIV", self, other)

    def __repr__(self) -> str:
        return f"{self.role or self.op} {self.name!r} {self.type}{list(self.ne)}"


def node(op: str, type: Type | str, ne: Sequence[Dim], *src: Tensor | None, **values: float) -> Tensor:
    """Create a contiguous tensor that `op` computes from `src`. `values` holds the op's parameters by name."""
    type = get_type(type)
    check_argument(len(ne) <= 4, op, f"a tensor has at most 4 dimensions, not {len(ne)}")
    ne = (*ne, 1, 1, 1, 1)[:4]
    check_argument(all(n >= 0 for n in ne if isinstance(n, int)), op, f"a size in {list(ne)} is negative")
    n_blocks = ne[0] // type.block_size
    message = f"the row length {ne[0]} is not a multiple of the block size of {type}, {type.block_size}"
    check_argument(n_blocks * type.block_size == ne[0], op, message)
    row_bytes = n_blocks * type.block_bytes
    nb = (type.block_bytes, row_bytes, row_bytes * ne[1], row_bytes * ne[1] * ne[2])
    return Tensor(op, type, ne, nb, src, params.encode_params(op, values))


def create_node_like(op: str, a: Tensor, *other_operands: Tensor | None, **values: float) -> Tensor:
    """Create a node with the type and shape of its first operand, `a`."""
    return node(op, a.type, a.ne, a, *other_operands, **values)


def in_place(result: Tensor, target: Tensor | None = None) -> Tensor:
    """Make the new node `result` overwrite `target`, by default its first operand, like ggml's `_inplace` functions."""
    target = target or result.src[0]
    if target is None or (target.ne, target.type) != (result.ne, result.type):
        raise InputError(f"{result!r} cannot overwrite {target!r}: their shapes and types must match")
    result.nb = target.nb
    result.view_src = target.owner
    result.view_offs = target.view_offs
    return result


def create_broadcast_node(op: str, a: Tensor, b: Tensor) -> Tensor:
    check_argument(can_tile_shape(b.ne, a.ne), op, f"{b!r} cannot be broadcast to {a!r}")
    return create_node_like(op, a, b)


def can_tile_shape(shape: Shape, target_shape: Shape) -> bool:
    """Return whether each size in `target_shape` is a multiple of the corresponding size in `shape`."""
    return all(m == n or (m != 0 and n // m * m == n) for m, n in zip(shape, target_shape, strict=True))


def check_argument(condition: bool, op: str, message: str) -> None:
    """Raise InputError with `op` and `message` if `condition` is false."""
    if not condition:
        raise InputError(f"{op}: {message}")
