from dataclasses import replace

import pytest

import ov_frontend as ovf
from ov_frontend.runtime.cache.base import get_common_prefix_length
from ov_frontend.runtime.generation import speculator_factory
from ov_frontend.runtime.generation.proposers import DraftModelProposer, NgramProposer
from ov_frontend.runtime.generation.speculation import Speculator
from ov_frontend.runtime.runners.base import StepCost
from tests.support.hybrids import write_hybrid
from tests.support.steps import assert_replies_match, record_step_lengths
from tests.support.tiny_models import VOCABULARY, create_token_ids, write_tiny_model

LOW_STEP_COST = StepCost(0.0, 0.02)


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"temperature": 0.3, "seed": 1}, {"top_k": 2, "seed": 2}])
def test_speculation_does_not_change_tokens(llama_path, settings, monkeypatch):
    monkeypatch.setattr(speculator_factory, "_DRAFT_STEP_OVERHEAD", -0.99)  # an identical draft model then costs 0.01
    model = ovf.load(llama_path, precision="exact", draft=llama_path)
    model.runner.info = replace(model.runner.info, step_cost=LOW_STEP_COST)
    options = settings | {"max_tokens": 120, "ignore_eos": True, "logprobs": 1}
    expected = model.generate(create_token_ids(20), speculate=False, **options)
    step_lengths = record_step_lengths(model, monkeypatch)
    assert_replies_match(model.generate(create_token_ids(20), **options), expected)
    assert len(step_lengths) < 100


def test_stop_string_in_draft_tokens_ends_reply(llama_path):
    model = ovf.load(llama_path, precision="exact", draft=llama_path)
    model.runner.info = replace(model.runner.info, step_cost=LOW_STEP_COST)
    full_text = model.generate("ab", temperature=0, max_tokens=60, ignore_eos=True, speculate=False).text
    stop = next(letter for letter in full_text[10:] if letter.isalpha())
    assert model.generate("ab", temperature=0, ignore_eos=True, stop=stop).text == full_text[: full_text.index(stop)]


def count_draft_tokens_per_step(prompt_ids, reply_ids):
    """Return the number of n-gram draft tokens in each step of a simulated target model that generates `reply_ids`."""
    speculator = Speculator(StepCost(0.2, 0.11), [NgramProposer()])
    token_ids = [*prompt_ids, reply_ids[0]]
    draft_counts = []
    while remaining_ids := reply_ids[len(token_ids) - len(prompt_ids) :]:
        draft_ids = speculator.propose_tokens(token_ids, 100)
        draft_counts.append(len(draft_ids))
        accepted_count = get_common_prefix_length(draft_ids, remaining_ids)
        token_ids += remaining_ids[: accepted_count + 1]
    return draft_counts


def test_ngram_proposer_copies_edited_text_in_few_steps():
    token_ids = list(range(300))
    assert (
        len(count_draft_tokens_per_step(token_ids, [*token_ids[:100], 999, *token_ids[101:200], *token_ids[205:]])) < 60
    )


def test_ngram_proposer_backs_off_after_rejections():
    phrases = [token for token_id in range(100, 200) for token in (1, 2, 3, 4, 5, 6, 7, token_id, token_id + 100)]
    misleading = [token for token_id in range(100, 200) for token in (1, 2, 3, token_id + 300)]
    assert sum(count_draft_tokens_per_step([], phrases)[-50:]) > 20
    assert max(count_draft_tokens_per_step(phrases, misleading)[-200:]) == 1  # only token 3 is proposed, after 1, 2


def test_inaccurate_draft_model_is_rarely_run(llama_path, tmp_path, monkeypatch):
    model = ovf.load(
        llama_path, precision="exact", draft=write_tiny_model(tmp_path / "other.gguf", n_embd=32, n_layers=1)
    )
    calls = []
    extend_sequence = DraftModelProposer._extend_sequence
    monkeypatch.setattr(DraftModelProposer, "_extend_sequence", lambda *args: calls.append(1) or extend_sequence(*args))
    model.generate([1], max_tokens=200, ignore_eos=True, seed=0)
    assert 0 < len(calls) < 30


def test_incompatible_draft_model_is_rejected(llama_path, tmp_path):
    tokens = VOCABULARY["tokenizer.ggml.tokens"]
    draft_path = write_tiny_model(tmp_path / "other.gguf", metadata={"tokenizer.ggml.tokens": tokens[::-1]})
    with pytest.raises(ovf.InputError, match="vocabularies differ"):
        ovf.load(llama_path, draft=draft_path)
    with pytest.raises(ovf.UnsupportedError, match="cannot speculate"):
        ovf.load(llama_path, draft=llama_path, static=True)


@pytest.mark.parametrize("model_type", ["llama", "qwen35", "static"])
def test_shared_prefix_is_computed_once(llama_path, tmp_path, monkeypatch, model_type):
    path = write_hybrid(tmp_path / "m.gguf", model_type) if model_type == "qwen35" else llama_path
    model, reference_model = (
        ovf.load(path, precision="exact", parallel=4, static=model_type == "static", chunk=64) for _ in range(2)
    )
    prompts = [create_token_ids(77) + create_token_ids(3 + seed, seed + 1) for seed in range(9)]
    options = {"temperature": 0, "max_tokens": 5, "ignore_eos": True, "speculate": False}
    step_lengths = record_step_lengths(model, monkeypatch)
    replies = model.generate_many(prompts, **options)
    assert sum(map(sum, step_lengths)) == 77 + sum(len(prompt) - 77 + 4 for prompt in prompts)
    for prompt, reply in zip(prompts, replies, strict=True):
        sequence = reference_model.sequence()
        assert sequence.extend(prompt + reply.tokens[:-1], logits="all")[-5:].argmax(1).tolist() == reply.tokens
