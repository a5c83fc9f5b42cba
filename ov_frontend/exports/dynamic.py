"""The models with dynamic shapes that `convert` returns. docs/api.md and docs/embeddings.md list their ports."""

import openvino as ov

from op_table.ggml.graph import Graph
from op_table.target import Target
from ov_frontend import models
from ov_frontend.exports.saving import prepare_for_saving
from ov_frontend.model_file import ModelFile, ModelType
from ov_frontend.models.architectures.t5 import T5
from ov_frontend.models.architectures.whisper import Whisper
from ov_frontend.passes import apply_passes
from ov_frontend.runtime.backend.memory_budget import check_results_fit
from ov_frontend.translate.converter import Converter
from ov_frontend.translate.signatures.encoder import create_encoder_model
from ov_frontend.translate.signatures.stateful import create_stateful_model
from ov_frontend.translate.signatures.t5 import create_t5_decoder_model


def convert_model(model: ModelFile | Graph, target: Target) -> ov.Model | dict[str, ov.Model]:
    converter = Converter(target)
    if isinstance(model, Graph):
        check_results_fit(model)
        return prepare_for_saving(converter.convert_graph(model))
    if model.model_type is ModelType.WHISPER:
        parts = Whisper(model.contents).submodels
        return {name: prepare_for_saving(converter.convert_graph(graph)) for name, graph in parts.items()}
    if model.model_type is ModelType.DECODER:
        decoder = models.build_decoder(model.contents)
        return prepare_for_saving(create_stateful_model(converter, apply_passes(decoder.graph), decoder.masks))
    encoder_graph, decoder_graph = build_encoder_graphs(model, None, "f32")
    encoder = prepare_for_saving(create_encoder_model(converter, encoder_graph))
    if not decoder_graph:
        return encoder
    return {"encoder": encoder, "decoder": prepare_for_saving(create_t5_decoder_model(converter, decoder_graph))}


def build_encoder_graphs(model: ModelFile, context: int | None, cache_type: str) -> tuple[Graph, Graph | None]:
    """Return the encoder's graph with all of its outputs, and for T5 the decoder's graph."""
    if model.model_type is not ModelType.T5:
        return models.build_encoder(model.contents, context).build_graph(), None
    t5 = T5(model.contents, context, cache_type)
    return Graph.of(*t5.encoder.build_graph().outputs, *t5.cross_kv.outputs), t5.decoder
