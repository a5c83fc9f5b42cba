"""Exports GenAI's tokenizer and detokenizer models. The token ids equal `tokenize(text, parse_special=True)`."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import regex

from op_table.errors import UnsupportedError
from ov_frontend.exports.patterns import escape_literal, serialize_character_map, to_pcre
from ov_frontend.exports.string_ir import LayerPort, StringIR, pack_strings
from ov_frontend.exports.tokenizer_graphs import (
    TokenizerGraphBuilder,
    add_postprocessing,
    build_detokenizer,
    get_token_alias,
)
from ov_frontend.formats.byte_alphabet import decode_token_bytes
from ov_frontend.formats.token_type import TokenType
from ov_frontend.text.special_tokens import ASCII_SPACE
from ov_frontend.text.tokenizer import Tokenizer
from ov_frontend.text.tokenizers import unigram, wordpiece
from ov_frontend.text.tokenizers.bpe import read_pre_tokenizer
from ov_frontend.text.tokenizers.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer, TokenEncoding
from ov_frontend.text.tokenizers.words import SPACE_MARK
from ov_frontend.text.vocabulary import TokenizerVocabulary

type Merge = tuple[bytes, bytes]
type TokenIds = Mapping[bytes, int]
type EncoderBuilder = Callable[[TokenizerGraphBuilder, TokenizerVocabulary, TokenIds], list[LayerPort]]

_NEVER_MATCHES = "(?!)"
# The release that defines these ops. GenAI warns about a model without it.
_RT_INFO = {"openvino_tokenizers_version": "2026.4.1"}


def write_tokenizers(tokenizer: Tokenizer, directory: Path, context_length: int, is_encoder: bool) -> None:
    vocabulary = tokenizer.vocabulary
    add_encoder = _select_encoder_builder(vocabulary)
    specials = tokenizer.special_tokens.by_descending_length
    space = f"[{escape_literal(ASCII_SPACE)}]*"
    # Use few capture groups, because the op scans all of them at each match.
    groups = [
        f"{space * lstrip}({'|'.join(escape_literal(special.text) for special in group)}){space * rstrip}"
        for (lstrip, rstrip), group in groupby(specials, lambda special: (special.lstrip, special.rstrip))
    ]
    builder = TokenizerGraphBuilder("|".join(groups) or _NEVER_MATCHES)
    ids = add_encoder(builder, vocabulary, {special.text.encode(): special.id for special in specials})
    added_ids = tokenizer.tokenize("")
    added_tokens = added_ids[: tokenizer.add_bos], added_ids[tokenizer.add_bos :]
    special_ids = get_special_token_ids(tokenizer)
    has_token_types = is_encoder and vocabulary.read_setting("token_type_count", 1) > 1
    add_postprocessing(
        builder.ir,
        ids,
        added_tokens,
        context_length,
        special_ids.get("pad", 0),
        pads_right=is_encoder,
        has_token_types=has_token_types,
    )
    pieces = [tokenizer.token_to_piece(token) for token in range(len(vocabulary.tokens))]
    decoder = build_detokenizer(pieces, tokenizer.special_tokens.control_ids, tokenizer.add_space_prefix)
    _save_tokenizers(builder.ir, decoder, directory, special_ids)


def get_special_token_ids(tokenizer: Tokenizer) -> dict[str, int]:
    special_ids = {
        "bos": tokenizer.bos,
        "eos": tokenizer.eos,
        "pad": tokenizer.vocabulary.get_token_id("padding", tokenizer.eos),
    }
    return {role: token for role, token in special_ids.items() if token is not None}


def write_ranked_tokenizers(pieces: Sequence[bytes], end_id: int, directory: Path, context_length: int) -> None:
    """Write Whisper's tokenizers, in which a token's id is its merge rank and ids from `end_id` on are special."""
    specials = {piece: token for token, piece in enumerate(pieces) if token >= end_id and piece}
    builder = TokenizerGraphBuilder("(" + "|".join(escape_literal(piece.decode()) for piece in specials) + ")")
    _add_pre_tokenizer(builder, PRE_TOKENIZERS["gpt-2"])
    ids = _add_bpe_op(builder, pieces, _derive_merges(pieces, range(end_id)), specials, is_byte_level=True)
    add_postprocessing(builder.ir, ids, ([], []), context_length, end_id, pads_right=True, has_token_types=False)
    decoder = build_detokenizer(pieces, specials.values(), False)
    _save_tokenizers(builder.ir, decoder, directory, dict.fromkeys(("bos", "eos", "pad"), end_id))


def _save_tokenizers(encoder: StringIR, decoder: StringIR, directory: Path, special_ids: Mapping[str, int]) -> None:
    rt_info = _RT_INFO | {f"{role}_token_id": token for role, token in special_ids.items()}
    encoder.save_files(directory / "openvino_tokenizer.xml", rt_info)
    decoder.save_files(directory / "openvino_detokenizer.xml", rt_info)


def _select_encoder_builder(vocabulary: TokenizerVocabulary) -> EncoderBuilder:
    tokenizer_model = vocabulary.read_setting("model", "")
    description = f"the tokenizer model {tokenizer_model!r}"
    if tokenizer_model in ("gpt2", "gemma4"):
        pre_tokenizer = _get_pre_tokenizer(vocabulary)
        scheme = vocabulary.read_setting("metaspace.prepend_scheme", "never")
        if (
            pre_tokenizer.normalizer is str
            and pre_tokenizer.token_encoding is not TokenEncoding.LITERAL
            and scheme == "never"
            and _has_only_nonempty_matches(pre_tokenizer)
        ):
            return _add_bpe_encoder
        description = f"the pre-tokenizer {vocabulary.read_setting('pre', '')!r}"
    elif tokenizer_model == "t5" and vocabulary.read_setting("normalizer.nfc", False):
        description = "a Unigram tokenizer with NFC"
    elif add_encoder := {
        "llama": _add_sentencepiece_encoder,
        "bert": _add_wordpiece_encoder,
        "t5": _add_unigram_encoder,
    }.get(tokenizer_model):
        return add_encoder
    raise UnsupportedError(f"{description} cannot be exported with identical token ids")


def _has_only_nonempty_matches(pre_tokenizer: PreTokenizer) -> bool:
    """Return whether no pattern is a lookahead. RegexSplit cannot split at an empty match."""
    return not any(pattern.startswith("(?=") for pattern in pre_tokenizer.patterns)


def _get_pre_tokenizer(vocabulary: TokenizerVocabulary) -> PreTokenizer:
    return (
        PRE_TOKENIZERS["gemma4"] if vocabulary.read_setting("model", "") == "gemma4" else read_pre_tokenizer(vocabulary)
    )


def _add_pre_tokenizer(builder: TokenizerGraphBuilder, pre_tokenizer: PreTokenizer) -> None:
    for pattern in pre_tokenizer.patterns:
        builder.split_words(to_pcre(pattern))


def _add_bpe_encoder(
    builder: TokenizerGraphBuilder, vocabulary: TokenizerVocabulary, specials: TokenIds
) -> list[LayerPort]:
    pre_tokenizer = _get_pre_tokenizer(vocabulary)
    is_byte_level = pre_tokenizer.token_encoding is TokenEncoding.BYTES
    to_bytes: Callable[[str], bytes] = decode_token_bytes if is_byte_level else str.encode
    if not is_byte_level:
        builder.replace_pattern(" ", SPACE_MARK)
    _add_pre_tokenizer(builder, pre_tokenizer)
    pieces = [to_bytes(text) for text in vocabulary.tokens]
    merge_parts = ((text[0], *text[1:].partition(" ")) for text in vocabulary.read_array("merges", str) if text)
    merges = [(to_bytes(first + left), to_bytes(right)) for first, left, _, right in merge_parts]
    special_ids = set(specials.values())
    if is_byte_level:  # an added token is not in the byte alphabet, and may collide with a token that is
        regular_pieces = {piece for token, piece in enumerate(pieces) if token not in special_ids}
        pieces = [
            get_token_alias(token) if token in special_ids and piece in regular_pieces else piece
            for token, piece in enumerate(pieces)
        ]
    unsplit_tokens = {
        piece: token
        for token, piece in enumerate(pieces)
        if piece and token not in special_ids and pre_tokenizer.should_skip_merges(piece.startswith(b"\n"))
    }
    return _add_bpe_op(builder, pieces, merges, {**unsplit_tokens, **specials}, is_byte_level)


def _add_sentencepiece_encoder(
    builder: TokenizerGraphBuilder, vocabulary: TokenizerVocabulary, specials: TokenIds
) -> list[LayerPort]:
    if vocabulary.read_setting("add_space_prefix", True):
        builder.replace_pattern(r"\A([\s\S])", " $1")
    builder.replace_pattern(" ", SPACE_MARK)
    pieces = [text.encode() for text in vocabulary.tokens]
    scores = vocabulary.read_scores()
    # On equal scores the leftmost merge wins, so a run of spaces grows from its start.
    order = sorted(range(len(pieces)), key=lambda token: (-scores[token], -len(pieces[token])))
    return _add_bpe_op(builder, pieces, _derive_merges(pieces, order), specials, is_byte_level=False)


def _derive_merges(pieces: Sequence[bytes], order: Iterable[int]) -> list[Merge]:
    piece_set = set(pieces)
    texts = (pieces[token] for token in order)
    splits = ((text[:offset], text[offset:]) for text in texts for offset in range(len(text) - 1, 0, -1))
    return [(left, right) for left, right in splits if left in piece_set and right in piece_set]


def _add_bpe_op(
    builder: TokenizerGraphBuilder,
    pieces: Sequence[bytes],
    merges: list[Merge],
    unsplit_tokens: TokenIds,
    is_byte_level: bool,
) -> list[LayerPort]:
    """Add the BPE op and return its outputs. A word in `unsplit_tokens` is encoded as one token.

    The op's initial symbols are the longest tokens that no merge produces, so every such token outside the alphabet is
    replaced with its alias.
    """
    piece_set = set(pieces)
    alphabet = {piece for piece in piece_set if len(piece if is_byte_level else piece.decode()) == 1}
    merges, reachable = _filter_reachable_merges(
        alphabet, [merge for merge in dict.fromkeys(merges) if b"".join(merge) in piece_set]
    )
    vocabulary = [piece if piece in reachable else get_token_alias(token) for token, piece in enumerate(pieces)]
    if is_byte_level:  # the op drops a byte that has no token, and would then merge its neighbors
        byte_tokens = {}
        split_pattern = "|".join(escape_literal(chr(byte)) for byte in range(128) if bytes([byte]) not in piece_set)
    else:  # the op looks up byte tokens by name, and would also match such a name in the input text
        byte_tokens = _find_byte_tokens(pieces)
        split_pattern = r"(?<=<)0(?=x[0-9A-F]{2}>)"
    if split_pattern:
        builder.split_words(split_pattern)
    added_tokens = {get_token_alias(token): token for token in unsplit_tokens.values()} | byte_tokens
    if unsplit_tokens:
        builder.replace_with_aliases(unsplit_tokens)
    lefts, rights = ([merge[side] for merge in merges] for side in (0, 1))
    inputs = [*pack_strings(vocabulary), *pack_strings(lefts), *pack_strings(rights)]
    inputs += [*pack_strings(added_tokens), np.array([*added_tokens.values()], "i4")] if added_tokens else []
    attributes: dict[str, Any] = {"unk_token": "", "fuse_unk": False, "suffix_indicator": "", "end_suffix": ""}
    return builder.encode_words(
        "BPETokenizer", *inputs, byte_fallback=not is_byte_level, cache_capacity=20_000, **attributes
    )


def _find_byte_tokens(pieces: Sequence[bytes]) -> dict[bytes, int]:
    names = {b"<0x%02X>" % byte for byte in range(256)}
    if not (byte_tokens := {piece: token for token, piece in enumerate(pieces) if piece in names}):
        raise UnsupportedError("character-level BPE without byte tokens cannot be exported with identical token ids")
    return byte_tokens


def _filter_reachable_merges(alphabet: set[bytes], merges: list[Merge]) -> tuple[list[Merge], set[bytes]]:
    """Return the merges whose two parts are reachable from `alphabet`, and the set of reachable pieces."""
    while True:
        reachable = alphabet | {left + right for left, right in merges}
        reachable_merges = [(left, right) for left, right in merges if left in reachable and right in reachable]
        if len(reachable_merges) == len(merges):
            return merges, reachable
        merges = reachable_merges


def _add_wordpiece_encoder(
    builder: TokenizerGraphBuilder, vocabulary: TokenizerVocabulary, specials: TokenIds
) -> list[LayerPort]:
    table = wordpiece.NormalizationTable(vocabulary)
    all_characters = "".join(map(chr, range(1, sys.maxunicode + 1)))
    assigned_characters = regex.findall(r"[^\p{Cn}\p{Co}\p{Cs}]", all_characters)
    builder.replace_pattern(r"[\x00\p{Co}]", "")  # too many code points for the character map
    builder.map_characters(
        serialize_character_map({old: new for old in assigned_characters if (new := table[ord(old)]) != old})
    )
    builder.split_words(" +", "remove")
    texts = {token: text for text, token in specials.items()}
    pieces = [
        texts.get(token)
        or (text[1:] if text.startswith(SPACE_MARK) else "##" + text).encode()
        or get_token_alias(token)
        for token, text in enumerate(vocabulary.tokens)
    ]
    inputs = *pack_strings(pieces), vocabulary.get_unknown_id(wordpiece.DEFAULT_UNKNOWN_ID, "")
    return builder.encode_words("WordpieceTokenizer", *inputs, suffix_indicator="##", max_bytes_per_word=1 << 20)


def _add_unigram_encoder(
    builder: TokenizerGraphBuilder, vocabulary: TokenizerVocabulary, specials: TokenIds
) -> list[LayerPort]:
    if blob := vocabulary.read_blob("precompiled_charsmap"):
        builder.map_characters(blob)
    if vocabulary.read_setting("remove_extra_whitespaces", False):
        builder.replace_pattern(r" +\z", "")
        builder.replace_pattern(r" *([^ ]+)", " $1")
    elif vocabulary.read_setting("add_space_prefix", False):
        builder.replace_pattern(r"\A( *[^ ])", " $1")
    builder.replace_pattern(" ", SPACE_MARK)
    if specials:
        builder.replace_with_aliases(specials)
    special_ids = set(specials.values())
    scored_types = (TokenType.NORMAL, TokenType.UNUSED)
    rows = zip(vocabulary.tokens, vocabulary.types, vocabulary.read_scores(), strict=False)
    scored = [
        (text.encode(), score)
        if text and token_type in scored_types and token not in special_ids
        else (get_token_alias(token), 0)
        for token, (text, token_type, score) in enumerate(rows)
    ]
    inputs = *pack_strings(text for text, _ in scored), np.array([score for _, score in scored], "f4")
    unknown_id = vocabulary.get_unknown_id(unigram.DEFAULT_UNKNOWN_ID, "")
    return builder.encode_words(
        "UnigramTokenizer", *inputs, byte_fallback=False, unk_token_id=unknown_id, fuse_unk=True
    )
