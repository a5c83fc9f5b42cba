"""Mixture-of-experts ops. `ids` is [experts used, tokens], and an id of -1 marks an unused slot."""

from op_table.ggml.tensor import Tensor, can_tile_shape, check_argument, create_node_like, node
from op_table.ggml.types import F32

__all__ = ["add_id", "mul_mat_id"]


def mul_mat_id(experts: Tensor, x: Tensor, ids: Tensor) -> Tensor:
    """Multiply each row of `x` by the expert that `ids` selects.

    `experts` is [inputs, outputs, experts], and `x` is [inputs, 1 or experts used, tokens].
    """
    is_valid = ids.type.is_integer and ids.ne[1:] == (*x.ne[2:], 1) and can_tile_shape(x.ne[1:2], ids.ne[:1])
    is_valid = is_valid and experts.ne[0] == x.ne[0] and experts.ne[3] == x.ne[3] == 1
    check_argument(is_valid, "MUL_MAT_ID", f"{ids!r} cannot route {x!r} to {experts!r}")
    return node("MUL_MAT_ID", F32, (experts.ne[1], *ids.ne[:2]), experts, x, ids)


def add_id(a: Tensor, biases: Tensor, ids: Tensor) -> Tensor:
    """Add to each row of `a` the row of `biases` that `ids` selects."""
    is_valid = ids.type.is_integer and a.ne[:3] == (biases.ne[0], *ids.ne[:2])
    check_argument(is_valid, "ADD_ID", f"ids ({ids!r}) cannot index biases ({biases!r}) for {a!r}")
    return create_node_like("ADD_ID", a, biases, ids)
