"""Readers for the parts of tokenizer.json that several tokenizer types share."""

from typing import Any

from ov_frontend.formats.checkpoint.json_config import JsonConfig


def read_steps(tokenizer: JsonConfig, stage: str) -> list[dict[str, Any]]:
    """Return the steps of the pipeline `stage`, with nested sequences flattened."""
    return _flatten_step(tokenizer.values[stage]) if tokenizer.values.get(stage) else []


def read_merges(model: JsonConfig) -> list[list[str]]:
    """Return the merge pairs in rank order. Older files store each pair as one space-separated string."""
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in model.get_value("merges", list)]


def _flatten_step(step: dict[str, Any]) -> list[dict[str, Any]]:
    if step["type"] != "Sequence":
        return [step]
    (members,) = (value for value in step.values() if isinstance(value, list))
    return [leaf for member in members for leaf in _flatten_step(member)]
