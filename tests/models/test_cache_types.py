from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import ov_frontend as ovf
from ov_frontend.runtime.backend import device
from ov_frontend.runtime.cache.base import SequenceState
from ov_frontend.runtime.generation import speculator_factory
from ov_frontend.runtime.runners.base import StepCost
from ov_frontend.runtime.runners.step import ScheduledSequence, StepInput
from tests.embeddings.tiny_models import write_bert, write_t5
from tests.speech.tiny_models import write_tiny_whisper
from tests.support.families import write_family
from tests.support.graphs import compute_nmse
from tests.support.hybrids import write_hybrid
from tests.support.tiny_models import create_token_ids, write_tiny_model

QUANTIZED_TYPES = ["q8_0", "q4_0"]
MAX_ERRORS = {"f16": 1e-5, "q8_0": 1e-3, "q4_0": 0.1}  # the NMSE of logits; those of a misread cache exceed 0.4
TOKEN_IDS = create_token_ids(80)


@pytest.fixture(scope="module")
def load_model(tmp_path_factory):
    """A function that loads a model with heads of 64, which have two groups. With "f16", it is the f32 reference."""
    sizes = {"n_embd": 128, "n_heads": 2, "n_layers": 1}  # a second random layer would amplify the rounding error
    path = write_tiny_model(tmp_path_factory.mktemp("model") / "m.gguf", **sizes)
    return cache(lambda cache_type: ovf.load(path, precision="exact", cache_type=cache_type))


def extend_incrementally(sequence, token_ids):
    """Return every row of logits. The plugin has separate kernels for one token, which the last 6 steps use."""
    return np.concatenate([sequence.extend(part, "all") for part in [token_ids[:-6], *zip(token_ids[-6:])]])


def assert_logits_close(expected, actual, cache_type):
    assert compute_nmse(expected[:-6], actual[:-6]) < MAX_ERRORS[cache_type]
    assert compute_nmse(expected[-6:], actual[-6:]) < MAX_ERRORS[cache_type]


def run_step(model, state, token_ids):
    return model.runner.run(StepInput([ScheduledSequence(state, token_ids, len(token_ids))])).logits


def test_pool_shrinks(load_model):
    def measure_bytes_per_head(model):
        model.sequence().extend([1])
        kv_cache = model.runner.cache.kv
        return kv_cache.pool_bytes / (kv_cache.block_count * 32 * 2)  # 32 tokens in a block, and 2 heads

    models = [load_model("f16"), ovf.load(load_model("f16").path), *map(load_model, QUANTIZED_TYPES)]
    assert [measure_bytes_per_head(model) for model in models] == [512, 256, 152, 88]


def test_head_size_need_not_be_multiple_of_vector_size(tmp_path):
    assert_cache_types_match_f32(write_tiny_model(tmp_path / "m.gguf", n_embd=4 * 12, n_layers=1), tmp_path)


def test_keys_and_values_may_have_different_sizes(tmp_path):
    assert_cache_types_match_f32(write_family(tmp_path / "m.gguf", "deepseek2 legacy"), tmp_path)


def test_hybrid_model_with_sliding_window(tmp_path):
    assert_cache_types_match_f32(write_hybrid(tmp_path / "m.gguf", "lfm2"), tmp_path)


def test_model_with_kernels_decodes_from_quantized_cache(tmp_path):
    """The attention kernel reads only f16, so the plugin's attention must run instead."""
    path = write_tiny_model(tmp_path / "m.gguf", type_name="q8_0", n_embd=128, n_heads=2, n_layers=1)
    expected, actual = (
        extend_incrementally(ovf.load(path, cache_type=cache_type).sequence(), TOKEN_IDS)
        for cache_type in ("f16", "q4_0")
    )
    assert_logits_close(expected, actual, "q4_0")


def assert_cache_types_match_f32(path, temp_directory):
    expected = extend_incrementally(ovf.load(path, precision="exact").sequence(), TOKEN_IDS)
    for cache_type in QUANTIZED_TYPES:
        model = ovf.load(path, precision="exact", cache_type=cache_type)
        sequence = model.sequence()
        assert_logits_close(expected, extend_incrementally(sequence, TOKEN_IDS), cache_type)
        sequence.save(temp_directory / "saved")
        assert compute_nmse(model.sequence(temp_directory / "saved").extend([5]), sequence.extend([5])) < 1e-4


@pytest.mark.parametrize("restored_type", MAX_ERRORS)
@pytest.mark.parametrize("saved_type", MAX_ERRORS)
def test_saved_sequence_opens_with_any_cache_type(load_model, tmp_path, saved_type, restored_type):
    sequence = load_model(saved_type).sequence()
    sequence.extend(TOKEN_IDS[:45])
    sequence.save(tmp_path / "saved")
    actual = extend_incrementally(load_model(restored_type).sequence(tmp_path / "saved"), TOKEN_IDS[45:])
    expected = extend_incrementally(load_model("f16").sequence(), TOKEN_IDS)[45:]
    assert_logits_close(expected, actual, max(saved_type, restored_type, key=MAX_ERRORS.get))


@pytest.mark.parametrize("cache_type", QUANTIZED_TYPES)
def test_restoring_adds_no_rounding_error(load_model, cache_type):
    model = load_model(cache_type)
    kv_cache = model.runner.cache.kv
    source, destination = SequenceState(), SequenceState()
    run_step(model, source, TOKEN_IDS[:45])
    kv_cache.reserve_rows(destination, 45)
    for name in kv_cache.row_shapes:
        kv_cache.append_rows(name, destination, kv_cache.read_rows(name, source))
    destination.token_ids = source.token_ids
    for name in kv_cache.row_shapes:
        np.testing.assert_allclose(kv_cache.read_rows(name, destination), kv_cache.read_rows(name, source), atol=1e-5)


