"""The graph converter: passes each node, in order, through its translator and into memory."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import openvino as ov

from op_table.context import Op
from op_table.errors import FormatError, UnsupportedError
from op_table.ggml.graph import Graph
from op_table.ggml.tensor import Tensor
from op_table.numerics import get_port_type
from op_table.registry import Translator
from op_table.target import Target
from op_table.value import Value, use_symbol_resolver
from ov_frontend.progress import create_progress_bar
from ov_frontend.translate.buffers import AppendBuffer
from ov_frontend.translate.memory import ConstantCache, Memory
from ov_frontend.translate.ports import Ports, assign_port_names
from ov_frontend.translate.support import check_support

# Emits a node with a translator, or with the registered one if that is None, and returns the parts of its result.
# For a view, it reads the values.
type NodeEmitter = Callable[[Op, Translator | None], list[Value]]
# Is called for each node, including views. It must call the emitter for every node that computes.
type NodeHook = Callable[[Op, NodeEmitter], None]
type NodeHookFactory = Callable[[Graph], NodeHook]
type ValueReader = Callable[[Tensor], Value]


@dataclass(frozen=True)
class Converter:
    """The models that one converter produces share the memory of their weights."""

    target: Target
    constants: ConstantCache = field(default_factory=dict)
    create_node_hook: NodeHookFactory | None = None

    def convert_graph(self, graph: Graph) -> ov.Model:
        """Return a model with an input for each `input` and `state` leaf, and an output for each of the graph's."""
        ports = Ports()
        names = assign_port_names(graph)
        with use_symbol_resolver(ports.resolve_symbol):
            leaves = get_input_leaves(graph)
            inputs = {leaf: ports.add_input(names[leaf], get_port_type(leaf.type), leaf.shape) for leaf in leaves}
            read_value = self.emit_nodes(graph, ports, inputs)
            outputs: dict[str, Value] = {}
            for tensor in graph.outputs:
                name = names[tensor] + (".out" if tensor in inputs else "")
                while name in outputs:
                    name += "_"
                outputs[name] = read_value(tensor).reshape(*tensor.shape)
        return ports.build_model(outputs)

    def emit_nodes(self, graph: Graph, ports: Ports, inputs: Mapping[Tensor, Value]) -> ValueReader:
        """Emit every node, and return a function that reads a tensor's value after the last node."""
        check_support(graph, self.target.registry)
        memory = Memory(graph, self.target, self.constants)
        for leaf, value in inputs.items():
            if leaf.size != 0:
                memory.define_tensor(leaf, [value])
        for leaf in graph.leaves:
            if leaf.cache == "append":
                memory.buffers[leaf] = AppendBuffer(partial(ports.append_to_cache, leaf), leaf.elements)

        emit_node = partial(_emit_node, memory)
        call_hook = self.create_node_hook(graph) if self.create_node_hook else _emit_unless_view
        with create_progress_bar("Converting", len(graph.nodes), unit="node") as bar:
            for node in graph.nodes:
                if node.size != 0:
                    call_hook(Op(node, self.target, memory), emit_node)
                bar.update()
        return memory.read_tensor

    def emit_builder_graph(self, graph: Graph, ports: Ports, inputs: Mapping[str, Value]) -> ValueReader:
        """Like `emit_nodes`, with the inputs by name. `inputs` may have names that the graph does not read."""
        return self.emit_nodes(graph, ports, {leaf: inputs[name] for name, leaf in get_named_inputs(graph).items()})


def get_input_leaves(graph: Graph) -> list[Tensor]:
    return [leaf for leaf in graph.leaves if leaf.role != "weight" and leaf.cache != "append"]


def get_named_inputs(graph: Graph) -> dict[str, Tensor]:
    """`graph` must come from a builder, which gives each input a unique name."""
    return {leaf.name: leaf for leaf in get_input_leaves(graph)}


def translate_op(op: Op, translator: Translator | None = None) -> list[Value]:
    """Return the parts of a node's result, rounded to its type."""
    result = (translator or op.target.registry[op.node.op])(op)
    return [op.round_to_storage_type(part) for part in ([result] if isinstance(result, Value) else result)]


def _emit_unless_view(op: Op, emit_node: NodeEmitter) -> None:
    if op.node.is_compute_op:
        emit_node(op, None)


def _emit_node(memory: Memory, op: Op, translator: Translator | None) -> list[Value]:
    node = op.node
    if not node.is_compute_op:
        return [memory.read_tensor(node)]
    try:
        parts = translate_op(op, translator)
        if (size := sum(part.size for part in parts)) != node.size:
            raise ValueError(f"its operands give {size} values")
        if node.view_src:
            (value,) = parts
            memory.write_tensor(node, value)
        else:
            memory.define_tensor(node, parts)
        return parts
    except UnsupportedError as error:
        raise UnsupportedError(f"cannot translate {node!r}: {error}") from error
    except (ValueError, IndexError, ArithmeticError, RuntimeError) as error:  # RuntimeError: OpenVINO's validation
        raise FormatError(f"{node!r} is malformed: {str(error).strip().splitlines()[-1]}") from error
