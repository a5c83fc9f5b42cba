"""A text encoder, with the inputs and outputs of a Hugging Face export."""

import openvino as ov

from op_table.emit import clip, reduce
from op_table.ggml.graph import Graph
from op_table.value import Value, arange, use_symbol_resolver
from ov_frontend.formats.pooling import Pooling
from ov_frontend.models.architectures.t5 import MAX_DISTANCE, RELATIVE_POSITIONS
from ov_frontend.models.encoder import (
    ATTENTION_MASK,
    CLASSIFIER_LOGITS,
    HIDDEN_STATES,
    PADDING_MASK,
    POOLING_MASKS,
    SENTENCE_EMBEDDING,
    TOKEN_TYPE_IDS,
)
from ov_frontend.models.inputs import INPUT_IDS, POSITION_IDS
from ov_frontend.translate.converter import Converter, get_named_inputs
from ov_frontend.translate.masks import to_additive_mask
from ov_frontend.translate.ports import Ports

_OUTPUT_RANKS = {HIDDEN_STATES: 3, SENTENCE_EMBEDDING: 2, CLASSIFIER_LOGITS: 2}  # any other output has four axes


def create_encoder_model(converter: Converter, graph: Graph, takes_positions: bool = False) -> ov.Model:
    """Each input is [texts, tokens], with padding at the end of each text."""
    ports = Ports()
    leaves = get_named_inputs(graph)
    n_texts, n_tokens = batch_shape = leaves[INPUT_IDS].shape[2:]
    with use_symbol_resolver(ports.resolve_symbol):
        inputs = {INPUT_IDS: ports.add_input(INPUT_IDS, "i64", batch_shape).astype("i32")}
        attention_mask = ports.add_input(ATTENTION_MASK, "i64", batch_shape).astype("i32")
        if TOKEN_TYPE_IDS in leaves:
            inputs[TOKEN_TYPE_IDS] = ports.add_input(TOKEN_TYPE_IDS, "i64", batch_shape).astype("i32")
        positions = ports.add_input(POSITION_IDS, "i32", [n_tokens]) if takes_positions else arange(n_tokens)
        inputs[POSITION_IDS] = positions.broadcast_to(*batch_shape)
        inputs[RELATIVE_POSITIONS] = emit_distance_indices(positions, positions[:, None])
        inputs[PADDING_MASK] = to_additive_mask(attention_mask > 0)[:, None, None].broadcast_to(
            n_texts, 1, n_tokens, n_tokens
        )
        inputs[POOLING_MASKS[Pooling.MEAN]] = attention_mask.astype("f32")
        inputs[POOLING_MASKS[Pooling.LAST]] = (arange(n_tokens) + 1).equals(reduce("Sum", attention_mask)).astype("f32")
        read_value = converter.emit_builder_graph(graph, ports, inputs)
        shapes = {tensor: tensor.shape[-_OUTPUT_RANKS.get(tensor.name, 4) :] for tensor in graph.outputs}
        return ports.build_model({tensor.name: read_value(tensor).reshape(*shape) for tensor, shape in shapes.items()})


def emit_distance_indices(key_positions: Value, query_positions: Value) -> Value:
    """Return each key's distance from each query, as an index into T5's table of relative position biases."""
    return clip(key_positions - query_positions, -MAX_DISTANCE, MAX_DISTANCE) + MAX_DISTANCE
