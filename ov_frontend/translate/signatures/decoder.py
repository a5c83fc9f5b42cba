"""The ports that the stateful and stateless signatures of a decoder have in common."""

from collections.abc import Mapping

from op_table.ggml.graph import Graph
from op_table.ggml.tensor import Tensor
from op_table.value import Value
from ov_frontend.models.inputs import INPUT_EMBEDDINGS, TOKEN_MASK
from ov_frontend.translate.converter import ValueReader
from ov_frontend.translate.ports import Ports


def add_state_inputs(ports: Ports, graph: Graph) -> dict[str, Value]:
    """Add an input, [slots, size], for each recurrent state."""
    states = (tensor for tensor in graph.outputs if tensor.cache == "slots")
    return {state.name: ports.add_input(state.name, "f32", state.shape[2:]) for state in states}


def add_embedding_inputs(ports: Ports, leaves: Mapping[str, Tensor]) -> dict[str, Value]:
    """Add the inputs, each [tokens, width], that replace token embeddings, if the graph has them."""
    present = (leaves[name] for name in (INPUT_EMBEDDINGS, TOKEN_MASK) if name in leaves)
    return {leaf.name: ports.add_input(leaf.name, "f32", [leaf.size // leaf.ne[0], leaf.ne[0]]) for leaf in present}


def read_decoder_outputs(graph: Graph, read_value: ValueReader) -> dict[str, Value]:
    """Return `logits`, any hidden states, and each recurrent state with `.out` after its name."""
    logits, *others = graph.outputs
    outputs = {"logits": read_value(logits).reshape(*logits.shape[1:])}
    for tensor in others:
        if tensor.cache == "slots":
            outputs[f"{tensor.name}.out"] = read_value(tensor).reshape(*tensor.shape[2:])
        else:
            outputs[tensor.name] = read_value(tensor).reshape(*tensor.shape[1:])
    return outputs
