"""Translates the nodes that run in kernels: a fused node, or a matmul that is not part of one."""

from op_table.context import Op
from op_table.emit import tile_to
from op_table.ggml.dims import to_int
from op_table.kernels.executable import Executable
from op_table.kernels.kv_pools import KVPools
from op_table.kernels.operation import emit_operation
from op_table.kernels.program import FusedTensor, describe_matmul
from op_table.kernels.state_slots import StateSlots
from op_table.value import Value


def translate_fused_node(op: Op, kv_pools: KVPools | None, state_slots: StateSlots | None) -> list[Value]:
    node = op.node
    assert isinstance(node, FusedTensor)
    first_input = len(node.src) - len(node.program.input_widths)
    matrices = [op.get_kernel_matrix(index) for index in range(node.matrix_count)]
    constants = [op.get_float_array(index) for index in range(node.matrix_count, first_input)]
    inputs = [op.input(index) for index in range(first_input, len(node.src))]
    return _emit_executable(op, Executable(node.program, matrices, constants, kv_pools, state_slots), inputs)


def emit_kernel_matmul(op: Op, x: Value, expert_ids: Value | None = None) -> Value:
    """Return `x @ matrix.T`, or with `expert_ids`, [tokens, slots], one such row for each slot."""
    matrix = op.get_kernel_matrix(0)
    _, row_count, column_count = matrix.shape
    if expert_ids is None:
        return _emit_executable(op, Executable(describe_matmul(row_count, column_count), [matrix]), [x])[0]
    x = x if x.shape[1] == 1 else tile_to(x, (*expert_ids.shape, column_count))
    program = describe_matmul(row_count, column_count, to_int(expert_ids.shape[1]), to_int(x.shape[1]))
    return _emit_executable(op, Executable(program, [matrix]), [x, expert_ids.astype("i32")])[0]


def _emit_executable(op: Op, executable: Executable, inputs: list[Value]) -> list[Value]:
    operation, outputs = emit_operation(executable, inputs)
    op.keep_alive(operation)
    return outputs
