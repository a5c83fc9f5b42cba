"""The cosines and sines for fused RoPE nodes. ROPE itself computes them, by rotating the vector (1, 0)."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from op_table import ggml
from op_table.ggml.tensor import Tensor


class RopeTables:
    def __init__(self) -> None:
        self._tables: dict[Hashable, Tensor] = {}
        self._pending_tables: set[Tensor] = set()

    def get_table(self, rope: Tensor) -> Tensor:
        """Return each token's cosines and then its sines. Nodes with the same angles share a table."""
        key = rope.op_params, rope.ne[2:], rope.src[1:]
        if key not in self._tables:
            width = rope.params.n_dims
            values = np.repeat(np.array([1, 0], "f4"), width // 2)
            unit_vector = ggml.new_tensor("f32", [width], role="weight", data=values.view("u1"))
            rows = ggml.repeat(unit_vector, width, 1, *rope.ne[2:])
            self._tables[key] = replace(rope, ne=rows.ne, nb=rows.nb, src=(rows, *rope.src[1:]))
            self._pending_tables.add(self._tables[key])
        return self._tables[key]

    def take_pending_nodes(self, operands: Iterable[Tensor | None]) -> Iterator[Tensor]:
        """Yield the nodes that compute the tables among `operands`, the first time that each is used."""
        for table in operands:
            if table in self._pending_tables:
                self._pending_tables.remove(table)
                yield from filter(None, (table.src[0], table))
