import itertools
import random

import numpy as np
import pytest
from gguf import TokenType

from op_table.errors import FormatError, InputError, UnsupportedError
from ov_frontend.formats.gguf_file import read_gguf
from ov_frontend.text.tokenizer import Tokenizer
from ov_frontend.text.tokenizers.merging import merge_symbols
from ov_frontend.text.tokenizers.pre_tokenizers import PRE_TOKENIZERS, TokenEncoding
from tests.support.gguf_files import write_gguf
from tests.text.vocabularies import (
    get_token_ids,
    get_token_texts,
    make_bpe_file,
    make_spm_file,
    make_vocabulary_file,
    tokenize_to_texts,
)

MIXED_TEXT = "  Héllo, WORLD's 12345 中文\t😀\r\n\n e\u0301 \x00 \u3000x  "


@pytest.mark.parametrize(
    ("text", "tokens"),
    [("", []), ("hello hello", ["hello", "Ġhello"]), ("abc", ["a", "bc"]), ("aaaaaaa", ["aaaa", "aa", "a"])],
)
def test_bpe_merges_by_rank_then_leftmost(text, tokens):
    assert tokenize_to_texts(make_bpe_file(), text) == tokens


def test_tokenizer_loads_from_gguf_on_disk(tmp_path):
    file = read_gguf(write_gguf(tmp_path / "vocabulary.gguf", make_bpe_file().metadata))
    assert tokenize_to_texts(file, "hello hello") == ["hello", "Ġhello"]


def test_merge_symbols_matches_naive_implementation():
    def merge_naively(word, ranks):
        symbols = list(word)
        while pairs := [
            (ranks[a + b], index) for index, (a, b) in enumerate(itertools.pairwise(symbols)) if a + b in ranks
        ]:
            _, index = min(pairs)
            symbols[index : index + 2] = [symbols[index] + symbols[index + 1]]
        return symbols

    rng = random.Random(0)
    for _ in range(300):
        ranks = {"".join(rng.choices("abc", k=rng.randint(2, 5))): rng.randrange(8) for _ in range(40)}
        word = "".join(rng.choices("abc", k=rng.randrange(30)))
        assert merge_symbols(word, ranks, "") == merge_naively(word, ranks)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("gpt-2", "I'M  it's 12345\n\nx", ["I", "'", "M", " ", " it", "'s", " 12345", "\n", "\n", "x"]),
        ("default", "a+=1234", ["a", "+=", "123", "4"]),
        ("llama-bpe", "I'M 12345.\n\n(x", ["I", "'M", " ", "123", "45", ".\n\n", "(x"]),
        ("qwen2", "x 12", ["x", " ", "1", "2"]),
        ("smollm", "x  12 y", ["x", "  ", "1", "2", " y"]),
        ("tekken", "camelCaseHTML.\n/", ["camel", "Case", "HTML", ".\n/"]),
        ("deepseek-llm", "Hi 中文12  ", ["Hi", " ", "中文", "12", "  "]),
        ("deepseek-v3", "a.b 1234かな", ["a", ".b", " ", "123", "4", "かな"]),
    ],
)
def test_pre_tokenizers_split_words(name, text, words):
    assert PRE_TOKENIZERS[name].split_text(text) == words


# One name per distinct pre-tokenizer.
BYTE_LEVEL_NAMES = {pre: name for name, pre in PRE_TOKENIZERS.items() if pre.token_encoding is TokenEncoding.BYTES}


@pytest.mark.parametrize("name", BYTE_LEVEL_NAMES.values())
def test_byte_level_pre_tokenizers_round_trip_text(name):
    tokenizer = Tokenizer(make_bpe_file(pre=name))
    assert tokenizer.detokenize(tokenizer.tokenize(MIXED_TEXT, add_special=False)) == MIXED_TEXT


def test_missing_pre_tokenizer_uses_default_and_warns(caplog):
    assert tokenize_to_texts(make_bpe_file(pre=None), "1234") == ["123", "4"]
    assert "has no tokenizer.ggml.pre" in caplog.text


def test_llama3_ignores_merges_and_adds_bos():
    extra = {"xyz": TokenType.NORMAL}
    assert tokenize_to_texts(make_bpe_file(extra, pre="llama-bpe"), "xyz") == ["<|begin|>", "xyz"]
    assert tokenize_to_texts(make_bpe_file(extra, pre="qwen2"), "xyz") == ["x", "y", "z"]


def test_out_of_vocabulary_byte_is_dropped():
    file = make_vocabulary_file(["a", "b"], None, model="gpt2", pre="gpt-2", merges=["a b"])
    assert tokenize_to_texts(file, "ab\x04a") == ["a", "b", "a"]


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("", []),
        ("hi hi", ["▁hi", "▁hi"]),
        ("abc", ["▁", "a", "bc"]),
        ("hi   hi", ["▁hi", "▁▁", "▁hi"]),
        ("é", ["▁", "<0xC3>", "<0xA9>"]),
        ("hi</s>hi", ["▁hi", "</s>", "▁hi"]),
    ],
)
def test_sentencepiece_merges_by_score(text, tokens):
    assert tokenize_to_texts(make_spm_file(), text, parse_special=True) == ["<s>", *tokens]


def test_sentencepiece_token_can_span_a_space():
    assert tokenize_to_texts(make_spm_file({"▁hi▁hi": -6}), "hi hi", add_special=False) == ["▁hi▁hi"]


def test_sentencepiece_applies_metadata_flags():
    file = make_spm_file(add_space_prefix=False, add_bos_token=False, add_eos_token=True)
    assert tokenize_to_texts(file, "hi") == ["hi", "</s>"]


