"""Assigns each node a label and a layer index, for display and lookup only."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

from op_table.errors import InputError
from op_table.ggml import Tensor

# `blk.3.attn_q` in a file, and `attn_norm-3` or `cache_k_l3` in a graph that llama.cpp built.
_LAYER_PATTERN = re.compile(r"^([a-z_.]+\.)(\d{1,6})\.|(?:-|_l)(\d{1,6})\b")
_GENERATED_NAME_PATTERN = re.compile(r"((node|leaf)_\d+)?( \(.*)?", re.DOTALL)  # names that ggml generates


class GraphIndex:
    """A node's label is its name, or else its weight's or layer's name plus its op. Duplicates end in `#2`, `#3`..."""

    def __init__(self, nodes: Sequence[Tensor]) -> None:
        self.nodes = nodes
        self.consumers: dict[Tensor, list[Tensor]] = defaultdict(list)
        for node in nodes:
            for source in filter(None, node.src):
                self.consumers[source].append(node)
        self._prefixes: dict[int, str] = {}
        self.layers = self._find_layers()
        self.labels: dict[Tensor, str] = {}
        label_counts = Counter[str]()
        for node in nodes:
            label = node.name.strip() or self._get_label_prefix(node) + node.op
            label_counts[label] += 1
            self.labels[node] = label if label_counts[label] == 1 else f"{label}#{label_counts[label]}"

    def find_nodes(self, pattern: str | Tensor) -> list[Tensor]:
        """Return the node labeled `pattern`, or else all nodes with that op or whose label matches it as a glob."""
        if isinstance(pattern, Tensor):
            return [pattern] if pattern in self.labels else []
        if not isinstance(pattern, str):
            raise InputError(f"expected a node, its label or a pattern, not {type(pattern).__name__}")
        exact_matches = [node for node in self.nodes if self.labels[node] == pattern != node.op]
        return exact_matches or [
            node for node in self.nodes if node.op == pattern or fnmatchcase(self.labels[node], pattern)
        ]

    def find_first_node(self, pattern: str | Tensor) -> Tensor:
        if matches := self.find_nodes(pattern):
            return matches[0]
        raise create_no_match_error(pattern, self.labels.values())

    def _get_label_prefix(self, node: Tensor) -> str:
        for weight in self._get_unshared_weights(node):
            if weight.name.endswith(".weight"):
                return weight.name.removesuffix("weight")
        layer = self.layers[node]
        return "" if layer is None else f"{self._prefixes.get(layer, 'blk.')}{layer}."

    def _get_unshared_weights(self, node: Tensor) -> list[Tensor]:
        return [
            source for source in node.src if source and source.role == "weight" and len(self.consumers[source]) == 1
        ]

    def _find_layers(self) -> dict[Tensor, int | None]:
        explicit_layers: dict[Tensor, int | None] = {}
        for node in self.nodes:
            weights = self._get_unshared_weights(node)
            names = [tensor.name for tensor in (node, *weights) if not _GENERATED_NAME_PATTERN.fullmatch(tensor.name)]
            layer_indices = [layer for layer in map(self._parse_layer_index, names) if layer is not None]
            if layer_indices or (weights and names):
                explicit_layers[node] = next(iter(layer_indices), None)
        layers: dict[Tensor, int | None] = {}
        for node in self.nodes:
            consumers = self.consumers[node]
            if node in explicit_layers:
                layers[node] = explicit_layers[node]
            elif node.op.endswith("NORM") and len(consumers) == 1 and consumers[0] in explicit_layers:
                # A norm belongs to the layer of the weight that scales it.
                layers[node] = explicit_layers[consumers[0]]
            else:
                operand_layers = (
                    self._parse_layer_index(source.name) if source.role == "state" else layers.get(source)
                    for source in filter(None, node.src)
                )
                layers[node] = max((layer for layer in operand_layers if layer is not None), default=None)
        return layers

    def _parse_layer_index(self, name: str) -> int | None:
        if not (match := _LAYER_PATTERN.search(name)):
            return None
        if match[1] and match[1].endswith(("blk.", "blocks.")):
            self._prefixes.setdefault(int(match[2]), match[1])
        return int(match[2] or match[3])


def get_original_nodes(tensor: Tensor) -> list[Tensor]:
    """Return the tensors that `tensor` replaces in the graph before any pass."""
    return [original for origin in tensor.origins for original in get_original_nodes(origin)] or [tensor]


def create_no_match_error(pattern: object, labels: Iterable[str]) -> InputError:
    suggestions = get_close_matches(str(pattern), list(labels), 3, 0.4)
    hint = f"; closest labels: {', '.join(map(repr, suggestions))}" if suggestions else ""
    return InputError(f"no node matches {pattern!r}{hint}")


def is_write(node: Tensor) -> bool:
    """Return whether `node` overwrites part of a leaf, such as a cache."""
    return node.is_compute_op and node.owner.is_leaf