@pytest.mark.parametrize(("cache_type", "key_rounding_count"), [("q8_0", 1), ("q4_0", 16.5)])
def test_trimmed_tokens_leave_only_rounding_error(load_model, cache_type, key_rounding_count):
    """With q4_0, a key is rounded again in each later step of its block: 1 to 32 times in total."""

    def compute_cache_rows(model, steps):
        state = SequenceState()
        for accepted_ids, rejected_ids in steps:
            run_step(model, state, accepted_ids + rejected_ids)
            model.runner.cache.trim_sequence(state, len(state.token_ids) - len(rejected_ids))
        return [model.runner.cache.kv.read_rows(name, state) for name in ("key_cache.0", "value_cache.0")]

    exact_keys, _ = compute_cache_rows(load_model("f16"), [(TOKEN_IDS, [])])
    prefill_keys, prefill_values = compute_cache_rows(load_model(cache_type), [(TOKEN_IDS, [])])
    steps = [([token_id], create_token_ids(4, seed=index)) for index, token_id in enumerate(TOKEN_IDS)]
    keys, values = compute_cache_rows(load_model(cache_type), steps)
    assert compute_nmse(prefill_values, values) < 1e-5
    assert compute_nmse(exact_keys, keys) < 1.01 * key_rounding_count * compute_nmse(exact_keys, prefill_keys)


@pytest.mark.parametrize("cache_type", QUANTIZED_TYPES)
def test_fork_leaves_shared_block_unchanged(load_model, cache_type):
    model = load_model(cache_type)
    source, unshared = SequenceState(), SequenceState()
    for state in (source, unshared):
        run_step(model, state, TOKEN_IDS[:50])
    actual = run_step(model, model.runner.cache.fork_sequence(source, 40), TOKEN_IDS[60:])
    expected = load_model("f16").sequence().extend(TOKEN_IDS[:40] + TOKEN_IDS[60:], "all")[40:]
    assert_logits_close(expected, actual, cache_type)
    np.testing.assert_array_equal(run_step(model, source, [5]), run_step(model, unshared, [5]))


@pytest.mark.parametrize("cache_type", QUANTIZED_TYPES)
def test_batch_matches_separate_steps(load_model, cache_type):
    model = load_model(cache_type)
    batched, separate = ([SequenceState(), SequenceState()] for _ in range(2))
    for parts in ([TOKEN_IDS[:45], TOKEN_IDS[45:]], [[5], TOKEN_IDS[:30]], [[6], [7]]):
        step = StepInput([ScheduledSequence(state, ids, len(ids)) for state, ids in zip(batched, parts, strict=True)])
        expected = np.concatenate([run_step(model, state, ids) for state, ids in zip(separate, parts, strict=True)])
        assert compute_nmse(expected, model.runner.run(step).logits) < MAX_ERRORS[cache_type] / 100


def test_speculation_and_prefix_reuse_do_not_change_tokens_with_q8_0(llama_path, monkeypatch):
    monkeypatch.setattr(speculator_factory, "_DRAFT_STEP_OVERHEAD", -0.99)  # an identical draft model then costs 0.01
    model = ovf.load(llama_path, precision="exact", cache_type="q8_0", draft=llama_path)
    model.runner.info = replace(model.runner.info, step_cost=StepCost(0.0, 0.02))
    options = {"top_k": 2, "seed": 2, "max_tokens": 40, "ignore_eos": True}
    expected = model.generate(TOKEN_IDS, speculate=False, **options)
    actual = model.generate(TOKEN_IDS, **options)
    assert actual.tokens == expected.tokens
    assert actual.timings.cached_tokens > 64  # it ends inside the third block


@pytest.mark.parametrize(
    ("write_model", "options", "message"),
    [
        (write_tiny_model, {"static": True}, "static shapes"),
        (write_tiny_model, {"device": "GPU"}, "the device is GPU"),
        (write_tiny_model, {"device": "NPU"}, "the device is NPU"),
        (write_tiny_model, {"graphs": "llama.cpp"}, "graphs from llama.cpp"),
        (lambda path: write_family(path, "gemma2"), {}, "needs paged attention"),
        (lambda path: write_hybrid(path, "mamba"), {}, "no KV cache"),
        (write_t5, {}, "not a decoder-only"),
        (write_bert, {}, "not a decoder-only"),
        (write_tiny_whisper, {}, "not a decoder-only"),
    ],
)
def test_unsupported_cache_type_is_rejected(tmp_path, monkeypatch, write_model, options, message):
    monkeypatch.setattr(device, "list_devices", lambda: dict.fromkeys(["CPU", "GPU", "NPU"], "Intel"))
    write_model(tmp_path / "model")
    with pytest.raises(ovf.UnsupportedError, match=f"cache_type='q8_0' is not supported: .*{message}"):
        ovf.load(tmp_path / "model", cache_type="q8_0", **options)


def test_invalid_cache_type_is_rejected(llama_path):
    with pytest.raises(ovf.InputError, match="cache_type must be 'f16', 'q8_0' or 'q4_0', not 'q5_1'"):
        ovf.load(llama_path, cache_type="q5_1")
    with pytest.raises(ovf.InputError, match="conflicts with KEY_CACHE_PRECISION"):
        ovf.load(llama_path, cache_type="q8_0", config={"KEY_CACHE_PRECISION": "f16"})
