"""A ggml graph: the nodes to compute, in order, and the tensors to return."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from op_table.display import Displayed
from op_table.errors import InputError
from op_table.ggml import dims
from op_table.ggml.tensor import Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Graph(Displayed):
    """A computation graph. A write has no edge to later reads, so the order of `nodes` is significant."""

    nodes: Sequence[Tensor]
    outputs: Sequence[Tensor]  # each is read after the last node
    description: str = ""
    numbering: Sequence[Tensor] = ()  # every tensor in file order, if the graph was loaded from a file

    @classmethod
    def of(cls, *results: Tensor, writes: Iterable[Tensor] = ()) -> Self:
        """Return the graph that computes `results` and performs `writes`, with its nodes in creation order.

        Its outputs are `results`, then each leaf that it writes to, except `append` caches.
        """
        reachable = _collect_reachable_tensors([*results, *writes])
        nodes = sorted((t for t in reachable if not t.is_leaf), key=lambda t: t.creation_index)
        written = dict.fromkeys(t.owner for t in nodes if t.is_compute_op and t.owner.is_leaf)
        return cls(nodes, [*results, *(leaf for leaf in written if leaf not in results and leaf.cache != "append")])

    @cached_property
    def tensors(self) -> list[Tensor]:
        """Every tensor. Files and port names refer to a tensor by its index in this list."""
        return list(self.numbering) or _collect_reachable_tensors([*self.nodes, *self.outputs])

    @cached_property
    def leaves(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.is_leaf]

    @cached_property
    def symbols(self) -> list[str]:
        sizes = {n for t in self.tensors for n in (*t.ne, *t.nb, t.view_offs) if not isinstance(n, int)}
        return sorted({atom.name for size in sizes for atom in dims.find_symbols(size)})

    def bind(self, **values: int) -> Self:
        """Return a copy of the graph with each symbol in `values` replaced by its value."""
        if unknown := values.keys() - self.symbols:
            raise InputError(f"the graph has no symbol {', '.join(sorted(unknown))}; its symbols are {self.symbols}")

        def bind_tensor(tensor: Tensor) -> Tensor:
            tensor.ne, tensor.nb = (
                tuple(dims.bind_symbols(n, values) for n in sizes) for sizes in (tensor.ne, tensor.nb)
            )
            tensor.view_offs = dims.bind_symbols(tensor.view_offs, values)
            return tensor

        return self.map_tensors(bind_tensor)

    def copy(self) -> Self:
        """Return a copy with new tensors, which a pass can modify."""
        return self.map_tensors(lambda tensor: tensor)

    def map_tensors(self, transform: Callable[[Tensor], Tensor]) -> Self:
        """Return a copy with `transform` applied to a copy of each tensor, whose `origins` holds the original."""
        copies: dict[Tensor | None, Tensor] = {}
        for original in _collect_reachable_tensors(self.tensors):
            copy = replace(original, view_src=copies.get(original.view_src), origins=(original,))
            copy.src = tuple(copies.get(source) for source in original.src)
            copies[original] = transform(copy)
        nodes, outputs, numbering = (
            [copies[t] for t in tensors] for tensors in (self.nodes, self.outputs, self.numbering)
        )
        return replace(self, nodes=nodes, outputs=outputs, numbering=numbering)

    def __repr__(self) -> str:
        return f"Graph({len(self.nodes)} nodes, {len(self.leaves)} leaves, {len(self.outputs)} outputs)"


def sort_topologically[T](roots: Sequence[T], get_sources: Callable[[T], Iterable[T | None]]) -> list[T]:
    """Return every item reachable from `roots`, sources first. This is iterative, since a graph can be very deep."""
    ordered = []
    visited = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        item, expanded = stack.pop()
        if expanded:
            ordered.append(item)
        elif item not in visited:
            visited.add(item)
            stack.append((item, True))
            stack += [(source, False) for source in get_sources(item) if source]
    return ordered


def _collect_reachable_tensors(roots: Sequence[Tensor]) -> list[Tensor]:
    return sort_topologically(roots, lambda tensor: (tensor.view_src, *reversed(tensor.src)))
