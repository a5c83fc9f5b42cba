import math
import os
import subprocess
import tracemalloc
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import pytest

from op_table.errors import FormatError, InputError, UnsupportedError
from op_table.ggml.types import get_type
from ov_frontend.formats.checkpoint.quantize import quantize_values
from ov_frontend.formats.gguf_file import read_gguf
from ov_frontend.formats.sources import resolve
from tests.formats.checkpoints import N_VOCAB, edit_json, write_checkpoint, write_json, write_safetensors

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 2048}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_scaling": LLAMA3},
    "mistral": {"family": "Mistral", "sliding_window": None, "head_dim": 32},
    "qwen2": {"family": "Qwen2", "rope_scaling": YARN, "sliding_window": 64, "tie_word_embeddings": True},
    "qwen3": {"family": "Qwen3", "head_dim": 32, "layer_types": ["full_attention"] * 2},
}


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "mein Modell ü"


def import_gguf(directory, quant="F16"):
    return read_gguf(resolve(f"{directory}:{quant}"))


def get_values(tensor):
    return tensor.data.view(tensor.type.dtype).reshape(tensor.ne[1], -1).squeeze()


@pytest.mark.parametrize(("dtype", "shards"), [("F32", 1), ("F16", 2), ("BF16", 3)])
@pytest.mark.parametrize("family", FAMILIES)
def test_weights_are_mapped_to_gguf_names(directory, family, dtype, shards):
    weights = write_checkpoint(directory, dtype=dtype, shards=shards, **FAMILIES[family])
    file = import_gguf(directory)
    architecture = file.metadata["general.architecture"]
    assert architecture == family.replace("mistral", "llama")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 2)
    head_size = file.metadata[f"{architecture}.attention.key_length"]
    assert len(file.tensors.keys() - {"rope_freqs.weight"}) == len(weights)
    for source, expected in weights.items():
        if architecture == "llama" and ("q_proj" in source or "k_proj" in source):
            head_permutation = [row for pair in range(head_size // 2) for row in (pair, pair + head_size // 2)]
            expected = expected[
                [first_row + row for first_row in range(0, len(expected), head_size) for row in head_permutation]
            ]
        np.testing.assert_array_equal(get_values(file.tensors[names.get_name(source, (".weight", ".bias"))]), expected)


def test_dimensions_are_written_as_metadata(directory):
    write_checkpoint(directory, "Qwen3", head_dim=32, rope_theta=1000000, rms_norm_eps=0.25)
    metadata = import_gguf(directory).metadata
    assert metadata["general.name"] == directory.name
    assert {key[6:]: value for key, value in metadata.items() if key.startswith("qwen3.")} == {
        "block_count": 2,
        "context_length": 8192,
        "embedding_length": 64,
        "feed_forward_length": 96,
        "vocab_size": N_VOCAB,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.key_length": 32,
        "attention.value_length": 32,
        "attention.layer_norm_rms_epsilon": 0.25,
        "rope.freq_base": 1e6,
        "rope.dimension_count": 32,
    }


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 2}}, [1e4, "linear", 2, None]),
        ({"rope_scaling": YARN | {"beta_fast": 32.0}, "rope_theta": 5}, [5, "yarn", 4, 2048]),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2, "rope_theta": 7}}, [7, "yarn", 2, 8192]),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 7}, "rope_scaling": YARN}, [7, "yarn", 4, 2048]),
    ],
)
def test_rope_scaling(directory, config, expected):
    write_checkpoint(directory, **config)
    keys = ("freq_base", "scaling.type", "scaling.factor", "scaling.original_context_length")
    metadata = import_gguf(directory).metadata
    assert [metadata.get(f"llama.rope.{key}") for key in keys] == expected


def test_llama3_scaling_becomes_frequency_factors(directory):
    write_checkpoint(directory, rope_scaling=LLAMA3)
    blend = (128 * 0.1 / math.tau - 1) / 3  # the third frequency is 0.1 radians per token
    expected = [1, 1, 1 / (blend + (1 - blend) / 8), 8, 8, 8, 8, 8]
    np.testing.assert_allclose(get_values(import_gguf(directory).tensors["rope_freqs.weight"]), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("quant", "is_tied", "expected"),
    [
        ("", False, ["q8_0", "q8_0", "f16", "f32"]),
        (":q4_0", False, ["q4_0", "q4_0", "f16", "f32"]),
        (":Q4_0", True, ["q8_0", "q4_0", "f16", "f32"]),
    ],
)
def test_block_aligned_matrices_use_requested_quant(directory, quant, is_tied, expected):
    weights = write_checkpoint(directory, intermediate_size=50, tie_word_embeddings=is_tied)
    tensors = read_gguf(resolve(f"{directory}{quant}")).tensors
    names = ("token_embd", "blk.1.ffn_up", "blk.1.ffn_down", "output_norm")
    assert [tensors[f"{name}.weight"].type.name for name in names] == expected
    assert is_tied or tensors["output.weight"].type.name == "q8_0"
    reference = gguf.quantize(
        weights["model.layers.1.mlp.up_proj.weight"], gguf.GGMLQuantizationType[expected[1].upper()]
    )
    assert tensors["blk.1.ffn_up.weight"].data.tobytes() == reference.tobytes()


