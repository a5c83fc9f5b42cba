from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ov_frontend as ovf
from ov_frontend.runtime.cache import paged
from ov_frontend.runtime.generation.sampling import Sampler
from ov_frontend.runtime.generation.settings import GenerationSettings
from tests.support.graphs import compute_nmse
from tests.support.tiny_models import N_VOCAB, VOCABULARY, create_tiny_model_tensors, create_token_ids, write_tiny_model

GREEDY = {"temperature": 0, "ignore_eos": True}
EOS_TOKEN_ID = VOCABULARY["tokenizer.ggml.eos_token_id"]


def test_logits_do_not_depend_on_chunk_size(llama_path, model):
    token_ids = create_token_ids(100)
    expected = model.sequence().extend(token_ids, logits="all")
    assert (expected.shape, expected.dtype) == ((100, N_VOCAB), "f4")
    chunked_model = ovf.load(llama_path, precision="exact", chunk=7)
    assert compute_nmse(expected, chunked_model.sequence().extend(np.array(token_ids), "all")) < 1e-10
    assert compute_nmse(expected[-1:], chunked_model.sequence().extend(token_ids)) < 1e-10


def test_sequences_stay_independent_while_cache_grows(llama_path, monkeypatch):
    monkeypatch.setattr(paged, "_INITIAL_BLOCK_COUNT", 4)
    model = ovf.load(llama_path, precision="exact")
    prompts = [create_token_ids(200, seed) for seed in range(12)]
    sequences = [model.sequence() for _ in prompts]
    for start in range(0, 200, 25):
        last_logits = [
            sequence.extend(token_ids[start : start + 25])
            for sequence, token_ids in zip(sequences, prompts, strict=True)
        ]
    for actual, token_ids in zip(last_logits, prompts, strict=True):
        assert compute_nmse(model.sequence().extend(token_ids), actual) < 1e-10


def test_garbage_collected_sequences_free_their_blocks(llama_path, monkeypatch):
    monkeypatch.setattr(paged, "_INITIAL_BLOCK_COUNT", 8)
    model = ovf.load(llama_path)
    for _ in range(30):
        model.sequence().extend(create_token_ids(200))
    assert model.runner.cache.kv.block_count == 8


def test_greedy_decoding_selects_argmax(model):
    reply = model.generate(prompt := create_token_ids(5), max_tokens=20, logprobs=2, temperature=0)
    logits = model.sequence().extend(prompt + reply.tokens, "all")[4:-1]
    assert reply.tokens == logits.argmax(1).tolist()
    assert (reply.finish_reason, reply.timings.prompt_tokens, reply.timings.generated_tokens) == ("length", 5, 20)
    expected = logits.max(1) - np.log(np.exp(logits).sum(1))
    np.testing.assert_allclose([entry.logprob for entry in reply.logprobs], expected, atol=1e-4)
    assert list(reply.logprobs[0].top) == np.argsort(-logits[0])[:2].tolist()


@pytest.mark.parametrize("precision", ["auto", "exact"])
def test_seeded_reply_does_not_depend_on_prefix_cache(llama_path, precision):
    model = ovf.load(llama_path, precision=precision)
    prompt = create_token_ids(70)
    first = model.generate(prompt, max_tokens=60, seed=1, ignore_eos=True, logprobs=0)
    assert model.generate([*prompt[:50], 1, 2], max_tokens=60, seed=2).tokens != first.tokens
    for _ in range(2):
        repeated = model.generate(prompt, max_tokens=60, seed=1, ignore_eos=True, logprobs=0)
        assert repeated.timings.cached_tokens > 0
        assert repeated.tokens == first.tokens


def test_next_chat_turn_reuses_prefix_and_matches_uncached_run(llama_path):
    model = ovf.load(llama_path, precision="exact")
    messages = [{"role": "user", "content": "hello " * 20}]
    first = model.chat(messages, max_tokens=5, **GREEDY)
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "and then?"}]
    model.generate("something else", max_tokens=3)
    second = model.chat(messages, max_tokens=20, **GREEDY)
    assert second.timings.cached_tokens >= first.timings.prompt_tokens
    assert second.tokens == ovf.load(llama_path, precision="exact").chat(messages, max_tokens=20, **GREEDY).tokens


def test_stream_matches_reply_and_can_be_abandoned(model):
    options = {"max_tokens": 40, "seed": 3, "ignore_eos": True}
    for prompt, generate_reply in [("hello", model.generate), ([{"role": "user", "content": "hi"}], model.chat)]:
        next(abandoned_stream := model.stream(prompt, **options))
        assert abandoned_stream.reply is None
        pieces = list(stream := model.stream(prompt, **options))
        assert len(pieces) > 5
        assert "".join(pieces) == stream.reply.text == generate_reply(prompt, **options).text


def test_reply_ends_before_stop_string(model):
    full_text = model.generate("hello", max_tokens=60, seed=0, ignore_eos=True).text
    reply = model.generate("hello", max_tokens=60, seed=0, ignore_eos=True, stop=[full_text[20:24]])
    assert (reply.text, reply.finish_reason) == (full_text[: full_text.index(full_text[20:24])], "stop")


@pytest.mark.parametrize("end_token_id", [EOS_TOKEN_ID, 65])
def test_every_end_token_stops_generation(tmp_path, end_token_id):
    overrides = {
        "metadata": {"tokenizer.ggml.eot_token_id": 65},
        "tensors": {"output.bias": np.eye(N_VOCAB)[end_token_id] * 99},
    }
    model = ovf.load(write_tiny_model(tmp_path / "m.gguf", **overrides))
    reply = model.generate("hi")
    assert (reply.text, reply.tokens, reply.finish_reason) == ("", [], "stop")
    assert len(model.generate("hi", max_tokens=4, ignore_eos=True).tokens) == 4


