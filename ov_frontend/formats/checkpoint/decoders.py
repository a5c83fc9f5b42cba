"""Builds the import plan for Llama, Mistral, Qwen2 and Qwen3 checkpoints, which share one layout."""

import re
from dataclasses import dataclass, field
from typing import Any

from op_table.errors import FormatError, UnsupportedError
from ov_frontend.formats.checkpoint.chat import read_chat_templates, read_sampling_defaults
from ov_frontend.formats.checkpoint.files import ModelFiles
from ov_frontend.formats.checkpoint.json_config import JsonConfig
from ov_frontend.formats.checkpoint.layers import check_supported_config, prefix_keys, read_layer_count, read_vocab_size
from ov_frontend.formats.checkpoint.plan import Plan, TensorMapping
from ov_frontend.formats.checkpoint.rope import read_rope_metadata
from ov_frontend.formats.checkpoint.tokenizer import read_tokenizer_metadata

# Settings that change a model's output and have no GGUF key in these architectures, each with its supported value.
_SUPPORTED_VALUES: dict[str, Any] = {
    "hidden_act": "silu",
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "rope_traditional": False,
    "no_rope_layers": [],
    "is_causal": True,
    "use_bidirectional_attention": False,
    "attention_chunk_size": None,
    "dual_chunk_attention_config": None,
    "llama_4_scaling": None,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "num_local_experts": 0,
    "num_experts": 0,
    "draft_vocab_size": None,
}
_NO_BIASES = {"attention_bias": False, "mlp_bias": False}


@dataclass(frozen=True)
class DecoderFamily:
    architecture: str
    defaults: dict[str, Any]  # transformers' values for keys that config.json omits
    supported_values: dict[str, Any] = field(default_factory=dict)
    has_qkv_bias: bool = False
    has_qk_norm: bool = False


LLAMA = DecoderFamily("llama", {"max_position_embeddings": 2048})
MISTRAL = DecoderFamily("llama", {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096})
_QWEN_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "use_sliding_window": False}
QWEN2 = DecoderFamily("qwen2", _QWEN_DEFAULTS, {"mlp_bias": False}, has_qkv_bias=True)
QWEN3 = DecoderFamily("qwen3", _QWEN_DEFAULTS | {"head_dim": 128}, _NO_BIASES, has_qk_norm=True)


@dataclass(frozen=True)
class _DecoderDimensions:
    n_layers: int
    n_embd: int
    n_ff: int
    n_heads: int
    n_kv_heads: int
    head_size: int
    n_vocab: int
    n_ctx: int


def build_plan(family: DecoderFamily, config: JsonConfig, files: ModelFiles) -> Plan:
    config = JsonConfig(config.location, family.defaults | config.values)
    dims = _read_dimensions(config)
    _reject_unsupported_settings(family, config, dims)
    if "modules.json" in files.names:
        raise UnsupportedError(f"{files.origin} is a sentence-transformers model, whose pooling cannot be imported")
    rope_metadata, rope_factors = read_rope_metadata(
        config, dims.head_size, dims.n_ctx, allow_factors=family.architecture == "llama"
    )
    hparams = rope_metadata | {
        "block_count": dims.n_layers,
        "context_length": dims.n_ctx,
        "embedding_length": dims.n_embd,
        "feed_forward_length": dims.n_ff,
        "vocab_size": dims.n_vocab,
        "attention.head_count": dims.n_heads,
        "attention.head_count_kv": dims.n_kv_heads,
        "attention.key_length": dims.head_size,
        "attention.value_length": dims.head_size,
        "attention.layer_norm_rms_epsilon": config.get_positive("rms_norm_eps", float, 1e-6),
    }
    metadata = prefix_keys(family.architecture, hparams)
    metadata |= (
        read_sampling_defaults(files)
        | read_tokenizer_metadata(files, config, dims.n_vocab)
        | read_chat_templates(files)
    )
    computed_tensors = {} if rope_factors is None else {"rope_freqs.weight": rope_factors}
    ignored_tensors = re.compile(r"\.rotary_emb\.inv_freq$")
    return Plan(family.architecture, metadata, _map_tensors(family, config, dims), computed_tensors, ignored_tensors)