@pytest.mark.parametrize("quant", ["Q8_0", "Q4_0"])
def test_chunked_quantization_matches_gguf_package(quant):
    rng = np.random.default_rng(0)
    with_ties = rng.integers(-254, 255, (2000, 32)) / 2
    just_under_half = [[127, *[np.nextafter(np.float32(0.5), np.float32(0))] * 31]]
    rows = np.concatenate([rng.normal(size=(2000, 32)), with_ties, just_under_half, np.zeros((1, 32))]).astype("f4")
    assert (
        quantize_values(rows, get_type(quant)).tobytes()
        == gguf.quantize(rows, gguf.GGMLQuantizationType[quant]).tobytes()
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("type_name", "zero_byte"), [("q8_0", 0), ("q8_wide", 0), ("q4_0", 0x88)])
def test_block_with_subnormal_scale_encodes_zeros(type_name, zero_byte):
    type_ = get_type(type_name)
    blocks = np.linspace(-1, 1, type_.block_size, dtype="f4") * np.float32([[1e-40], [5e-38]])
    encoded = quantize_values(blocks, type_).reshape(2, type_.block_bytes)
    assert (encoded[:, :2].view("<f2") == 0).all()
    assert (encoded[:, 2:] == zero_byte).all()


def test_unsupported_quant_error_lists_available_quants(directory):
    write_checkpoint(directory)
    with pytest.raises(InputError, match="has no Q4_K_M; choose from F16, Q4_0, Q8_0"):
        import_gguf(directory, "Q4_K_M")


@pytest.mark.parametrize(("difference", "is_stored"), [(0, False), (1, True)])
def test_tied_output_is_stored_only_if_different(directory, difference, is_stored):
    weights = write_checkpoint(directory, tie_word_embeddings=True)
    extra = {
        "lm_head.weight": weights["model.embed_tokens.weight"] + difference,
        "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, "f4"),
    }
    write_safetensors(directory / "model.safetensors", weights | extra)
    assert ("output.weight" in import_gguf(directory).tensors) == is_stored


def test_peak_memory_is_below_one_large_tensor(directory):
    weights = write_checkpoint(directory, intermediate_size=32768, dtype="BF16")
    tracemalloc.start()
    try:
        resolve(directory)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < weights["model.layers.0.mlp.up_proj.weight"].nbytes


def test_directory_is_reimported_only_after_change(directory):
    write_checkpoint(directory)
    path = resolve(directory)
    mtime_ns = path.stat().st_mtime_ns
    (directory / "notes.md").touch()
    assert (resolve(directory), path.stat().st_mtime_ns) == (path, mtime_ns)
    os.utime(directory / "model.safetensors", (1e9, 1e9))
    assert len({path, resolve(directory), resolve(f"{directory}:F16")}) == 3


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"family": "Gemma"}, "GemmaForCausalLM"),
        ({"hidden_act": "gelu"}, 'hidden_act = "gelu"'),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config.*awq"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"auto_map": {"AutoModelForCausalLM": "modeling.Mine"}}, "auto_map"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": YARN | {"beta_fast": 16}}, "beta_fast = 16"),
        ({"rope_scaling": YARN | {"attention_factor": 1.0}}, "attention_factor"),
        ({"rope_parameters": {"mrope_section": [2, 3, 3]}}, "mrope_section"),
        ({"family": "Mistral"}, "sliding_window = 4096"),
        ({"family": "Qwen2", "use_sliding_window": True, "max_window_layers": 1}, "sliding_window"),
        ({"family": "Qwen2", "rope_scaling": LLAMA3}, "llama3"),
        ({"family": "Qwen2", "head_dim": 32}, "head_dim"),
        ({"family": "Qwen3", "layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"family": "Qwen3", "attention_bias": True}, "attention_bias"),
    ],
)
def test_unsupported_setting_is_rejected(directory, config, message):
    write_checkpoint(directory, **config)
    with pytest.raises(UnsupportedError, match=message):
        resolve(directory)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": None}, "config.json lacks hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads cannot be 0"),
        ({"num_key_value_heads": 3}, "cannot share 3 KV heads"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings should be of type bool"),
        ({"intermediate_size": 128}, r"has the shape \(96, 64\), but config.json implies \(128, 64\)"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"vocab_size": 100}, "more tokens than"),
    ],
)
def test_invalid_config_raises_format_error(directory, change, message):
    write_checkpoint(directory)
    edit_json(directory / "config.json", **change)
    with pytest.raises(FormatError, match=message):
        resolve(directory)