def test_bos_is_added_once(tmp_path):
    model = ovf.load(write_tiny_model(tmp_path / "m.gguf", metadata={"tokenizer.ggml.add_bos_token": True}))
    assert [model.generate(text, max_tokens=1).timings.prompt_tokens for text in ("x", "<|begin|>x")] == [2, 2]


def test_context_limits_prompt_and_reply(llama_path):
    model = ovf.load(llama_path, context=20)
    with pytest.raises(ovf.InputError, match="21 tokens do not fit in the context of 20"):
        model.stream(create_token_ids(21))
    for n_prompt in (15, 20):
        reply = model.generate(create_token_ids(n_prompt), ignore_eos=True)
        assert (len(reply.tokens), reply.finish_reason) == (20 - n_prompt, "length")
    sequence = model.sequence()
    sequence.extend(create_token_ids(15))
    with pytest.raises(ovf.InputError, match="21 tokens"):
        sequence.extend(create_token_ids(6))
    assert len(sequence) == 15


def test_batched_replies_match_individual_replies(llama_path, model):
    prompts = [create_token_ids(1 + 7 * seed % 50, seed) for seed in range(20)]
    replies = ovf.load(llama_path, precision="exact", parallel=4, chunk=16).generate_many(
        prompts, max_tokens=12, seed=5
    )
    assert [reply.tokens for reply in replies] == [
        model.generate(prompt, max_tokens=12, seed=5).tokens for prompt in prompts
    ]


def test_ignore_eos_accepts_end_token_outside_logits(tmp_path):
    truncated_tensors = {
        name: create_tiny_model_tensors()[name][0][:256] for name in ("token_embd.weight", "output.weight")
    }
    model = ovf.load(write_tiny_model(tmp_path / "m.gguf", tensors=truncated_tensors))
    assert len(model.generate([1, 2], max_tokens=3, ignore_eos=True).tokens) == 3


def test_threads_share_model(model):
    def generate_tokens(seed):
        return model.generate(create_token_ids(30, seed), max_tokens=30, **GREEDY).tokens

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(generate_tokens, range(8))) == list(map(generate_tokens, range(8)))


def test_sampling_defaults_come_from_metadata(model, tmp_path):
    top_1_model = ovf.load(
        write_tiny_model(tmp_path / "m.gguf", metadata={"general.sampling.top_k": 1}), precision="exact"
    )
    assert top_1_model.generate("hi", max_tokens=9).tokens == model.generate("hi", max_tokens=9, temperature=0).tokens


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "no tokens"),
        ([N_VOCAB], {}, f"{N_VOCAB} is outside"),
        ([-1], {}, "-1 is outside"),
        ([1.5], {}, "token ids"),
        (None, {}, "token ids"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"top_p": float("nan")}, "top_p"),
        ("a", {"max_tokens": 1.5}, "max_tokens must be an integer"),
        ("a", {"temp": 1}, "no option 'temp'"),
        ("a", {"stop": [""]}, "stop"),
    ],
)
def test_invalid_request_raises_input_error(model, prompt, options, message):
    with pytest.raises(ovf.InputError, match=message):
        model.generate(prompt, **options)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [0.05, 0.5, 0.15, 0.3]),
        ({"top_k": 2}, [0, 0.5, 0, 0.3]),
        ({"top_p": 0.9}, [0, 0.5, 0.15, 0.3]),
        ({"min_p": 0.4}, [0, 0.5, 0, 0.3]),
        ({"top_p": 0.9, "temperature": 0.5}, [0, 0.25, 0.0225, 0.09]),  # temperature is applied after top_p
        ({"repeat_penalty": 2}, [0.05, 0.25, 0.15, 0.3]),
        ({"logit_bias": {1: np.log(0.2), "3": -np.inf}}, [0.05, 0.1, 0.15, 0]),
        ({"logit_bias": [[1, False], [0, np.log(2)], [0, np.log(3)]]}, [0.3, 0, 0.15, 0.3]),
        ({"xtc_probability": 1}, [0.05, 0, 0.15, 0]),
        ({"xtc_probability": 1, "xtc_threshold": 0.4}, [0.05, 0.5, 0.15, 0.3]),
        ({"xtc_probability": 1, "xtc_threshold": 0.35, "top_k": 2}, [0, 0, 0, 1]),
        ({"xtc_probability": 0.25, "temperature": 0}, [0, 0.75, 0.25, 0]),
    ],
)
def test_sampler_draws_from_expected_distribution(model, options, weights):
    settings = GenerationSettings(temperature=1, top_k=0, top_p=1, min_p=0, seed=0).apply_options(options)
    sampler = Sampler(settings, model.tokenizer, 4)
    logits = np.log(np.array([0.05, 0.5, 0.15, 0.3], "f4"))
    counts = Counter(sampler.sample_token(logits.copy(), [1, 1]) for _ in range(4000))
    assert set(counts) == set(np.flatnonzero(weights))
    np.testing.assert_allclose(
        [counts[token_id] / 4000 for token_id in range(4)], np.array(weights) / sum(weights), atol=0.025
    )


def test_real_model_answers_factual_question(peers):
    model = ovf.load(peers / "models/smol-135m-Q8_0.gguf")
    assert "Paris" in model.chat([{"role": "user", "content": "What is the capital of France?"}], temperature=0).text
