"""Leaf tensors: the weights, inputs and states of a graph."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from op_table.ggml.dims import Dim
from op_table.ggml.tensor import Bytes, CacheType, Role, Tensor, check_argument, node
from op_table.ggml.types import TYPES, Type

__all__ = ["from_numpy", "new_tensor"]


def new_tensor(
    type: Type | str,
    ne: Sequence[Dim],
    name: str = "",
    *,
    role: Role = "input",
    cache: CacheType | None = None,
    data: Bytes | Callable[[], Bytes] | None = None,
) -> Tensor:
    """Create a leaf. `data` holds its contents in ggml's byte layout, and `cache` makes it a state of that type."""
    check_argument(
        role in ("weight", "input", "state"), "new_tensor", f"role must be 'weight', 'input' or 'state', not {role!r}"
    )
    check_argument(
        cache in (None, "append", "slots"), "new_tensor", f"cache must be None, 'append' or 'slots', not {cache!r}"
    )
    leaf = node("NONE", type, ne).named(name)
    if data is not None and not callable(data):
        data = np.frombuffer(data, np.uint8)
        check_argument(
            data.size == leaf.nbytes, "new_tensor", f"{leaf!r} needs {leaf.nbytes} bytes, but data has {data.size}"
        )
    leaf.role = "state" if cache else role
    leaf.cache = cache
    leaf.data = data
    return leaf


def from_numpy(array: ArrayLike, name: str = "", *, role: Role = "weight", cache: CacheType | None = None) -> Tensor:
    """Create a leaf that holds a copy of `array`. The last axis is ggml's dimension 0, and float64 becomes f32."""
    values = np.array(array, order="C", ndmin=1)
    values = values.astype("f4") if values.dtype == "f8" else values
    types = [type_ for type_ in TYPES if type_.dtype and type_.name != "bf16" and values.dtype == type_.dtype]
    check_argument(bool(types), "from_numpy", f"ggml has no type for {values.dtype}")
    return new_tensor(types[0], values.shape[::-1], name, role=role, cache=cache, data=values.reshape(-1).view("u1"))
