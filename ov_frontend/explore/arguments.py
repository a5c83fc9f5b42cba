"""Resolves the model and device arguments of the `explore` functions."""

from os import PathLike
from typing import Any

from op_table.errors import InputError
from op_table.ggml.graph import Graph
from ov_frontend import api
from ov_frontend.explore.model_adapters import (
    DecoderAdapter,
    EncoderAdapter,
    GraphAdapter,
    ModelAdapter,
    ModelFileAdapter,
    T5Adapter,
    WhisperAdapter,
)
from ov_frontend.formats.sources import resolve
from ov_frontend.model_file import ModelType, open_model_or_graph
from ov_frontend.runtime.backend.device import Device
from ov_frontend.runtime.model import Model

_ADAPTER_CLASSES: dict[ModelType, type[ModelFileAdapter]] = {
    ModelType.DECODER: DecoderAdapter,
    ModelType.ENCODER: EncoderAdapter,
    ModelType.T5: T5Adapter,
    ModelType.WHISPER: WhisperAdapter,
}


def create_model_adapter(model_or_graph: Any) -> ModelAdapter:
    """Return the adapter for a graph, a loaded model or a source. A model's graphs are rebuilt from its file."""
    if isinstance(model_or_graph, Model):
        model_file = model_or_graph.model_file
    elif isinstance(model_or_graph, Graph):
        return GraphAdapter(model_or_graph)
    elif not isinstance(model_or_graph, str | PathLike):
        raise InputError(f"expected a graph, a model or a model's name, not {type(model_or_graph).__name__}")
    elif isinstance(contents := open_model_or_graph(resolve(model_or_graph), api.Graph), Graph):
        return GraphAdapter(contents)
    else:
        model_file = contents
    return _ADAPTER_CLASSES[model_file.model_type](model_file, getattr(model_or_graph, "context", None))


def resolve_device(model_or_graph: Any, name: str | None, precision: str | None, static: bool | None) -> Device:
    """Return the device. Without `name`, unset arguments default to a loaded model's settings, or else `load`'s."""
    default = model_or_graph.device_config if isinstance(model_or_graph, Model) else Device.for_inference("CPU", "auto")
    if name is not None:
        return Device.for_inference(name, precision or "auto", static=bool(static))
    static = default.static if static is None else static
    precision = precision or default.target.precision
    return Device.for_inference(
        default.name, precision, default.threads, default.config, static, default.kernels, default.cache_type
    )
