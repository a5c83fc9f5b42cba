"""A decoder for one sequence, with its caches as inputs and outputs. With its sizes bound, an NPU can compile it.

A KV cache is an input, [1, heads, rows, head size], and an output with only the new rows, so that the caller copies no
cache. Unused rows are masked.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import openvino as ov
from numpy.typing import ArrayLike

from op_table.emit import concat, full, where
from op_table.ggml.dims import Dim, to_int
from op_table.ggml.graph import Graph
from op_table.ggml.tensor import Tensor
from op_table.value import Value, arange, emit_scalar, use_symbol_resolver
from ov_frontend.models.inputs import (
    INPUT_IDS,
    IS_VALID,
    LAST_ROWS_SELECTOR,
    LOGITS_INDICES,
    N_VALID,
    POSITION_IDS,
    SEQUENCE_INDICES,
    CausalMask,
)
from ov_frontend.translate.converter import Converter, get_named_inputs
from ov_frontend.translate.host_subgraph import split_host_subgraph
from ov_frontend.translate.masks import build_causal_mask
from ov_frontend.translate.ports import Ports
from ov_frontend.translate.signatures.decoder import add_embedding_inputs, add_state_inputs, read_decoder_outputs

# The cache index of each cached row, each new token and each padding row; -1 where there is no token.
_KEY_POSITIONS = "key_positions"
_KEY_ALIGNMENT = 64  # an NPU computes in tiles
STEP_INPUT_NAMES = (INPUT_IDS, POSITION_IDS, _KEY_POSITIONS, LOGITS_INDICES, "n_valid")  # of `create_inputs`


class StepShape(NamedTuple):
    n_tokens: int
    n_rows: int  # of each KV cache
    n_outputs: int

    @classmethod
    def with_aligned_cache(cls, n_tokens: int, n_rows: int, n_outputs: int) -> Self:
        """The cache has at least one row, since an empty tensor crashes the NPU compiler."""
        n_rows = max(n_rows, 1)
        return cls(n_tokens, n_rows + _count_padding(n_rows), n_outputs)

    def bind_graph(self, graph: Graph) -> Graph:
        """Return `graph` with these sizes. If `n_rows` is 0, the cache length stays dynamic."""
        sizes = {"n_tokens": self.n_tokens, "n_outputs": self.n_outputs}
        sizes |= {"n_kv": self.n_rows + self.n_tokens + _count_padding(self.n_tokens)} if self.n_rows else {}
        return graph.bind(**{name: size for name, size in sizes.items() if name in graph.symbols})

    def create_inputs(
        self, token_ids: Sequence[int], positions: Sequence[int], n_past: int, is_static: bool
    ) -> dict[str, ArrayLike]:
        """Return the integer inputs of a step. Its last output is for the last of `token_ids`."""
        n_padding = self.n_tokens - len(token_ids)
        rows = np.arange(self.n_rows)
        new_rows = np.arange(n_past, n_past + self.n_tokens)
        padding_rows = np.full(_count_padding(self.n_tokens) if is_static else 0, -1)
        return {
            INPUT_IDS: [*token_ids, *[token_ids[-1]] * n_padding],
            POSITION_IDS: [*positions, *range(positions[-1] + 1, positions[-1] + 1 + n_padding)],
            _KEY_POSITIONS: np.concatenate([np.where(rows < n_past, rows, -1), new_rows, padding_rows]),
            LOGITS_INDICES: np.arange(len(token_ids) - self.n_outputs, len(token_ids)).clip(0),
            "n_valid": len(token_ids),
        }


class StatelessModels(NamedTuple):
    host: ov.Model  # for the CPU, in f32; it has no outputs if nothing depends on positions
    main: ov.Model


def get_kv_cache_names(graph: Graph) -> dict[Tensor, str]:
    """Return the name of each append cache, which is the one that paged attention would give it."""
    caches = dict.fromkeys(node.owner for node in graph.nodes if node.is_compute_op and node.owner.cache == "append")
    return {cache: f"{('key', 'value')[index % 2]}_cache.{index // 2}" for index, cache in enumerate(caches)}


def get_kv_row_shapes(graph: Graph) -> dict[str, list[int]]:
    """Return [heads, head size] by the name of each append cache."""
    return {name: [to_int(cache.ne[2]), to_int(cache.ne[0])] for cache, name in get_kv_cache_names(graph).items()}


def create_stateless_models(converter: Converter, graph: Graph, masks: Sequence[CausalMask]) -> StatelessModels:
    """`graph` must have the padded batch layout."""
    graph = graph.bind(n_seqs=1) if "n_seqs" in graph.symbols else graph
    ports = _CachePorts(get_kv_cache_names(graph), converter.target.cache_type)
    leaves = get_named_inputs(graph)
    n_tokens = leaves[INPUT_IDS].size
    with use_symbol_resolver(ports.resolve_symbol):
        inputs = {
            name: ports.add_input(name, "i32", [leaves[name].size])
            for name in (INPUT_IDS, LOGITS_INDICES)
            if name in leaves
        }
        inputs[POSITION_IDS] = ports.add_input(POSITION_IDS, "i32", [1, n_tokens])
        if masks:
            n_keys = leaves[masks[0].name].ne[0]
            keys = ports.add_input(_KEY_POSITIONS, "i32", [n_keys])
            queries = keys.slice(0, n_keys - _count_padding(n_tokens) - n_tokens, n_tokens)
            inputs |= {
                mask.name: build_causal_mask(mask, queries, keys, (keys >= 0)[None]) for mask in dict.fromkeys(masks)
            }
        inputs |= add_state_inputs(ports, graph) | add_embedding_inputs(ports, leaves)
        inputs[SEQUENCE_INDICES] = arange(1)
        n_valid = 1 if n_tokens == 1 else N_VALID
        for name, leaf in leaves.items():
            if name == IS_VALID:
                inputs[name] = where(arange(n_tokens) < emit_scalar(n_valid), 1, 0)
            elif name.startswith(LAST_ROWS_SELECTOR):
                inputs[name] = where(arange(leaf.ne[1])[:, None].equals(arange(leaf.ne[0]) + n_valid), 1, 0)
        inputs[INPUT_IDS] = inputs[INPUT_IDS].reshape(1, n_tokens)
        outputs = read_decoder_outputs(graph, converter.emit_builder_graph(graph, ports, inputs))
        model = ports.build_model({"logits": outputs["logits"]} | ports.new_rows | outputs)
        return StatelessModels(*split_host_subgraph(model, (POSITION_IDS, _KEY_POSITIONS, "n_valid")))


class _CachePorts(Ports):
    def __init__(self, names: Mapping[Tensor, str], dtype: str) -> None:
        super().__init__()
        self._names = names
        self._dtype = dtype
        self.new_rows: dict[str, Value] = {}

    def append_to_cache(self, cache: Tensor, new: Value) -> Value:
        _, n_heads, n_keys, head_size = cache.shape
        name = self._names[cache]
        n_padding = _count_padding(new.shape[2])
        past = self.add_input(name, self._dtype, [1, n_heads, n_keys - new.shape[2] - n_padding, head_size])
        rows = self.new_rows[f"{name}.out"] = new.astype(self._dtype)
        padding = [full([1, n_heads, n_padding, head_size], 0, self._dtype)] if n_padding else []
        return concat([past, rows, *padding], 2).astype(new.dtype)


def _count_padding(n_keys: Dim) -> int:
    return -n_keys % _KEY_ALIGNMENT if isinstance(n_keys, int) else 0
