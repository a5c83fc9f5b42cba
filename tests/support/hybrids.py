"""Tiny recurrent and hybrid models with random weights."""

import numpy as np

from tests.support.tiny_models import N_VOCAB, write_model

N_EMBD = 64
N_FF = 96
N_EXPERTS = 4
SSM_INNER_SIZE = 128


def _name_weights(names, shape):
    return {f"{name}.weight": shape for name in names.split()}


def _get_ffn_shapes(suffix="", expert_dimensions=(), gated=True):
    up_shapes = _name_weights(f"ffn_up{suffix}" + f" ffn_gate{suffix}" * gated, (*expert_dimensions, N_FF, N_EMBD))
    return up_shapes | _name_weights(f"ffn_down{suffix}", (*expert_dimensions, N_EMBD, N_FF))


ATTENTION = _name_weights("attn_q attn_output", (N_EMBD, N_EMBD)) | _name_weights("attn_k attn_v", (32, N_EMBD))
QK_NORMS = _name_weights("attn_q_norm attn_k_norm", (16,))
DENSE = _get_ffn_shapes() | _name_weights("ffn_norm", (N_EMBD,))
ROUTER = _name_weights("ffn_gate_inp", (N_EXPERTS, N_EMBD))
EXPERTS = _get_ffn_shapes("_exps", (N_EXPERTS,)) | ROUTER | _name_weights("ffn_norm", (N_EMBD,))
MAMBA = {
    "ssm_in.weight": (2 * SSM_INNER_SIZE, N_EMBD),
    "ssm_conv1d.weight": (SSM_INNER_SIZE, 4),
    "ssm_conv1d.bias": (SSM_INNER_SIZE,),
}
MAMBA |= {
    "ssm_x.weight": (36, SSM_INNER_SIZE),
    "ssm_dt.weight": (SSM_INNER_SIZE, 4),
    "ssm_dt.bias": (SSM_INNER_SIZE,),
    "ssm_a": (SSM_INNER_SIZE, 16),
}
MAMBA |= {"ssm_d": (SSM_INNER_SIZE,), "ssm_out.weight": (N_EMBD, SSM_INNER_SIZE)}
JAMBA = MAMBA | _name_weights("ssm_b_norm ssm_c_norm", (16,)) | _name_weights("ssm_dt_norm", (4,))
MAMBA2 = {"ssm_in.weight": (324, N_EMBD), "ssm_conv1d.weight": (192, 4), "ssm_conv1d.bias": (192,), "ssm_dt.bias": (4,)}
MAMBA2 |= {"ssm_a": (4, 1), "ssm_d": (4, 1), "ssm_norm.weight": (2, 64), "ssm_out.weight": (N_EMBD, SSM_INNER_SIZE)}
DELTA = {"ssm_conv1d.weight": (128, 4), "ssm_dt.bias": (4,), "ssm_a": (4,), "ssm_norm.weight": (16,)}
DELTA |= {"ssm_out.weight": (N_EMBD, 64)}
QWEN35 = (
    DELTA
    | _name_weights("ssm_alpha ssm_beta", (4, N_EMBD))
    | {"attn_qkv.weight": (128, N_EMBD), "attn_gate.weight": (64, N_EMBD)}
)
QWEN3NEXT = DELTA | {"ssm_ba.weight": (8, N_EMBD), "ssm_in.weight": (192, N_EMBD)}
GATED_QUERIES = ATTENTION | QK_NORMS | {"attn_q.weight": (2 * N_EMBD, N_EMBD)}
POST_NORM = _name_weights("post_attention_norm", (N_EMBD,))
SHARED_EXPERTS = (
    _get_ffn_shapes("_exps", (N_EXPERTS,))
    | ROUTER
    | _get_ffn_shapes("_shexp")
    | {"ffn_gate_inp_shexp.weight": (N_EMBD,)}
    | POST_NORM
)
SHORT_CONV = {
    "shortconv.in_proj.weight": (3 * N_EMBD, N_EMBD),
    "shortconv.conv.weight": (N_EMBD, 3),
    "shortconv.out_proj.weight": (N_EMBD, N_EMBD),
}
LATENT_EXPERTS = (
    _get_ffn_shapes("_exps", (N_EXPERTS,), False)
    | _get_ffn_shapes("_shexp", (), False)
    | ROUTER
    | {"exp_probs_b.bias": (N_EXPERTS,)}
)
LATENT_EXPERTS |= _name_weights("ffn_latent_down ffn_latent_up", (N_EMBD, N_EMBD))
BIASED_EXPERTS = EXPERTS | {"exp_probs_b.bias": (N_EXPERTS,)}
GATED_HEADS = ATTENTION | QK_NORMS | {"attn_gate.weight": (4, N_EMBD)}

