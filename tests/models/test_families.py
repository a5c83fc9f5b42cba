from itertools import count

import gguf
import numpy as np
import openvino as ov
import pytest

import ov_frontend as ovf
from ov_frontend import models
from tests.references import llama_model
from tests.references.reference import sample_logits
from tests.support.families import TINY_MODELS, WINDOW, create_family_tensors, write_family
from tests.support.graphs import compute_nmse, count_executed_ops
from tests.support.hybrids import HYBRIDS
from tests.support.tiny_models import create_token_ids, write_tiny_model

# One tiny model for each feature that paged attention takes as a parameter or implements separately.
PAGED_ATTENTION_VARIANTS = ["gemma3", "gemma4", "mpt", "gpt-oss", "deepseek2", "deepseek2 legacy"]


@pytest.fixture
def model_writer(tmp_path):
    """A function that writes a tiny model to a new file, and returns its path."""
    paths = (tmp_path / f"{index}.gguf" for index in count())  # Windows cannot rewrite a file that is mapped
    return lambda name, settings=None, tensors=None: write_family(next(paths), name, settings, tensors)


def compute_logits_incrementally(model, ids):
    """Return the logits at every position, decoding the last 6 tokens one at a time."""
    sequence = model.sequence()
    return np.concatenate([sequence.extend(part, "all") for part in [ids[:-6], *([token] for token in ids[-6:])]])


