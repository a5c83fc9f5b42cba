"""Tests the tokenizer models other than byte-level BPE and SentencePiece's BPE."""

import itertools
import random

import pytest

from op_table.errors import FormatError, InputError
from ov_frontend.text.stream import TextStream
from ov_frontend.text.tokenizer import Tokenizer
from ov_frontend.text.tokenizers.pre_tokenizers import PRE_TOKENIZERS
from ov_frontend.text.tokenizers.viterbi import ViterbiSegmenter
from tests.text.vocabularies import (
    build_character_map,
    get_token_texts,
    make_bpe_file,
    make_vocabulary_file,
    tokenize_to_texts,
)

BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


def make_wordpiece_file(**settings):
    words = ["▁un", "▁una", "able", "ble", "▁cafe", "▁Café", "▁,", "▁中", "▁$", "s", "▁\u1100", "\u1161"]
    roles = {"unknown_token_id": 0, "bos_token_id": 1, "seperator_token_id": 2}
    return make_vocabulary_file(
        ["[UNK]", "[CLS]", "[SEP]", *words], [3] * 3 + [1] * len(words), model="bert", **roles | settings
    )


def make_unigram_file(metadata=None, **settings):
    scores = {"▁": -2, "a": -5, "b": -5, "c": -5, "▁ab": -4, "▁a": -3, "bc": -3, "é": -5}
    settings = {"add_space_prefix": True, "remove_extra_whitespaces": True} | settings
    tokens = ["<s>", "</s>", "<unk>", *scores]
    types = [3, 3, 2] + [1] * len(scores)
    return make_vocabulary_file(tokens, types, metadata, model="t5", scores=[0, 0, 0, *scores.values()], **settings)


def make_metaspace_file(**settings):
    words = ["▁", "a", "b", "▁a", "▁ab", "\n", "\n\n\n"]
    settings = {"model": "gemma4", "merges": ["▁ a", "▁a b"], "bos_token_id": 0} | settings
    return make_vocabulary_file(["<bos>", *BYTE_TOKENS, *words], [3] + [6] * 256 + [1] * len(words), **settings)


def make_rwkv_file():
    words = [repr(bytes([byte]))[2:-1] for byte in range(256)] + ["ab", "abcd", r"\n\n", r"\xc3\xa9"]
    return make_vocabulary_file(["<s>", *words], [3] + [1] * len(words), model="rwkv")


def make_plamo_file(model="plamo2"):
    scores = {"a": -5, "b": -5, "c": -5, "ab": -1, "bc": -1, "aab": -1, "a b": -2}
    tokens = ["<u>", "<b>", "<e>", *BYTE_TOKENS, *scores]
    types = [2, 3, 3] + [6] * 256 + [1] * len(scores)
    return make_vocabulary_file(tokens, types, model=model, scores=[0] * 259 + list(scores.values()))


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("", []),
        ("unable", ["▁una", "ble"]),
        ("CAFÉS,cafe\u0301", ["▁cafe", "s", "▁,", "▁cafe"]),
        ("un中un$", ["▁un", "▁中", "▁un", "▁$"]),
        ("u\u200bn\0\u3000un", ["▁un", "▁un"]),
        ("unablex un", ["[UNK]", "▁un"]),
        ("[SEP]", ["[UNK]"] * 3),
    ],
)
def test_wordpiece_uses_longest_match(text, tokens):
    assert tokenize_to_texts(make_wordpiece_file(), text) == ["[CLS]", *tokens, "[SEP]"]


def test_cased_wordpiece_preserves_case_and_accents():
    assert tokenize_to_texts(make_wordpiece_file(**{"normalizer.lowercase": False}), "Café", add_special=False) == [
        "▁Café"
    ]


def test_accent_stripping_preserves_hangul_only_with_nfd():
    assert tokenize_to_texts(make_wordpiece_file(), "가", add_special=False) == ["▁\u1100"]
    assert tokenize_to_texts(make_wordpiece_file(**{"normalizer.nfd": True}), "가", add_special=False) == [
        "▁\u1100",
        "\u1161",
    ]


