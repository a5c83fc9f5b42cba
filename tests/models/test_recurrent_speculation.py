import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import ov_frontend as ovf
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.generation import speculator_factory
from ov_frontend.runtime.generation.proposers import DraftModelProposer, NgramProposer
from ov_frontend.runtime.generation.speculation import MAX_DRAFT_TOKENS, DraftToken, Speculator
from ov_frontend.runtime.resource import Resource
from ov_frontend.runtime.runners import paged
from ov_frontend.runtime.runners.base import StepCost
from tests.support.hybrids import write_hybrid
from tests.support.steps import assert_replies_match, record_step_lengths
from tests.support.tiny_models import create_token_ids

CHUNK = 48
OPTIONS = {"max_tokens": 60, "ignore_eos": True, "seed": 1, "logprobs": 0}
PROMPT = create_token_ids(20)


@pytest.fixture(scope="module")
def model_loader(tmp_path_factory):
    """A function that loads the tiny model of an architecture, once for the module."""

    @functools.cache
    def load_model(architecture):
        path = write_hybrid(tmp_path_factory.mktemp("hybrid") / "m.gguf", architecture)
        model = ovf.load(path, precision="exact", chunk=CHUNK)
        model.runner.info = replace(model.runner.info, step_cost=StepCost(0.0, 0.02))
        return model

    return load_model


@pytest.fixture
def model(model_loader):
    return model_loader("qwen35")


def stub_drafts(monkeypatch, expected_ids, error_period=7):
    """Propose up to four of `expected_ids` in each step, with a wrong token at each multiple of `error_period`."""

    def propose_tokens(self, token_ids, max_count):
        for index in range(len(token_ids), len(expected_ids))[:4]:
            yield DraftToken(expected_ids[index] ^ (index % error_period == 0), 1.0, 0)

    monkeypatch.setattr(NgramProposer, "propose_tokens", propose_tokens)


@pytest.fixture
def expected(model, monkeypatch):
    """The reply to PROMPT without speculation. Later replies get it as draft tokens, some of them wrong."""
    reply = model.generate(PROMPT, speculate=False, **OPTIONS)
    stub_drafts(monkeypatch, PROMPT + reply.tokens)
    return reply


def run_until_replay(scheduler, request):
    """Run steps until one rejects a draft token, so that the next has tokens to replay."""
    scheduler.add_request(request)
    scheduler.run_step()
    while len(scheduler.schedule_step()[request].state.token_ids) == len(request.token_ids) - 1:
        scheduler.run_step()


def finish_requests(scheduler):
    while scheduler:
        scheduler.run_step()


@pytest.mark.parametrize("architecture", ["mamba2", "qwen35"])
def test_rejected_drafts_do_not_change_reply(model_loader, monkeypatch, architecture):
    model = model_loader(architecture)
    expected = model.generate(PROMPT, speculate=False, **OPTIONS)
    stub_drafts(monkeypatch, PROMPT + expected.tokens)
    step_lengths = record_step_lengths(model, monkeypatch)
    assert_replies_match(model.generate(PROMPT, **OPTIONS), expected)
    assert len(step_lengths) < 25


@pytest.mark.parametrize("chunk", [5, CHUNK])
def test_replay_is_bounded_if_every_draft_is_rejected(model, monkeypatch, chunk):
    expected = model.generate(PROMPT, speculate=False, **OPTIONS)
    stub_drafts(monkeypatch, PROMPT + expected.tokens, error_period=1)
    monkeypatch.setattr(model, "_limits", model._limits._replace(chunk=chunk))
    step_lengths = record_step_lengths(model, monkeypatch)
    assert_replies_match(model.generate(PROMPT, **OPTIONS), expected)
    assert max(map(max, step_lengths)) == min(chunk, MAX_DRAFT_TOKENS + 1)


@pytest.mark.parametrize("stop_index", [20, 22, 25])
def test_prefix_cache_is_valid_after_stop_string(model, expected, stop_index):
    options = OPTIONS | {"stop": model.detokenize(expected.tokens[stop_index : stop_index + 2])}
    stopped = model.generate(PROMPT, speculate=False, **options)
    assert stopped.finish_reason == "stop"
    longer_prompt = [*PROMPT, *stopped.tokens, 5, 6, 7]
    options_for_longer = OPTIONS | {"max_tokens": 3, "speculate": False}
    expected_continuation = model.generate(longer_prompt, **options_for_longer)
    assert_replies_match(model.generate(PROMPT, **options), stopped)
    continuation = model.generate(longer_prompt, **options_for_longer)
    assert continuation.timings.cached_tokens >= len(PROMPT)
    assert_replies_match(continuation, expected_continuation)


