"""The public functions. docs/api.md describes them."""

__lazy_modules__ = ["ov_frontend.exports.directory", "ov_frontend.exports.dynamic"]  # `load` needs neither

from collections.abc import Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

import openvino as ov
from numpy.typing import ArrayLike, NDArray

from op_table.errors import InputError
from op_table.ggml import graph as ggml_graph
from op_table.target import Target
from ov_frontend.audio.transcript import Transcript as Transcript
from ov_frontend.exports.directory import write_export
from ov_frontend.exports.dynamic import convert_model
from ov_frontend.formats import ggraph
from ov_frontend.formats.atomic import create_directory_atomically
from ov_frontend.formats.gguf_file import read_gguf
from ov_frontend.formats.lora import Adapters
from ov_frontend.formats.npu_export import is_manifest, read_manifest
from ov_frontend.formats.sources import resolve
from ov_frontend.llama_cpp.reader import copy_ggml_graph
from ov_frontend.llama_cpp.text_model_spec import check_graphs_option
from ov_frontend.loading import LoadOptions, create_compiler, load_model, load_npu_export
from ov_frontend.model_file import open_model_file, open_model_or_graph
from ov_frontend.runtime.backend.cache_quantization import check_cache_options
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.device import Device
from ov_frontend.runtime.embedding_model import EmbeddingModel as EmbeddingModel
from ov_frontend.runtime.generation.request import Reply as Reply
from ov_frontend.runtime.runners.graph import run_graph
from ov_frontend.runtime.speech_model import SpeechModel as SpeechModel
from ov_frontend.runtime.text_model import TextModel as TextModel
from ov_frontend.text.tokenizer import Tokenizer

type Source = str | PathLike[str]
type Precision = Literal["auto", "exact"]


class Graph(ggraph.RecordedGraph):
    """A ggml graph. Build one with `Graph.of`, load a `.ggraph` file, or copy one with `Graph(pointer)`."""

    def __init__(self, *fields: Any, library: Source | None = None, **named_fields: Any) -> None:
        """`library` is the directory of the ggml library that built the `ggml_cgraph`, by default llama.cpp's."""
        if len(fields) == 1 and not named_fields:
            copy = copy_ggml_graph(fields[0], None if library is None else Path(library).expanduser().resolve())
            fields = copy.nodes, copy.outputs
        super().__init__(*fields, **named_fields)

    @classmethod
    def load(cls, path: Source) -> Self:
        return ggraph.load_graph(cls, path)

    def save(self, path: Source) -> None:
        ggraph.save_graph(self, path)


def load(
    source: Source,
    device: str = "CPU",
    precision: Precision = "auto",
    *,
    context: int | None = None,
    threads: int | None = None,
    chunk: int | None = None,
    parallel: int = LoadOptions.parallel,
    static: bool = False,
    lora: Adapters = None,
    draft: Source | None = None,
    graphs: Literal["builders", "llama.cpp"] | None = None,
    kernels: Literal["auto", "openvino"] = "auto",
    cache_type: Literal["f16", "q8_0", "q4_0"] = "f16",
    config: Mapping[str, Any] | None = None,
) -> TextModel | EmbeddingModel | SpeechModel:
    """Convert and compile a model from a path, `org/repo` or `org/repo:QUANT`. The file determines the class."""
    select_device = partial(
        Device.for_inference, device, precision, threads, config, kernels=kernels, cache_type=cache_type
    )
    check_cache_options(device_config := select_device(static=static))
    check_graphs_option(graphs)
    if is_manifest(path := resolve(source)):
        if names := [name for name, value in {"lora": lora, "draft": draft, "graphs": graphs}.items() if value]:
            raise InputError(f"{path.parent} is an NPU export, whose models are fixed, so it takes no {names[0]}")
        check_cache_options(device_config := select_device(static=True))
        return load_npu_export(read_manifest(path), device_config, LoadOptions(context, chunk, parallel))
    model_file = open_model_file(path, lora)
    draft_file = None if draft is None else open_model_file(resolve(draft))
    options = LoadOptions(context, chunk, parallel, graphs, draft_file)
    return load_model(model_file, create_compiler(model_file, device_config), options)


def load_tokenizer(source: Source) -> Tokenizer:
    """Return a model's tokenizer, without reading any weight."""
    path = resolve(source)
    return Tokenizer(read_manifest(path).read_metadata() if is_manifest(path) else read_gguf(path))


def convert(source: Source | Graph, precision: Precision = "auto") -> ov.Model | dict[str, ov.Model]:
    """Return the OpenVINO model of a graph, a `.ggraph` file or a model; for Whisper and T5, one for each part."""
    target = Target(precision)
    model = source if isinstance(source, ggml_graph.Graph) else open_model_or_graph(resolve(source), Graph)
    return convert_model(model, target)


def export(
    source: Source,
    folder: Source,
    device: str = "CPU",
    precision: Precision = "auto",
    *,
    context: int | None = None,
    chunk: int | None = None,
    lora: Adapters = None,
    bare: bool = False,
) -> None:
    """Write a new directory for OpenVINO GenAI and Model Server, or for an NPU. The device may be absent.

    With `bare`, the directory holds only the models that `convert` returns, or an NPU's whole static models.
    """
    device_config = Device.for_export(device, precision)
    path = resolve(source)
    if not device_config.static and (context, chunk) != (None, None):
        raise InputError("context and chunk are the sizes of an NPU's static models; other models have none")
    model = open_model_or_graph(path, Graph, lora)
    with create_directory_atomically(Path(folder).expanduser()) as directory, device_config.translate_errors("write"):
        write_export(model, Compiler(device_config), directory, context, chunk, bare)


def run(
    graph: Graph,
    device: str = "CPU",
    precision: Precision = "auto",
    *,
    inputs: Mapping[str, ArrayLike] | None = None,
    config: Mapping[str, Any] | None = None,
) -> list[NDArray[Any]]:
    """Return an array, shaped `ne[::-1]`, for each output of `graph`. `inputs` replaces leaves' data, by port name."""
    if not isinstance(graph, ggml_graph.Graph):
        raise InputError(f"run takes a Graph, not {type(graph).__name__}; Graph.load reads one from a file")
    return run_graph(graph, Compiler(Device.for_inference(device, precision, config=config)), inputs or {})
