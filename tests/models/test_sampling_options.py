import random

import numpy as np
import pytest

from op_table.errors import InputError
from ov_frontend.runtime.generation.dry import apply_dry_penalty
from ov_frontend.runtime.generation.settings import GenerationSettings
from tests.support.tiny_models import N_VOCAB


def compute_dry_penalties(text, **options):
    logits = np.zeros(256, "f4")
    settings = GenerationSettings(dry_multiplier=1, dry_base=2).apply_options(options)
    apply_dry_penalty(logits, list(text.encode()), settings, lambda token_id: bytes([token_id]))
    return {chr(token_id): -logits[token_id] for token_id in np.flatnonzero(logits)}


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("abcd bce abc", {}, {"d": 2, "e": 1}),
        ("abcd bce abc", {"dry_allowed_length": 3}, {"d": 1}),
        ("abcd bce abc", {"dry_penalty_last_n": 7}, {"e": 1}),
        ("abcd bce abc", {"dry_penalty_last_n": 0}, {}),
        ("a:bcd a:bc", {}, {"d": 1}),
        ("a:bcd a:bc", {"dry_sequence_breakers": []}, {"d": 4}),
        ("xyabcd xyabc", {"dry_sequence_breakers": ["ya"]}, {"d": 1}),
        ("abc: abc", {}, {}),
        ("a" * 500, {"dry_penalty_last_n": -1}, {"a": 2.0**99}),
    ],
)
def test_dry_penalizes_tokens_that_extend_a_repetition(text, options, expected):
    assert compute_dry_penalties(text, **options) == expected


def test_dry_matches_exhaustive_search():
    generator = random.Random(0)
    for _ in range(200):
        text = "".join(generator.choices("abc", k=generator.randrange(1, 40)))
        allowed = generator.randrange(4)
        expected = {
            token: 2 ** (length - allowed)
            for length in range(allowed, len(text))
            for token in "abc"
            if text[len(text) - length :] + token in text
        }
        assert compute_dry_penalties(text, dry_allowed_length=allowed) == expected


def test_dry_ends_a_repetition_that_logit_bias_forces(model):
    options = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "logit_bias": {70: 100}}
    assert model.generate([5], **options).tokens == [70] * 12
    tokens = model.generate([5], dry_multiplier=1000, dry_sequence_breakers=[], **options).tokens
    assert tokens[:3] == [70] * 3
    assert tokens[3] != 70


def test_logit_bias_takes_text(model):
    reply = model.generate([5], temperature=0, max_tokens=1, logit_bias={"a": 100})
    assert reply.tokens[0] in model.tokenize("a", add_special=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logit_bias": {N_VOCAB: 1}}, "a token id in logit_bias"),
        ({"logit_bias": {"-1": 1}}, "a token id in logit_bias"),
        ({"logit_bias": {1: np.nan}}, "a bias in logit_bias"),
        ({"logit_bias": [1, 2]}, "logit_bias must be a dict"),
        ({"logit_bias": dict.fromkeys(range(N_VOCAB), False)}, "bans every token"),
        ({"dry_base": 0.5}, "dry_base"),
        ({"dry_sequence_breakers": ":"}, "dry_sequence_breakers"),
        ({"xtc_probability": 2}, "xtc_probability"),
    ],
)
def test_invalid_sampling_option_is_rejected(model, options, message):
    with pytest.raises(InputError, match=message):
        model.generate([5], max_tokens=2, **options)
