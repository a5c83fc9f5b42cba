"""Builds the import plan for GPT-2 checkpoints."""

import re

from ov_frontend.formats.checkpoint.chat import read_chat_templates, read_sampling_defaults
from ov_frontend.formats.checkpoint.files import ModelFiles
from ov_frontend.formats.checkpoint.json_config import JsonConfig
from ov_frontend.formats.checkpoint.layers import (
    TANH_GELUS,
    check_supported_config,
    map_weight_and_bias,
    prefix_keys,
    read_head_count,
    read_layer_count,
    read_vocab_size,
)
from ov_frontend.formats.checkpoint.plan import Plan, TensorMapping
from ov_frontend.formats.checkpoint.tokenizer import read_tokenizer_metadata

_SUPPORTED_VALUES = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False}
_CAUSAL_MASKS = re.compile(r"\.attn\.(masked_)?bias$")


def build_plan(config: JsonConfig, files: ModelFiles) -> Plan:
    check_supported_config(config, _SUPPORTED_VALUES, "AutoModelForCausalLM")
    if config.get_value("activation_function", str, "gelu_new") not in TANH_GELUS:
        config.reject_key("activation_function")
    n_layers = read_layer_count(config, "n_layer")
    n_vocab = read_vocab_size(config)
    n_embd = config.get_positive("n_embd", int)
    n_ctx = config.get_positive("n_positions", int, 1024)
    n_ff = config.get_positive("n_inner", int, 4 * n_embd)
    hparams = {
        "block_count": n_layers,
        "context_length": n_ctx,
        "embedding_length": n_embd,
        "feed_forward_length": n_ff,
        "attention.head_count": read_head_count(config, "n_head", n_embd),
        "attention.layer_norm_epsilon": config.get_positive("layer_norm_epsilon", float, 1e-5),
    }
    metadata = prefix_keys("gpt2", hparams) | read_sampling_defaults(files)
    metadata |= read_tokenizer_metadata(files, config, n_vocab) | read_chat_templates(files)

    tied_to = "wte.weight" if config.get_value("tie_word_embeddings", bool, True) else None
    tensors = [
        TensorMapping("token_embd.weight", "wte.weight", (n_vocab, n_embd), keep_8_bit=bool(tied_to)),
        TensorMapping("position_embd.weight", "wpe.weight", (n_ctx, n_embd), keep_f32=True),
        *(tensor for layer in range(n_layers) for tensor in _map_layer(f"blk.{layer}", f"h.{layer}", n_embd, n_ff)),
        *map_weight_and_bias("output_norm", "ln_f", (n_embd,)),
        TensorMapping("output.weight", "lm_head.weight", (n_vocab, n_embd), tied_to=tied_to, keep_8_bit=True),
    ]
    return Plan("gpt2", metadata, tensors, {}, _CAUSAL_MASKS, lambda name: name.removeprefix("transformer."))


def _map_layer(gguf_prefix: str, source_prefix: str, n_embd: int, n_ff: int) -> list[TensorMapping]:
    def map_linear(name: str, source: str, *shape: int) -> list[TensorMapping]:
        return map_weight_and_bias(f"{gguf_prefix}.{name}", f"{source_prefix}.{source}", shape, is_transposed=True)

    return [
        *map_weight_and_bias(f"{gguf_prefix}.attn_norm", f"{source_prefix}.ln_1", (n_embd,)),
        *map_linear("attn_qkv", "attn.c_attn", 3 * n_embd, n_embd),
        *map_linear("attn_output", "attn.c_proj", n_embd, n_embd),
        *map_weight_and_bias(f"{gguf_prefix}.ffn_norm", f"{source_prefix}.ln_2", (n_embd,)),
        *map_linear("ffn_up", "mlp.c_fc", n_ff, n_embd),
        *map_linear("ffn_down", "mlp.c_proj", n_embd, n_ff),
    ]