def _read_dimensions(config: JsonConfig) -> _DecoderDimensions:
    n_embd = config.get_positive("hidden_size", int)
    n_heads = config.get_positive("num_attention_heads", int)
    dims = _DecoderDimensions(
        n_layers=read_layer_count(config, "num_hidden_layers"),
        n_embd=n_embd,
        n_ff=config.get_positive("intermediate_size", int),
        n_heads=n_heads,
        n_kv_heads=config.get_positive("num_key_value_heads", int, n_heads),
        head_size=config.get_positive("head_dim", int, n_embd // n_heads),
        n_vocab=read_vocab_size(config),
        n_ctx=config.get_positive("max_position_embeddings", int),
    )
    if dims.head_size % 2 or n_heads % dims.n_kv_heads:
        raise FormatError(
            f"{config.location}: {n_heads} heads of size {dims.head_size} cannot share {dims.n_kv_heads} KV heads"
        )
    return dims


def _reject_unsupported_settings(family: DecoderFamily, config: JsonConfig, dims: _DecoderDimensions) -> None:
    check_supported_config(config, _SUPPORTED_VALUES | family.supported_values, "AutoModelForCausalLM")
    # If Qwen's sliding window is enabled, it applies from layer `max_window_layers` onward.
    uses_window = (
        config.get_value("use_sliding_window", bool, True)
        and config.get_value("max_window_layers", int, 0) < dims.n_layers
    )
    if uses_window and config.get_value("sliding_window", int, dims.n_ctx) < dims.n_ctx:
        config.reject_key("sliding_window")
    if any(layer_type != "full_attention" for layer_type in config.get_value("layer_types", list, [])):
        config.reject_key("layer_types")
    if family.architecture == "qwen2" and dims.head_size * dims.n_heads != dims.n_embd:
        config.reject_key("head_dim")


def _map_tensors(family: DecoderFamily, config: JsonConfig, dims: _DecoderDimensions) -> list[TensorMapping]:
    embedding_source = "model.embed_tokens.weight"
    embedding_shape = (dims.n_vocab, dims.n_embd)
    is_tied = config.get_value("tie_word_embeddings", bool, False)
    tensors = [TensorMapping("token_embd.weight", embedding_source, embedding_shape, keep_8_bit=is_tied)]
    for layer in range(dims.n_layers):
        tensors += _map_layer(family, config, dims, f"blk.{layer}", f"model.layers.{layer}")
    return [
        *tensors,
        TensorMapping("output_norm.weight", "model.norm.weight", (dims.n_embd,)),
        TensorMapping(
            "output.weight",
            "lm_head.weight",
            embedding_shape,
            tied_to=embedding_source if is_tied else None,
            keep_8_bit=True,
        ),
    ]


def _map_layer(
    family: DecoderFamily, config: JsonConfig, dims: _DecoderDimensions, gguf_prefix: str, source_prefix: str
) -> list[TensorMapping]:
    n_embd = dims.n_embd
    q_size = dims.n_heads * dims.head_size
    kv_size = dims.n_kv_heads * dims.head_size
    has_mlp_bias = config.get_value("mlp_bias", bool, False)
    has_qkv_bias = config.get_value("attention_bias", bool, False)
    has_output_bias = has_qkv_bias and not family.has_qkv_bias
    has_qkv_bias |= family.has_qkv_bias
    # RoPE pairs the two halves of a head in transformers, and adjacent dimensions in ggml's llama.
    rope_head_size = dims.head_size if family.architecture == "llama" else None

    def map_norm(name: str, source: str, size: int) -> list[TensorMapping]:
        return [TensorMapping(f"{gguf_prefix}.{name}.weight", f"{source_prefix}.{source}.weight", (size,))]

    def map_linear(
        name: str, source: str, shape: tuple[int, int], has_bias: bool, head_size: int | None = None
    ) -> list[TensorMapping]:
        shapes = {"weight": shape, "bias": shape[:1]} if has_bias else {"weight": shape}
        return [
            TensorMapping(
                f"{gguf_prefix}.{name}.{suffix}", f"{source_prefix}.{source}.{suffix}", shapes[suffix], head_size
            )
            for suffix in shapes
        ]

    return [
        *map_norm("attn_norm", "input_layernorm", n_embd),
        *map_linear("attn_q", "self_attn.q_proj", (q_size, n_embd), has_qkv_bias, rope_head_size),
        *map_linear("attn_k", "self_attn.k_proj", (kv_size, n_embd), has_qkv_bias, rope_head_size),
        *map_linear("attn_v", "self_attn.v_proj", (kv_size, n_embd), has_qkv_bias),
        *(map_norm("attn_q_norm", "self_attn.q_norm", dims.head_size) if family.has_qk_norm else []),
        *(map_norm("attn_k_norm", "self_attn.k_norm", dims.head_size) if family.has_qk_norm else []),
        *map_linear("attn_output", "self_attn.o_proj", (n_embd, q_size), has_output_bias),
        *map_norm("ffn_norm", "post_attention_layernorm", n_embd),
        *map_linear("ffn_gate", "mlp.gate_proj", (dims.n_ff, n_embd), has_mlp_bias),
        *map_linear("ffn_up", "mlp.up_proj", (dims.n_ff, n_embd), has_mlp_bias),
        *map_linear("ffn_down", "mlp.down_proj", (n_embd, dims.n_ff), has_mlp_bias),
    ]
