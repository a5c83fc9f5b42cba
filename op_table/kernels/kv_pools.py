"""The paged KV cache as the attention kernel reads it. It is the memory of the CPU plugin's paged attention."""

from collections.abc import Sequence

import numpy as np

from op_table.ggml.blocks import Array

BLOCK_TOKENS = 32  # fixed by the CPU plugin
POOLS_DTYPE = np.dtype([(name, "i8") for name in ("addresses", "block_table", "block_table_length")])


class KVPools:
    """The cache of each attention layer, and the blocks of the next step. Only one step may use it at a time."""

    def __init__(self, row_shapes: Sequence[tuple[int, ...]]) -> None:
        """`row_shapes` has the head count and head size of each layer's keys, and then of its values."""
        self.row_shapes = row_shapes
        self.record = np.zeros(1, POOLS_DTYPE)  # the machine code reads it; with no blocks, attention gives zeros
        self._pools: Sequence[Array] = ()
        self._addresses = np.zeros(len(row_shapes), "i8")
        self.block_count = 0
        self._block_table = np.zeros(0, "i8")

    def set_pools(self, pools: Sequence[Array]) -> None:
        """Each pool is an f16 array of [blocks, heads, 32, head size]."""
        block_count = len(pools[0])
        expected = [(block_count, head_count, BLOCK_TOKENS, size) for head_count, size in self.row_shapes]
        actual = [pool.shape for pool in pools]
        if actual != expected or not all(pool.dtype == "f2" and pool.flags.carray for pool in pools):
            raise ValueError(f"the KV cache must be contiguous f16 arrays of {expected}, but has the shapes {actual}")
        self.release_pools()
        self._pools = pools
        self._addresses[:] = [pool.ctypes.data for pool in pools]
        self.block_count = block_count

    def release_pools(self) -> None:
        self.set_block_table([])
        self.block_count = 0
        self._pools = ()

    def set_block_table(self, block_indices: Sequence[int]) -> None:
        """`block_indices` joins the blocks of the step's sequences."""
        table = np.array(block_indices, "i8")
        if len(table) and not 0 <= table.min() <= table.max() < self.block_count:
            raise ValueError(f"a block index is outside the {self.block_count} blocks of the KV cache")
        self.record[0] = self._addresses.ctypes.data, table.ctypes.data, len(table)
        self._block_table = table
