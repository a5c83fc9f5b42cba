"""The inputs, outputs and state variables of an OpenVINO model under construction."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property

import openvino as ov
import openvino.opset13 as ops

from op_table.emit import concat, full, gather
from op_table.ggml.dims import Atom, Dim, Expr, symbol
from op_table.ggml.graph import Graph
from op_table.ggml.tensor import Tensor
from op_table.numerics import get_port_type
from op_table.value import Value, node, parameter, to_partial_shape


class Ports:
    def __init__(self) -> None:
        self._inputs: list[Value] = []
        self.symbol_values: dict[str, Value] = {}  # the value of each symbol, by name
        self._sinks: list[ov.Node] = []

    def add_input(self, name: str, dtype: str, shape: Sequence[Dim]) -> Value:
        self._inputs.append(parameter(name, dtype, shape))
        return self._inputs[-1]

    def resolve_symbol(self, atom: Atom) -> Value:
        """Return the value of `atom` from the first input that has it as a dimension, or else from a new input."""
        if atom.name not in self.symbol_values:
            self.symbol_values[atom.name] = self.find_dimension(symbol(atom.name)) or self.add_input(
                atom.name, "i32", []
            )
        return self.symbol_values[atom.name]

    def find_dimension(self, dim: Dim) -> Value | None:
        """Return the value of `dim` from the shape of the first input that has it, or None."""
        source = next((value for value in self._inputs if dim in value.shape), None)
        return source and node("ShapeOf", source, output_type="i32")[source.shape.index(dim)]

    def append_to_cache(self, cache: Tensor, new_rows: Value) -> Value:
        """Return `cache` with `new_rows` appended, as a variable in the pattern that plugins fuse with attention."""
        batch_size, n_heads, length, width = cache.shape
        dtype = get_port_type(cache.type)
        n_past = length - new_rows.shape[2]
        variable_shape = [batch_size, n_heads, n_past if isinstance(n_past, Expr) else -1, width]
        variable = _create_variable(cache.name, dtype, variable_shape)
        read_node = ops.read_value(full([batch_size, n_heads, 0, width], 0, dtype).output.get_node(), variable)
        past_rows = Value(read_node.output(0), (batch_size, n_heads, n_past, width))
        self._batch_size = batch_size
        all_rows = concat([gather(past_rows, self._beam_indices, 0), new_rows], 2)
        self._sinks.append(ops.assign(all_rows.output.get_node(), variable))
        return all_rows

    def add_write_once_state(self, name: str, value: Value) -> Value:
        """Return a variable that the first call after a reset initializes to `value`, and that later calls reuse."""
        variable = _create_variable(name, value.dtype, value.shape)
        read_node = ops.read_value(value.output.get_node(), variable)
        self._sinks.append(ops.assign(read_node, variable))
        return Value(read_node.output(0), value.shape)

    def build_model(self, outputs: Mapping[str, Value]) -> ov.Model:
        results = []
        for name, value in outputs.items():
            if value.output.get_names():  # the value is already a port, which must keep its name
                value = node("Convert", value, shape=value.shape, destination_type=value.dtype)
            value.output.get_tensor().set_names({name})
            results.append(ov.op.Result(value.output))
            results[-1].set_friendly_name(f"{name}/result")
        return ov.Model(results, self._sinks, [value.output.get_node() for value in self._inputs], "ggml")

    @cached_property
    def _beam_indices(self) -> Value:
        return self.add_input("beam_idx", "i32", [self._batch_size])


def _create_variable(name: str, dtype: str, shape: Sequence[Dim]) -> ov.op.util.Variable:
    info = ov.op.util.VariableInfo()
    info.variable_id = name
    info.data_type = getattr(ov.Type, dtype)
    info.data_shape = to_partial_shape(shape)
    return ov.op.util.Variable(info)


def assign_port_names(graph: Graph) -> dict[Tensor, str]:
    """Return a unique name for each port: its tensor's name, with the tensor's index if that is empty or ambiguous."""
    outputs = set(graph.outputs)
    port_indices = {
        tensor: index
        for index, tensor in enumerate(graph.tensors)
        if tensor in outputs or tensor.role in ("input", "state")
    }
    name_counts = Counter(tensor.name for tensor in port_indices)
    names = {}
    used_names = {*name_counts, *graph.symbols}
    for tensor, index in port_indices.items():
        name = tensor.name
        if not name or name_counts[name] > 1 or name in graph.symbols:
            while name in used_names or not name:
                name = f"{name}_{index}"
            used_names.add(name)
        names[tensor] = name
    return names
