"""Runs a program on arrays, in blocks of tokens. Their sizes are validated before a pointer reaches machine code."""

import ctypes
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from op_table.ggml.blocks import Array
from op_table.kernels.kv_pools import KVPools
from op_table.kernels.matrix import ALIGNMENT, KernelMatrix, allocate_aligned
from op_table.kernels.program import SCANS, Program
from op_table.kernels.routing import BATCH_TOKENS
from op_table.kernels.stages import Stages
from op_table.kernels.state_slots import StateSlots

# A call runs every stage on a block of tokens, which bounds the workspace. Each expert gets only some of those tokens.
_ROUTED_BLOCK_TOKENS = 512


class _Memory(NamedTuple):
    array: Array
    address: int


_free_memory: list[_Memory] = []  # one for each concurrent call so far


class Executable:
    """A program with its weights. Any number of threads may run it at once, unless it uses a cache."""

    def __init__(
        self,
        program: Program,
        matrices: Sequence[KernelMatrix],
        constants: Sequence[Array] = (),
        kv_pools: KVPools | None = None,
        state_slots: StateSlots | None = None,
    ) -> None:
        self.program = program
        self.matrices = matrices
        has_experts = any(matrix.shape.matrix_count > 1 for matrix in matrices)
        self._block_tokens = _ROUTED_BLOCK_TOKENS if has_experts else BATCH_TOKENS
        self._state_slots = state_slots if any(step.function in SCANS for step in program.steps) else None
        state_widths = self._state_slots.widths if self._state_slots else ()
        self._stages = stages = Stages(program, matrices, constants, kv_pools, state_widths, self._block_tokens)
        self._call = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(stages.function_address)
        self._token_bytes = [4 * width for width in (*program.input_widths, *program.output_widths)]
        self._state_bytes = [4 * width for width in state_widths] * 2
        self._pack_arguments = struct.Struct(f"{4 + len(self._token_bytes) + len(self._state_bytes)}q").pack
        self._workspace_offset = stages.frame_bytes + -stages.frame_bytes % ALIGNMENT
        self._memory_bytes = self._workspace_offset + 4 * program.workspace_width * self._block_tokens

    def run_tokens(self, arrays: Sequence[Array]) -> None:
        """`arrays` are the inputs and then the outputs. They are contiguous, and have f32 values or i32 indices."""
        sizes = [array.nbytes for array in arrays]
        sequence_count = token_count = sizes[0] // self._token_bytes[0]
        if sizes != [token_count * size for size in self._token_bytes]:
            raise ValueError(f"arrays of {sizes} bytes cannot hold tokens of {self._token_bytes} bytes")
        if not token_count:
            return
        # Faster than `array.ctypes.data`, and raises TypeError unless the array is contiguous and writable.
        addresses = [*map(ctypes.addressof, map(ctypes.c_char.from_buffer, arrays))]
        if self._state_slots:
            sequence_count = self._state_slots.sequence_count
            if not sequence_count or token_count % sequence_count:
                raise ValueError(f"{token_count} tokens cannot be divided among {sequence_count} sequences")
            addresses += self._state_slots.addresses
        memory = _acquire_memory(self._memory_bytes)
        workspace = memory.address + self._workspace_offset
        for *counts, block_addresses in self._split_into_blocks(token_count, sequence_count, addresses):
            self._call(
                memory.address, self._pack_arguments(*counts, 0, workspace, *block_addresses), self._stages.address
            )
        _free_memory.append(memory)

    def _split_into_blocks(
        self, token_count: int, sequence_count: int, addresses: list[int]
    ) -> Iterator[tuple[int, int, list[int]]]:
        """Yield the counts and addresses of each block. A block has entire sequences, or a part of one."""
        if token_count <= self._block_tokens:
            yield token_count, sequence_count, addresses
            return
        length = token_count // sequence_count
        block_sequences = max(self._block_tokens // length, 1)
        state_addresses = addresses[len(self._token_bytes) :]
        for sequence in range(0, sequence_count, block_sequences):
            count = min(block_sequences, sequence_count - sequence)
            states = [
                address + sequence * size for address, size in zip(state_addresses, self._state_bytes, strict=True)
            ]
            end = (sequence + count) * length
            for token in range(sequence * length, end, self._block_tokens):
                rows = [address + token * size for address, size in zip(addresses, self._token_bytes, strict=False)]
                yield min(self._block_tokens, end - token), count, rows + states
                states = states[len(states) // 2 :] * 2  # the next part continues from the new states


def _acquire_memory(byte_count: int) -> _Memory:
    try:
        if len((memory := _free_memory.pop()).array) >= byte_count:
            return memory
    except IndexError:
        pass
    array = allocate_aligned(byte_count)
    return _Memory(array, array.ctypes.data)
