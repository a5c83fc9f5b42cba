"""Opens a model file of any type."""

from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from op_table.errors import Error, InputError
from ov_frontend import models
from ov_frontend.formats import ggraph
from ov_frontend.formats.gguf_file import GGUFFile, read_gguf
from ov_frontend.formats.lora import Adapters, apply_adapters, parse_adapters
from ov_frontend.formats.npu_export import is_manifest
from ov_frontend.formats.whisper_bin import is_whisper_bin, read_whisper_bin


class ModelType(Enum):
    DECODER = auto()
    ENCODER = auto()
    T5 = auto()
    WHISPER = auto()


@dataclass(frozen=True)
class ModelFile:
    """The tensors stay memory-mapped, so a part that is compiled later does not open `path` again."""

    model_type: ModelType
    contents: GGUFFile  # with the adapters applied
    adapters: list[tuple[Path, float]]  # each LoRA adapter's path and scale

    @property
    def path(self) -> Path:
        return self.contents.path


def open_model_file(path: Path, lora: Adapters = None) -> ModelFile:
    """Open a GGUF or whisper.cpp file. An unsupported architecture raises only when its graph is built."""
    if is_manifest(path):
        raise InputError(f"{path.parent} is an NPU export, which can only be loaded; this needs the original model")
    adapters = parse_adapters(lora)
    if is_whisper_bin(path):
        if adapters:
            raise InputError(f"{path.name} is a speech model, and takes no LoRA adapter")
        return ModelFile(ModelType.WHISPER, read_whisper_bin(path), adapters)
    contents = apply_adapters(read_gguf(path), adapters)
    return ModelFile(_detect_model_type(contents), contents, adapters)


def open_model_or_graph[G: ggraph.RecordedGraph](
    path: Path, graph_class: type[G], lora: Adapters = None
) -> ModelFile | G:
    """Like `open_model_file`, but also load a `.ggraph` file, as a `graph_class`."""
    if not ggraph.is_zip_file(path):
        return open_model_file(path, lora)
    if parse_adapters(lora):
        raise InputError(f"{path.name} is a graph, and takes no LoRA adapter")
    return ggraph.load_graph(graph_class, path)


def is_speech_model_file(path: Path) -> bool:
    """Faster than `open_model_file` for a GGUF file. Raise FormatError for another file with whisper.cpp's magic."""
    return is_whisper_bin(path) and bool(read_whisper_bin(path))


def _detect_model_type(contents: GGUFFile) -> ModelType:
    with suppress(Error):  # llama.cpp may build a decoder whose architecture has no builder
        if models.has_encoder(contents):
            return ModelType.T5 if models.is_t5(contents) else ModelType.ENCODER
    return ModelType.DECODER
