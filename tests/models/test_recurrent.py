import functools
import itertools

import numpy as np
import openvino as ov
import pytest

import ov_frontend as ovf
from tests.references.reference import sample_logits
from tests.support.graphs import compute_nmse, count_emitted_ops, count_executed_ops
from tests.support.hybrids import HYBRIDS, write_hybrid
from tests.support.tiny_models import create_token_ids

GREEDY = {"temperature": 0, "ignore_eos": True}
# Like Qwen's template, this one starts a reply with <think>, and omits that tag from earlier replies.
REWRITING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>{% endfor %}"
    "<|im_start|>assistant\n<think>\n"
)


@pytest.fixture(scope="module")
def model_loader(tmp_path_factory):
    """A function that loads the tiny model of an architecture, once for the module."""

    @functools.cache
    def load_model(architecture, static=False):
        path = write_hybrid(tmp_path_factory.mktemp("hybrid") / "m.gguf", architecture)
        return ovf.load(path, precision="exact", chunk=48, static=static)

    return load_model


@pytest.mark.parametrize("architecture", HYBRIDS)
def test_logits_match_llama_cpp(model_loader, reference, architecture):
    model = model_loader(architecture)
    ids = create_token_ids(150)
    assert (
        compute_nmse(reference.compute_logits(model.path, ids), sample_logits(model.sequence().extend(ids, "all")))
        < 1e-5
    )


@pytest.mark.parametrize("architecture", HYBRIDS)
def test_interleaved_sequences_match_separate_runs(model_loader, architecture):
    model = model_loader(architecture)
    texts = [create_token_ids(90, seed) for seed in range(3)]
    sequences = [model.sequence() for _ in texts]
    boundaries = [0, 1, 2, 4, 70, 71, 72, 90]
    steps = [
        [sequence.extend(ids[start:end], "all") for sequence, ids in zip(sequences, texts, strict=True)]
        for start, end in itertools.pairwise(boundaries)
    ]
    for actual, ids in zip(zip(*steps, strict=True), texts, strict=True):
        assert compute_nmse(model.sequence().extend(ids, "all"), np.concatenate(actual)) < 1e-9


@pytest.mark.parametrize("architecture", ["mamba", "mamba2", "qwen35", "lfm2", "jamba"])
def test_128_sequences_share_8_slots(model_loader, architecture):
    model = model_loader(architecture)
    prompts = [create_token_ids(1 + seed * 11 % 37 * (1 + seed % 2), seed) for seed in range(128)]
    options = {"max_tokens": 10, "temperature": 0, "stop": list("aeiou123AEIOU")}  # so that they end at different times
    replies = model.generate_many(prompts, **options)
    assert len({len(reply.tokens) for reply in replies}) > 3
    assert model.runner.cache.recurrent.slot_count == 8
    assert [reply.tokens for reply in replies] == [model.generate(prompt, **options).tokens for prompt in prompts]


@pytest.mark.parametrize(("architecture", "static"), [("mamba2", False), ("qwen35", False), ("lfm2", True)])
def test_chat_resumes_from_checkpoint_when_template_rewrites_reply(model_loader, architecture, static):
    model = model_loader(architecture, static=True) if static else model_loader(architecture)
    options = {"max_tokens": 6, "chat_template": REWRITING_TEMPLATE, **GREEDY}
    messages = [{"role": "user", "content": "tell me a long story " * 4}]
    previous_prompt_length = 0
    for turn in range(3):
        reply = model.chat(messages, **options)
        assert reply.timings.cached_tokens == max(previous_prompt_length - 1, 0)  # all but <think>
        prompt = model.tokenize_chat(messages, chat_template=REWRITING_TEMPLATE)
        uncached_logits = model.sequence().extend(prompt + reply.tokens, "all")[len(prompt) - 1 : -1]
        uncached_logits[:, list(model.tokenizer.end_tokens)] = -np.inf
        assert reply.tokens == uncached_logits.argmax(1).tolist()
        previous_prompt_length = len(prompt)
        messages += [{"role": "assistant", "content": f"reply {turn}"}, {"role": "user", "content": "go on"}]


def test_diverging_prompt_does_not_reuse_cached_state(model_loader):
    model = model_loader("mamba2")
    prompt = create_token_ids(60, seed=500)
    changed_prompt = [*prompt[:50], 7, *prompt[51:], 8, 9]
    model.generate(prompt, max_tokens=3)
    reply = model.generate(changed_prompt, max_tokens=1, logprobs=0, **GREEDY)
    logits = model.sequence().extend(changed_prompt)[0]
    assert reply.timings.cached_tokens == 0
    assert reply.logprobs[0].logprob == pytest.approx(logits[reply.tokens[0]] - np.log(np.exp(logits).sum()), abs=1e-4)


def test_delta_net_is_fused_and_decode_model_has_no_loop(model_loader):
    prefill_ops, decode_ops = map(count_executed_ops, model_loader("qwen35").runner.models.compiled_models[:2])
    assert (prefill_ops["GatedDeltaNet"], prefill_ops["PagedAttention"], prefill_ops["TensorIterator"]) == (2, 1, 0)
    assert not decode_ops.keys() & {"TensorIterator", "GatedDeltaNet", "ShapeOf"}


def test_converted_model_writes_state_at_runtime_slot(model_loader):
    model = model_loader("mamba2")
    converted = ovf.convert(model.path, "exact")
    assert count_emitted_ops(converted)["ScatterUpdate"] == 6
    compiled = ov.compile_model(converted, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    caches = [port for port in compiled.inputs if port.any_name.startswith("cache_params.")]
    state = {port.any_name: np.zeros((5, port.partial_shape[1].get_length()), "f4") for port in caches}
    ids = np.array([create_token_ids(12, seed) for seed in range(2)])
    for slot, part in [(2, ids[:, :11]), (3, ids[1:, 11:])]:
        results = compiled({"input_ids": part, "slot": np.array(slot, "i4"), **state})
        state = {name: results[f"{name}.out"] for name in state}
    assert compute_nmse(model.sequence().extend(ids[1]), results["logits"][0]) < 1e-9
    assert all(cache.any(1).tolist() == [False, False, True, True, False] for cache in state.values())


def test_converted_model_applies_sliding_window(model_loader):
    model = model_loader("lfm2")
    ids = np.array([create_token_ids(50)])
    config = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    compiled = ov.compile_model(ovf.convert(model.path, "exact"), "CPU", config)
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "position_ids": np.arange(50)[None]}
    inputs |= {"slot": np.array(0, "i4"), "beam_idx": np.zeros(1, "i4")}
    inputs |= {f"cache_params.conv.{layer}": np.zeros((1, 128), "f4") for layer in (0, 2)}
    assert compute_nmse(model.sequence().extend(ids[0], "all"), compiled(inputs)["logits"][0]) < 1e-9
