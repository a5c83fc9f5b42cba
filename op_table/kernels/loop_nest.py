"""The loop nest of a quantized matmul, for every weight type and instruction set.

The threads first quantize each slot's input, and then multiply (batch, panel) pairs. routing.py defines both terms.
"""

from itertools import product

from llvmlite import ir

from op_table.kernels import activations
from op_table.kernels.codegen import F32, I8, I32, I64, POINTER, VOID, FunctionBuilder, IRValue
from op_table.kernels.frame import CACHE_LINE_BYTES, start_frame_function
from op_table.kernels.routing import BATCH_DTYPE, SLOT_DTYPE, Routing
from op_table.kernels.weight_formats import CHUNK_COLUMNS, PANEL_VECTORS, STEP_COLUMNS, WeightFormat

ENTRY_POINT = "multiply"  # the function of the stage

_PREFETCH_BYTES = 1024
_MIN_PARALLEL_CHUNKS = 1024  # quantizing fewer chunks takes less time than waking the threads


def build_matmul_stage(module: ir.Module, weight_format: WeightFormat) -> None:
    builder, frame = start_frame_function(module, ENTRY_POINT)
    routing = Routing(builder, frame)
    builder.call_address(routing.stage.route_slots, VOID, frame.address)
    chunk_count = builder.mul(routing.slot_count, routing.stage.chunk_count)
    is_large = builder.icmp_signed(">=", chunk_count, I64(_MIN_PARALLEL_CHUNKS))
    frame.run_workers(_build_quantization_worker(module, weight_format), is_large)
    frame.run_workers(_build_matmul_worker(module, weight_format))
    builder.ret_void()


def _build_quantization_worker(module: ir.Module, weight_format: WeightFormat) -> ir.Function:
    quantize = activations.build_quantizer(module, weight_format)
    quantize.linkage = "internal"
    builder, frame = start_frame_function(module, "quantize_slots")
    routing = Routing(builder, frame)
    with frame.claim_items(routing.load_routed_count()) as index:
        values = builder.inttoptr(builder.load_fields(routing.locate_slot(index), SLOT_DTYPE).input, POINTER)
        builder.call(quantize, [values, routing.locate_records(index), routing.stage.chunk_count])
    builder.ret_void()
    return builder.function


def _build_matmul_worker(module: ir.Module, weight_format: WeightFormat) -> ir.Function:
    tile_token_count = weight_format.isa.tile_token_count
    tiles = {count: _build_tile(module, weight_format, count) for count in range(1, tile_token_count + 1)}
    builder, frame = start_frame_function(module, "multiply_panels")
    routing = Routing(builder, frame)
    stage = routing.stage
    with frame.claim_items(builder.mul(routing.load_batch_count(), stage.panel_count)) as item:
        batch = builder.load_fields(routing.locate_batch(builder.udiv(item, stage.panel_count)), BATCH_DTYPE)
        panel_index = builder.urem(item, stage.panel_count)
        panel_number = builder.add(builder.mul(batch.matrix_index, stage.panel_count), panel_index)
        weights = builder.inttoptr(stage.weights, POINTER)
        panel = builder.index_array(weights, panel_number, stage.block_count, weight_format.block_dtype.itemsize)
        first_row = builder.multiply_sizes(panel_index, weight_format.panel_rows)
        with builder.emit_loop(batch.start, batch.end, tile_token_count) as first_index:
            token_count = builder.select_min(builder.sub(batch.end, first_index), tile_token_count)
            for count, tile in tiles.items():
                with builder.if_then(builder.icmp_signed("==", token_count, I64(count))):
                    builder.call(tile, [frame.address, panel, first_row, first_index])
    builder.ret_void()
    return builder.function


