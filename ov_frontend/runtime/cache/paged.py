"""The KV cache of paged attention: a pool of blocks, and a table of block indices for each sequence."""

import weakref
from collections import Counter

import numpy as np
import openvino as ov

from op_table.ggml.blocks import Array
from op_table.kernels.kv_pools import BLOCK_TOKENS, KVPools
from ov_frontend.runtime.backend.infer_request import InferRequest
from ov_frontend.runtime.cache.base import KVCache, SequenceState
from ov_frontend.runtime.cache.block_formats import BlockFormat, read_block_format

_INITIAL_BLOCK_COUNT = 256  # growing copies the pool, while unused blocks take no memory


class PagedKVCache(KVCache):
    """Each key or value tensor has a pool, indexed by block. Sequences with a common prefix share its blocks."""

    def __init__(self) -> None:
        super().__init__({})
        self._formats: dict[str, BlockFormat] = {}
        self.block_count = 0
        self._requests: list[InferRequest] = []
        self._pools: dict[str, Array] = {}
        self._kernel_pools: KVPools | None = None
        self._kernel_pool_names: list[str] = []
        self._block_tables = weakref.WeakKeyDictionary[SequenceState, list[int]]()
        self._reference_counts = Counter[int]()
        self._free_blocks: list[int] = []
        self._pending_frees: list[list[int]] = []  # the block tables of dropped sequences

    @property
    def pool_bytes(self) -> int:
        return sum(pool.nbytes for pool in self._pools.values())

    def attach_request(self, request: InferRequest) -> None:
        """Bind the pools to `request`, now and whenever they grow. The first request determines their layout."""
        if not self._requests:
            for port in request.compiled_model.inputs:
                if port.any_name.startswith(("key_cache.", "value_cache.")):
                    self._formats[port.any_name] = read_block_format(request.compiled_model, port)
                    self.row_shapes[port.any_name] = self._formats[port.any_name].row_shape
        self._requests.append(request)
        for name, pool in self._pools.items():
            request.bind_tensor(name, self._formats[name].wrap_pool(pool))

    def create_kernel_pools(self, names: list[str]) -> KVPools | None:
        """Return the attention kernel's view of these pools, or None if their type is not f16."""
        if all(self._requests[0].compiled_model.input(name).element_type == ov.Type.f16 for name in names):
            self._kernel_pool_names = names
            self._kernel_pools = KVPools([(*self.row_shapes[name],) for name in names])
        return self._kernel_pools

    def select_kernel_blocks(self, block_indices: list[int]) -> None:
        """Give the attention kernel the blocks of the next step."""
        if self._kernel_pools:
            if not self._kernel_pools.block_count:
                self._kernel_pools.set_pools([self._pools[name] for name in self._kernel_pool_names])
            self._kernel_pools.set_block_table(block_indices)

    def get_block_table(self, sequence: SequenceState) -> list[int]:
        while self._pending_frees:
            self._resize_table(self._pending_frees.pop(), 0)
        if (table := self._block_tables.get(sequence)) is None:
            table = self._block_tables[sequence] = []
            # The finalizer can run on any thread, so it only appends to `_pending_frees`.
            weakref.finalize(sequence, self._pending_frees.append, table).atexit = False
        return table

    def reserve_rows(self, sequence: SequenceState, n_rows: int) -> None:
        table = self.get_block_table(sequence)
        n_cached = len(sequence.token_ids)
        index = n_cached // BLOCK_TOKENS
        if n_rows > n_cached and index < len(table) and self._reference_counts[table[index]] > 1:  # copy on write
            copy = self._allocate_block()
            for pool in self._pools.values():
                pool[copy] = pool[table[index]]
            self._reference_counts[table[index]] -= 1
            table[index] = copy
        self._resize_table(table, n_rows)

    def trim_sequence(self, sequence: SequenceState, length: int) -> None:
        self._resize_table(self.get_block_table(sequence), length)

    def copy_prefix(self, source: SequenceState, destination: SequenceState, length: int) -> None:
        blocks = self.get_block_table(source)[: _count_blocks(length)]
        self.get_block_table(destination).extend(blocks)
        self._reference_counts.update(blocks)

    def read_rows(self, name: str, sequence: SequenceState) -> Array:
        if not (table := self.get_block_table(sequence)):
            return np.zeros((0, *self.row_shapes[name]), "f4")
        values = self._formats[name].decode_blocks(self._pools[name][table])
        return values.swapaxes(1, 2).reshape(-1, *self.row_shapes[name])[: len(sequence.token_ids)]

    def append_rows(self, name: str, sequence: SequenceState, rows: Array) -> None:
        if not len(rows):
            return
        # Only entire blocks can be quantized. Padding with the last row leaves the range of each channel unchanged.
        first_block, cached_count = divmod(len(sequence.token_ids), BLOCK_TOKENS)
        if cached_count:
            rows = np.concatenate([self.read_rows(name, sequence)[-cached_count:], rows])
        rows = np.pad(rows, [(0, -len(rows) % BLOCK_TOKENS), (0, 0), (0, 0)], "edge")
        blocks = self._formats[name].encode_blocks(rows.reshape(-1, BLOCK_TOKENS, *rows.shape[1:]).swapaxes(1, 2))
        self._pools[name][self.get_block_table(sequence)[first_block:][: len(blocks)]] = blocks

    def _resize_table(self, table: list[int], n_rows: int) -> None:
        block_count = _count_blocks(n_rows)
        while len(table) > block_count:
            self._reference_counts[block := table.pop()] -= 1
            if not self._reference_counts[block]:
                self._free_blocks.append(block)
        while len(table) < block_count:
            table.append(self._allocate_block())

    def _allocate_block(self) -> int:
        if not self._free_blocks:
            self._grow_pools(max(2 * self.block_count, _INITIAL_BLOCK_COUNT))
        self._reference_counts[self._free_blocks[-1]] = 1
        return self._free_blocks.pop()

    def _grow_pools(self, block_count: int) -> None:
        if self._kernel_pools:
            self._kernel_pools.release_pools()
        # One pool at a time, so that the full cache is never held twice.
        for name, block_format in self._formats.items():
            pool = block_format.allocate_pool(block_count)
            if self.block_count:
                pool[: self.block_count] = self._pools[name][: self.block_count]
            for request in self._requests:
                request.bind_tensor(name, block_format.wrap_pool(pool))
            self._pools[name] = pool
        self._free_blocks += reversed(range(self.block_count, block_count))
        self.block_count = block_count


def _count_blocks(n_rows: int) -> int:
    return -(-n_rows // BLOCK_TOKENS)
