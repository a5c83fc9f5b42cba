"""Builds embedding models for GenAI and Model Server.

Both pool `last_hidden_state` themselves, with a pooling type that they do not read from the directory. Every token's
row therefore holds the text's pooled vector, so that any pooling type gives the result of the file's.
"""

import openvino as ov

from op_table.emit import cumulative_sum, matmul, reduce, unsqueeze
from op_table.value import Value, node
from ov_frontend import models
from ov_frontend.formats.gguf_file import GGUFFile
from ov_frontend.formats.pooling import Pooling
from ov_frontend.models.encoder import ATTENTION_MASK, HIDDEN_STATES, SENTENCE_EMBEDDING
from ov_frontend.models.inputs import INPUT_IDS, POSITION_IDS
from ov_frontend.models.pooling import replace_output_head
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.pooling import select_decoder_pooling
from ov_frontend.translate.signatures.encoder import create_encoder_model
from ov_frontend.translate.signatures.stateful import create_stateful_model

_PLACEHOLDER_SHAPE = 1, 1, 1  # the actual sizes are inferred by OpenVINO


def build_encoder_embedding_model(file: GGUFFile, compiler: Compiler) -> ov.Model:
    graph = compiler.scale_activations(models.build_encoder(file).build_graph(SENTENCE_EMBEDDING))
    model = create_encoder_model(compiler.create_converter(), graph)
    vectors = unsqueeze(_get_first_output(model), 1)
    return _broadcast_to_tokens(vectors, model, model.get_parameters())


def build_decoder_embedding_model(file: GGUFFile, compiler: Compiler) -> ov.Model:
    """Return a stateless model that derives positions from the attention mask, so padding may be on either side."""
    pooling = select_decoder_pooling(file, False)
    decoder = replace_output_head(models.build_decoder(file), file, False)
    graph = compiler.scale_activations(compiler.optimize_graph(decoder.graph))
    model = create_stateful_model(compiler.create_converter(), graph, decoder.masks)
    attention_mask = Value(model.input(ATTENTION_MASK), _PLACEHOLDER_SHAPE[:2])
    token_counts = cumulative_sum(attention_mask, 1)
    lengths = reduce("Sum", attention_mask, 1)
    replacements = {model.input(POSITION_IDS): (token_counts - attention_mask).output}
    for op in model.get_ordered_ops():
        if op.get_type_name() == "Gather" and (state := op.input_value(0).get_node()).get_type_name() == "ReadValue":
            replacements[op.output(0)] = state.input_value(0)
    for old_output, new_output in replacements.items():
        for port in old_output.get_target_inputs():
            port.replace_source_output(new_output)
    is_pooled_position = token_counts.equals(1 if pooling is Pooling.CLS else lengths).astype("i64")
    pooling_mask = attention_mask if pooling is Pooling.MEAN else attention_mask * is_pooled_position
    weights = pooling_mask.astype("f32") / reduce("Sum", pooling_mask, 1).astype("f32")
    vectors = matmul(unsqueeze(weights, 1), _get_first_output(model))
    return _broadcast_to_tokens(vectors, model, [model.input(name).get_node() for name in (INPUT_IDS, ATTENTION_MASK)])


def _get_first_output(model: ov.Model) -> Value:
    return Value(model.get_results()[0].input_value(0), _PLACEHOLDER_SHAPE)


def _broadcast_to_tokens(vectors: Value, model: ov.Model, inputs: list[ov.Node]) -> ov.Model:
    tokens = unsqueeze(Value(model.input(INPUT_IDS), _PLACEHOLDER_SHAPE[:2]), 2)
    tokens_shape = node("ShapeOf", tokens, output_type="i32")
    hidden_states = node("Broadcast", vectors, tokens_shape, shape=_PLACEHOLDER_SHAPE, mode="bidirectional").output
    hidden_states.get_tensor().set_names({HIDDEN_STATES})
    return ov.Model([ov.op.Result(hidden_states)], inputs, model.friendly_name)
