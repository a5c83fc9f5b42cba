"""Builds the import plan for T5 and Flan-T5 checkpoints."""

import re
from dataclasses import dataclass, replace

from ov_frontend.formats.checkpoint.chat import read_sampling_defaults
from ov_frontend.formats.checkpoint.files import ModelFiles
from ov_frontend.formats.checkpoint.json_config import JsonConfig
from ov_frontend.formats.checkpoint.layers import (
    TANH_GELUS,
    check_supported_config,
    prefix_keys,
    read_layer_count,
    read_vocab_size,
)
from ov_frontend.formats.checkpoint.plan import Plan, TensorMapping
from ov_frontend.formats.checkpoint.tokenizer import read_tokenizer_metadata

_SUPPORTED_VALUES = {"relative_attention_max_distance": 128}
# GGUF stores no activation: a gated FFN uses GELU, and an ungated one ReLU.
_ACTIVATIONS = {"relu": ("relu",), "gated-gelu": TANH_GELUS}
_IGNORED_TENSORS = re.compile(r"EncDecAttention\.relative_attention_bias")  # transformers ignores it too


@dataclass(frozen=True)
class _T5Dimensions:
    n_embd: int
    n_ff: int
    n_heads: int
    head_size: int
    n_buckets: int
    is_gated: bool


def build_plan(config: JsonConfig, files: ModelFiles) -> Plan:
    check_supported_config(config, _SUPPORTED_VALUES, "AutoModelForSeq2SeqLM")
    config = JsonConfig(config.location, {"num_decoder_layers": config.values.get("num_layers")} | config.values)
    dims = _read_dimensions(config)
    n_vocab = read_vocab_size(config)
    n_encoder_layers = read_layer_count(config, "num_layers")
    n_decoder_layers = read_layer_count(config, "num_decoder_layers")
    start_token_id = config.get_value("decoder_start_token_id", int, config.get_value("pad_token_id", int, 0))
    if not 0 <= start_token_id < n_vocab:
        config.reject_key("decoder_start_token_id")
    epsilon = config.get_positive("layer_norm_epsilon", float, 1e-6)
    hparams = {
        "block_count": n_encoder_layers,
        "decoder_block_count": n_decoder_layers,
        "decoder_start_token_id": start_token_id,
        "context_length": config.get_positive("n_positions", int, 512),
        "embedding_length": dims.n_embd,
        "feed_forward_length": dims.n_ff,
        "attention.head_count": dims.n_heads,
        "attention.key_length": dims.head_size,
        "attention.value_length": dims.head_size,
        "attention.relative_buckets_count": dims.n_buckets,
        "attention.layer_norm_rms_epsilon": epsilon,
    }
    metadata = (
        prefix_keys("t5", hparams) | read_sampling_defaults(files) | read_tokenizer_metadata(files, config, n_vocab)
    )

    # The original T5 ties its output matrix to the embedding and scales it. In GGUF, a missing matrix implies both.
    embedding_shape = (n_vocab, dims.n_embd)
    is_tied = config.get_value("scale_decoder_outputs", bool, config.get_value("tie_word_embeddings", bool, True))
    output = TensorMapping("output.weight", "lm_head.weight", embedding_shape, keep_8_bit=True)
    tensors = [
        TensorMapping("token_embd.weight", "shared.weight", embedding_shape, keep_8_bit=is_tied),
        *_map_stack("enc", "encoder", n_encoder_layers, dims),
        TensorMapping("enc.output_norm.weight", "encoder.final_layer_norm.weight", (dims.n_embd,)),
        *_map_stack("dec", "decoder", n_decoder_layers, dims),
        TensorMapping("dec.output_norm.weight", "decoder.final_layer_norm.weight", (dims.n_embd,)),
        replace(output, tied_to="shared.weight", scale=dims.n_embd**-0.5) if is_tied else output,
    ]
    return Plan("t5", metadata, tensors, {}, _IGNORED_TENSORS, _normalize_name)


def _normalize_name(name: str) -> str:
    return re.sub(r"^..coder\.embed_tokens", "shared", name)


def _read_dimensions(config: JsonConfig) -> _T5Dimensions:
    ffn_type = config.get_value("feed_forward_proj", str, "relu")
    if ffn_type not in _ACTIVATIONS:
        config.reject_key("feed_forward_proj")
    if config.get_value("dense_act_fn", str, _ACTIVATIONS[ffn_type][0]) not in _ACTIVATIONS[ffn_type]:
        config.reject_key("dense_act_fn")
    config.require_values({"is_gated_act": ffn_type != "relu"})
    return _T5Dimensions(
        n_embd=config.get_positive("d_model", int),
        n_ff=config.get_positive("d_ff", int),
        n_heads=config.get_positive("num_heads", int),
        head_size=config.get_positive("d_kv", int),
        n_buckets=config.get_positive("relative_attention_num_buckets", int, 32),
        is_gated=ffn_type != "relu",
    )


def _map_stack(gguf_prefix: str, source_prefix: str, n_layers: int, dims: _T5Dimensions) -> list[TensorMapping]:
    n_embd = dims.n_embd
    attention_size = dims.n_heads * dims.head_size

    def map_attention(name: str, source: str) -> dict[str, tuple[str, tuple[int, ...]]]:
        shapes = {
            "q": (attention_size, n_embd),
            "k": (attention_size, n_embd),
            "v": (attention_size, n_embd),
            "o": (n_embd, attention_size),
        }
        return {f"{name}_{projection}": (f"{source}.{projection}", shape) for projection, shape in shapes.items()}

    ffn_inputs = {"ffn_gate": "wi_0", "ffn_up": "wi_1"} if dims.is_gated else {"ffn_up": "wi"}
    ffn_matrices: dict[str, tuple[str, tuple[int, ...]]] = {"ffn_down": ("DenseReluDense.wo", (n_embd, dims.n_ff))}
    ffn_matrices |= {name: (f"DenseReluDense.{source}", (dims.n_ff, n_embd)) for name, source in ffn_inputs.items()}
    sublayers = {"attn": map_attention("attn", "SelfAttention")}
    if source_prefix == "decoder":
        sublayers["cross_attn"] = map_attention("cross_attn", "EncDecAttention")
    sublayers["ffn"] = ffn_matrices

    bias_source = f"{source_prefix}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    tensors = [
        TensorMapping(
            f"{gguf_prefix}.blk.0.attn_rel_b.weight", bias_source, (dims.n_buckets, dims.n_heads), keep_f32=True
        )
    ]
    for layer in range(n_layers):
        for index, (sublayer, matrices) in enumerate(sublayers.items()):
            modules = {f"{sublayer}_norm": ("layer_norm", (n_embd,))} | matrices
            tensors += [
                TensorMapping(
                    f"{gguf_prefix}.blk.{layer}.{name}.weight",
                    f"{source_prefix}.block.{layer}.layer.{index}.{source}.weight",
                    shape,
                )
                for name, (source, shape) in modules.items()
            ]
    return tensors
