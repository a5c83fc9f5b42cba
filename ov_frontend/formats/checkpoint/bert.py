"""Builds the import plan for BERT, RoBERTa and XLM-RoBERTa checkpoints, which are all `bert` in GGUF."""

import re
from dataclasses import dataclass

from op_table.errors import FormatError
from ov_frontend.formats.checkpoint.files import ModelFiles
from ov_frontend.formats.checkpoint.json_config import JsonConfig
from ov_frontend.formats.checkpoint.layers import (
    check_supported_config,
    map_weight_and_bias,
    prefix_keys,
    read_head_count,
    read_layer_count,
    read_vocab_size,
)
from ov_frontend.formats.checkpoint.plan import Plan, TensorMapping
from ov_frontend.formats.checkpoint.sentence_transformers import read_pooling
from ov_frontend.formats.checkpoint.tokenizer import read_tokenizer_metadata
from ov_frontend.formats.pooling import Pooling
from ov_frontend.formats.reading import translate_parse_errors

_SUPPORTED_VALUES = {
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
}
# Index buffers, pre-training heads, and a pooler that no classifier uses.
_IGNORED_TENSORS = re.compile(r"^(embeddings\.(position|token_type)_ids$|cls\.|lm_head\.|pooler\.)")


@dataclass(frozen=True)
class BertFamily:
    pooler: str
    classifier: str
    has_position_offset: bool  # position ids start at pad_token_id + 1


BERT = BertFamily("pooler.dense", "classifier", has_position_offset=False)
ROBERTA = BertFamily("classifier.dense", "classifier.out_proj", has_position_offset=True)


def build_plan(family: BertFamily, has_classifier: bool, config: JsonConfig, files: ModelFiles) -> Plan:
    check_supported_config(config, _SUPPORTED_VALUES, "AutoModel", "AutoModelForSequenceClassification")
    n_layers = read_layer_count(config, "num_hidden_layers")
    n_vocab = read_vocab_size(config)
    n_embd = config.get_positive("hidden_size", int)
    n_ff = config.get_positive("intermediate_size", int)
    n_token_types = config.get_positive("type_vocab_size", int, 2)
    n_positions = config.get_positive("max_position_embeddings", int, 512)
    position_offset = config.get_value("pad_token_id", int, 1) + 1 if family.has_position_offset else 0
    if not 0 <= position_offset < n_positions:
        raise FormatError(
            f"{config.location}: pad_token_id cannot be {position_offset - 1} with {n_positions} positions"
        )
    n_ctx = n_positions - position_offset
    hparams: dict[str, object] = {
        "block_count": n_layers,
        "context_length": n_ctx,
        "embedding_length": n_embd,
        "feed_forward_length": n_ff,
        "attention.head_count": read_head_count(config, "num_attention_heads", n_embd),
        "attention.layer_norm_epsilon": config.get_positive("layer_norm_eps", float, 1e-12),
        "attention.causal": False,
    }
    tensors = [
        TensorMapping("token_embd.weight", "embeddings.word_embeddings.weight", (n_vocab, n_embd)),
        TensorMapping(
            "token_types.weight", "embeddings.token_type_embeddings.weight", (n_token_types, n_embd), keep_f32=True
        ),
        TensorMapping(
            "position_embd.weight",
            "embeddings.position_embeddings.weight",
            (n_ctx, n_embd),
            keep_f32=True,
            skipped_rows=position_offset,
        ),
        *map_weight_and_bias("token_embd_norm", "embeddings.LayerNorm", (n_embd,)),
    ]
    for layer in range(n_layers):
        tensors += _map_layer(f"blk.{layer}", f"encoder.layer.{layer}", n_embd, n_ff)

    tokenizer_values = read_tokenizer_metadata(files, config, n_vocab) | {
        "tokenizer.ggml.token_type_count": n_token_types
    }
    pooling = read_pooling(files, is_lowercase=bool(tokenizer_values.get("tokenizer.ggml.normalizer.lowercase")))
    if pooling is not None:  # sentence-transformers then runs the base model, regardless of its class
        hparams["pooling_type"] = int(pooling)
    elif has_classifier:
        labels = _read_labels(config)
        hparams |= {"pooling_type": int(Pooling.RANK), "classifier.output_labels": labels}
        tensors += map_weight_and_bias("cls", family.pooler, (n_embd, n_embd), keep_f32=True)
        tensors += map_weight_and_bias("cls.output", family.classifier, (len(labels), n_embd), keep_f32=True)
    return Plan("bert", prefix_keys("bert", hparams) | tokenizer_values, tensors, {}, _IGNORED_TENSORS, _normalize_name)


def _read_labels(config: JsonConfig) -> list[str]:
    if not (names := config.get_value("id2label", dict, {})):
        return [f"LABEL_{index}" for index in range(min(config.get_positive("num_labels", int, 2), 1 << 20))]
    with translate_parse_errors(f"{config.location}: id2label"):
        return [str(names[str(index)]) for index in range(len(names))]


def _map_layer(gguf_prefix: str, source_prefix: str, n_embd: int, n_ff: int) -> list[TensorMapping]:
    modules = {
        "attn_q": ("attention.self.query", (n_embd, n_embd)),
        "attn_k": ("attention.self.key", (n_embd, n_embd)),
        "attn_v": ("attention.self.value", (n_embd, n_embd)),
        "attn_output": ("attention.output.dense", (n_embd, n_embd)),
        "attn_output_norm": ("attention.output.LayerNorm", (n_embd,)),
        "ffn_up": ("intermediate.dense", (n_ff, n_embd)),
        "ffn_down": ("output.dense", (n_embd, n_ff)),
        "layer_output_norm": ("output.LayerNorm", (n_embd,)),
    }
    return [
        tensor
        for name, (source, shape) in modules.items()
        for tensor in map_weight_and_bias(f"{gguf_prefix}.{name}", f"{source_prefix}.{source}", shape)
    ]


def _normalize_name(name: str) -> str:
    """Strip the base model's prefix from `name`, and replace the TensorFlow names of early checkpoints."""
    return re.sub(r"^(ro)?berta?\.", "", name).replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