def test_wordpiece_always_adds_cls_and_sep():
    assert tokenize_to_texts(make_wordpiece_file(add_bos_token=False, add_eos_token=False), "") == ["[CLS]", "[SEP]"]


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("", []),
        ("abc", ["▁a", "bc"]),
        ("  ab   ab ", ["▁ab", "▁ab"]),
        ("axyzb x", ["▁a", "<unk>", "b", "▁", "<unk>"]),
        ("</s>", ["▁", "<unk>"]),
    ],
)
def test_unigram_maximizes_total_score(text, tokens):
    assert tokenize_to_texts(make_unigram_file(), text) == [*tokens, "</s>"]


def test_unigram_preserves_spaces_without_remove_extra_whitespaces():
    file = make_unigram_file(remove_extra_whitespaces=False)
    assert tokenize_to_texts(file, "a  a ", add_special=False) == ["▁a", "▁", "▁a", "▁"]


def test_character_map_replaces_longest_match():
    file = make_unigram_file(
        precompiled_charsmap=build_character_map({"e": "c", "e\u0301": "é", "\t": " ", "Ａ": "a", "x": ""})
    )
    assert tokenize_to_texts(file, "Ａxb\te\u0301e\u0300", add_special=False) == ["▁ab", "▁", "é", "c", "<unk>"]


@pytest.mark.parametrize(
    "blob", [[1], [255] * 12, [4, 0, 0, 0, 0, 0, 255, 255, 0], build_character_map({"a": "b"})[:-1]]
)
def test_corrupt_character_map_raises_format_error(blob):
    with pytest.raises(FormatError, match="precompiled_charsmap is corrupt"):
        Tokenizer(make_unigram_file(precompiled_charsmap=blob)).tokenize("a")


def test_viterbi_matches_exhaustive_search():
    rng = random.Random(0)
    for _ in range(100):
        scores = {"".join(rng.choices("ab", k=rng.randint(1, 4))): -rng.randint(1, 9) for _ in range(8)}
        text = "".join(rng.choices("ab", k=7))

        def sum_scores(pieces, scores=scores):
            return sum(scores.get(piece, -20 if len(piece) == 1 else -1000) for piece in pieces)

        splits = (offsets for count in range(7) for offsets in itertools.combinations(range(1, 7), count))
        max_score = max(
            sum_scores(text[start:end] for start, end in itertools.pairwise((0, *offsets, 7))) for offsets in splits
        )
        pieces = ViterbiSegmenter(scores, -20).split_text(text)
        assert ("".join(pieces), sum_scores(pieces)) == (text, max_score)


def test_mask_token_strips_preceding_whitespace():
    def tokenize_before_mask(pre):
        return tokenize_to_texts(make_bpe_file({"<mask>": 3}, pre=pre), "a <mask>", parse_special=True)[:-1]

    assert (tokenize_before_mask("jina-v2-de"), tokenize_before_mask("gpt-2")) == (["a"], ["a", "Ġ"])


@pytest.mark.parametrize(
    ("file", "tokens", "first_length"),
    [
        (make_wordpiece_file(), ["[CLS]", "▁una", "[SEP]", "▁un", "[SEP]"], 3),
        (make_unigram_file(), ["▁", "<unk>", "a", "</s>", "▁", "<unk>", "</s>"], 4),
        (
            make_unigram_file(add_bos_token=True, bos_token_id=0, add_sep_token=True, seperator_token_id=1),
            ["<s>", "▁", "<unk>", "a", "</s>", "</s>", "▁", "<unk>", "</s>"],
            9,
        ),
    ],
)
def test_tokenize_pair_returns_ids_and_first_segment_length(file, tokens, first_length):
    ids, length = Tokenizer(file).tokenize_pair("una", "un")
    assert (get_token_texts(file, ids), length) == (tokens, first_length)


def test_rerank_template_encodes_both_inputs_as_text():
    file = make_bpe_file(metadata={"tokenizer.chat_template.rerank": "<|user|>{query}:{document}<|im_end|>"})
    ids, length = Tokenizer(file).tokenize_pair("{document}", "<|user|>")
    assert (get_token_texts(file, ids), length) == (["<|user|>", *"{document}:<|user|>", "<|im_end|>"], len(ids))


