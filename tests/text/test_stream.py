import random

import pytest

from op_table.errors import InputError
from ov_frontend.text.stream import TextStream
from ov_frontend.text.tokenizer import Tokenizer
from tests.text.vocabularies import get_token_ids, make_bpe_file, make_spm_file, make_vocabulary_file

BYTE_TOKENIZER = Tokenizer(make_bpe_file())


def push_tokens(stream, ids):
    return [stream.push_token(token) for token in ids]


def test_multi_token_character_is_buffered_until_complete():
    assert push_tokens(TextStream(BYTE_TOKENIZER, continues_prompt=True), "a😀é".encode()) == [
        "a",
        "",
        "",
        "",
        "😀",
        "",
        "é",
    ]


def test_invalid_and_incomplete_utf8_is_replaced():
    stream = TextStream(BYTE_TOKENIZER, continues_prompt=True)
    assert push_tokens(stream, b"\xffa\xe4\xb8") == ["\ufffd", "a", "", ""]
    assert (stream.flush_text(), stream.flush_text()) == ("\ufffd", "")


def test_multi_token_stop_string_is_buffered_and_omitted():
    stream = TextStream(BYTE_TOKENIZER, ["ENDé"], continues_prompt=True)
    assert push_tokens(stream, "EN!EENDéx".encode()) == ["", "", "EN!", "", "E", "", "", "", "", ""]
    assert stream.stopped
    assert stream.flush_text() == ""


def test_flush_returns_partial_stop_string():
    stream = TextStream(BYTE_TOKENIZER, "END", continues_prompt=True)
    assert (push_tokens(stream, b"aEN"), stream.flush_text(), stream.stopped) == (["a", "", ""], "EN", False)


def test_earliest_stop_string_truncates_token():
    stream = TextStream(BYTE_TOKENIZER, ["lo", "el"], continues_prompt=True)
    assert push_tokens(stream, get_token_ids(make_bpe_file(), "Ġhello")) == [" h"]


def test_streamed_text_equals_text_before_stop():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices("abé", k=20))
        stop = "".join(rng.choices("abé", k=rng.randint(1, 5)))
        stream = TextStream(BYTE_TOKENIZER, [stop], continues_prompt=True)
        assert "".join(push_tokens(stream, text.encode())) + stream.flush_text() == text.split(stop)[0]
        assert stream.stopped == (stop in text)


@pytest.mark.parametrize(("continues", "first_piece"), [(True, " hi"), (False, "hi")])
def test_sentencepiece_leading_space_is_removed_only_for_new_reply(continues, first_piece):
    stream = TextStream(Tokenizer(make_spm_file()), continues_prompt=continues)
    assert push_tokens(stream, get_token_ids(make_spm_file(), "<s>", "▁hi", "▁hi")) == ["", first_piece, " hi"]


def test_bpe_stream_omits_only_control_tokens():
    ids = get_token_ids(make_bpe_file(), "Ġhello", "<think>", "<|im_start|>")
    assert push_tokens(TextStream(BYTE_TOKENIZER, continues_prompt=False), ids) == [" hello", "<think>", ""]


def test_model_without_vocabulary_streams_empty_text():
    assert push_tokens(
        TextStream(Tokenizer(make_vocabulary_file(None, None, model="none")), continues_prompt=True), [3, 900]
    ) == ["", ""]


@pytest.mark.parametrize("stop", [[""], [1], None])
def test_invalid_stop_raises_input_error(stop):
    with pytest.raises(InputError, match="stop must be"):
        TextStream(BYTE_TOKENIZER, stop, continues_prompt=True)


@pytest.mark.parametrize(
    ("stop", "text", "expected", "is_stopped"),
    [
        ("<|im_start|>", "a<|im_start|>b", "a", True),
        ("\n<|im_start|>user", "a\n<|im_start|>b\n<|im_start|>user c", "a\nb", True),
        ("<|im_start|>user", "a<|im_start|>us", "aus", False),
        ("start", "a<|im_start|>b", "ab", False),
    ],
)
def test_control_token_matches_in_stop_string(stop, text, expected, is_stopped):
    stream = TextStream(BYTE_TOKENIZER, [stop], continues_prompt=True)
    token_ids = BYTE_TOKENIZER.tokenize(text, add_special=False, parse_special=True)
    assert BYTE_TOKENIZER.special_tokens.control_ids.intersection(token_ids)
    assert ("".join(push_tokens(stream, token_ids)) + stream.flush_text(), stream.stopped) == (expected, is_stopped)
