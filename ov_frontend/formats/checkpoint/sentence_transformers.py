"""Reads the modules that sentence-transformers applies to a model's output."""

import json

from op_table.errors import FormatError, UnsupportedError
from ov_frontend.formats.checkpoint.files import ModelFiles
from ov_frontend.formats.checkpoint.json_config import JsonConfig
from ov_frontend.formats.pooling import Pooling
from ov_frontend.formats.reading import translate_parse_errors

_POOLING_BY_MODE = {"mean": Pooling.MEAN, "cls": Pooling.CLS, "lasttoken": Pooling.LAST}
_POOLING_BY_FLAG = {
    "pooling_mode_mean_tokens": Pooling.MEAN,
    "pooling_mode_cls_token": Pooling.CLS,
    "pooling_mode_lasttoken": Pooling.LAST,
}


def read_pooling(files: ModelFiles, is_lowercase: bool) -> Pooling | None:
    """Return the checkpoint's pooling type, or None. `is_lowercase` is true if its tokenizer lowercases text."""
    if "modules.json" not in files.names:
        return None
    location = f"{files.origin}/modules.json"
    with translate_parse_errors(location):
        modules = {
            module["type"].rpartition(".")[2]: str(module["path"])
            for module in json.loads(files.read_bytes("modules.json"))
        }
    # The Normalize module is ignored: normalization is an option of `embed`.
    if unsupported := [name for name in modules if name not in ("Transformer", "Pooling", "Normalize")]:
        raise UnsupportedError(f"{location}: the module {unsupported[0]} is not supported")
    files.read_config("config_sentence_transformers.json").require_values({"default_prompt_name": None})
    if not is_lowercase:
        files.read_config("sentence_bert_config.json").require_values({"do_lower_case": False})
    if "Pooling" not in modules:
        return None
    if (name := f"{modules['Pooling']}/config.json") not in files.names:
        raise FormatError(f"{files.origin} lacks {name}, which modules.json references")
    return _parse_pooling(files.read_config(name))


def _parse_pooling(config: JsonConfig) -> Pooling:
    if mode := config.values.get("pooling_mode"):
        if not isinstance(mode, str) or mode not in _POOLING_BY_MODE:
            config.reject_key("pooling_mode")
        return _POOLING_BY_MODE[mode]
    enabled = [key for key in config.values if key.startswith("pooling_mode_") and config.get_value(key, bool, False)]
    if not enabled:
        raise FormatError(f"{config.location} enables no pooling mode")
    # Several modes would concatenate their outputs, which GGUF cannot represent.
    if unsupported := [key for key in enabled if key not in _POOLING_BY_FLAG] or enabled[1:]:
        config.reject_key(unsupported[0])
    return _POOLING_BY_FLAG[enabled[0]]
