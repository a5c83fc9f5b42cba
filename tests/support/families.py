"""Tiny attention models with random weights: each family, in the variants that its real files have."""

from dataclasses import dataclass, field

import numpy as np

from tests.support.tiny_models import N_VOCAB, write_model

N_EMBD = 64
N_FF = 96
HEAD_SIZE = 16
N_EXPERTS = 8


def name_weights(names, *shape):
    return {f"{name}.weight": shape for name in names.split()}


def add_biases(shapes):
    """Return `shapes` with a bias for each weight: one value per matrix row, or per norm gain."""
    return shapes | {name.replace(".weight", ".bias"): shape[:-1] or shape for name, shape in shapes.items()}


def remove_tensors(shapes, names):
    return {name: shape for name, shape in shapes.items() if name.partition(".")[0] not in names.split()}


def get_ffn_shapes(suffix="", *count):
    return name_weights(f"ffn_gate{suffix} ffn_up{suffix}", *count, N_FF, N_EMBD) | name_weights(
        f"ffn_down{suffix}", *count, N_EMBD, N_FF
    )


def get_attention_shapes(size=HEAD_SIZE, n_kv_heads=2):
    projections = name_weights("attn_q", 4 * size, N_EMBD) | name_weights("attn_k attn_v", n_kv_heads * size, N_EMBD)
    return projections | name_weights("attn_output", N_EMBD, 4 * size)


ATTN_NORM, FFN_NORM, POST_NORM = (
    name_weights(name, N_EMBD) for name in ("attn_norm", "ffn_norm", "post_attention_norm")
)
NORMS = ATTN_NORM | FFN_NORM
POST_NORMS = POST_NORM | name_weights("post_ffw_norm", N_EMBD)
QK_NORMS = name_weights("attn_q_norm attn_k_norm", HEAD_SIZE)
PER_HEAD_NORMS = name_weights("attn_q_norm", 4, HEAD_SIZE) | name_weights("attn_k_norm", 2, HEAD_SIZE)
FUSED_QKV = name_weights("attn_qkv", 2 * N_EMBD, N_EMBD) | name_weights("attn_output", N_EMBD, N_EMBD)
UNGATED_FFN = remove_tensors(get_ffn_shapes(), "ffn_gate")
FUSED_FFN = name_weights("ffn_up", 2 * N_FF, N_EMBD) | name_weights("ffn_down", N_EMBD, N_FF)
EXPERTS = get_ffn_shapes("_exps", N_EXPERTS) | name_weights("ffn_gate_inp", N_EXPERTS, N_EMBD)
SHARED_EXPERTS = EXPERTS | get_ffn_shapes("_shexp")
ROUTER_BIAS = {"exp_probs_b.bias": (N_EXPERTS,)}
DENSE = NORMS | get_attention_shapes() | get_ffn_shapes()
ROUTED = NORMS | get_attention_shapes() | EXPERTS
GPT = add_biases(NORMS | FUSED_QKV | UNGATED_FFN)

