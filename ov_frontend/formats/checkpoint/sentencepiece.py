"""Reads SentencePiece BPE vocabularies from tokenizer.model or tokenizer.json."""

__lazy_modules__ = ["google.protobuf.message", "sentencepiece.sentencepiece_model_pb2"]

import re

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # type: ignore[attr-defined]

from op_table.errors import FormatError, UnsupportedError
from ov_frontend.formats.checkpoint.json_config import JsonConfig
from ov_frontend.formats.checkpoint.tokenizer_json import read_merges, read_steps
from ov_frontend.formats.checkpoint.vocabulary import CheckpointVocabulary, VocabularyToken
from ov_frontend.formats.token_type import TokenType


def parse_model_vocabulary(location: str, content: bytes) -> CheckpointVocabulary:
    # SentencePieceProcessor exposes neither the model type nor which pieces are user-defined.
    try:
        model = ModelProto.FromString(content)
    except DecodeError as error:
        raise FormatError(f"{location} is truncated, or is not a SentencePiece model") from error
    normalizer = model.normalizer_spec
    if model.trainer_spec.model_type != TrainerSpec.BPE:
        raise UnsupportedError(f"{location}: only SentencePiece's BPE models can be imported")
    if normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces:
        raise UnsupportedError(
            f"{location}: a normalizer that rewrites characters or collapses spaces is not supported"
        )
    tokens = {
        id_: VocabularyToken(piece.piece, TokenType(piece.type), piece.score) for id_, piece in enumerate(model.pieces)
    }
    for id_, token in tokens.items():
        if not (token.text and isinstance(token.text, str)):  # protobuf returns invalid UTF-8 as bytes
            raise FormatError(f"{location} is corrupt: piece {id_} is empty or is not valid UTF-8")
    return _build_vocabulary(tokens, normalizer.add_dummy_prefix)


def read_json_vocabulary(tokenizer: JsonConfig) -> CheckpointVocabulary:
    model = tokenizer.get_section("model")
    model.require_values({"type": "BPE", "dropout": 0})
    add_space_prefix = _has_space_prefix(tokenizer)
    if not model.get_value("byte_fallback", bool, False):
        model.reject_key("byte_fallback")
    # SentencePiece merges the pair whose result has the highest score, so an earlier merge must score higher.
    pairs = read_merges(model)
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(pairs)))}

    def parse_token(text: str) -> VocabularyToken:
        if re.fullmatch(r"<0x[0-9A-F]{2}>", text):
            return VocabularyToken(text, TokenType.BYTE)
        token_type = TokenType.UNKNOWN if text == model.values.get("unk_token") else TokenType.NORMAL
        return VocabularyToken(text, token_type, -float(ranks.get(text, len(pairs))))

    return _build_vocabulary(
        {id_: parse_token(text) for text, id_ in model.get_value("vocab", dict).items()}, add_space_prefix
    )


def _build_vocabulary(tokens: dict[int, VocabularyToken], add_space_prefix: bool) -> CheckpointVocabulary:
    return CheckpointVocabulary(tokens, {"model": "llama", "pre": "default", "add_space_prefix": add_space_prefix})


def _has_space_prefix(tokenizer: JsonConfig) -> bool:
    """Return whether a space is prepended to the text. Reject any step that does more than escape spaces."""
    add_space_prefix = False
    for stage in ("normalizer", "pre_tokenizer"):
        for step in read_steps(tokenizer, stage):
            match step:
                case {"type": "Prepend", "prepend": "▁"}:
                    add_space_prefix = True
                case {"type": "Metaspace", "replacement": "▁", "split": False}:
                    add_space_prefix |= step.get("prepend_scheme") != "never"
                case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                    pass
                case _:
                    tokenizer.reject_key(stage)
    return add_space_prefix
