"""Writes models with random weights, at the sizes of Mamba-2 130M, Qwen3.5 0.8B, Llama 3 8B and Granite 1B-A400M.

They are for timing and comparing runtimes. The tokenizer comes from a real GGUF file, padded to the vocabulary size.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from ov_frontend.formats.gguf_file import read_gguf

rng = np.random.default_rng(0)
type NamedTensors = Iterator[tuple[str, np.ndarray]]


def create_q8_0_weight(name: str, n_rows: int, n_columns: int, gain: float = 1) -> tuple[str, np.ndarray]:
    values = rng.standard_normal((n_rows, n_columns), "f4") * np.float32(gain / n_columns**0.5)
    return f"{name}.weight", gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0)


def create_q4_0_weight(name: str, *shape: int, gain: float = 1) -> tuple[str, np.ndarray]:
    """Return a weight of Q4_0 blocks sampled from a pool, since quantizing billions of values takes minutes."""
    values = rng.standard_normal((1 << 14, 32), "f4") * np.float32(gain / shape[-1] ** 0.5)
    pool = gguf.quantize(values, gguf.GGMLQuantizationType.Q4_0).view("V18")[:, 0]
    return f"{name}.weight", rng.choice(pool, (*shape[:-1], shape[-1] // 32)).view("u1")


def create_unit_weight(name: str, *shape: int) -> tuple[str, np.ndarray]:
    return f"{name}.weight", np.ones(shape, "f4")


def create_decay_tensors(n_heads: int, *shape: int) -> NamedTensors:
    """Yield Mamba 2's initial decay parameters, with which some heads retain state for a thousand tokens."""
    yield "ssm_a", -rng.uniform(1, 16, (n_heads, *shape)).astype("f4")
    yield "ssm_dt.bias", np.log(np.expm1(np.geomspace(1e-3, 1e-1, n_heads))).astype("f4")


def create_conv_weight(n_channels: int) -> tuple[str, np.ndarray]:
    return "ssm_conv1d.weight", rng.uniform(-0.5, 0.5, (n_channels, 4)).astype("f4")


def create_mamba2_layer(_: int) -> NamedTensors:
    yield create_unit_weight("attn_norm", 768)
    yield create_q8_0_weight("ssm_in", 3352, 768)
    yield create_conv_weight(1792)
    yield from create_decay_tensors(24, 1)
    yield "ssm_conv1d.bias", np.zeros(1792, "f4")
    yield "ssm_d", np.ones((24, 1), "f4")
    yield create_unit_weight("ssm_norm", 1, 1536)
    yield create_q8_0_weight("ssm_out", 768, 1536, 0.2)


def create_qwen35_layer(layer: int) -> NamedTensors:
    yield create_unit_weight("attn_norm", 1024)
    yield create_unit_weight("post_attention_norm", 1024)
    if layer % 4 == 3:
        yield create_q8_0_weight("attn_q", 4096, 1024)
        yield create_q8_0_weight("attn_k", 512, 1024)
        yield create_q8_0_weight("attn_v", 512, 1024)
        yield create_unit_weight("attn_q_norm", 256)
        yield create_unit_weight("attn_k_norm", 256)
        yield create_q8_0_weight("attn_output", 1024, 2048, 0.2)
    else:
        yield create_q8_0_weight("attn_qkv", 6144, 1024)
        yield create_q8_0_weight("attn_gate", 2048, 1024)
        yield create_conv_weight(6144)
        yield from create_decay_tensors(16)
        yield create_q8_0_weight("ssm_alpha", 16, 1024)
        yield create_q8_0_weight("ssm_beta", 16, 1024)
        yield create_unit_weight("ssm_norm", 128)
        yield create_q8_0_weight("ssm_out", 1024, 2048, 0.2)
    yield create_q8_0_weight("ffn_gate", 3584, 1024)
    yield create_q8_0_weight("ffn_up", 3584, 1024)
    yield create_q8_0_weight("ffn_down", 1024, 3584, 0.2)


