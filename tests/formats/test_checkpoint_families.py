"""Imports of GPT-2, BERT, RoBERTa and T5. The `gguf` package's tensor name map is the reference."""

import base64

import gguf
import numpy as np
import pytest

from op_table.errors import FormatError, UnsupportedError
from ov_frontend.formats.gguf_file import read_gguf
from ov_frontend.formats.sources import resolve
from ov_frontend.text.tokenizer import Tokenizer
from tests.formats.checkpoints import build_byte_level_tokenizer, edit_json, write_json, write_safetensors
from tests.text.vocabularies import build_character_map, get_token_texts, tokenize_to_texts

N_EMBD = 32
N_FF = 96
N_VOCAB = 272
N_POSITIONS = 16
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "un", "##able", "Un", ","]
WORDPIECE = {
    "normalizer": {"type": "BertNormalizer", "lowercase": True, "strip_accents": None},
    "pre_tokenizer": {"type": "BertPreTokenizer"},
    "model": {"unk_token": "[UNK]", "max_input_chars_per_word": 100, "vocab": {w: n for n, w in enumerate(WORDS)}},
}
ROBERTA_POST_PROCESSOR = {"type": "RobertaProcessing", "cls": ["<s>", 0], "sep": ["</s>", 1]}
METASPACE = {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True}
UNIGRAM = {
    "added_tokens": [{"id": id_, "content": text, "special": True} for id_, text in enumerate(["<s>", "</s>"])],
    "normalizer": {
        "type": "Precompiled",
        "precompiled_charsmap": base64.b64encode(bytes(build_character_map({"A": "a"}))).decode(),
    },
    "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, METASPACE]},
    "post_processor": ROBERTA_POST_PROCESSOR,
    "model": {"unk_id": 2, "vocab": [["<s>", 0], ["</s>", 0], ["<unk>", 0], ["▁a", -1], ["b", -1], ["▁ab", -3]]},
}


def build_layer_shapes(shapes, prefix="", bias_axis=0):
    """Return the weight and bias shapes of each layer. A bias has the length of its weight's `bias_axis`."""
    weights = {f"{prefix}{name}.weight": shape for name, shape in shapes.items()}
    return weights | {f"{prefix}{name}.bias": (shape[bias_axis],) for name, shape in shapes.items()}


def write_model_files(directory, config, tokenizer, shapes):
    rng = np.random.default_rng(0)
    weights = {name: (rng.integers(-127, 128, shape) / 512).astype("f4") for name, shape in shapes.items()}
    write_json(directory / "config.json", {"vocab_size": N_VOCAB} | config)
    write_json(directory / "tokenizer.json", tokenizer)
    write_safetensors(directory / "model.safetensors", weights)
    return weights


def write_gpt2(directory, prefix=""):
    shapes = {
        "ln_1": (N_EMBD,),
        "ln_2": (N_EMBD,),
        "attn.c_attn": (N_EMBD, 3 * N_EMBD),
        "attn.c_proj": (N_EMBD, N_EMBD),
    }
    shapes = build_layer_shapes(shapes | {"mlp.c_fc": (N_EMBD, N_FF), "mlp.c_proj": (N_FF, N_EMBD)}, "h.0.", -1)
    shapes |= build_layer_shapes({"ln_f": (N_EMBD,)}) | {
        "wte.weight": (N_VOCAB, N_EMBD),
        "wpe.weight": (N_POSITIONS, N_EMBD),
    }
    shapes["h.0.attn.bias"] = (1, 1, N_POSITIONS, N_POSITIONS)
    config = {"n_layer": 1, "n_embd": N_EMBD, "n_inner": N_FF, "n_head": 2, "n_positions": N_POSITIONS}
    prefixed_shapes = {prefix + name: shape for name, shape in shapes.items()}
    return write_model_files(
        directory, config | {"architectures": ["GPT2LMHeadModel"]}, build_byte_level_tokenizer(), prefixed_shapes
    )


