"""Writes a Whisper checkpoint in whisper.cpp's `.bin` format."""

import re
import struct
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from op_table.errors import FormatError, UnsupportedError
from op_table.ggml.types import F16, F32, Type, get_type
from ov_frontend.formats import whisper_bin
from ov_frontend.formats.byte_alphabet import decode_token_bytes
from ov_frontend.formats.checkpoint.conversion import convert_tensors, select_tensors
from ov_frontend.formats.checkpoint.files import ModelFiles
from ov_frontend.formats.checkpoint.json_config import JsonConfig
from ov_frontend.formats.checkpoint.plan import Plan, TensorMapping
from ov_frontend.formats.checkpoint.safetensors import read_weights
from ov_frontend.formats.reading import translate_parse_errors

_FILE_TYPES = {"F16": 1, "Q8_0": 7, "Q4_0": 2}  # values of ggml_ftype

_CONFIG_KEYS = {
    "n_vocab": "vocab_size",
    "n_audio_ctx": "max_source_positions",
    "n_audio_state": "d_model",
    "n_audio_head": "encoder_attention_heads",
    "n_audio_layer": "encoder_layers",
    "n_text_ctx": "max_target_positions",
    "n_text_state": "d_model",
    "n_text_head": "decoder_attention_heads",
    "n_text_layer": "decoder_layers",
    "n_mels": "num_mel_bins",
}
# By n_vocab. The file stores only the text tokens; the special tokens follow them, at ids that n_vocab implies.
_TEXT_TOKEN_COUNTS = {51864: 50256, 51865: 50257, 51866: 50257}
_CHECKPOINT_NAMES = {
    "blocks": "layers",
    "attn": "self_attn",
    "attn_ln": "self_attn_layer_norm",
    "cross_attn": "encoder_attn",
    "cross_attn_ln": "encoder_attn_layer_norm",
    "query": "q_proj",
    "key": "k_proj",
    "value": "v_proj",
    "out": "out_proj",
    "mlp.0": "fc1",
    "mlp.2": "fc2",
    "mlp_ln": "final_layer_norm",
    "ln": "layer_norm",
    "ln_post": "layer_norm",
    "positional_embedding": "embed_positions.weight",
    "token_embedding": "embed_tokens",
}


def write_whisper(path: Path, name: str, files: ModelFiles, quant: str) -> None:
    hparams = _read_hparams(files.read_config("config.json"), get_type(quant))
    tokens = _read_tokens(files, _TEXT_TOKEN_COUNTS[hparams["n_vocab"]])
    shapes = whisper_bin.compute_tensor_shapes(hparams)
    weights = read_weights(files)
    # The format uses the token embedding as the output matrix, so proj_out must equal it.
    embedding = _map_tensor("decoder.token_embedding.weight", (hparams["n_vocab"], hparams["n_text_state"]))
    output = TensorMapping("output", "proj_out.weight", embedding.shape, tied_to=embedding.source)
    plan = Plan("whisper", {}, [*map(_map_tensor, shapes, shapes.values(), strict=False), output], {}, re.compile("^$"))
    types = {tensor: _select_type(tensor, get_type(quant)) for tensor in select_tensors(name, plan, weights)}
    if output in types:
        raise UnsupportedError(f"{files.origin}: proj_out is not tied to the token embedding, as whisper.cpp requires")
    file_type = _FILE_TYPES[quant] + whisper_bin.QUANT_VERSION * whisper_bin.QUANT_VERSION_FACTOR
    filters = compute_mel_filters(hparams["n_mels"])
    with path.open("wb") as file:
        file.write(
            whisper_bin.MAGIC
            + _pack_ints(*map(hparams.__getitem__, whisper_bin.HPARAM_NAMES), file_type, *filters.shape)
        )
        file.write(filters.tobytes() + _pack_ints(len(tokens)))
        file.writelines(_pack_ints(len(token)) + token for token in tokens)
        for tensor, chunks in convert_tensors(name, types, weights):
            ne = shapes[tensor.name][::-1]
            file.write(_pack_ints(len(ne), len(tensor.name), types[tensor].id, *ne) + tensor.name.encode())
            file.writelines(chunks)


def compute_mel_filters(n_mels: int) -> NDArray[np.float32]:
    """Return equal-area triangular filters up to 8 kHz on Slaney's mel scale (linear to 1 kHz, then logarithmic)."""
    mels_at_1khz = 15
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, mels_at_1khz + np.log(8) / log_step, n_mels + 2)
    edge_frequencies = 1000 * np.where(
        mels < mels_at_1khz, mels / mels_at_1khz, np.exp((mels - mels_at_1khz) * log_step)
    )
    bin_frequencies = np.linspace(0, 8000, whisper_bin.N_FREQUENCIES)
    triangles = np.lib.stride_tricks.sliding_window_view(edge_frequencies, 3)
    filters = [np.interp(bin_frequencies, triangle, [0, 2 / (triangle[2] - triangle[0]), 0]) for triangle in triangles]
    return np.array(filters, np.float32)


def _read_hparams(config: JsonConfig, type_: Type) -> dict[str, int]:
    hparams = {name: config.get_positive(key, int) for name, key in _CONFIG_KEYS.items()}
    width = hparams["n_text_state"]
    config.require_values({"encoder_ffn_dim": 4 * width, "decoder_ffn_dim": 4 * width, "activation_function": "gelu"})
    config.require_values({"scale_embedding": False, "quantization_config": None, "auto_map": None})
    if hparams["n_vocab"] not in _TEXT_TOKEN_COUNTS:
        config.reject_key("vocab_size")
    if width % type_.block_size:
        config.reject_key("d_model")
    whisper_bin.check_hparams(config.location, hparams)
    return hparams


def _read_tokens(files: ModelFiles, count: int) -> list[bytes]:
    if "vocab.json" in files.names:
        vocabulary = files.read_config("vocab.json")
    elif "tokenizer.json" in files.names:
        vocabulary = files.read_config("tokenizer.json").get_section("model").get_section("vocab")
    else:
        raise FormatError(f"{files.origin} has neither vocab.json nor tokenizer.json")
    with translate_parse_errors(vocabulary.location):
        tokens_by_id = {id_: token for token, id_ in vocabulary.values.items()}
        if missing := [id_ for id_ in range(count) if id_ not in tokens_by_id]:
            raise ValueError(f"no token has the id {missing[0]}")
        return [decode_token_bytes(tokens_by_id[id_]) for id_ in range(count)]


def _map_tensor(name: str, shape: tuple[int, ...]) -> TensorMapping:
    source = re.sub(r"mlp\.\d|\w+", lambda match: _CHECKPOINT_NAMES.get(match[0], match[0]), name)
    return TensorMapping(name, f"model.{source}", shape[:1] if name.endswith(".bias") else shape)


def _select_type(tensor: TensorMapping, requested_type: Type) -> Type:
    """Return the only type that whisper.cpp accepts for `tensor` in a file of `requested_type`."""
    if len(tensor.shape) == 1 or "positional" in tensor.name:
        return F32
    return F16 if "conv" in tensor.name else requested_type


def _pack_ints(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}i", *values)
