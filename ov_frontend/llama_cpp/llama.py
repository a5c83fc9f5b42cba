"""Wrappers of llama_model and llama_context, which use `OpenVINOBackend`."""

import ctypes
import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from op_table.errors import DeviceError, FormatError, UnsupportedError
from op_table.ggml.blocks import Array
from op_table.ggml.types import Type
from ov_frontend.formats.gguf_file import list_shard_names
from ov_frontend.llama_cpp.backend import ComputeCallback, get_backend
from ov_frontend.llama_cpp.library import require_library_directory
from ov_frontend.llama_cpp.reader import LiveGraph, read_graph, view_bytes


class LlamaCppModel:
    def __init__(self, path: Path, adapters: Sequence[tuple[Path, float]] = (), *, header_only: bool = False) -> None:
        """Load the model at `path`. With `header_only`, no weights are read and the model cannot run."""
        self.path = path
        self.backend = get_backend(require_library_directory())
        llama = self.backend.llama
        self.llama = llama
        self._devices = (ctypes.c_void_p * 2)(ctypes.addressof(self.backend.device))
        params = llama.llama_model_default_params()
        params.devices = ctypes.addressof(self._devices)
        params.lazy_mode = 0
        params.use_extra_bufts = False  # extra buffer types repack the weights
        params.vocab_only = header_only
        with self.backend.guard_call():
            self.pointer = llama.llama_model_load_from_file(
                os.fsencode(path.with_name(list_shard_names(path.name)[0])), params
            )
        if not self.pointer:
            error_type = UnsupportedError if "unknown" in self.backend.last_error else FormatError
            raise error_type(f"llama.cpp cannot load {path}: {self.backend.last_error}")
        weakref.finalize(self, llama.llama_model_free, self.pointer).atexit = False
        if llama.llama_model_has_encoder(self.pointer):
            raise self.create_non_decoder_error()
        self.n_vocab: int = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.pointer))
        self.adapters = (ctypes.c_void_p * len(adapters))(*(self._load_adapter(file) for file, _ in adapters))
        self.adapter_scales = (ctypes.c_float * len(adapters))(*(scale for _, scale in adapters))

    def create_non_decoder_error(self) -> UnsupportedError:
        return UnsupportedError(f"{self.path.name} is not a causal decoder; only those can use graphs from llama.cpp")

    def _load_adapter(self, path: Path) -> int:
        """Load the LoRA adapter at `path` and return its address. llama.cpp frees it with the model."""
        with self.backend.guard_call():
            adapter = self.llama.llama_adapter_lora_init(self.pointer, os.fsencode(path))
        if not adapter:
            raise FormatError(f"llama.cpp cannot load the adapter {path}: {self.backend.last_error}")
        return adapter


class LlamaCppContext:
    """The caches of one sequence, and llama.cpp's metadata about the tokens in them."""

    def __init__(self, model: LlamaCppModel, n_context: int, n_batch: int, cache_type: Type) -> None:
        self._model = model
        self._llama = model.llama
        self._n_batch = min(n_batch, n_context)
        params = self._llama.llama_context_default_params()
        params.n_ctx = n_context
        params.n_batch = n_batch
        params.n_ubatch = n_batch
        params.n_outputs_max_per_seq = 0
        params.type_k = params.type_v = cache_type.id
        params.n_threads = params.n_threads_batch = 1
        params.abort_callback = model.backend.on_cpu_node
        try:
            with model.backend.guard_call():
                self._pointer = self._llama.llama_init_from_model(model.pointer, params)
        except MemoryError:
            raise DeviceError(f"not enough memory for a context of {n_context} tokens; reduce `context`") from None
        if not self._pointer:
            raise UnsupportedError(f"llama.cpp cannot run {model.path.name}: {model.backend.last_error}")
        weakref.finalize(self, _free_context, model, self._pointer).atexit = False
        self._buffers = model.backend.new_buffers
        self._memory = self._llama.llama_get_memory(self._pointer)
        if not self._memory:
            raise model.create_non_decoder_error()
        if model.adapters:
            self._llama.llama_set_adapters_lora(
                self._pointer, model.adapters, len(model.adapters), model.adapter_scales
            )
        self._n_cached: int | None = 0  # None if the cache metadata is invalid, as after a failure

    def decode_tokens(self, token_ids: Sequence[int], logits_indices: Sequence[int], compute: ComputeCallback) -> Array:
        """Append `token_ids` and return the logits at `logits_indices`, in memory that the next call overwrites."""
        token_array = np.array(token_ids, "i4")
        output_flags = np.zeros(len(token_ids), "i1")
        backend = self._model.backend
        output_flags[logits_indices] = 1
        batch = self._llama.llama_batch_get_one(token_array.ctypes.data, len(token_array))
        batch.logits = output_flags.ctypes.data
        previous_length = self._n_cached
        self._n_cached = None
        computed_graphs = list[int]()

        def compute_and_count(graph_address: int) -> None:
            compute(graph_address)
            computed_graphs.append(graph_address)

        with backend.guard_call(compute_and_count):
            status = self._llama.llama_decode(self._pointer, batch)
        if status or len(computed_graphs) != 1 or not (logits := self._llama.llama_get_logits(self._pointer)):
            cause = backend.last_error if status else "expected exactly one graph, which outputs logits"
            raise UnsupportedError(f"llama.cpp cannot run {self._model.path.name}: {cause}")
        self._n_cached = None if previous_length is None else previous_length + len(token_ids)
        n_rows = len(logits_indices)
        return view_bytes(logits, 4 * n_rows * self._model.n_vocab).view("f4").reshape(n_rows, -1)

    def read_graph(self, graph_address: int) -> LiveGraph:
        """Read a graph. Constants that this context owns become inputs, although llama.cpp marks them as weights.

        They are freed with the context, and a compiled model outlives it.
        """
        live_graph = read_graph(self._llama, graph_address)
        for leaf in live_graph.weights:
            if live_graph.struct_by_tensor[leaf].buffer in self._buffers:
                leaf.role = "input"
        return live_graph

    def invalidate_cache_metadata(self) -> None:
        """Make the next `sync_cache_metadata` rebuild the metadata."""
        self._n_cached = None

    def sync_cache_metadata(self, token_ids: Sequence[int]) -> None:
        """Make llama.cpp's metadata describe caches that hold `token_ids`, without changing the caches' contents."""
        if self._n_cached == len(token_ids):
            return
        has_extra_tokens = self._n_cached is not None and 0 < len(token_ids) < self._n_cached
        if has_extra_tokens and self._llama.llama_memory_seq_rm(self._memory, 0, len(token_ids), -1):
            self._n_cached = len(token_ids)
            return
        self._llama.llama_memory_clear(self._memory, False)
        self._n_cached = 0
        for start in range(0, len(token_ids), self._n_batch):
            self.decode_tokens(token_ids[start : start + self._n_batch], [-1], lambda _: None)


def _free_context(model: LlamaCppModel, context: int) -> None:
    """Free `context`. Its finalizer holds `model`, so the model outlives all of its contexts."""
    model.llama.llama_free(context)