MOE = {"expert_count": N_EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": N_FF}
MOE |= {"expert_shared_feed_forward_length": N_FF}
ATTENTION_IN_LAYER_1 = {"attention.head_count_kv": [0, 2, 0]}
QWEN = {"full_attention_interval": 2, "ssm.inner_size": 64, "rope.dimension_count": 8}
NEMOTRON = {"attention.head_count_kv": [0, 2, 0], "feed_forward_length": [0, 0, N_FF]}
NEMOTRON |= {"attention.layer_norm_epsilon": 1e-5}

# The hyperparameters of each architecture, and the tensor shapes of its three layers.
HYBRIDS = {
    "mamba": ({"ssm.dt_b_c_rms": True}, [MAMBA] * 3),
    "mamba2": ({}, [MAMBA2] * 3),
    "jamba": (
        ATTENTION_IN_LAYER_1 | MOE | {"expert_used_count": 1},
        [JAMBA | DENSE, ATTENTION | EXPERTS, JAMBA | EXPERTS],
    ),
    "nemotron_h": (NEMOTRON, [MAMBA2, ATTENTION, _get_ffn_shapes(gated=False)]),
    "nemotron_h_moe": (
        NEMOTRON | MOE | {"expert_weights_norm": True, "expert_weights_scale": 2.5, "moe_latent_size": N_EMBD},
        [MAMBA2, ATTENTION, LATENT_EXPERTS],
    ),
    "granitehybrid": (
        ATTENTION_IN_LAYER_1
        | MOE
        | {"embedding_scale": 3.0, "residual_scale": 0.5, "logit_scale": 2.0, "attention.scale": 0.1},
        [layer | EXPERTS | _get_ffn_shapes("_shexp") for layer in (MAMBA2, ATTENTION, MAMBA2)],
    ),
    "qwen35": (
        QWEN | {"rope.dimension_sections": [2, 1, 1, 0]},
        [layer | _get_ffn_shapes() | POST_NORM for layer in (QWEN35, GATED_QUERIES, QWEN35)],
    ),
    "qwen3next": (QWEN | MOE, [layer | SHARED_EXPERTS for layer in (QWEN3NEXT, GATED_QUERIES, QWEN3NEXT)]),
    "qwen35moe": (
        QWEN | MOE | {"rope.dimension_sections": [2, 1, 1, 0]},
        [layer | SHARED_EXPERTS for layer in (QWEN35, GATED_QUERIES, QWEN35)],
    ),
    "falcon-h1": ({}, [MAMBA2 | ATTENTION | _get_ffn_shapes() | {"ffn_norm": (N_EMBD,)}] * 3),
    "lfm2moe": (
        ATTENTION_IN_LAYER_1 | MOE | {"shortconv.l_cache": 3, "leading_dense_block_count": 1, "expert_gating_func": 2},
        [SHORT_CONV | DENSE, ATTENTION | QK_NORMS | BIASED_EXPERTS, SHORT_CONV | BIASED_EXPERTS],
    ),
    "lfm3": (
        {"attention.head_count_kv": [0, 2, 2], "shortconv.l_cache": 3, "rope.freq_base_swa": 100.0}
        | {"attention.sliding_window": 20, "attention.sliding_window_pattern": [False, True, False]},
        [
            SHORT_CONV | DENSE,
            GATED_HEADS | DENSE | POST_NORM | _name_weights("post_ffw_norm", (N_EMBD,)),
            GATED_HEADS | DENSE,
        ],
    ),
    "lfm2": (
        ATTENTION_IN_LAYER_1 | {"shortconv.l_cache": 3, "attention.sliding_window": 20},
        [layer | DENSE for layer in (SHORT_CONV, ATTENTION | QK_NORMS, SHORT_CONV)],
    ),
}


def write_hybrid(path, architecture, metadata=None, seed=0, layers=None, tensors=None):
    """`layers` replaces the tensor shapes of the three layers, and `tensors` overrides their values."""
    settings, default_layers = HYBRIDS[architecture]
    rng = np.random.default_rng(seed)

    def create_values(name, shape):
        noise = rng.standard_normal(shape)
        if name.endswith("ssm_a"):
            return -abs(noise) / 8  # slow decay, so that state leaked between sequences changes the logits
        if name.startswith("rope_freqs"):
            return 1 + 2 * abs(noise)
        return 1 + noise / 10 if "norm" in name else noise / shape[-1] ** 0.5

    last_norm = "token_embd_norm" if architecture in ("lfm2", "lfm2moe") else "output_norm"
    shapes = _name_weights("token_embd output", (N_VOCAB, N_EMBD)) | _name_weights(last_norm, (N_EMBD,))
    if architecture == "lfm3":
        shapes |= _name_weights("rope_freqs", (8,))
    for index, layer in enumerate(layers or default_layers):
        shapes |= {
            f"blk.{index}.{name}": shape for name, shape in (layer | _name_weights("attn_norm", (N_EMBD,))).items()
        }
    hyperparameters = {"block_count": 3, "context_length": 512, "embedding_length": N_EMBD, "feed_forward_length": N_FF}
    hyperparameters |= {
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    hyperparameters |= {
        "ssm.conv_kernel": 4,
        "ssm.inner_size": SSM_INNER_SIZE,
        "ssm.state_size": 16,
        "ssm.time_step_rank": 4,
    }
    hyperparameters |= {"ssm.group_count": 2} | settings
    tensors = {name: create_values(name, shape) for name, shape in shapes.items()} | (tensors or {})
    return write_model(path, architecture, hyperparameters, tensors, metadata)