def _build_tile(module: ir.Module, weight_format: WeightFormat, token_count: int) -> ir.Function:
    """Build `tile(frame, panel, first_row, first_sorted_index)`, which multiplies a panel by `token_count` slots."""
    builder, frame = start_frame_function(module, f"tile_{token_count}", POINTER, I64, I64)
    _, panel, first_row, first_index = builder.function.args
    routing = Routing(builder, frame)
    lane_count = weight_format.isa.lane_count
    block_dtype = weight_format.block_dtype
    chunk_bytes = weight_format.chunk_dtype.itemsize
    chunks_per_block = weight_format.type.block_size // CHUNK_COLUMNS
    header_bytes = block_dtype.itemsize - chunks_per_block * chunk_bytes
    indices = [builder.add(first_index, I64(token)) for token in range(token_count)]
    token_records = [routing.locate_records(index) for index in indices]
    zeros = ir.VectorType(F32, lane_count)(None)
    results = {cell: builder.create_variable(zeros) for cell in product(range(PANEL_VECTORS), range(token_count))}

    with builder.emit_loop(0, routing.stage.block_count) as block_index:
        block = builder.compute_address(panel, builder.multiply_sizes(block_index, block_dtype.itemsize))
        block_factors = [weight_format.load_block_factors(builder, block, vector) for vector in range(PANEL_VECTORS)]
        with builder.emit_loop(0, chunks_per_block) as chunk_index:
            chunk = builder.compute_address(block, header_bytes, builder.multiply_sizes(chunk_index, chunk_bytes))
            # Hardware prefetchers stop at page boundaries.
            for offset in range(0, block_dtype.itemsize // chunks_per_block, CACHE_LINE_BYTES):
                builder.prefetch_address(builder.compute_address(chunk, _PREFETCH_BYTES + offset))
            record_index = builder.add(builder.multiply_sizes(block_index, chunks_per_block), chunk_index)
            record_offset = builder.multiply_sizes(record_index, activations.RECORD_BYTES)
            records = [builder.compute_address(first_record, record_offset) for first_record in token_records]
            for group in range(CHUNK_COLUMNS // weight_format.group_size):
                sums = _sum_group_products(builder, weight_format, chunk, records, group)
                for vector in range(PANEL_VECTORS):
                    factors = weight_format.load_group_factors(builder, block_factors[vector], chunk, group, vector)
                    for token, record in enumerate(records):
                        _accumulate_group(builder, results[vector, token], sums[vector, token], factors, record, group)

    slots = [builder.load_fields(routing.locate_slot(index), SLOT_DTYPE) for index in indices]
    outputs = [builder.index_array(builder.inttoptr(slot.output, POINTER), first_row, 4) for slot in slots]
    remaining_rows = builder.sub(routing.stage.row_count, first_row)
    is_full = builder.icmp_signed(">=", remaining_rows, I64(weight_format.panel_rows))
    with builder.if_else(is_full) as (full_panel, last_panel):
        with full_panel:  # a masked store is slow on AMD's CPUs
            for (vector, token), result in results.items():
                builder.store_value(builder.load(result), outputs[token], 4 * vector * lane_count)
        with last_panel:
            for (vector, token), result in results.items():
                mask = builder.mask_first_lanes(builder.sub(remaining_rows, I64(vector * lane_count)), lane_count)
                address = builder.compute_address(outputs[token], 4 * vector * lane_count)
                builder.store_masked(builder.load(result), address, mask)
    builder.ret_void()
    return builder.function


def _sum_group_products(
    builder: FunctionBuilder, weight_format: WeightFormat, chunk: IRValue, records: list[IRValue], group: int
) -> dict[tuple[int, int], IRValue]:
    """Return the integer dot products of one group, by vector and token."""
    isa = weight_format.isa
    dot_product = weight_format.dot_product
    sums: dict[tuple[int, int], IRValue] = {}
    for token, record in enumerate(records):
        correction = (
            builder.load_value(I32, record, activations.CORRECTIONS_OFFSET + 4 * group) if dot_product.bias else I32(0)
        )
        sums |= {(vector, token): dot_product.start_sum(builder, correction) for vector in range(PANEL_VECTORS)}
    step_count = weight_format.group_size // STEP_COLUMNS
    for step in range(group * step_count, (group + 1) * step_count):
        weights = [weight_format.load_codes(builder, chunk, step, vector) for vector in range(PANEL_VECTORS)]
        for token, record in enumerate(records):
            broadcast = builder.broadcast_scalar(builder.load_value(I32, record, STEP_COLUMNS * step), isa.lane_count)
            codes = builder.bitcast(broadcast, ir.VectorType(I8, STEP_COLUMNS * isa.lane_count))
            for vector in range(PANEL_VECTORS):
                total = dot_product.add_products(builder, sums[vector, token], weights[vector], codes)
                sums[vector, token] = isa.pin_order(builder, total)
    return {cell: dot_product.finish_sum(builder, total) for cell, total in sums.items()}


def _accumulate_group(
    builder: FunctionBuilder, result: IRValue, total: IRValue, factors: dict[str, IRValue], record: IRValue, group: int
) -> None:
    """Scale a group's integer dot products, `total`, and add them to the variable `result`."""

    def broadcast_field(offset: int) -> IRValue:
        return builder.broadcast_scalar(builder.load_value(F32, record, offset), total.type.count)

    scale = builder.fmul(factors["scale"], broadcast_field(activations.SCALE_OFFSET))
    value = builder.multiply_add(builder.sitofp(total, scale.type), scale, builder.load(result))
    if "offset" in factors:
        value = builder.multiply_add(factors["offset"], broadcast_field(activations.SUMS_OFFSET + 4 * group), value)
    builder.store(value, result)
