"""Splits a model with static shapes into segments. Segments with equal structure share one model.

A segment's weights are inputs, so one compiled model runs every layer of its kind.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple, Self

import openvino as ov

from ov_frontend.translate.weight_inputs import WeightInputs, is_weight

# Applied to a model input, these are repeated in each segment that reads the result. A layer that shares another's KV
# cache then reads the cache itself, and not a copy with the new rows appended.
_REPEATED_OPS = ("Concat", "Convert", "Reshape")
_SLICING_OPS = ("Slice", "StridedSlice")
_MAX_SETTING_VARIANTS = 2  # such as one for sliding-window layers and one for global layers


@dataclass(frozen=True, eq=False)
class Segment:
    model: ov.Model  # its ports are `input.N` and `output.N`


class Call(NamedTuple):
    """One inference. Each port is bound to a tensor, by name: a weight, a port of the step, or an earlier output."""

    segment: Segment
    inputs: list[str]
    outputs: list[str]

    @classmethod
    def of_model(cls, model: ov.Model) -> Self:
        return cls(Segment(model), *([port.any_name for port in ports] for ports in (model.inputs, model.outputs)))


@dataclass(eq=False, slots=True)
class _Node:
    """A Python copy of a node's edges, since each call to OpenVINO's bindings is slow."""

    node: ov.Node
    op_type: str
    operands: list[_Value]
    segment_index: int = 0  # for a repeated node, the first segment in which its operands exist
    is_constant: bool = False  # it depends on no model input
    is_repeated: bool = False  # each segment that reads it computes it


class _Value(NamedTuple):
    source: _Node
    port_index: int

    @property
    def output(self) -> ov.Output:
        return self.source.node.output(self.port_index)


class _Subgraph(NamedTuple):
    structure: Hashable  # everything but the values of weights and of other float constants
    nodes: list[_Node]
    inputs: list[_Value]  # including the weights
    outputs: list[_Value]
    float_constants: list[_Value]  # those that are too small to be certainly weights


class Segmenter:
    """The models that one segmenter splits share their segments and the names of their weights."""

    def __init__(self) -> None:
        self.weights = WeightInputs()
        self._segments: dict[Hashable, Segment] = {}

    def split_model(self, model: ov.Model, boundary_ids: Sequence[int], end_id: int) -> list[Call]:
        """Return the calls that compute `model`, in order.

        Node instance ids increase with creation time. A segment starts at each of `boundary_ids`. The nodes after
        `end_id` only arrange the outputs, so each joins the segment of its operands.
        """
        nodes = _copy_nodes(model)
        for node in nodes:
            instance_id = node.node.get_instance_id()
            has_own_segment = not node.is_repeated and instance_id < end_id
            node.segment_index = bisect(boundary_ids, instance_id) if has_own_segment else _get_earliest_segment(node)
        _hoist_slices(nodes)
        return self._create_calls(nodes)

    def isolate_attention(self, segment: Segment, weight_indices: Set[int], cache_indices: Set[int]) -> list[Call]:
        """Split `segment` before the inputs at `cache_indices`, and again before the next weight matmul.

        Only the call in between depends on the cache's length, and it has no matrices.
        """
        input_ids = [parameter.get_instance_id() for parameter in segment.model.get_parameters()]
        cache_ids = {input_ids[index] for index in cache_indices}
        nodes = _copy_nodes(segment.model, {input_ids[index] for index in weight_indices})
        for node in nodes:
            node.segment_index = 1 if node.node.get_instance_id() in cache_ids else _get_earliest_segment(node)
            if node.segment_index and node.op_type == "MatMul" and any(x.source.is_constant for x in node.operands):
                node.segment_index = 2
        return self._create_calls(nodes)

    def _create_calls(self, nodes: Sequence[_Node]) -> list[Call]:
        names = {_Value(node, 0): node.node.output(0).any_name for node in nodes if node.op_type == "Parameter"}
        results = {node.operands[0]: node.node.output(0).any_name for node in nodes if node.op_type == "Result"}
        subgraphs = _collect_subgraphs(results)
        names |= results
        for index, subgraph in enumerate(subgraphs):
            for port_index, value in enumerate(subgraph.outputs):
                names.setdefault(value, f"activation.{index}.{port_index}")

        groups: dict[Hashable, list[list[bytes]]] = defaultdict(list)
        for subgraph in subgraphs:
            groups[subgraph.structure].append([_read_bytes(value.source) for value in subgraph.float_constants])
        calls = []
        for subgraph in subgraphs:
            columns = zip(*groups[subgraph.structure], strict=True)
            constants = {
                value: None if _is_per_layer_weight(column) else _read_bytes(value.source)
                for value, column in zip(subgraph.float_constants, columns, strict=True)
            }
            inputs = [*subgraph.inputs, *(value for value, data in constants.items() if data is None)]
            key = subgraph.structure, tuple(constants.values())
            if key not in self._segments:
                self._segments[key] = Segment(_extract_model(subgraph.nodes, inputs, subgraph.outputs))
            input_names = [names.get(value) or self.weights.add_weight(value.source.node) for value in inputs]
            calls.append(Call(self._segments[key], input_names, [names[value] for value in subgraph.outputs]))
        return calls


def _copy_nodes(model: ov.Model, weight_ids: Set[int] = frozenset()) -> list[_Node]:
    """The inputs whose instance ids are `weight_ids` count as constants."""
    nodes: dict[int, _Node] = {}
    for source in model.get_ordered_ops():
        operands = [_Value(nodes[v.get_node().get_instance_id()], v.get_index()) for v in source.input_values()]
        instance_id = source.get_instance_id()
        node = nodes[instance_id] = _Node(source, source.get_type_name(), operands)
        variables = [operand.source for operand in operands if not operand.source.is_constant]
        node.is_constant = instance_id in weight_ids if node.op_type == "Parameter" else not variables
        node.is_repeated = not variables or (node.op_type in _REPEATED_OPS and variables[0].is_repeated)
    return list(nodes.values())


def _get_earliest_segment(node: _Node) -> int:
    return max((operand.source.segment_index for operand in node.operands), default=0)


def _hoist_slices(nodes: Sequence[_Node]) -> None:
    """If several segments each slice one tensor, such as per-layer inputs, slice it in the segment that computes it.

    Otherwise the segments would differ in their slice offsets.
    """
    chains_by_source: dict[_Node, list[list[_Node]]] = defaultdict(list)
    for node in nodes:
        if node.op_type in _SLICING_OPS and all(operand.source.is_constant for operand in node.operands[1:]):
            chain = [node]
            while (source := chain[-1].operands[0].source).op_type == "Reshape":
                chain.append(source)
            if not source.is_repeated and source.segment_index < node.segment_index:
                chains_by_source[source].append(chain)
    for source, chains in chains_by_source.items():
        if len({chain[0].segment_index for chain in chains}) > 1:
            for node in (node for chain in chains for node in chain):
                node.segment_index = source.segment_index


def _collect_subgraphs(results: Iterable[_Value]) -> list[_Subgraph]:
    """Return the segments that are not empty. A segment's outputs are the `results` and what later segments read."""
    outputs: dict[int, set[_Value]] = defaultdict(set)
    for value in results:
        outputs[value.source.segment_index].add(value)
    subgraphs = []
    for index in reversed(range(max(outputs) + 1)):
        if outputs[index]:
            ordered = sorted(outputs[index], key=lambda value: (value.source.node.get_instance_id(), value.port_index))
            subgraphs.append(_trace_subgraph(ordered, index))
            for value in subgraphs[-1].inputs:
                if not value.source.is_repeated:
                    outputs[value.source.segment_index].add(value)
    return subgraphs[::-1]


