"""Applies consecutive row functions to one token before the next, so that its values stay in the cache."""

import numpy as np
from llvmlite import ir

from op_table.kernels.codegen import I64, POINTER, VOID, get_field_offset
from op_table.kernels.frame import OPERAND_DTYPE, start_frame_function

MAX_PARAMETER_COUNT = 2
ROW_OPERAND_NAMES = ("output", "a", "b")

ROW_STAGE_DTYPE = np.dtype([(name, "i8") for name in ("function", "steps", "step_count", "elements_per_token")])
ROW_STEP_DTYPE = np.dtype(
    [
        *((name, "i8") for name in ("function", "row_count", "length")),
        ("parameters", "f4", MAX_PARAMETER_COUNT),
        *((name, OPERAND_DTYPE) for name in ROW_OPERAND_NAMES),
    ]
)

_MIN_PARALLEL_ELEMENTS = 1 << 15  # fewer take less time than waking the threads


def build_row_stage(module: ir.Module, name: str) -> None:
    worker = _build_row_worker(module)
    builder, frame = start_frame_function(module, name)
    element_count = builder.mul(frame.token_count, builder.load_fields(frame.stage, ROW_STAGE_DTYPE).elements_per_token)
    is_large = builder.icmp_signed(">=", element_count, I64(_MIN_PARALLEL_ELEMENTS))
    frame.run_workers(worker, builder.and_(is_large, builder.icmp_signed(">", frame.token_count, I64(1))))
    builder.ret_void()


def _build_row_worker(module: ir.Module) -> ir.Function:
    builder, frame = start_frame_function(module, "compute_tokens")
    stage = builder.load_fields(frame.stage, ROW_STAGE_DTYPE)
    with frame.claim_items(frame.token_count) as token, builder.emit_loop(0, stage.step_count) as index:
        record = builder.index_array(builder.inttoptr(stage.steps, POINTER), index, ROW_STEP_DTYPE.itemsize)
        step = builder.load_fields(record, ROW_STEP_DTYPE)
        parameters = builder.compute_address(record, get_field_offset(ROW_STEP_DTYPE, "parameters"))
        with builder.emit_loop(0, step.row_count) as row:
            rows = [frame.locate_row(record, ROW_STEP_DTYPE, name, token, row) for name in ROW_OPERAND_NAMES]
            builder.call_address(step.function, VOID, *rows, step.length, parameters)
    builder.ret_void()
    return builder.function