TIED_OUTPUT = name_weights("output_norm", N_EMBD)
OUTPUT = name_weights("output_norm", N_EMBD) | name_weights("output", N_VOCAB, N_EMBD)
BIASED_OUTPUT_NORM = OUTPUT | {"output_norm.bias": (N_EMBD,)}
LONG_ROPE = name_weights("rope_factors_long rope_factors_short", HEAD_SIZE // 2)

MOE = {"expert_count": N_EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": N_FF}
MOE |= {"expert_shared_feed_forward_length": N_FF, "expert_shared_count": 1}
EXPERT_GROUPS = {"expert_group_count": 2, "expert_group_used_count": 1, "expert_gating_func": 2}
EXPERT_GROUPS |= {"expert_weights_norm": True, "expert_weights_scale": 2.5}
WINDOW = {"attention.sliding_window": 20}
ORIGINAL_CONTEXT = {"rope.scaling.original_context_length": 32}
LINEAR = {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0, "rope.freq_base": 1e5}
YARN = LINEAR | ORIGINAL_CONTEXT | {"rope.scaling.type": "yarn"}
GRANITE = {"embedding_scale": 3.0, "residual_scale": 0.5, "logit_scale": 2.0, "attention.scale": 0.1}
WIDE_HEADS = {"attention.key_length": 32, "attention.value_length": 32}


def get_rope_sections(*sizes):
    return {"rope.dimension_sections": list(sizes)}


@dataclass(frozen=True)
class TinyModelSpec:
    layers: list
    settings: dict = field(default_factory=dict)
    global_tensors: dict = field(default_factory=lambda: OUTPUT)  # tensors outside the layers


def create_gemma4_spec(local_layers, n_shared=0, per_layer_width=0, has_experts=False):
    """Return a Gemma 4 spec. Global layers have wider heads, and with `has_experts` their keys are also values."""
    layers = []
    n_kv_heads = [2 if is_local else 1 for is_local in local_layers]
    for is_local, count in zip(local_layers, n_kv_heads, strict=True):
        size = HEAD_SIZE if is_local else 32
        layer = DENSE | POST_NORMS | get_attention_shapes(size, count) | name_weights("attn_q_norm attn_k_norm", size)
        layer |= name_weights("layer_output_scale", 1)
        if per_layer_width:
            layer |= (
                name_weights("inp_gate", per_layer_width, N_EMBD)
                | name_weights("proj", N_EMBD, per_layer_width)
                | name_weights("post_norm", N_EMBD)
            )
        if has_experts:
            layer = remove_tensors(layer | EXPERTS, "ffn_gate_exps ffn_up_exps" + " attn_v" * (not is_local))
            layer |= name_weights("ffn_gate_up_exps", N_EXPERTS, 2 * N_FF, N_EMBD) | {"ffn_gate_inp.scale": (N_EMBD,)}
            layer |= name_weights("pre_ffw_norm_2 post_ffw_norm_1 post_ffw_norm_2", N_EMBD) | {
                "ffn_down_exps.scale": (N_EXPERTS,)
            }
        layers.append(layer)
    if n_shared:  # a file may include or omit the unused K and V weights of layers that share a cache
        layers[-1] = remove_tensors(layers[-1], "attn_k attn_v attn_k_norm")
    global_tensors = TIED_OUTPUT | name_weights("rope_freqs", 16)
    if width := per_layer_width * len(local_layers):
        global_tensors |= name_weights("per_layer_token_embd", N_VOCAB, width) | name_weights(
            "per_layer_model_proj", width, N_EMBD
        )
        global_tensors |= name_weights("per_layer_proj_norm", per_layer_width)
    settings = WINDOW | WIDE_HEADS | {f"attention.{part}_length_swa": HEAD_SIZE for part in ("key", "value")}
    settings |= {"rope.dimension_count": 32, "rope.dimension_count_swa": HEAD_SIZE, "rope.freq_base": 1e6}
    settings |= {"attention.sliding_window_pattern": local_layers, "attention.head_count_kv": n_kv_heads}
    settings |= {"attention.shared_kv_layers": n_shared, "embedding_length_per_layer_input": per_layer_width}
    return TinyModelSpec(layers, settings | (MOE if has_experts else {}), global_tensors)


def create_deepseek_spec(settings, n_layers=2, is_absorbed=True):
    """Return a DeepSeek spec. llama.cpp detects a lite model, which has one query matrix, by its 26 or 27 layers."""
    attention = (
        NORMS
        | name_weights("attn_kv_a_mqa", 40, N_EMBD)
        | name_weights("attn_kv_a_norm", 32)
        | name_weights("attn_output", N_EMBD, N_EMBD)
    )
    if n_layers == 26:
        attention |= name_weights("attn_q", 96, N_EMBD)
    else:
        attention |= (
            name_weights("attn_q_a", 48, N_EMBD) | name_weights("attn_q_a_norm", 48) | name_weights("attn_q_b", 96, 48)
        )
    sizes = {"q_lora_rank": 48, "kv_lora_rank": 32}
    if is_absorbed:
        attention |= name_weights("attn_k_b", 4, 32, HEAD_SIZE) | name_weights("attn_v_b", 4, HEAD_SIZE, 32)
        sizes |= {"key_length": 40, "value_length": 32, "key_length_mla": 24, "value_length_mla": HEAD_SIZE}
    else:
        attention |= name_weights("attn_kv_b", 128, 32)
        sizes |= {"key_length": 24, "value_length": HEAD_SIZE}
    hyperparameters = {
        f"attention.{key}": size for key, size in (sizes | {"head_count_kv": 1 if is_absorbed else 4}).items()
    }
    hyperparameters |= {"rope.dimension_count": 8, "leading_dense_block_count": n_layers - 1}
    return TinyModelSpec(
        [attention | get_ffn_shapes()] * (n_layers - 1) + [attention | SHARED_EXPERTS | ROUTER_BIAS],
        MOE | hyperparameters | settings,
    )


def create_llama4_spec(n_experts):
    routed = (
        NORMS
        | get_attention_shapes()
        | get_ffn_shapes("_exps", n_experts)
        | name_weights("ffn_gate_inp", n_experts, N_EMBD)
        | get_ffn_shapes("_shexp")
    )
    settings = {"expert_count": n_experts, "expert_used_count": 1, "interleave_moe_layer_step": 4}
    return TinyModelSpec(
        [DENSE] * 3 + [routed], MOE | settings | {"context_length": 16384}, OUTPUT | name_weights("rope_freqs", 8)
    )


GLM_MOE = ATTN_NORM | POST_NORM | get_attention_shapes()
GLM_MOE_SETTINGS = MOE | EXPERT_GROUPS | {"leading_dense_block_count": 1, "rope.dimension_count": 8}
ERNIE_MOE = MOE | {"leading_dense_block_count": 1, "interleave_moe_layer_step": 1}
ATTENTION_TEMPERATURE = {"attention.temperature_scale": 0.3, "attention.temperature_length": 24}

# A key is an architecture name, optionally followed by a variant name.
TINY_MODELS = {
    "llama experts": TinyModelSpec([ROUTED] * 2, MOE),
    "llama longrope": TinyModelSpec(
        [DENSE] * 2, ORIGINAL_CONTEXT | {"rope.scaling.type": "longrope"}, OUTPUT | LONG_ROPE
    ),
    "llama4": create_llama4_spec(N_EXPERTS),
    "llama4 maverick": create_llama4_spec(128),
    "mistral3": TinyModelSpec(
        [DENSE] * 2,
        YARN | ATTENTION_TEMPERATURE | {"rope.scaling.yarn_log_multiplier": 0.8, "rope.scaling.yarn_beta_fast": 2.0},
    ),
    "mistral4": create_deepseek_spec(YARN | ATTENTION_TEMPERATURE | {"rope.scaling.yarn_log_multiplier": 0.07}),
    "qwen2": TinyModelSpec([DENSE] * 2, YARN),
    "qwen2moe": TinyModelSpec([ROUTED | SHARED_EXPERTS | name_weights("ffn_gate_inp_shexp", N_EMBD)] * 2, MOE),
    "qwen2vl": TinyModelSpec([DENSE] * 2, get_rope_sections(2, 3, 3, 0) | {"attention.layer_norm_rms_epsilon": 1e-9}),
    "qwen3": TinyModelSpec([DENSE | QK_NORMS] * 2, global_tensors=TIED_OUTPUT),
    "qwen3moe": TinyModelSpec([ROUTED | QK_NORMS] * 2, MOE),
    "qwen3vl": TinyModelSpec(
        [DENSE | QK_NORMS] * 2, get_rope_sections(4, 2, 2, 0) | {"n_deepstack_layers": 1, "rope.freq_base": 100.0}
    ),
    "qwen3vlmoe": TinyModelSpec([ROUTED | QK_NORMS] * 2, MOE | get_rope_sections(3, 3, 2, 0)),
    "gemma": TinyModelSpec([DENSE | get_attention_shapes(32)] * 2, WIDE_HEADS, TIED_OUTPUT),
    "gemma2": TinyModelSpec([DENSE | POST_NORMS] * 2, WINDOW | LINEAR | {"attn_logit_softcapping": 2.0}, TIED_OUTPUT),
    "gemma2 27b": TinyModelSpec([DENSE | POST_NORMS | get_attention_shapes(32)] * 46, WINDOW | WIDE_HEADS, TIED_OUTPUT),
    "gemma3": TinyModelSpec([DENSE | POST_NORMS | QK_NORMS] * 6, WINDOW | LINEAR, TIED_OUTPUT),
    "gemma3 global": TinyModelSpec([DENSE | POST_NORMS | QK_NORMS] * 2, YARN | {"final_logit_softcapping": 2.0}),
    "gemma3 27b": TinyModelSpec(
        [DENSE | POST_NORMS | get_attention_shapes(32) | name_weights("attn_q_norm attn_k_norm", 32)] * 62,
        WINDOW | WIDE_HEADS,
        TIED_OUTPUT,
    ),
    "gemma4": create_gemma4_spec([True, False, True, False, True], n_shared=3, per_layer_width=8),
    "gemma4 experts": create_gemma4_spec([True, False], has_experts=True),
    "phi2": TinyModelSpec(
        [add_biases(ATTN_NORM | FUSED_QKV | UNGATED_FFN)] * 2, {"rope.dimension_count": 8}, add_biases(OUTPUT)
    ),
    "phi3": TinyModelSpec(
        [NORMS | FUSED_QKV | FUSED_FFN] * 2,
        WINDOW | ORIGINAL_CONTEXT | {"rope.scaling.attn_factor": 1.2},
        TIED_OUTPUT | LONG_ROPE,
    ),
    "phi3 short": TinyModelSpec([NORMS | FUSED_QKV | FUSED_FFN] * 2, global_tensors=OUTPUT | LONG_ROPE),
    # One layer only: with two, a near tie between experts would affect every later token.
    "phimoe": TinyModelSpec(
        [add_biases(NORMS | get_attention_shapes()) | EXPERTS], MOE | ORIGINAL_CONTEXT, add_biases(OUTPUT) | LONG_ROPE
    ),
    "gpt2": TinyModelSpec(
        [GPT] * 2, global_tensors=add_biases(TIED_OUTPUT) | name_weights("position_embd", 512, N_EMBD)
    ),
    "gptneox": TinyModelSpec([GPT] * 2, {"use_parallel_residual": True, "rope.dimension_count": 4}, BIASED_OUTPUT_NORM),
    "gptneox serial": TinyModelSpec([GPT] * 2, {"use_parallel_residual": False}, BIASED_OUTPUT_NORM),
    "starcoder2": TinyModelSpec(
        [add_biases(NORMS | get_attention_shapes() | UNGATED_FFN)] * 2, global_tensors=BIASED_OUTPUT_NORM
    ),
    "bloom": TinyModelSpec([GPT] * 2, global_tensors=add_biases(TIED_OUTPUT | name_weights("token_embd_norm", N_EMBD))),
    "mpt": TinyModelSpec(
        [NORMS | FUSED_QKV | UNGATED_FFN] * 2, {"attention.max_alibi_bias": 16.0, "attention.clamp_kqv": 1.0}
    ),
    "gpt-oss": TinyModelSpec(
        [ATTN_NORM | POST_NORM | add_biases(get_attention_shapes() | EXPERTS) | name_weights("attn_sinks", 4)] * 2,
        MOE | WINDOW | YARN,
    ),
    "deepseek2": create_deepseek_spec(YARN | EXPERT_GROUPS | {"rope.scaling.yarn_log_multiplier": 0.1}),
    "deepseek2 legacy": create_deepseek_spec(
        YARN | ATTENTION_TEMPERATURE | {"rope.scaling.yarn_log_multiplier": 0.0707}, is_absorbed=False
    ),
    "deepseek2 lite": create_deepseek_spec(YARN, n_layers=26),
    "glm4": TinyModelSpec([NORMS | POST_NORMS | get_attention_shapes() | FUSED_FFN] * 2, {"rope.dimension_count": 8}),
    "glm4 vision": TinyModelSpec(
        [NORMS | POST_NORMS | get_attention_shapes() | FUSED_FFN] * 2,
        {"rope.dimension_count": 8} | get_rope_sections(2, 1, 1, 0),
    ),
    "glm4moe": TinyModelSpec([GLM_MOE | get_ffn_shapes(), GLM_MOE | SHARED_EXPERTS | ROUTER_BIAS], GLM_MOE_SETTINGS),
    "granite": TinyModelSpec([DENSE] * 2, GRANITE),
    "granite no positions": TinyModelSpec([DENSE] * 2, GRANITE | {"rope.scaling.finetuned": False}),
    "granitemoe": TinyModelSpec([ROUTED | SHARED_EXPERTS] * 2, GRANITE | MOE | {"rope.scaling.finetuned": False}),
    "smollm3": TinyModelSpec([DENSE] * 4),
    "olmo2": TinyModelSpec(
        [
            get_attention_shapes()
            | get_ffn_shapes()
            | POST_NORMS
            | name_weights("attn_q_norm", N_EMBD)
            | name_weights("attn_k_norm", 32)
        ]
        * 4,
        WINDOW | YARN | {"rope.scaling.attn_factor": 1.2},
    ),
    "olmoe": TinyModelSpec(
        [ROUTED | get_attention_shapes(n_kv_heads=4) | name_weights("attn_q_norm attn_k_norm", N_EMBD)] * 2,
        MOE | {"attention.head_count_kv": 4},
    ),
    "command-r": TinyModelSpec([remove_tensors(DENSE, "ffn_norm")] * 2, {"logit_scale": 0.5}, TIED_OUTPUT),
    "command-r plus": TinyModelSpec(
        [remove_tensors(DENSE, "ffn_norm") | PER_HEAD_NORMS] * 64, global_tensors=TIED_OUTPUT
    ),
    "cohere2": TinyModelSpec(
        [remove_tensors(DENSE, "ffn_norm")] * 4, WINDOW | LINEAR | {"logit_scale": 0.5}, TIED_OUTPUT
    ),
    "stablelm": TinyModelSpec([DENSE | add_biases(NORMS)] * 2, {"rope.dimension_count": 4}, BIASED_OUTPUT_NORM),
    "stablelm 12b": TinyModelSpec(
        [add_biases(ATTN_NORM) | get_attention_shapes() | get_ffn_shapes() | PER_HEAD_NORMS] * 2,
        global_tensors=BIASED_OUTPUT_NORM,
    ),
    "hunyuan-dense": TinyModelSpec([DENSE | QK_NORMS] * 2, {"rope.scaling.alpha": 50.0}),
    "hunyuan_vl": TinyModelSpec([DENSE | QK_NORMS] * 2, get_rope_sections(2, 2, 2, 2) | {"rope.freq_base": 100.0}),
    "ernie4_5": TinyModelSpec([DENSE] * 2),
    "ernie4_5-moe": TinyModelSpec([DENSE, ROUTED | SHARED_EXPERTS | ROUTER_BIAS], ERNIE_MOE),
    "seed_oss": TinyModelSpec([ATTN_NORM | POST_NORM | get_attention_shapes() | get_ffn_shapes()] * 2),
}


def create_family_tensors(name):
    spec = TINY_MODELS[name]
    rng = np.random.default_rng(0)

    def create_values(name, shape):
        noise = rng.standard_normal(shape)
        if "rope" in name:
            return 1 + 2 * abs(noise)
        if "scale" in name or ("norm" in name and "bias" not in name):
            return 1 + noise / 10
        return noise if "sinks" in name else noise / shape[-1] ** 0.5

    shapes = name_weights("token_embd", N_VOCAB, N_EMBD) | spec.global_tensors
    for index, layer in enumerate(spec.layers):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    return {name: create_values(name, shape) for name, shape in shapes.items()}


def write_family(path, name, settings=None, tensors=None):
    """Write the tiny model `name` to `path`. `settings` and `tensors` override its defaults."""
    architecture = name.split()[0]
    spec = TINY_MODELS[name]
    hyperparameters = {
        "block_count": len(spec.layers),
        "context_length": 512,
        "embedding_length": N_EMBD,
        "feed_forward_length": N_FF,
    }
    hyperparameters |= {"attention.head_count": 4, "attention.head_count_kv": 2}
    hyperparameters |= {"attention.layer_norm_rms_epsilon": 1e-5, "attention.layer_norm_epsilon": 1e-5}
    hyperparameters |= spec.settings | (settings or {})
    return write_model(path, architecture, hyperparameters, create_family_tensors(name) | (tensors or {}))