@pytest.mark.parametrize(
    ("name", "value", "dtype", "error", "message"),
    [
        ("model.norm.bias", 0, "F32", UnsupportedError, "model.norm.bias is not part of"),
        ("model.norm.weight", 1, "F64", UnsupportedError, "is F64"),
        ("lm_head.weight", np.nan, "F32", FormatError, "lm_head.weight contains NaN or infinity"),
        ("lm_head.weight", 1e6, "F32", UnsupportedError, "overflows float16"),
    ],
)
def test_unrepresentable_weights_are_rejected(directory, name, value, dtype, error, message):
    weights = write_checkpoint(directory)
    weights[name] = np.full_like(weights.get(name, np.zeros(64, "f4")), value)
    write_safetensors(directory / "model.safetensors", weights, dtype)
    with pytest.raises(error, match=message):
        import_gguf(directory)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: content[:-10], "truncated|corrupt"),
        (lambda content: content[:5], "truncated|corrupt"),
        (lambda content: b"", "truncated|corrupt"),
        (lambda content: b"<html>" * 100, "not a safetensors file|corrupt"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_corrupt_file_error_names_file(directory, name, corrupt, message):
    write_checkpoint(directory)
    (directory / name).write_bytes(corrupt((directory / name).read_bytes()))
    with pytest.raises(FormatError, match=f"{name} is .*({message})"):
        resolve(directory)


def test_missing_shard_error_names_shard(directory):
    write_checkpoint(directory, shards=2)
    (directory / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(FormatError, match="lacks model-00002-of-00002"):
        resolve(directory)


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        ({"do_sample": True, "temperature": 0.5, "top_k": 20, "top_p": 1}, {"temp": 0.5, "top_k": 20, "top_p": 1}),
        ({"min_p": 0.25, "repetition_penalty": 1.5, "top_k": -1}, {"min_p": 0.25, "penalty_repeat": 1.5, "top_k": 0}),
        ({"do_sample": False, "temperature": 0.5, "top_p": None}, {"temp": 0}),
    ],
)
def test_sampling_defaults(directory, generation, expected):
    write_checkpoint(directory)
    write_json(directory / "generation_config.json", generation)
    metadata = import_gguf(directory).metadata
    assert {key[17:]: metadata[key] for key in metadata if key.startswith("general.sampling.")} == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_runs_imported_model(peers, directory, tmp_path, family):
    write_checkpoint(directory, **FAMILIES[family])
    np.arange(8, dtype="i4").tofile(tmp_path / "tokens")

    def compute_logits(quant):
        command = [
            peers / "llama/bin/llama-logits",
            resolve(f"{directory}:{quant}"),
            tmp_path / "tokens",
            tmp_path / quant,
        ]
        subprocess.run(command, check=True, capture_output=True)
        return np.fromfile(tmp_path / quant, "f4")

    assert np.corrcoef(compute_logits("F16"), compute_logits("Q8_0"))[0, 1] > 0.99


@pytest.mark.parametrize("quant", ["F16", "Q8_0", "Q4_0"])
def test_smollm2_matches_llama_cpp_converter(peers, quant):
    weights = huggingface_hub.try_to_load_from_cache("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    if not isinstance(weights, str):
        pytest.skip("needs a downloaded HuggingFaceTB/SmolLM2-135M-Instruct")
    actual = import_gguf(Path(weights).parent, quant)
    expected = read_gguf(peers / f"models/smol-135m-{quant}.gguf")
    # These are descriptive keys, and one that only SentencePiece tokenizers read.
    ignored_keys = {"general.name", "general.finetune", "general.size_label", "tokenizer.ggml.add_space_prefix"}
    assert [
        key for key in expected.metadata.keys() - ignored_keys if actual.metadata.get(key) != expected.metadata[key]
    ] == []
    assert actual.tensors.keys() == expected.tensors.keys()
    for name, tensor in expected.tensors.items():
        assert (actual.tensors[name].type, actual.tensors[name].ne) == (tensor.type, tensor.ne)
        assert np.array_equal(actual.tensors[name].data, tensor.data), name