def create_llama_layer(
    width: int, kv_width: int, ffn_width: int, expert_shape: tuple[int, ...], _: int
) -> NamedTensors:
    yield create_unit_weight("attn_norm", width)
    yield create_unit_weight("ffn_norm", width)
    yield create_q4_0_weight("attn_q", width, width)
    yield create_q4_0_weight("attn_k", kv_width, width)
    yield create_q4_0_weight("attn_v", kv_width, width)
    yield create_q4_0_weight("attn_output", width, width, gain=0.2)
    suffix = "_exps" if expert_shape else ""
    yield from (create_q4_0_weight(f"ffn_{part}{suffix}", *expert_shape, ffn_width, width) for part in ("gate", "up"))
    yield create_q4_0_weight(f"ffn_down{suffix}", *expert_shape, width, ffn_width, gain=0.2)
    if expert_shape:
        yield "ffn_gate_inp.weight", rng.standard_normal((*expert_shape, width), "f4") / np.float32(width**0.5)


COMMON_HYPERPARAMETERS = {"block_count": 24, "context_length": 32768, "ssm.conv_kernel": 4, "ssm.state_size": 128}
MAMBA2 = {"embedding_length": 768, "ssm.inner_size": 1536, "ssm.time_step_rank": 24, "ssm.group_count": 1}
QWEN35 = {"embedding_length": 1024, "ssm.inner_size": 2048, "ssm.time_step_rank": 16, "ssm.group_count": 16}
QWEN35 |= {"feed_forward_length": 3584, "attention.head_count": 8, "attention.head_count_kv": 2}
QWEN35 |= {"attention.key_length": 256, "attention.value_length": 256, "rope.dimension_count": 64}
LLAMA = {"block_count": 32, "embedding_length": 4096, "feed_forward_length": 14336}
LLAMA |= {"attention.head_count": 32, "attention.head_count_kv": 8}
MOE = {"embedding_length": 1024, "feed_forward_length": 512, "expert_count": 32, "expert_used_count": 8}
MOE |= {"attention.head_count": 16, "attention.head_count_kv": 8}
MODELS = {
    "mamba2-130m-Q8_0": ("mamba2", MAMBA2, 50288, create_mamba2_layer),
    "qwen35-0.8b-Q8_0": ("qwen35", QWEN35, 248320, create_qwen35_layer),
    "llama-8b-Q4_0": ("llama", LLAMA, 128256, partial(create_llama_layer, 4096, 1024, 14336, ())),
    "moe-1b-Q4_0": ("llama", MOE, 49152, partial(create_llama_layer, 1024, 512, 512, (32,))),
}


def write_model(path: Path, model_name: str, tokenizer_metadata: dict) -> None:
    architecture, hyperparameters, n_vocab, create_layer = MODELS[model_name]
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (COMMON_HYPERPARAMETERS | hyperparameters).items():
        writer.add_uint32(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    tokens = tokenizer_metadata["tokenizer.ggml.tokens"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(tokenizer_metadata["tokenizer.ggml.pre"])
    writer.add_token_list(tokens + [f"<spare{i}>" for i in range(n_vocab - len(tokens))])
    writer.add_token_merges(tokenizer_metadata["tokenizer.ggml.merges"])

    width = hyperparameters["embedding_length"]
    quantized_type = gguf.GGMLQuantizationType[model_name[-4:]]
    n_layers = (COMMON_HYPERPARAMETERS | hyperparameters)["block_count"]
    create_embeddings = create_q8_0_weight if quantized_type.name == "Q8_0" else create_q4_0_weight
    tensors = [create_embeddings("token_embd", n_vocab, width, gain=2), create_unit_weight("output_norm", width)]
    tensors += [(f"blk.{i}.{name}", values) for i in range(n_layers) for name, values in create_layer(i)]
    for name, values in tensors:
        writer.add_tensor(name, values, raw_dtype=quantized_type if values.dtype == "u1" else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", type=Path, help="a GGUF file with byte-level BPE of at most 50,288 tokens")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS)
    options = parser.parse_args()
    for name in options.only:
        write_model(options.output_directory / f"random-{name}.gguf", name, read_gguf(options.tokenizer).metadata)
