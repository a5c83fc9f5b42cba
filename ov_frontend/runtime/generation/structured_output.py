"""Restricts a reply to a JSON schema, a GBNF grammar or a regex, with llguidance's token masks."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from op_table.errors import Error, InputError
from op_table.ggml.blocks import Array
from ov_frontend.runtime.generation.settings import GenerationSettings
from ov_frontend.text.tokenizer import Tokenizer

# It is imported where it is used, since its DLL does not load under Wine 8, where Python 3.14 has no lazy imports.
if TYPE_CHECKING:
    import llguidance

# With flexible whitespace, a small model may generate only whitespace until the context is full.
_JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_MAX_PIECE_BYTES = 32
_MAX_GBNF_STEP_ITEMS = 20_000_000  # a recursive grammar adds parser items for each character in the vocabulary
_SYNTAX_NAMES = {"response_format": "a JSON schema", "grammar": "valid GBNF", "regex": "a regular expression"}


class Constraint:
    """The grammar state of one reply."""

    def __init__(self, matcher: llguidance.LLMatcher, option_name: str) -> None:
        self._matcher = matcher
        self._option_name = option_name
        self._check_matcher()

    def mask_logits(self, logits: Array) -> Array:
        """Return a copy of `logits`, with -inf for every token that the grammar does not allow next."""
        allowed = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), "u1"), bitorder="little")
        self._check_matcher()
        return np.where(allowed[: len(logits)], logits, -np.inf)

    def accept_token(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)
        self._check_matcher()

    def _check_matcher(self) -> None:
        if self._matcher.is_error():
            lines = self._matcher.get_error().splitlines()
            # A regex's syntax error has its cause on a later line.
            cause = next((line.removeprefix("error: ") for line in lines if line.startswith("error: ")), lines[0])
            raise InputError(f"{self._option_name} cannot be followed: {cause}")


class ConstraintFactory:
    """Creates the constraints of one model. Its vocabulary is indexed on first use."""

    def __init__(self, tokenizer: Tokenizer, n_vocab: int, banned_token_ids: Iterable[int]) -> None:
        self._tokenizer = tokenizer
        self._n_vocab = n_vocab
        self._banned_token_ids = set(banned_token_ids)

    def create_constraint(self, settings: GenerationSettings) -> Constraint | None:
        schema = extract_schema(settings.response_format)
        options = {"response_format": schema, "grammar": settings.grammar, "regex": settings.regex}
        if not (names := [name for name, value in options.items() if value is not None]):
            return None
        if len(names) > 1:
            raise InputError(f"a reply takes one constraint, but both {names[0]} and {names[1]} are set")
        name = names[0]
        if settings.ignore_eos or (settings.stop and schema is not None):
            conflict = "ignore_eos" if settings.ignore_eos else "stop"
            raise InputError(f"{name} decides where the reply ends, so it takes no {conflict}")
        import llguidance

        grammar = _compile_grammar(name, options[name])
        limits = llguidance.LLParserLimits(step_max_items=_MAX_GBNF_STEP_ITEMS) if name == "grammar" else None
        return Constraint(llguidance.LLMatcher(self._indexed_vocabulary, grammar, log_level=0, limits=limits), name)

    @cached_property
    def _indexed_vocabulary(self) -> llguidance.LLTokenizer:
        import llguidance

        if not (end_token_ids := sorted(self._tokenizer.end_tokens - self._banned_token_ids)):
            raise InputError("response_format, grammar and regex need a model that has an end token")
        adapter = _TokenizerAdapter(self._tokenizer, self._n_vocab, self._banned_token_ids, end_token_ids[0])
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(adapter), eos_token=end_token_ids)


def _compile_grammar(option_name: str, value: Any) -> str:
    """Return the option's value in llguidance's format."""
    from llguidance import LLMatcher

    from ov_frontend.runtime.generation.gbnf import convert_gbnf_to_lark

    try:
        if option_name == "response_format":
            return LLMatcher.grammar_from_json_schema(json.dumps(value), defaults=_JSON_LAYOUT)
        if not isinstance(value, str):
            raise TypeError(f"expected a str, not {type(value).__name__}")
        value.encode()  # rejects a lone surrogate
        if option_name == "regex":
            return LLMatcher.grammar_from_regex(value)
        return LLMatcher.grammar_from_lark(convert_gbnf_to_lark(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{option_name} is not {_SYNTAX_NAMES[option_name]}: {error}") from None


class _TokenizerAdapter:
    """The interface that llguidance's `TokenizerWrapper` expects."""

    def __init__(self, tokenizer: Tokenizer, n_vocab: int, banned_token_ids: set[int], eos_token_id: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = eos_token_id
        self.bos_token_id = None
        excluded = tokenizer.special_tokens.control_ids | tokenizer.end_tokens | banned_token_ids
        pieces = [b"" if token_id in excluded else tokenizer.token_to_piece(token_id) for token_id in range(n_vocab)]
        # llguidance treats a piece that starts with 0xFF as a special token.
        self.tokens = [piece or b"\xff<%d>" % token_id for token_id, piece in enumerate(pieces)]

    def __call__(self, text: bytes) -> list[int]:
        """Tokenize a text that the schema forces. If the tokenizer would alter it, take the longest pieces instead."""
        with suppress(Error):
            token_ids = self._tokenizer.tokenize(text.decode(errors="replace"), add_special=False)
            if b"".join(self.tokens[token_id] for token_id in token_ids) == text:  # SentencePiece may add a space
                return token_ids
        token_ids = []
        start = 0
        while start < len(text):
            ends = range(min(len(text), start + _MAX_PIECE_BYTES), start, -1)
            if not (end := next((end for end in ends if text[start:end] in self._ids_by_piece), 0)):
                break
            token_ids.append(self._ids_by_piece[text[start:end]])
            start = end
        return token_ids

    @cached_property
    def _ids_by_piece(self) -> dict[bytes, int]:
        return {piece: token_id for token_id, piece in enumerate(self.tokens)}


def _build_model_schema(model_class: Any) -> dict[str, Any]:
    """Return a Pydantic model's schema, without the undeclared properties that its validation would discard."""
    try:
        schema: dict[str, Any] = model_class.model_json_schema(by_alias=True)
    except (TypeError, RuntimeError, AttributeError) as error:
        raise InputError(f"response_format has no JSON schema: {str(error).splitlines()[0]}") from None
    for definition in (schema, *schema.get("$defs", {}).values()):
        if "properties" in definition:
            definition.setdefault("additionalProperties", False)
    # Pydantic writes `oneOf` for a discriminated union, whose branches are disjoint.
    return schema | {"x-guidance": _JSON_LAYOUT | {"coerce_one_of": True}}


def extract_schema(response_format: Any) -> Mapping[str, Any] | None:
    """Return the JSON schema that `response_format` specifies, or None for unconstrained text."""
    if response_format is None:
        return None
    if isinstance(response_format, type) and hasattr(response_format, "model_json_schema"):
        return _build_model_schema(response_format)
    if not isinstance(response_format, Mapping):
        raise InputError(
            f"response_format must be a JSON schema as a dict, or a Pydantic model class, not {response_format!r:.60}"
        )
    format_type = response_format.get("type")
    if format_type == "text":
        return None
    if format_type not in ("json_object", "json_schema"):
        return response_format
    wrapper = response_format.get("json_schema", response_format)
    schema = wrapper.get("schema") if isinstance(wrapper, Mapping) else None
    if schema is None and format_type == "json_object":
        return {"type": "object"}
    if not isinstance(schema, Mapping):
        raise InputError('response_format must be like {"type": "json_schema", "json_schema": {"schema": {...}}}')
    return schema