def write_bert(directory, architecture="BertModel", tokenizer=WORDPIECE, prefix="", head=None):
    square_matrices = ("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense")
    shapes = dict.fromkeys(square_matrices, (N_EMBD, N_EMBD)) | {
        "intermediate.dense": (N_FF, N_EMBD),
        "output.dense": (N_EMBD, N_FF),
    }
    shapes = build_layer_shapes(
        shapes | {"attention.output.LayerNorm": (N_EMBD,), "output.LayerNorm": (N_EMBD,)}, "encoder.layer.0."
    )
    shapes |= build_layer_shapes({"embeddings.LayerNorm": (N_EMBD,), "pooler.dense": (N_EMBD, N_EMBD)})
    row_counts = {"word": N_VOCAB, "position": N_POSITIONS, "token_type": 2}
    shapes |= {f"embeddings.{name}_embeddings.weight": (count, N_EMBD) for name, count in row_counts.items()}
    config = {
        "architectures": [architecture],
        "num_hidden_layers": 1,
        "hidden_size": N_EMBD,
        "intermediate_size": N_FF,
        "num_attention_heads": 2,
        "max_position_embeddings": N_POSITIONS,
        "id2label": {"0": "relevant"},
    }
    prefixed_shapes = {prefix + name: shape for name, shape in shapes.items()}
    return write_model_files(directory, config, tokenizer, prefixed_shapes | build_layer_shapes(head or {}))


def write_t5(directory, **config):
    inputs = ("wi_0", "wi_1") if "feed_forward_proj" in config else ("wi",)
    ffn = {f"DenseReluDense.{name}": (N_FF, N_EMBD) for name in inputs} | {"DenseReluDense.wo": (N_EMBD, N_FF)}
    self_attention, cross_attention = (
        {f"{module_type}.{part}": (N_EMBD, 64) if part == "o" else (64, N_EMBD) for part in "qkvo"}
        for module_type in ("SelfAttention", "EncDecAttention")
    )
    self_attention["SelfAttention.relative_attention_bias"] = (32, 2)
    shapes = {"shared": (N_VOCAB, N_EMBD), "lm_head": (N_VOCAB, N_EMBD)}
    for stack, sublayers in {
        "encoder": [self_attention, ffn],
        "decoder": [self_attention, cross_attention, ffn],
    }.items():
        shapes[f"{stack}.final_layer_norm"] = (N_EMBD,)
        for index, parts in enumerate(sublayers):
            parts = parts | {"layer_norm": (N_EMBD,)}
            shapes |= {f"{stack}.block.0.layer.{index}.{name}": shape for name, shape in parts.items()}
    sizes = {"num_layers": 1, "d_model": N_EMBD, "d_ff": N_FF, "d_kv": 32, "num_heads": 2}
    config = {"architectures": ["T5ForConditionalGeneration"]} | sizes | config
    return write_model_files(directory, config, UNIGRAM, {f"{name}.weight": shape for name, shape in shapes.items()})


def write_modules(directory, pooling, *extra_modules):
    module_paths = {"Transformer": "", "Pooling": "1_Pooling"} | {
        module_type: f"2_{module_type}" for module_type in extra_modules
    }
    modules = [
        {"type": f"sentence_transformers.models.{module_type}", "path": path}
        for module_type, path in module_paths.items()
    ]
    write_json(directory / "modules.json", modules)
    (directory / "1_Pooling").mkdir(exist_ok=True)
    write_json(directory / "1_Pooling/config.json", pooling)


def import_gguf(directory):
    return read_gguf(resolve(f"{directory}:F16"))


def import_arrays(directory):
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(resolve(f"{directory}:F16")).tensors}


def map_to_gguf_names(architecture, weights, prefix=""):
    names = gguf.get_tensor_name_map(architecture, 1)
    return {names.get_name(name.removeprefix(prefix), (".weight", ".bias")): array for name, array in weights.items()}


def assert_arrays_equal(actual, expected):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert np.array_equal(actual[name], values), name


@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_gpt2_matrices_are_transposed(tmp_path, prefix):
    weights = write_gpt2(tmp_path, prefix)
    del weights[f"{prefix}h.0.attn.bias"]
    expected = map_to_gguf_names(gguf.MODEL_ARCH.GPT2, weights, prefix)
    assert_arrays_equal(
        import_arrays(tmp_path), {name: array.T if "blk" in name else array for name, array in expected.items()}
    )