def test_chat_checkpoint_survives_rejected_drafts(model, monkeypatch):
    options = OPTIONS | {"chat_template": "{% for m in messages %}<|im_start|>{{ m.content }}{% endfor %}<think>"}
    first_turn = [{"role": "user", "content": "tell me a long story"}]
    second_turn = [*first_turn, {"role": "assistant", "content": "no"}, {"role": "user", "content": "go on"}]
    first, second = (model.chat(messages, speculate=False, **options) for messages in (first_turn, second_turn))
    stub_drafts(monkeypatch, model.tokenize_chat(first_turn, chat_template=options["chat_template"]) + first.tokens)
    assert_replies_match(model.chat(first_turn, **options), first)
    actual = model.chat(second_turn, **options)
    assert actual.timings.cached_tokens == second.timings.cached_tokens > 0
    assert_replies_match(actual, second)


def test_request_joins_before_replay(model, expected):
    other_prompt = create_token_ids(3, seed=9)
    expected_other = model.generate(other_prompt, speculate=False, **OPTIONS)
    scheduler = model.create_scheduler()
    run_until_replay(scheduler, first := model.create_request(PROMPT, **OPTIONS))
    scheduler.add_request(second := model.create_request(other_prompt, **OPTIONS))
    finish_requests(scheduler)
    assert_replies_match(first.create_reply(), expected)
    assert_replies_match(second.create_reply(), expected_other)


def test_request_resumes_after_cancellation_before_replay(model, expected):
    scheduler = model.create_scheduler()
    run_until_replay(scheduler, request := model.create_request(PROMPT, **OPTIONS))
    scheduler.remove_request(request)
    scheduler.add_request(request)
    finish_requests(scheduler)
    assert request.create_reply().timings.cached_tokens >= len(PROMPT)
    assert_replies_match(request.create_reply(), expected)


def test_failed_replay_can_be_repeated(model, expected, monkeypatch):
    scheduler = model.create_scheduler()
    run_until_replay(scheduler, request := model.create_request(PROMPT, **OPTIONS))
    check_finite = Compiler.check_finite
    with monkeypatch.context() as patch:
        patch.setattr(Compiler, "check_finite", lambda self, logits: check_finite(self, logits + float("nan")))
        with pytest.raises(ovf.DeviceError):
            scheduler.run_step()
    finish_requests(scheduler)
    assert_replies_match(request.create_reply(), expected)


def test_threads_speculate_on_one_model(model, expected):
    with ThreadPoolExecutor(3) as threads:
        for reply in threads.map(lambda _: model.generate(PROMPT, **OPTIONS), range(6)):
            assert_replies_match(reply, expected)


def test_recurrent_model_drafts_for_recurrent_model(model, monkeypatch):
    monkeypatch.setattr(speculator_factory, "_DRAFT_STEP_OVERHEAD", -0.99)  # an identical draft model then costs 0.01
    monkeypatch.setattr(paged, "should_compile_decode_model", lambda *_: False)  # halves the load time
    options = OPTIONS | {"temperature": 0.1}  # so that some greedy draft tokens are rejected
    expected = model.generate(PROMPT, speculate=False, **options)
    with ovf.load(model.path, precision="exact", draft=model.path) as drafted_model:
        drafted_model.runner.info = model.runner.info
        step_lengths = record_step_lengths(drafted_model, monkeypatch)
        assert_replies_match(drafted_model.generate(PROMPT, **options), expected)
    assert len(step_lengths) < 50


def test_recurrent_draft_model_resumes_before_rejected_drafts(model, monkeypatch):
    proposer = DraftModelProposer(Resource(lambda: model.runner), model._limits, 0.1)
    drafts = proposer.propose_tokens(PROMPT, 4)
    first_id, second_id, *_ = (next(drafts).token_id for _ in range(4))
    token_ids = [*PROMPT, first_id, second_id ^ 1]
    expected_id = model.sequence().extend(token_ids).argmax()
    step_lengths = record_step_lengths(model, monkeypatch)
    assert next(proposer.propose_tokens(token_ids, 4)).token_id == expected_id
    assert step_lengths == [[2]]


def test_replay_cost_reduces_draft_count(monkeypatch):
    monkeypatch.setattr(NgramProposer, "propose_tokens", lambda *_: [DraftToken(1, 0.8, 0)] * 20)

    def count_drafts(is_recurrent, replay_count=0):
        speculator = Speculator(StepCost(0.2, 0.11), [NgramProposer()], is_recurrent)
        return len(speculator.propose_tokens([1], 20, replay_count))

    assert count_drafts(False) > count_drafts(True) > count_drafts(True, replay_count=25) == 0
