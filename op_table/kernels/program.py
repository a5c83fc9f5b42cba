"""The description of one native call: steps that each apply to every token. It does not depend on the token count.

A buffer holds a fixed number of 32-bit elements for each token, its width. All sizes here are in such elements.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from op_table.ggml.tensor import Tensor

FUSED_OP = "FUSED"
# The functions of a step that are not row functions or router functions.
MATMUL = "MUL_MAT"
ATTENTION = "PAGED_ATTENTION"
SCANS = CONVOLUTION, SELECTIVE_SCAN, DELTA_RULE = "CAUSAL_CONVOLUTION", "SELECTIVE_SCAN", "DELTA_RULE"


class Space(Enum):
    INPUT = auto()
    OUTPUT = auto()
    WORKSPACE = auto()  # one buffer, for the values that only this program reads
    PREVIOUS_STATE = auto()  # the width of a state is for each sequence
    STATE = auto()
    CONSTANT = auto()  # every token reads the same elements


class Operand(NamedTuple):
    """The location of a step's rows among one token's elements. The elements of a row are contiguous."""

    space: Space
    buffer_index: int  # among the buffers of its space
    offset: int = 0
    row_stride: int = 0


class AttentionShape(NamedTuple):
    head_count: int
    kv_head_count: int
    key_size: int
    value_size: int


class ScanShape(NamedTuple):
    """The state of a head has `state_size` elements for each of its `head_size` outputs."""

    head_count: int
    head_size: int
    state_size: int
    group_count: int = 1  # of heads that share the vectors which write and read the state
    decay_size: int = 1  # 1, or `state_size` if each element has its own decay


class Step(NamedTuple):
    """For each of a token's rows, `function` writes `length` elements to `operands[0]`, and reads the others.

    A matmul reads a row of activations, and an expert id if it has a third operand. The rows of attention are heads,
    and its parameters are the layer's index, the window and the scale. A scan has one row for each operand, and
    its parameter is the index of its state.
    """

    function: str
    row_count: int
    length: int
    operands: tuple[Operand, ...]
    parameters: tuple[float, ...] = ()
    matrix_index: int = 0
    shape: AttentionShape | ScanShape | None = None


@dataclass(frozen=True)
class Program:
    steps: tuple[Step, ...]
    input_widths: tuple[int, ...]
    output_widths: tuple[int, ...]
    workspace_width: int = 0
    integer_outputs: tuple[int, ...] = ()  # the indices of the outputs that are i32, and not f32


@dataclass(eq=False, repr=False, kw_only=True)
class FusedTensor(Tensor):
    """The outputs of `program`, one after another. `src` holds its matrices, its constants, and its inputs."""

    program: Program
    matrix_count: int


def describe_matmul(row_count: int, column_count: int, slot_count: int = 0, input_count: int = 1) -> Program:
    """Return the program of one matmul. With experts, a token has `slot_count` ids, and one input or one per slot."""
    operands = (
        Operand(Space.OUTPUT, 0, row_stride=row_count),
        Operand(Space.INPUT, 0, row_stride=column_count * (input_count > 1)),
    )
    if not slot_count:
        return Program((Step(MATMUL, 1, row_count, operands),), (column_count,), (row_count,))
    step = Step(MATMUL, slot_count, row_count, (*operands, Operand(Space.INPUT, 1, row_stride=1)))
    return Program((step,), (input_count * column_count, slot_count), (slot_count * row_count,))