def test_tokenize_pair_rejects_non_string():
    with pytest.raises(InputError, match="must be a str"):
        Tokenizer(make_wordpiece_file()).tokenize_pair("a", None)


def test_gemma4_merges_characters_and_always_adds_bos():
    tokens = ["<bos>", "a", "b", "▁ab", "\n\n\n", "<0xC3>", "<0xA9>", "\n", "\n"]
    assert tokenize_to_texts(make_metaspace_file(add_bos_token=False), "ab ab\n\n\né\n\n") == tokens


def test_space_mark_is_prepended_to_input_or_each_line():
    file = make_metaspace_file(model="gpt2", pre="domyn-small", **{"metaspace.prepend_scheme": "first"})
    assert tokenize_to_texts(file, "a\na") == ["▁a", "\n", "a"]
    assert tokenize_to_texts(make_metaspace_file(model="gpt2", pre="mmbert"), "a\na") == ["▁a", "\n", "▁a"]


def test_whitespace_model_drops_spaces():
    file = make_metaspace_file(model="whitespace", pre="whitespace", **{"normalizer.lowercase": True})
    assert tokenize_to_texts(file, " A\nb") == ["a", "b"]


def test_rwkv_uses_longest_byte_match():
    assert tokenize_to_texts(make_rwkv_file(), "abcé\n\n\\<s>") == ["ab", "c", r"\xc3\xa9", r"\n\n", "\\\\", *"<s>"]


def test_plamo_prefers_longer_first_token_and_falls_back_to_bytes():
    assert tokenize_to_texts(make_plamo_file(), "\ufeffabca bé") == ["ab", "c", "a b", "<0xC3>", "<0xA9>"]


def test_plamo3_splits_around_character_runs():
    assert tokenize_to_texts(make_plamo_file(), "aaaab") == ["a", "a", "aab"]
    assert tokenize_to_texts(make_plamo_file("plamo3"), "aaaab") == [*"aaaab"]


@pytest.mark.parametrize(
    ("text", "auto_tags", "tokens"),
    [
        ("x<dna>acgtacNNNNNNCC", False, ["x", "<dna>", "ACGTAC\ue000", "<oov>", "CCAAAA\ue000"]),
        ("CC</dna>x", False, ["CCAAAA\ue000", "</dna>", "x"]),
        ("ACGTAC", False, [*"ACGTAC"]),
        ("AC GT AC AC GT AC", True, ["<dna>", "ACGTAC\ue000", "ACGTAC\ue000", "</dna>"]),
    ],
)
def test_dna_is_encoded_as_six_mers(text, auto_tags, tokens):
    extra = dict.fromkeys(["<dna>", "</dna>", "<oov>", "ACGTAC\ue000", "CCAAAA\ue000"], 1)
    assert tokenize_to_texts(make_bpe_file(extra, model="hybriddna", dna_auto_tags=auto_tags), text) == tokens


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("tekken-num3", "1234567", ["1", "234", "567"]),
        ("superbpe", "a b 1234", ["a b ", "1", "234"]),
        ("kimi-k2", "it's中文x", ["it's", "中文", "x"]),
        ("exaone-moe", "a b  c", ["a b", " ", " c"]),
        ("jais-2", " " * 7, [" " * 4, "  ", " "]),
        ("tekken", "\u0301AB", ["\u0301", "AB"]),
    ],
)
def test_uncommon_pre_tokenizers_split_words(name, text, words):
    assert PRE_TOKENIZERS[name].split_text(text) == words


@pytest.mark.parametrize(
    ("file", "text"),
    [
        (make_unigram_file(), "abc é"),
        *((file, "ab é\n\n\\😀 a") for file in (make_metaspace_file(), make_rwkv_file(), make_plamo_file())),
    ],
)
def test_text_round_trips_through_detokenize_and_stream(file, text):
    tokenizer = Tokenizer(file)
    ids = tokenizer.tokenize(text, add_special=False)
    stream = TextStream(tokenizer, continues_prompt=False)
    assert tokenizer.detokenize(ids) == "".join(map(stream.push_token, ids)) == text