def test_base_bert_has_no_pooler_or_pooling_type(tmp_path):
    weights = {name: array for name, array in write_bert(tmp_path).items() if "pooler" not in name}
    assert_arrays_equal(import_arrays(tmp_path), map_to_gguf_names(gguf.MODEL_ARCH.BERT, weights))
    assert "bert.pooling_type" not in import_gguf(tmp_path).metadata


def test_tensorflow_norm_names_are_normalized(tmp_path):
    weights = write_bert(tmp_path)
    tensorflow_weights = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): weights[name] for name in weights
    }
    write_safetensors(tmp_path / "model.safetensors", tensorflow_weights)
    assert np.array_equal(import_arrays(tmp_path)["token_embd_norm.bias"], weights["embeddings.LayerNorm.bias"])


@pytest.mark.parametrize(
    ("model", "prefix", "pooler", "classifier"),
    [
        ("Bert", "bert.", "bert.pooler.dense", "classifier"),
        ("XLMRoberta", "roberta.", "classifier.dense", "classifier.out_proj"),
    ],
)
def test_cross_encoder_keeps_pooler(tmp_path, model, prefix, pooler, classifier):
    head = {pooler: (N_EMBD, N_EMBD), classifier: (1, N_EMBD)}
    weights = write_bert(tmp_path, f"{model}ForSequenceClassification", prefix=prefix, head=head)
    actual = import_arrays(tmp_path)
    metadata = import_gguf(tmp_path).metadata
    for part in ("weight", "bias"):
        assert np.array_equal(actual[f"cls.{part}"], weights[f"{pooler}.{part}"])
        assert np.array_equal(actual[f"cls.output.{part}"], weights[f"{classifier}.{part}"])
    assert (metadata["bert.pooling_type"], metadata["bert.classifier.output_labels"]) == (4, ["relevant"])


def test_roberta_positions_start_after_padding_id(tmp_path):
    weights = write_bert(tmp_path, "RobertaModel")
    assert np.array_equal(
        import_arrays(tmp_path)["position_embd.weight"], weights["embeddings.position_embeddings.weight"][2:]
    )
    assert import_gguf(tmp_path).metadata["bert.context_length"] == N_POSITIONS - 2


@pytest.mark.parametrize(
    ("pooling", "pooling_type"),
    [
        ({"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}, 1),
        ({"pooling_mode_cls_token": True}, 2),
        ({"pooling_mode": "lasttoken"}, 3),
    ],
)
def test_sentence_transformers_pooling(tmp_path, pooling, pooling_type):
    write_bert(tmp_path)
    write_modules(tmp_path, pooling, "Normalize")
    assert import_gguf(tmp_path).metadata["bert.pooling_type"] == pooling_type


@pytest.mark.parametrize(
    ("pooling", "extra_modules", "error", "message"),
    [
        ({"pooling_mode_max_tokens": True}, [], UnsupportedError, "pooling_mode_max_tokens"),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}, [], UnsupportedError, "mean_tokens"),
        ({"pooling_mode": ["cls", "mean"]}, [], UnsupportedError, "pooling_mode"),
        ({"pooling_mode": "cls"}, ["Dense"], UnsupportedError, "Dense"),
        ({}, [], FormatError, "no pooling mode"),
    ],
)
def test_unsupported_modules_are_rejected(tmp_path, pooling, extra_modules, error, message):
    write_bert(tmp_path)
    write_modules(tmp_path, pooling, *extra_modules)
    with pytest.raises(error, match=message):
        import_gguf(tmp_path)


def test_flan_t5(tmp_path):
    weights = write_t5(tmp_path, feed_forward_proj="gated-gelu", tie_word_embeddings=False)
    assert_arrays_equal(import_arrays(tmp_path), map_to_gguf_names(gguf.MODEL_ARCH.T5, weights))


