"""Writes small Whisper checkpoints for tests."""

import numpy as np

from tests.formats.checkpoints import build_byte_level_tokenizer, write_json, write_safetensors

N_EMBD = 32


def write_whisper_checkpoint(directory, **config):
    """Write a Whisper checkpoint to `directory`, and return its weights, which are exact in float16."""
    directory.mkdir(parents=True, exist_ok=True)
    config = {
        "model_type": "whisper",
        "d_model": N_EMBD,
        "encoder_attention_heads": 2,
        "decoder_attention_heads": 2,
        "encoder_layers": 2,
        "decoder_layers": 1,
        "max_source_positions": 1500,
        "max_target_positions": 448,
        "num_mel_bins": 80,
        "vocab_size": 51865,
    } | config
    vocabulary = build_byte_level_tokenizer()["model"]["vocab"]
    vocabulary |= {f"Ġw{id_}": id_ for id_ in range(len(vocabulary), 50258)}
    rng = np.random.default_rng(0)
    weights = {
        name: (rng.integers(-127, 128, shape) / 512).astype("f4") for name, shape in _compute_shapes(config).items()
    }
    write_json(directory / "config.json", config)
    write_json(directory / "vocab.json", vocabulary)
    write_safetensors(directory / "model.safetensors", weights, "F16")
    return weights


def _compute_shapes(config):
    modules = {"encoder.conv1": (N_EMBD, config["num_mel_bins"], 3), "encoder.conv2": (N_EMBD, N_EMBD, 3)}
    for stack, attentions in (("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"])):
        layer = {"fc1": (4 * N_EMBD, N_EMBD), "fc2": (N_EMBD, 4 * N_EMBD), "final_layer_norm": (N_EMBD,)}
        for attention in attentions:
            layer[f"{attention}_layer_norm"] = (N_EMBD,)
            layer |= {f"{attention}.{projection}_proj": (N_EMBD, N_EMBD) for projection in ("q", "k", "v", "out")}
        for index in range(config[f"{stack}_layers"]):
            modules |= {f"{stack}.layers.{index}.{name}": shape for name, shape in layer.items()}
        modules[f"{stack}.layer_norm"] = (N_EMBD,)
    biases = {f"model.{name}.bias": shape[:1] for name, shape in modules.items() if "k_proj" not in name}
    modules |= {
        "encoder.embed_positions": (config["max_source_positions"], N_EMBD),
        "decoder.embed_positions": (config["max_target_positions"], N_EMBD),
        "decoder.embed_tokens": (config["vocab_size"], N_EMBD),
    }
    return biases | {f"model.{name}.weight": shape for name, shape in modules.items()}
