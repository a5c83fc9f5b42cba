"""The options of one generation request."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from op_table.errors import InputError
from ov_frontend.formats.gguf_file import GGUFFile
from ov_frontend.runtime.validation import check_number

# The minimum and maximum of each number, and whether it must be an integer.
_RANGES = {
    "max_tokens": (0, math.inf, True),
    "temperature": (0, 1e6, False),
    "top_k": (0, math.inf, True),
    "top_p": (0, 1, False),
    "min_p": (0, 1, False),
    "repeat_penalty": (1e-6, 1e6, False),
    "frequency_penalty": (-1e6, 1e6, False),
    "presence_penalty": (-1e6, 1e6, False),
    "repeat_last_n": (-1, math.inf, True),
    "dry_multiplier": (0, 1e6, False),
    "dry_base": (1, 1e6, False),
    "dry_allowed_length": (0, 1000, True),
    "dry_penalty_last_n": (-1, math.inf, True),
    "xtc_probability": (0, 1, False),
    "xtc_threshold": (0, 1, False),
    "seed": (0, math.inf, True),
    "logprobs": (0, math.inf, True),
}
_METADATA_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
}


@dataclass(frozen=True)
class GenerationSettings:
    """The defaults are llama.cpp's."""

    max_tokens: int | None = None
    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repeat_last_n: int = 64
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64
    dry_sequence_breakers: Sequence[str] = ("\n", ":", '"', "*")
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    logit_bias: Mapping[int | str, float] | Sequence[tuple[int | str, float]] = ()
    seed: int | None = None
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    speculate: bool = True
    response_format: Mapping[str, Any] | type | None = None
    grammar: str | None = None
    regex: str | None = None

    @classmethod
    def from_file(cls, file: GGUFFile) -> Self:
        """Return the defaults, overridden by the file's `general.sampling` metadata."""
        options = {name: file.metadata.get(f"general.sampling.{key}") for name, key in _METADATA_KEYS.items()}
        for name in ("top_k", "temperature"):  # llama.cpp reads any negative value as 0
            if isinstance(value := options[name], int | float):
                options[name] = max(value, 0)
        return cls().apply_options(options)

    def apply_options(self, options: Mapping[str, Any]) -> Self:
        """Return a copy with the validated `options`. An option that is None keeps its current value."""
        names = [field.name for field in fields(self)]
        if unknown := [name for name in options if name not in names]:
            raise InputError(f"there is no option {unknown[0]!r}; the options are {', '.join(names)}")
        overrides = {name: value for name, value in options.items() if value is not None}
        if overrides.get("logprobs") is False:
            del overrides["logprobs"]
        for name in overrides.keys() & _RANGES.keys():
            check_number(name, overrides[name], *_RANGES[name])
        breakers = overrides.get("dry_sequence_breakers", ())
        if not isinstance(breakers, list | tuple) or not all(isinstance(text, str) and text for text in breakers):
            raise InputError("dry_sequence_breakers must be a list of non-empty strings")
        return replace(self, **overrides)