def test_sentencepiece_without_byte_tokens_reports_unencodable_character():
    with pytest.raises(InputError, match="cannot encode 'é'"):
        Tokenizer(make_vocabulary_file(["<unk>", "<s>", "</s>", "▁"], None, model="llama")).tokenize("é")


def test_phi3_special_tokens_strip_following_whitespace():
    file = make_spm_file(metadata={"general.name": "Phi-3 mini"})
    assert tokenize_to_texts(file, "</s>\n hi", add_special=False, parse_special=True) == ["</s>", "▁hi"]


def test_parse_special_affects_only_control_tokens():
    assert tokenize_to_texts(make_bpe_file(), "<|im_end|><think>", parse_special=True) == ["<|im_end|>", "<think>"]
    assert tokenize_to_texts(make_bpe_file(), "<|im_end|><think>") == [*"<|im_end|>", "<think>"]


def test_longer_overlapping_special_token_takes_precedence():
    file = make_bpe_file(dict.fromkeys(["xy", "yzz"], TokenType.USER_DEFINED))
    assert tokenize_to_texts(file, "xyzz") == ["x", "yzz"]


@pytest.mark.parametrize("file", [make_bpe_file(), make_spm_file()])
@pytest.mark.parametrize("unit", ["a", " ", "</s><think>"])
def test_long_repeated_text_round_trips(file, unit):
    tokenizer = Tokenizer(file)
    text = unit * (50_000 // len(unit))
    assert tokenizer.detokenize(tokenizer.tokenize(text, add_special=False)) == text


def test_end_tokens_include_declared_and_well_known_tokens():
    extra = {"<|eot_id|>": TokenType.NORMAL, "<|endoftext|>": TokenType.CONTROL, "<|file_sep|>": TokenType.CONTROL}
    file = make_bpe_file(extra, eot_token_id=ord("x"), eom_token_id=ord("y"))
    assert set(get_token_texts(file, Tokenizer(file).end_tokens)) == {"<|im_end|>", "x", "y", *extra}


@pytest.mark.parametrize(
    ("token", "other_tokens"), [("<|end|>", ["<|return|>", "<|call|>"]), ("</s>", ["<|tool_response>"])]
)
def test_end_token_detection_depends_on_other_tokens(token, other_tokens):
    for extra_tokens, is_end_token in (([token], True), ([token, *other_tokens], False)):
        file = make_bpe_file(dict.fromkeys(extra_tokens, TokenType.CONTROL))
        assert (token in get_token_texts(file, Tokenizer(file).end_tokens)) == is_end_token


def test_detokenize():
    file = make_spm_file()
    tokenizer = Tokenizer(file)
    assert tokenizer.detokenize(np.array(get_token_ids(file, "▁hi", "▁hi", "</s>"))) == "hi hi</s>"
    assert tokenizer.detokenize(get_token_ids(file, "<s>", "▁hi", "<0xC3>")) == "<s> hi\ufffd"
    assert tokenizer.detokenize([]) == ""


def test_detokenize_applies_clean_spaces():
    text = b"Hi , it 's a ' b"
    assert Tokenizer(make_bpe_file(pre="gpt-2")).detokenize(list(text)) == "Hi, it's a'b"
    assert Tokenizer(make_bpe_file(pre="gpt-2", clean_spaces=False)).detokenize(list(text)) == text.decode()


@pytest.mark.parametrize(("model_type", "text"), [("test", "1a"), ("none", ""), ("no_vocab", "")])
def test_model_without_tokenizer_accepts_only_ids(model_type, text):
    tokenizer = Tokenizer(
        make_vocabulary_file([f"t{n}" for n in range(16)] if model_type == "test" else None, None, model=model_type)
    )
    assert (tokenizer.bos, tokenizer.end_tokens, tokenizer.detokenize([1, 10])) == (None, frozenset(), text)
    with pytest.raises(InputError, match="accepts only token ids"):
        tokenizer.tokenize("")


@pytest.mark.parametrize(
    ("file", "error", "message"),
    [
        (make_bpe_file(pre="unknown"), UnsupportedError, "pre-tokenizer 'unknown'"),
        (make_bpe_file(model="unknown"), UnsupportedError, "tokenizer model 'unknown'"),
        (make_bpe_file(**{"metaspace.prepend_scheme": "first"}), UnsupportedError, "'first'"),
        (make_bpe_file(model=None), FormatError, "tokenizer.ggml.model"),
        (make_bpe_file(merges=None), FormatError, "tokenizer.ggml.merges"),
        (make_bpe_file(merges=[1]), FormatError, "merges must be an array of str"),
        (make_bpe_file(token_type=[1]), FormatError, "token_type has 1 entries"),
        (make_spm_file(scores=[0.0]), FormatError, "scores has 1 entries"),
        (make_vocabulary_file(["a"], None, model="llama"), FormatError, "BOS"),
    ],
)
def test_invalid_metadata_raises_on_construction(file, error, message):
    with pytest.raises(error, match=message):
        Tokenizer(file)


@pytest.mark.parametrize(("text", "message"), [(b"hi", "not bytes"), (None, "not NoneType"), ("a\ud800", "surrogate")])
def test_invalid_text_raises_input_error(text, message):
    with pytest.raises(InputError, match=message):
        Tokenizer(make_bpe_file()).tokenize(text)


@pytest.mark.parametrize("ids", [[-1], [10**6], [1.0], ["a"], [[1]], "abc", b"abc", None, 5])
def test_invalid_ids_raise_input_error(ids):
    with pytest.raises(InputError, match="token id"):
        Tokenizer(make_bpe_file()).detokenize(ids)
