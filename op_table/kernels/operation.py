"""The OpenVINO operation that runs an executable."""

import math
from collections.abc import Sequence
from functools import lru_cache

import openvino as ov

from op_table.kernels.executable import Executable
from op_table.value import Value, constant, create_node, record_node, wrap_output

KERNEL_NAME_KEY = "kernel"  # in the rt_info of an operation


class QuantizedMatMul(ov.Op):  # type: ignore[misc]
    """Quantized matmuls, with the steps between them. An input may have any shape, and an output is [tokens, width]."""

    class_type_info = ov.DiscreteTypeInfo("QuantizedMatMul", "extension")

    def __init__(self, inputs: list[ov.Output], executable: Executable) -> None:
        # Given `self`, the C++ node would own this object in a cycle that Python cannot collect, and the weights would
        # never be freed. So the converter's constants own each operation, and each operation owns its clones.
        super().__init__(None)
        self._executable = executable
        self._clones: list[QuantizedMatMul] = []
        self._input_indices = range(len(inputs))
        self._output_indices = range(len(executable.program.output_widths))
        self.set_arguments(inputs)
        self.set_output_size(len(self._output_indices))
        self.constructor_validate_and_infer_types()

    def get_type_info(self) -> ov.DiscreteTypeInfo:
        return self.class_type_info

    def validate_and_infer_types(self) -> None:
        program = self._executable.program
        shapes = [self.get_input_partial_shape(index) for index in self._input_indices]
        token_count = math.prod(shapes[0].to_shape()) // program.input_widths[0] if shapes[0].is_static else -1
        for index, width in enumerate(program.output_widths):
            element_type = ov.Type.i32 if index in program.integer_outputs else ov.Type.f32
            self.set_output_type(index, element_type, ov.PartialShape([token_count, width]))
        self._is_dynamic = any(shape.is_dynamic for shape in shapes)

    def clone_with_new_inputs(self, inputs: list[ov.Output]) -> ov.Node:
        if self._is_dynamic and (source := inputs[0].get_node()).get_type_name() == "Constant":
            # In each inference with dynamic shapes, the CPU plugin clones the operation onto constants, only to read
            # the clone's output shapes. A cached native node gives those shapes faster, and needs no owner.
            program = self._executable.program
            return _create_shape_node(source.get_byte_size() // (4 * program.input_widths[0]), program.output_widths)
        self._clones.append(QuantizedMatMul(inputs, self._executable))
        return self._clones[-1]

    def visit_attributes(self, visitor: ov.AttributeVisitor) -> bool:
        """OpenVINO merges operations whose inputs and attributes are equal."""
        visitor.on_attributes({"executable": str(id(self._executable))})
        return True

    def has_evaluate(self) -> bool:
        return True

    def evaluate(self, outputs: ov.TensorVector, inputs: ov.TensorVector) -> bool:
        # Indexing is faster than iterating, which ends in a C++ exception.
        arrays = [inputs[i].data for i in self._input_indices] + [outputs[i].data for i in self._output_indices]
        self._executable.run_tokens(arrays)
        return True


def emit_operation(executable: Executable, inputs: Sequence[Value]) -> tuple[QuantizedMatMul, list[Value]]:
    """Return the operation, which must outlive every model that contains it, and its outputs."""
    program = executable.program
    operation = QuantizedMatMul([(value.reshape_source or value).output for value in inputs], executable)
    kernel_names = dict.fromkeys(matrix.kernel.format.name for matrix in executable.matrices)
    operation.get_rt_info()[KERNEL_NAME_KEY] = "+".join(kernel_names)
    record_node(operation)
    token_count = inputs[0].size // program.input_widths[0]
    return operation, [Value(operation.output(i), (token_count, n)) for i, n in enumerate(program.output_widths)]


@lru_cache(256)
def _create_shape_node(token_count: int, widths: tuple[int, ...]) -> ov.Node:
    source = wrap_output(ov.op.Parameter(ov.Type.f32, ov.Shape([token_count, sum(widths)])).output(0), None)
    return create_node("VariadicSplit", source, constant(1), constant(list(widths)))
