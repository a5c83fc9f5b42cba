"""The recurrent states as the scan kernels read and write them. As ports, they would cost more time than the scans."""

from collections.abc import Sequence

from op_table.ggml.blocks import Array


class StateSlots:
    """The states of the next step's sequences. Only one step may use it at a time."""

    def __init__(self, widths: Sequence[int]) -> None:
        self.widths = widths  # the elements of each state, for one sequence
        self.sequence_count = 0
        self.addresses: list[int] = []  # of each previous state, and then of each new one
        self._arrays: list[Array] = []

    def set_buffers(self, previous_states: Sequence[Array], new_states: Sequence[Array]) -> None:
        """Each state is an f32 array of [sequences, width]."""
        arrays = [*previous_states, *new_states]
        expected = [(len(arrays[0]), width) for width in self.widths] * 2
        actual = [array.shape for array in arrays]
        if actual != expected or not all(array.dtype == "f4" and array.flags.carray for array in arrays):
            raise ValueError(f"the states must be contiguous f32 arrays of {expected}, but have the shapes {actual}")
        self.sequence_count = 0  # so that an interruption leaves no address without its array
        self._arrays = arrays
        self.addresses = [array.ctypes.data for array in arrays]
        self.sequence_count = len(arrays[0])

    def swap_buffers(self) -> None:
        self.addresses = self.addresses[len(self.widths) :] + self.addresses[: len(self.widths)]
