"""Writes small safetensors checkpoints for tests."""

import json
import struct

import numpy as np

N_EMBD = 64
N_FF = 96
N_HEADS = 4
N_KV_HEADS = 2
N_LAYERS = 2
N_VOCAB = 272
QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
BOS_ID = 260
EOS_ID = 261
THINK_ID = 262


def build_split_pre_tokenizer(pattern):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [split, BYTE_LEVEL | {"use_regex": False}]}


def build_byte_level_tokenizer():
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [chr(code) for code in (*printable, *range(256, 256 + 256 - len(printable)))]
    merges = [["h", "e"], ["l", "l"], ["he", "ll"], ["hell", "o"]]
    vocab = {text: id_ for id_, text in enumerate([*alphabet, *map("".join, merges)])}
    added_tokens = [(BOS_ID, "<s>", True), (EOS_ID, "<|end|>", False), (THINK_ID, "<think>", False)]
    return {
        "added_tokens": [{"id": id_, "content": text, "special": special} for id_, text, special in added_tokens],
        "pre_tokenizer": BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }


def create_random_weights(config):
    """Return weights whose values are exact in float16 and bfloat16."""
    rng = np.random.default_rng(0)
    family = config["architectures"][0]
    head_size = config.get("head_dim") or N_EMBD // N_HEADS
    matrices = {
        "self_attn.q_proj": (N_HEADS * head_size, N_EMBD),
        "self_attn.k_proj": (N_KV_HEADS * head_size, N_EMBD),
        "self_attn.v_proj": (N_KV_HEADS * head_size, N_EMBD),
        "self_attn.o_proj": (N_EMBD, N_HEADS * head_size),
        "mlp.gate_proj": (config["intermediate_size"], N_EMBD),
        "mlp.up_proj": (config["intermediate_size"], N_EMBD),
        "mlp.down_proj": (N_EMBD, config["intermediate_size"]),
    }
    layer = {f"{name}.weight": shape for name, shape in matrices.items()}
    layer |= {"input_layernorm.weight": (N_EMBD,), "post_attention_layernorm.weight": (N_EMBD,)}
    for name, shape in matrices.items():
        has_qwen2_bias = family.startswith("Qwen2") and name.endswith(("q_proj", "k_proj", "v_proj"))
        if has_qwen2_bias or config.get("mlp_bias" if name.startswith("mlp") else "attention_bias"):
            layer[f"{name}.bias"] = shape[:1]
    if family.startswith("Qwen3"):
        layer |= {"self_attn.q_norm.weight": (head_size,), "self_attn.k_norm.weight": (head_size,)}
    shapes = {f"model.layers.{index}.{name}": shape for index in range(N_LAYERS) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens.weight": (config["vocab_size"], N_EMBD), "model.norm.weight": (N_EMBD,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (config["vocab_size"], N_EMBD)
    return {
        name: (rng.integers(-127, 128, shape) / (64 if "norm" in name else 512)).astype("f4")
        for name, shape in shapes.items()
    }


def write_safetensors(path, weights, dtype="F32"):
    header = {"__metadata__": {"format": "pt"}}
    data = b""
    for name, values in weights.items():
        stored = values.view("u2")[..., 1::2] if dtype == "BF16" else values.astype(f"f{int(dtype[1:]) // 8}")
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [len(data), len(data) + stored.nbytes]}
        data += stored.tobytes()
    encoded = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(encoded)) + encoded + data)


def write_json(path, values):
    path.write_text(json.dumps(values), encoding="utf-8")


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_bytes()) | changes)


def write_checkpoint(directory, family="Llama", dtype="F32", shards=1, **config):
    """Write a decoder checkpoint to `directory`, and return its weights."""
    directory.mkdir(parents=True, exist_ok=True)
    config = {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "hidden_size": N_EMBD,
        "intermediate_size": N_FF,
        "num_attention_heads": N_HEADS,
        "num_key_value_heads": N_KV_HEADS,
        "num_hidden_layers": N_LAYERS,
        "vocab_size": N_VOCAB,
        "max_position_embeddings": 8192,
    } | config
    write_json(directory / "config.json", config)
    write_json(directory / "tokenizer.json", build_byte_level_tokenizer())
    write_json(directory / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": {"content": "<|end|>"}})
    weights = create_random_weights(config)
    if shards == 1:
        write_safetensors(directory / "model.safetensors", weights, dtype)
        return weights
    shard_by_tensor = {
        name: f"model-{index % shards + 1:05}-of-{shards:05}.safetensors" for index, name in enumerate(weights)
    }
    for shard in set(shard_by_tensor.values()):
        write_safetensors(
            directory / shard, {name: weights[name] for name in weights if shard_by_tensor[name] == shard}, dtype
        )
    write_json(directory / "model.safetensors.index.json", {"weight_map": shard_by_tensor})
    return weights