def compute_error_against_f16_cache(expected, actual, name):
    """Return the NMSE. With experts, exclude the worst 2% of positions: llama.cpp's f16 cache can flip a near tie."""
    order = np.argsort(((expected - actual) ** 2).sum(1))
    included_positions = order[: len(order) * 98 // 100] if "expert_count" in TINY_MODELS[name].settings else order
    return compute_nmse(expected[included_positions], actual[included_positions])


def test_every_architecture_has_tiny_model():
    assert {name.split()[0] for name in TINY_MODELS} | HYBRIDS.keys() == models.FAMILIES.keys()


@pytest.mark.parametrize("name", TINY_MODELS)
def test_logits_match_llama_cpp(model_writer, reference, name):
    path = model_writer(name)
    ids = create_token_ids(100)
    actual = compute_logits_incrementally(ovf.load(path, precision="exact", context=256, chunk=48), ids)
    assert compute_error_against_f16_cache(reference.compute_logits(path, ids), sample_logits(actual), name) < 1e-5


@pytest.mark.parametrize("name", ["llama4", "mistral3", "gpt-oss", "bloom"])
def test_logits_match_llama_cpp_past_8192_tokens(model_writer, reference, name):
    """At position 8192, Llama 4 starts its second attention chunk and begins to scale its queries."""
    path = model_writer(name, {"context_length": 16384})
    ids = create_token_ids(8300)
    sequence = ovf.load(path, precision="exact").sequence()
    sequence.extend(ids[:8100])
    actual = np.concatenate([sequence.extend(part, "all") for part in (ids[8100:-1], ids[-1:])])
    assert (
        compute_error_against_f16_cache(reference.compute_logits(path, ids, start=8100), sample_logits(actual), name)
        < 1e-5
    )


def test_real_gpt2_matches_llama_cpp(peers, llama_logits, tmp_path):
    """llama.cpp gets the weights in f32, because it quantizes the activations of a matmul with quantized weights."""
    path = peers / "models/gpt2-Q8_0.gguf"
    dequantized_path = tmp_path / "f32.gguf"
    if not path.exists():
        pytest.skip(f"needs {path.name} among the peers' models")
    model = ovf.load(path, precision="exact")
    ids = model.tokenize(
        "The lighthouse keeper climbed the stairs each evening, and counted the ships that passed. " * 3
    )
    llama_model.write_dequantized_model(peers / "llama/bin", path, dequantized_path)
    expected = llama_logits(dequantized_path, ids)
    actual = compute_logits_incrementally(model, ids)
    dequantized_path.unlink()
    assert compute_nmse(expected, actual) < 1e-6
    assert (expected.argmax(1) == actual.argmax(1)).mean() > 0.9


@pytest.mark.parametrize("name", PAGED_ATTENTION_VARIANTS)
def test_paged_logits_match_converted_and_static_models(model_writer, name):
    path = model_writer(name)
    ids = create_token_ids(70)
    paged = ovf.load(path, precision="exact", chunk=48)
    assert count_executed_ops(paged.compiled)["PagedAttention"] == len(TINY_MODELS[name].layers)
    expected = compute_logits_incrementally(paged, ids)
    assert (
        compute_nmse(
            expected,
            compute_logits_incrementally(ovf.load(path, precision="exact", static=True, context=80, chunk=7), ids),
        )
        < 1e-9
    )

    config = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    request = ov.Core().compile_model(ovf.convert(path, "exact"), "CPU", config).create_infer_request()
    for start, end in [(0, 60), (60, 61), (61, 70)]:
        inputs = {"input_ids": [ids[start:end]], "position_ids": [range(start, end)], "attention_mask": [[1] * end]}
        actual = request.infer(
            {key: np.array(value) for key, value in inputs.items()} | {"beam_idx": np.zeros(1, "i4")}
        )
        assert compute_nmse(expected[start:end], actual["logits"][0]) < 1e-9


@pytest.mark.parametrize("name", PAGED_ATTENTION_VARIANTS)
def test_batched_replies_match_unbatched(model_writer, name):
    model = ovf.load(model_writer(name), precision="exact", chunk=48)
    prompts = [create_token_ids(n, n) for n in (3, 70, 31)]
    options = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    batched_replies = model.generate_many(prompts, **options)
    for prompt, reply in zip(prompts, batched_replies, strict=True):
        logits = model.sequence().extend(prompt + reply.tokens[:-1], "all")[len(prompt) - 1 :]
        assert reply.tokens == logits.argmax(1).tolist()


@pytest.mark.parametrize("name", ["gemma4", "gpt-oss", "deepseek2"])
def test_quantized_weights_match_dequantized(model_writer, name):
    """These models have per-layer embeddings, stacked experts and per-head matrices, besides 2-D weights."""
    quantization_type = gguf.GGMLQuantizationType.Q8_0
    tensors = {
        key: values
        for key, values in create_family_tensors(name).items()
        if values.ndim > 1 and values.shape[-1] % 32 == 0
    }
    tensors = {key: values.astype("f4") for key, values in tensors.items() if key.endswith(".weight")}
    dequantized = {
        key: gguf.dequantize(gguf.quantize(values, quantization_type), quantization_type)
        for key, values in tensors.items()
    }
    expected = compute_logits_incrementally(
        ovf.load(model_writer(name, tensors=dequantized), precision="exact"), create_token_ids(30)
    )
    packed = model_writer(name, tensors={key: (values, "q8_0") for key, values in tensors.items()})
    assert (
        compute_nmse(expected, compute_logits_incrementally(ovf.load(packed, precision="exact"), create_token_ids(30)))
        < 1e-9
    )


def test_tied_4_bit_embeddings_match_in_static_model(tmp_path):
    path = write_tiny_model(tmp_path / "m.gguf", type_name="q4_0", tensors={"output.weight": None})
    expected, actual = (
        compute_logits_incrementally(ovf.load(path, precision="exact", static=static), create_token_ids(20))
        for static in (False, True)
    )
    assert compute_nmse(expected, actual) < 1e-9


@pytest.mark.parametrize(("name", "rope_count"), [("mistral3", 4), ("llama4", 6), ("glm4", 4)])
def test_interleaved_rope_is_fused(model_writer, name, rope_count):
    assert count_executed_ops(ovf.load(model_writer(name), context=64).compiled)["RoPE"] == rope_count


def test_context_length_selects_long_or_short_rope_factors(model_writer, tmp_path):
    ids = create_token_ids(30)
    tensors = create_family_tensors("phi3")
    short, long = (ovf.load(model_writer("phi3"), precision="exact", context=context) for context in (32, 33))
    swapped = model_writer("phi3", tensors={"rope_factors_long.weight": tensors["rope_factors_short.weight"]})
    assert (
        compute_nmse(
            compute_logits_incrementally(short, ids),
            compute_logits_incrementally(ovf.load(swapped, precision="exact"), ids),
        )
        < 1e-10
    )
    assert compute_nmse(compute_logits_incrementally(short, ids), compute_logits_incrementally(long, ids)) > 1e-3
    short.sequence().save(tmp_path / "saved")
    with pytest.raises(ovf.InputError, match="RoPE factors"):
        long.sequence(tmp_path / "saved")


def test_context_beyond_position_embeddings_raises(model_writer):
    with pytest.raises(ovf.InputError, match="only 512 positions"):
        ovf.load(model_writer("gpt2"), context=513)


@pytest.mark.parametrize(
    ("name", "settings", "tensors", "error", "message"),
    [
        ("deepseek2", {"expert_gating_func": 4}, {}, ovf.UnsupportedError, "expert_gating_func = 4"),
        (
            "deepseek2",
            {"expert_group_count": 3},
            {},
            ovf.FormatError,
            "expert_group_count = 3 .* invalid for 8 experts",
        ),
        ("deepseek2", {"rope.dimension_count": 24}, {}, ovf.FormatError, "dimension_count is 24"),
        ("qwen3moe", {"expert_used_count": 9}, {}, ovf.FormatError, "expert_used_count is 9"),
        ("gemma4", {"attention.shared_kv_layers": 2}, {}, ovf.UnsupportedError, "shared_kv_layers = 2"),
        ("gemma4", {"attention.shared_kv_layers": 9}, {}, ovf.UnsupportedError, "shared_kv_layers = 9"),
        ("gemma3", WINDOW | {"attention.sliding_window_pattern": [1]}, {}, ovf.FormatError, "sliding_window_pattern"),
        ("llama4", {"attention.sliding_window": 0}, {}, ovf.UnsupportedError, "sliding_window = 0"),
        ("qwen2vl", {"rope.section_order": "zyxt"}, {}, ovf.UnsupportedError, "section_order"),
        ("qwen2vl", {}, {"blk.0.ffn_output.bias": np.ones(64)}, ovf.UnsupportedError, "ffn_output.bias"),
        (
            "mistral3",
            {},
            {"blk.0.ffn_norm_ada_down.weight": np.ones((4, 64))},
            ovf.UnsupportedError,
            "ffn_norm_ada_down",
        ),
    ],
)
def test_unsupported_or_invalid_setting_raises(model_writer, name, settings, tensors, error, message):
    with pytest.raises(error, match=message):
        ovf.load(model_writer(name, settings, tensors))