def _trace_subgraph(outputs: list[_Value], segment_index: int) -> _Subgraph:
    """Number the values in breadth-first order from `outputs`, which is the same for equal structures."""
    queue = list(outputs)
    numbers = {value: number for number, value in enumerate(queue)}
    node_numbers: dict[_Node, int] = {}
    structure: list[Hashable] = [len(outputs)]
    inputs: list[_Value] = []
    float_constants: list[_Value] = []
    for value in queue:
        node = value.source
        if node.op_type == "Constant":
            tensor = node.node.get_tensor_view()
            is_input = is_weight(tensor)
            data = None if is_input or tensor.element_type.is_real() else tensor.data.tobytes()
            structure.append((is_input, tensor.element_type.get_type_name(), str(tensor.shape), data))
            if data is None:
                (inputs if is_input else float_constants).append(value)
        elif node.op_type == "Parameter" or (not node.is_repeated and node.segment_index != segment_index):
            structure.append((value.output.element_type.get_type_name(), str(value.output.partial_shape)))
            inputs.append(value)
        else:
            for operand in node.operands:
                if operand not in numbers:
                    numbers[operand] = len(queue)
                    queue.append(operand)
            node_number = node_numbers.setdefault(node, len(node_numbers))
            operands = tuple(numbers[operand] for operand in node.operands)
            structure.append((node.op_type, ascii(node.node.get_attributes()), node_number, value.port_index, operands))
    return _Subgraph(tuple(structure), list(node_numbers), inputs, outputs, float_constants)


def _extract_model(nodes: Sequence[_Node], inputs: Sequence[_Value], outputs: Sequence[_Value]) -> ov.Model:
    """Return a copy of `nodes`. OpenVINO copies only whole models, so they are disconnected while it does."""
    parameters = {value: ov.op.Parameter(value.output.element_type, value.output.partial_shape) for value in inputs}
    edges = [
        (node.node.input(index), operand)
        for node in nodes
        for index, operand in enumerate(node.operands)
        if operand in parameters
    ]
    for port, operand in edges:
        port.replace_source_output(parameters[operand].output(0))
    model = ov.Model([ov.op.Result(value.output) for value in outputs], list(parameters.values()), "segment").clone()
    for port, operand in edges:
        port.replace_source_output(operand.output)
    for index, node in enumerate(model.get_parameters()):
        node.friendly_name = f"input.{index}"
        node.output(0).get_tensor().set_names({f"input.{index}"})
    for index, node in enumerate(model.get_results()):
        node.friendly_name = f"output.{index}/result"
        node.input_value(0).get_tensor().set_names({f"output.{index}"})
        node.output(0).get_tensor().set_names({f"output.{index}"})
    return model


def _is_per_layer_weight(values: Sequence[bytes]) -> bool:
    """`values` are those of one small constant in equal segments. A setting, such as an epsilon, must stay constant."""
    variant_count = len(set(values))
    return variant_count > _MAX_SETTING_VARIANTS or 1 < variant_count == len(values)


def _read_bytes(constant: _Node) -> bytes:
    return constant.node.get_tensor_view().data.tobytes()
