"""Helpers that the plan builders of several model families share."""

from collections.abc import Mapping
from typing import Any

from op_table.errors import FormatError
from ov_frontend.formats.checkpoint.json_config import JsonConfig
from ov_frontend.formats.checkpoint.plan import TensorMapping

TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")

_MAX_LAYERS = 1 << 10
_MAX_VOCAB_SIZE = 1 << 22
_UNQUANTIZED_VALUES = dict.fromkeys(("quantization_config", "compression_config", "quantization"))


def read_layer_count(config: JsonConfig, key: str) -> int:
    return _read_bounded_count(config, key, _MAX_LAYERS)


def read_vocab_size(config: JsonConfig) -> int:
    return _read_bounded_count(config, "vocab_size", _MAX_VOCAB_SIZE)


def read_head_count(config: JsonConfig, key: str, n_embd: int) -> int:
    if n_embd % (n_heads := config.get_positive(key, int)):
        raise FormatError(f"{config.location}: the hidden size {n_embd} is not divisible by {key} = {n_heads}")
    return n_heads


def check_supported_config(config: JsonConfig, supported_values: Mapping[str, Any], *auto_classes: str) -> None:
    """Reject settings that differ from `supported_values`, quantized weights, and custom code for `auto_classes`."""
    config.require_values(_UNQUANTIZED_VALUES | dict(supported_values))
    if config.get_value("auto_map", dict, {}).keys() & auto_classes:
        config.reject_key("auto_map")


def map_weight_and_bias(name: str, source: str, shape: tuple[int, ...], **weight_options: Any) -> list[TensorMapping]:
    """Return the mappings of a linear layer or a layer norm."""
    return [
        TensorMapping(f"{name}.weight", f"{source}.weight", shape, **weight_options),
        TensorMapping(f"{name}.bias", f"{source}.bias", shape[:1]),
    ]


def prefix_keys(architecture: str, hparams: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{architecture}.{key}": value for key, value in hparams.items()}


def _read_bounded_count(config: JsonConfig, key: str, limit: int) -> int:
    if (count := config.get_positive(key, int)) > limit:
        config.reject_key(key)
    return count