def test_original_t5_output_is_scaled_or_omitted_if_tied(tmp_path):
    weights = write_t5(tmp_path)
    assert np.allclose(import_arrays(tmp_path)["output.weight"], weights.pop("lm_head.weight") / N_EMBD**0.5, rtol=1e-3)
    write_safetensors(
        tmp_path / "model.safetensors", weights | {"encoder.embed_tokens.weight": weights["shared.weight"]}
    )
    assert_arrays_equal(import_arrays(tmp_path), map_to_gguf_names(gguf.MODEL_ARCH.T5, weights))


@pytest.mark.parametrize(
    ("write_family", "key", "value"),
    [
        (write_gpt2, "activation_function", "relu"),
        (write_gpt2, "scale_attn_by_inverse_layer_idx", True),
        (write_gpt2, "quantization_config", {"bits": 4}),
        (write_bert, "hidden_act", "relu"),
        (write_bert, "position_embedding_type", "relative_key"),
        (write_bert, "is_decoder", True),
        (write_bert, "auto_map", {"AutoModel": "custom.Code"}),
        (write_t5, "feed_forward_proj", "gated-silu"),
        (write_t5, "dense_act_fn", "gelu"),
        (write_t5, "relative_attention_max_distance", 256),
    ],
)
def test_unsupported_setting_error_names_key(tmp_path, write_family, key, value):
    write_family(tmp_path)
    edit_json(tmp_path / "config.json", **{key: value})
    with pytest.raises(UnsupportedError, match=key):
        import_gguf(tmp_path)


@pytest.mark.parametrize("from_text", [False, True])
@pytest.mark.parametrize(("options", "first_token"), [({}, "▁un"), ({"do_lower_case": False}, "▁Un")])
def test_wordpiece(tmp_path, from_text, options, first_token):
    write_bert(tmp_path)
    write_json(tmp_path / "tokenizer_config.json", options)
    if from_text:
        (tmp_path / "tokenizer.json").unlink()
        (tmp_path / "vocab.txt").write_bytes(" \r\n".join([*WORDS, ""]).encode("utf-8-sig"))
    assert tokenize_to_texts(import_gguf(tmp_path), "Unable, x") == [
        "[CLS]",
        first_token,
        "able",
        "▁,",
        "[UNK]",
        "[SEP]",
    ]


def test_unigram_with_roberta_pair_template(tmp_path):
    write_bert(tmp_path, "XLMRobertaModel", UNIGRAM)
    file = import_gguf(tmp_path)
    ids, _ = Tokenizer(file).tokenize_pair("Ab", "  ax")
    assert get_token_texts(file, ids) == ["<s>", "▁a", "b", "</s>", "</s>", "▁a", "<unk>", "</s>"]


@pytest.mark.parametrize(
    ("tokenizer", "name"),
    [
        (WORDPIECE | {"normalizer": {"type": "NFKC"}}, "normalizer"),
        (WORDPIECE | {"normalizer": {"type": "BertNormalizer", "handle_chinese_chars": False}}, "chinese"),
        (WORDPIECE | {"post_processor": {"type": "BertProcessing", "cls": ["un", 4], "sep": [",", 7]}}, "post_proc"),
        (UNIGRAM | {"normalizer": {"type": "Lowercase"}}, "normalizer"),
        (UNIGRAM | {"pre_tokenizer": None}, "pre_tokenizer"),
        (UNIGRAM | {"model": UNIGRAM["model"] | {"byte_fallback": True}}, "byte_fallback"),
    ],
)
def test_unsupported_tokenizer_error_names_key(tmp_path, tokenizer, name):
    write_bert(tmp_path, tokenizer=tokenizer)
    with pytest.raises(UnsupportedError, match=name):
        import_gguf(tmp_path)


@pytest.mark.parametrize(
    ("write_family", "model_type", "quant"),
    [(write_gpt2, "gpt2", "F16"), (write_bert, "bert", "F16"), (write_t5, "t5", "Q8_0")],
)
def test_default_quant(tmp_path, write_family, model_type, quant):
    write_family(tmp_path)
    edit_json(tmp_path / "config.json", model_type=model_type)
    assert read_gguf(resolve(tmp_path)).tensors["token_embd.weight"].type.name.upper() == quant
