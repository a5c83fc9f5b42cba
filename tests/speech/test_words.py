import numpy as np
import pytest

import ov_frontend as ovf
from ov_frontend.audio.alignment import compute_start_frames, find_word_ranges
from tests.speech.tiny_models import VOCABULARY, create_vocabulary


@pytest.mark.parametrize(
    ("n_vocab", "end", "transcribe", "first_time", "last_language"),
    [(51864, 50256, 50358, 50363, "su"), (51865, 50257, 50359, 50364, "su"), (51866, 50257, 50360, 50365, "yue")],
)
def test_control_token_ids_by_vocabulary_size(n_vocab, end, transcribe, first_time, last_language):
    vocabulary = create_vocabulary(n_vocab, [b"x"] * 50257)
    assert (vocabulary.end_id, vocabulary.start_id, vocabulary.language_ids["en"]) == (end, end + 1, end + 2)
    assert (vocabulary.transcribe_id, vocabulary.first_timestamp_id, list(vocabulary.language_ids)[-1]) == (
        transcribe,
        first_time,
        last_language,
    )


def test_english_only_model_has_no_language_or_task():
    vocabulary = create_vocabulary(51864, [b"x"] * 50257)
    assert vocabulary.build_task_tokens("en", translate=True, timestamps=False) == [vocabulary.no_timestamps_id]
    with pytest.raises(ovf.InputError, match="only English"):
        vocabulary.get_language_code("de")


def test_too_few_text_tokens_raises_format_error():
    with pytest.raises(ovf.FormatError, match="do not fit a vocabulary of 51865"):
        create_vocabulary(51865)


def test_encoding_merges_by_rank_and_round_trips():
    assert VOCABULARY.encode_text("ab ab a") == [257, 258, 256]
    assert VOCABULARY.decode_text(VOCABULARY.encode_text(" Grüße, 世界")) == " Grüße, 世界"


@pytest.mark.parametrize(
    ("text", "uses_spaces", "words"),
    [
        (" It's café, - no?", True, [" It's", " café,", " - no?"]),
        ("你好。OK 世界", False, ["你", "好。", "OK", " 世", "界"]),
    ],
)
def test_word_ranges_keep_punctuation_and_multibyte_characters(text, uses_spaces, words):
    tokens = list(text.encode())
    assert [
        VOCABULARY.decode_text(tokens[start:end]) for start, end in find_word_ranges(tokens, VOCABULARY, uses_spaces)
    ] == words


def test_token_start_frames_follow_focused_heads():
    starts = [0, 12, 20, 45, 60]
    rng = np.random.default_rng(0)
    focused_head = np.zeros((5, 80))
    for token, (start, end) in enumerate(zip(starts, [*starts[1:], 80], strict=True)):
        focused_head[token, start:end] = 1 / (end - start)
    diffuse_heads = rng.dirichlet(np.full(80, 5), (12, 5))
    assert compute_start_frames([diffuse_heads, np.stack([focused_head] * 5), diffuse_heads]).tolist() == starts
