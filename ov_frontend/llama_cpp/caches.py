"""The runtime's cache interfaces, over the memory of llama.cpp. Each sequence has a separate llama.cpp context."""

import weakref
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from op_table.ggml import to_int
from op_table.ggml.blocks import Array
from ov_frontend.llama_cpp.llama import LlamaCppContext
from ov_frontend.llama_cpp.reader import LiveGraph
from ov_frontend.llama_cpp.step_graph import find_row_writes
from ov_frontend.runtime.cache.base import KVCache, SequenceState
from ov_frontend.runtime.cache.recurrent import RecurrentCache

_PROBE_TOKEN_COUNT = 2


class CacheLayout(NamedTuple):
    """The caches of one context, as the graph of a few tokens shows them without being computed."""

    live_graph: LiveGraph
    rows: dict[str, Array]  # the caches with one row for each token, as [rows, 1, width]
    states: dict[str, Array]  # all other caches, flattened


class SequenceContext:
    def __init__(self, context: LlamaCppContext, n_context: int) -> None:
        self.context = context
        self._n_context = n_context

    @cached_property
    def cache_layout(self) -> CacheLayout:
        layouts = []
        n_tokens = min(_PROBE_TOKEN_COUNT, self._n_context)
        self.context.sync_cache_metadata([])
        self.context.decode_tokens(
            [0] * n_tokens, [-1], lambda graph: layouts.append(self._read_layout(graph, n_tokens))
        )
        self.context.invalidate_cache_metadata()
        return layouts[0]

    def _read_layout(self, graph_address: int, n_tokens: int) -> CacheLayout:
        live_graph = self.context.read_graph(graph_address)
        row_indices = {
            node.owner: live_graph.view_array(node.src[1]) for node in find_row_writes(live_graph.nodes) if node.src[1]
        }
        layout = CacheLayout(live_graph, {}, {})
        for index, cache in enumerate(live_graph.written_states):
            has_row_per_token = cache in row_indices and row_indices[cache].ravel().tolist() == list(range(n_tokens))
            if has_row_per_token and to_int(cache.ne[1]) >= self._n_context:
                layout.rows[f"cache.{index}"] = live_graph.view_array(cache)[0, 0, :, None]
            else:
                layout.states[f"cache.{index}"] = live_graph.view_array(cache).reshape(-1)
        return layout


class SequenceContexts:
    """A context is created on first use, and freed with its sequence."""

    def __init__(self, create_context: Callable[[], SequenceContext]) -> None:
        self._create_context = create_context
        self._contexts = weakref.WeakKeyDictionary[SequenceState, SequenceContext]()

    def __getitem__(self, sequence: SequenceState) -> SequenceContext:
        if sequence not in self._contexts:
            self._contexts[sequence] = self._create_context()
        return self._contexts[sequence]


class LlamaCppKVCache(KVCache):
    def __init__(self, contexts: SequenceContexts, layout: CacheLayout) -> None:
        super().__init__({name: list(rows.shape[1:]) for name, rows in layout.rows.items()})
        self._contexts = contexts

    def reserve_rows(self, sequence: SequenceState, n_rows: int) -> None:
        """A context is created with all of its rows."""

    def read_rows(self, name: str, sequence: SequenceState) -> Array:
        return self._contexts[sequence].cache_layout.rows[name][: len(sequence.token_ids)]

    def append_rows(self, name: str, sequence: SequenceState, rows: Array) -> None:
        self._contexts[sequence].cache_layout.rows[name][len(sequence.token_ids) :][: len(rows)] = rows


class LlamaCppRecurrentCache(RecurrentCache):
    def __init__(self, contexts: SequenceContexts, layout: CacheLayout) -> None:
        super().__init__({name: len(state) for name, state in layout.states.items()})
        self._contexts = contexts

    def read_state(self, sequence: SequenceState) -> Array:
        states = self._contexts[sequence].cache_layout.states
        return np.concatenate([states[name] for name in self.state_sizes], dtype="f4")

    def write_state(self, sequence: SequenceState, state: Array | None) -> None:
        sequence_context = self._contexts[sequence]
        start = 0
        for name, size in self.state_sizes.items():
            sequence_context.cache_layout.states[name][:] = 0 if state is None else state[start : start + size]
            start += size
        sequence_context.context.invalidate_cache_metadata()
