"""Assigns memory to the values of lowered nodes, and joins their steps into the program of one fused node."""

from collections.abc import Iterable, Mapping

from op_table.ggml.dims import Dim, to_int
from op_table.ggml.tensor import Tensor, node
from op_table.ggml.types import F32
from op_table.kernels.program import FUSED_OP, FusedTensor, Operand, Program, Space, Step
from ov_frontend.passes.fusion.lowering import LoweredNode
from ov_frontend.passes.fusion.rows import LoweredStep, Rows

_ALIGNMENT_ELEMENTS = 16  # a cache line


def assemble_fused_node(members: Mapping[Tensor, LoweredNode], outputs: list[Tensor], token_count: Dim) -> FusedTensor:
    steps = _remove_copies([step for lowered in members.values() for step in lowered.steps], outputs)
    owners = dict.fromkeys(rows.owner for step in steps for rows in step.operands)
    constants = [owner for owner in owners if owner.role == "weight"]
    inputs = [owner for owner in owners if owner.role != "weight" and owner not in members]
    matrices = list(dict.fromkeys(step.matrix for step in steps if step.matrix))
    widths = {owner: to_int(owner.size // token_count) for owner in owners if owner.role != "weight"}

    temporaries = {owner: width for owner, width in widths.items() if owner in members and owner not in outputs}
    offsets, workspace_width = _allocate_workspace(steps, temporaries)
    locations = {owner: Operand(Space.WORKSPACE, 0, offset) for owner, offset in offsets.items()}
    for space, buffers in ((Space.CONSTANT, constants), (Space.INPUT, inputs), (Space.OUTPUT, outputs)):
        locations |= {owner: Operand(space, index) for index, owner in enumerate(buffers)}

    def locate_rows(rows: Rows) -> Operand:
        location = locations[rows.owner]
        return location._replace(offset=location.offset + rows.offset, row_stride=rows.row_stride)

    def assemble_step(step: LoweredStep) -> Step:
        output = step.operands[0]
        operands = tuple(map(locate_rows, step.operands))
        matrix_index = matrices.index(step.matrix) if step.matrix else 0
        return Step(
            step.function,
            output.row_count,
            output.length,
            operands,
            step.parameters,
            matrix_index,
            step.shape,
        )

    input_widths, output_widths = (tuple(widths[owner] for owner in buffers) for buffers in (inputs, outputs))
    integer_outputs = tuple(index for index, output in enumerate(outputs) if output.type.is_integer)
    result = node(FUSED_OP, F32, [sum(output_widths) * token_count])
    return FusedTensor(
        FUSED_OP,
        F32,
        result.ne,
        result.nb,
        (*matrices, *constants, *inputs),
        origins=tuple(origin for member in members for origin in member.origins),
        program=Program(
            tuple(map(assemble_step, steps)), input_widths, output_widths, workspace_width, integer_outputs
        ),
        matrix_count=len(matrices),
    )


def _remove_copies(steps: Iterable[LoweredStep], outputs: list[Tensor]) -> list[LoweredStep]:
    """A copy of one contiguous run of each token is not needed: its readers read the source."""
    sources: dict[Tensor, Rows] = {}
    remaining_steps = []

    def resolve_rows(rows: Rows) -> Rows:
        source = sources.get(rows.owner)
        return rows._replace(owner=source.owner, offset=source.offset + rows.offset) if source else rows

    for step in steps:
        output, source, *_ = operands = tuple(map(resolve_rows, step.operands))
        is_contiguous = source.row_count == 1 or source.row_stride == source.length
        is_complete_copy = step.function == output.owner.op == "CONT"
        if is_complete_copy and is_contiguous and output.owner not in outputs:
            sources[output.owner] = source
        else:
            remaining_steps.append(step._replace(operands=operands))
    return remaining_steps


def _allocate_workspace(steps: list[LoweredStep], widths: Mapping[Tensor, int]) -> tuple[dict[Tensor, int], int]:
    """Return the offset of each value, which is the first gap among the live values that fits it, and the width."""
    last_uses = {rows.owner: index for index, step in enumerate(steps) for rows in step.operands}
    ranges: dict[Tensor, tuple[int, int]] = {}
    for index, step in enumerate(steps):
        if (owner := step.operands[0].owner) in widths and owner not in ranges:
            width = widths[owner] + -widths[owner] % _ALIGNMENT_ELEMENTS
            offset = 0
            for start, end in sorted(span for other, span in ranges.items() if last_uses[other] >= index):
                if offset + width > start:
                    offset = end
            ranges[owner] = offset, offset + width
    return {owner: start for owner, (start, _) in ranges.items()}, max((end for _, end in ranges.values()), default=0)
