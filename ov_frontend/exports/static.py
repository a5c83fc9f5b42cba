"""Whole models with static shapes, for programs that drive an NPU themselves. docs/devices.md describes them."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import openvino as ov

from op_table.ggml.graph import Graph
from ov_frontend import models
from ov_frontend.exports.dynamic import build_encoder_graphs
from ov_frontend.formats.gguf_file import GGUFFile
from ov_frontend.formats.npu_export import WEIGHT_INDEX_NAME, WEIGHTS_NAME
from ov_frontend.model_file import ModelFile, ModelType
from ov_frontend.models.architectures.whisper import Whisper
from ov_frontend.models.builder import BatchLayout
from ov_frontend.models.inputs import CausalMask
from ov_frontend.runtime.backend import shape_buckets
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.translate.converter import Converter
from ov_frontend.translate.signatures.encoder import create_encoder_model
from ov_frontend.translate.signatures.stateless import create_stateless_models
from ov_frontend.translate.signatures.t5 import create_t5_decoder_model
from ov_frontend.translate.weight_inputs import WeightInputs

type _NamedModels = Iterator[tuple[str, ov.Model]]

_HOST_SUFFIX = ".prelude"  # ends the name of a host subgraph, which runs on the CPU
_PAGE_BYTES = 4096  # a driver can use page-aligned memory without a copy


def write_static_models(
    model_file: ModelFile, compiler: Compiler, directory: Path, context: int | None, chunk: int | None
) -> None:
    if model_file.model_type is ModelType.WHISPER:
        named_models = _convert_whisper(model_file.contents, compiler)
    elif model_file.model_type is ModelType.DECODER:
        named_models = _convert_decoder(model_file.contents, compiler, context, chunk)
    else:
        named_models = _convert_encoder(model_file, compiler, context)
    weights = WeightInputs()
    save_models(named_models, weights, directory)
    write_weights(weights, directory)


def save_models(named_models: _NamedModels, weights: WeightInputs, directory: Path) -> None:
    for name, model in named_models:
        saved_model = model if name.endswith(_HOST_SUFFIX) else weights.lift_weights(model)
        ov.save_model(saved_model, directory / f"{name}.xml", compress_to_fp16=False)


def _convert_decoder(file: GGUFFile, compiler: Compiler, context: int | None, chunk: int | None) -> _NamedModels:
    limits = shape_buckets.resolve_token_limits(models.read_trained_context(file), True, context, chunk)
    decoder = models.build_decoder(file, BatchLayout.PADDED, limits.context)
    buckets = shape_buckets.DecoderBuckets(limits, bool(decoder.masks))
    graph = compiler.optimize_graph(decoder.graph)
    return convert_whole_steps(graph, decoder.masks, buckets, compiler, compiler.create_converter())


def convert_whole_steps(
    graph: Graph,
    masks: Sequence[CausalMask],
    buckets: shape_buckets.DecoderBuckets,
    compiler: Compiler,
    converter: Converter,
) -> _NamedModels:
    for name, shape in buckets.largest_shapes.items():
        static_graph = compiler.scale_activations(shape.bind_graph(graph))
        host_model, model = create_stateless_models(converter, static_graph, masks)
        yield name, model
        if host_model.outputs:
            yield name + _HOST_SUFFIX, host_model


def _convert_encoder(model_file: ModelFile, compiler: Compiler, context: int | None) -> _NamedModels:
    context = shape_buckets.resolve_encoder_context(model_file.contents, True, context)
    encoder, decoder = build_encoder_graphs(model_file, context, compiler.device.target.cache_type)
    converter = compiler.create_converter()
    for length in shape_buckets.list_encoder_lengths(context):
        graph = compiler.scale_activations(shape_buckets.bind_encoder_shape(encoder, length))
        yield f"encoder.{length}", create_encoder_model(converter, graph)
    if decoder:
        graph = compiler.scale_activations(shape_buckets.bind_t5_decoder_shape(decoder, context))
        yield "decoder", create_t5_decoder_model(converter, graph)


def _convert_whisper(file: GGUFFile, compiler: Compiler) -> _NamedModels:
    whisper = Whisper(file, static=True, cache_type=compiler.device.target.cache_type)
    graphs = {"encoder": whisper.encoder, "cross": whisper.cross_kv, "alignment": whisper.alignment}
    graphs |= {
        f"decoder.{length}": graph for length, graph in shape_buckets.bind_whisper_decoder_shapes(whisper).items()
    }
    converter = compiler.create_converter()
    for name, graph in graphs.items():
        yield name, converter.convert_graph(compiler.scale_activations(graph))


def write_weights(weights: WeightInputs, directory: Path) -> None:
    index = {}
    with (directory / WEIGHTS_NAME).open("wb") as file:
        for name, constant in weights.constants.items():
            file.write(bytes(-file.tell() % _PAGE_BYTES))
            tensor = constant.get_tensor_view()
            index[name] = {"type": tensor.element_type.get_type_name(), "shape": [*tensor.shape], "offset": file.tell()}
            file.write(tensor.data.data)
    (directory / WEIGHT_INDEX_NAME).write_text(json.dumps(index), encoding="utf-8")
