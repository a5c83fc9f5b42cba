"""Quantizes activations to 8 bits, with one scale for each chunk of 32, as ggml does."""

from llvmlite import ir

from op_table.kernels.codegen import F32, I8, I32, I64, POINTER, FunctionBuilder
from op_table.kernels.instruction_sets import MAX_ACTIVATION_CODE, sum_lanes
from op_table.kernels.weight_formats import CHUNK_COLUMNS, WeightFormat

# The byte offsets in the record of one chunk, which starts with its codes. The last two have an entry for each group.
SCALE_OFFSET = 32
CORRECTIONS_OFFSET = 36  # see `DotProduct`
SUMS_OFFSET = 44  # the sum of the dequantized activations, which a weight's offset multiplies
RECORD_BYTES = 52

_MIN_MAGNITUDE = 2.0**-100  # a chunk below this becomes zeros, since the inverse of its scale could overflow


def build_quantizer(module: ir.Module, weight_format: WeightFormat) -> ir.Function:
    """Build `quantize(values, records, chunk_count)`. A NaN or an infinity makes its chunk's scale non-finite."""
    builder = FunctionBuilder(module, "quantize", POINTER, POINTER, I64)
    values, records, chunk_count = builder.function.args
    float_type, integer_type = (ir.VectorType(element, CHUNK_COLUMNS) for element in (F32, I32))
    group_size = weight_format.group_size
    with builder.emit_loop(0, chunk_count) as chunk:
        x = builder.load_value(float_type, values, builder.multiply_sizes(chunk, 4 * CHUNK_COLUMNS))
        record = builder.compute_address(records, builder.multiply_sizes(chunk, RECORD_BYTES))
        # Non-negative floats are ordered like their bits, with NaN above infinity.
        bits = builder.bitcast(builder.call_intrinsic("llvm.fabs.v32f32", float_type, x), integer_type)
        magnitude = builder.bitcast(builder.call_intrinsic("llvm.vector.reduce.umax.v32i32", I32, bits), F32)
        scale = builder.fmul(magnitude, F32(1 / MAX_ACTIVATION_CODE))
        is_nonzero = builder.fcmp_ordered(">", magnitude, F32(_MIN_MAGNITUDE))
        inverse = builder.select(is_nonzero, builder.fdiv(F32(MAX_ACTIVATION_CODE), magnitude), F32(0))
        scaled = builder.fmul(x, builder.broadcast_scalar(inverse, CHUNK_COLUMNS))
        codes = builder.fptosi(builder.call_intrinsic("llvm.roundeven.v32f32", float_type, scaled), integer_type)
        builder.store_value(builder.trunc(codes, ir.VectorType(I8, CHUNK_COLUMNS)), record)
        builder.store_value(scale, record, SCALE_OFFSET)
        for group, start in enumerate(range(0, CHUNK_COLUMNS, group_size)):
            group_codes = builder.select_lanes(codes, range(start, start + group_size))
            if weight_format.dot_product.bias:
                correction = weight_format.dot_product.compute_correction(builder, group_codes)
                builder.store_value(correction, record, CORRECTIONS_OFFSET + 4 * group)
            if weight_format.has_offsets:
                total = builder.fmul(scale, builder.sitofp(sum_lanes(builder, group_codes), F32))
                builder.store_value(total, record, SUMS_OFFSET + 4 * group)
    builder.ret_void()
    return builder.function
