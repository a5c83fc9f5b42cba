"""Importing Whisper checkpoints, and reading whisper.cpp's files."""

import json
import struct
import subprocess

import gguf
import numpy as np
import pytest

from op_table.errors import FormatError, InputError, UnsupportedError
from ov_frontend.formats.sources import resolve
from ov_frontend.formats.whisper_bin import is_whisper_bin, read_whisper_bin
from tests.formats.checkpoints import edit_json, write_json, write_safetensors
from tests.formats.whisper_checkpoints import N_EMBD, write_whisper_checkpoint

FIRST_TENSOR = b"encoder.positional_embedding"
VOCABULARY_OFFSET = 56 + 80 * 201 * 4


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ein Modell é")
    return directory, write_whisper_checkpoint(directory)


@pytest.fixture(scope="module")
def valid_content(checkpoint, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OV_FRONTEND_CACHE", str(tmp_path_factory.mktemp("cache")))
        return resolve(f"{checkpoint[0]}:Q8_0").read_bytes()


def dequantize_tensor(tensor):
    return gguf.dequantize(tensor.data, gguf.GGMLQuantizationType(tensor.type.id))


@pytest.mark.parametrize(
    ("quant", "type_", "tolerance"), [("", "f16", 0), (":q8_0", "q8_0", 1e-3), (":Q4_0", "q4_0", 0.032)]
)
def test_import_preserves_weights(checkpoint, quant, type_, tolerance):
    directory, weights = checkpoint
    path = resolve(f"{directory}{quant}")
    file = read_whisper_bin(path)
    assert is_whisper_bin(path) and len(file.tensors) == len(weights)
    for name, source, expected in [
        ("encoder.blocks.1.mlp.2.weight", "encoder.layers.1.fc2.weight", type_),
        ("decoder.blocks.0.cross_attn.key.weight", "decoder.layers.0.encoder_attn.k_proj.weight", type_),
        ("decoder.token_embedding.weight", "decoder.embed_tokens.weight", type_),
        ("decoder.positional_embedding", "decoder.embed_positions.weight", "f32"),
        ("encoder.conv1.weight", "encoder.conv1.weight", "f16"),
        ("encoder.ln_post.bias", "encoder.layer_norm.bias", "f32"),
    ]:
        tensor, weight = file.tensors[name], weights[f"model.{source}"]
        assert (tensor.type.name, tensor.ne) == (expected, (*weight.shape[::-1], 1, 1, 1)[:4])
        np.testing.assert_allclose(dequantize_tensor(tensor).ravel(), weight.ravel(), atol=tolerance)
    assert file.tensors["encoder.conv2.bias"].ne == (1, N_EMBD, 1, 1)
    assert [file.metadata["whisper.tokens"][id_] for id_ in (0, 259, 300)] == [b"!", b"hello", b" w300"]


@pytest.mark.parametrize(("n_vocab", "n_mels", "n_tokens"), [(51864, 80, 50256), (51866, 128, 50257)])
def test_english_and_large_v3_layouts(tmp_path, n_vocab, n_mels, n_tokens):
    write_whisper_checkpoint(tmp_path / "c", vocab_size=n_vocab, num_mel_bins=n_mels)
    file = read_whisper_bin(resolve(tmp_path / "c"))
    sizes = [
        file.get_metadata(f"whisper.{name}", int) for name in ("n_vocab", "n_mels", "n_audio_layer", "n_text_layer")
    ]
    assert sizes == [n_vocab, n_mels, 2, 1]
    assert len(file.metadata["whisper.tokens"]) == n_tokens
    assert file.metadata["whisper.mel_filters"].shape == (n_mels, 201)


def test_tokenizer_json_vocabulary_and_tied_output_matrix(tmp_path):
    directory = tmp_path / "c"
    weights = write_whisper_checkpoint(directory)
    expected = resolve(directory).read_bytes()
    write_json(directory / "tokenizer.json", {"model": {"vocab": json.loads((directory / "vocab.json").read_bytes())}})
    (directory / "vocab.json").unlink()
    embedding = weights["model.decoder.embed_tokens.weight"]
    write_safetensors(directory / "model.safetensors", weights | {"proj_out.weight": embedding})
    assert resolve(directory).read_bytes() == expected
    write_safetensors(directory / "model.safetensors", weights | {"proj_out.weight": -embedding}, "F16")
    with pytest.raises(UnsupportedError, match="not tied"):
        resolve(directory)


@pytest.mark.parametrize("change", [{"vocab_size": 51900}, {"scale_embedding": True}, {"encoder_ffn_dim": 64}])
def test_unsupported_config_is_rejected_before_reading_weights(checkpoint, tmp_path, change):
    (tmp_path / "config.json").write_bytes((checkpoint[0] / "config.json").read_bytes())
    (tmp_path / "model.safetensors").touch()
    edit_json(tmp_path / "config.json", **change)
    with pytest.raises(UnsupportedError, match=next(iter(change))):
        resolve(tmp_path)


def test_missing_token_id_raises_format_error(tmp_path):
    write_whisper_checkpoint(tmp_path / "c")
    edit_json(tmp_path / "c/vocab.json", hello=None)
    with pytest.raises(FormatError, match="no token has the id 259"):
        resolve(tmp_path / "c")


def replace_int(content, offset, value):
    return content[:offset] + struct.pack("<i", value) + content[offset + 4 :]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: b"", "is empty"),
        (lambda content: content[:30], "truncated"),
        (lambda content: content[:5000], "truncated"),
        (lambda content: content[: VOCABULARY_OFFSET + 5000], "truncated"),
        (lambda content: content[:-1], "truncated"),
        (lambda content: content[: content.index(b"decoder.ln.bias") - 16], "truncated: it lacks decoder.ln.bias"),
        (lambda content: content[: content.index(FIRST_TENSOR) - 20], "no weights.*for-tests"),
        (lambda content: content[:-5000] + bytes(5000), "corrupt: invalid tensor header"),
        (lambda content: replace_int(content, 8, 1499), "corrupt.*no tensor 'encoder.positional_embedding'"),
        (lambda content: replace_int(content, 16, 5), "n_audio_head cannot be 5"),
        (lambda content: replace_int(content, 20, 65), "n_audio_layer cannot be"),
        (lambda content: replace_int(content, 4, 2**30), "n_vocab cannot be"),
        (lambda content: replace_int(content, 56, -1), "filters are not finite"),
        (lambda content: replace_int(content, VOCABULARY_OFFSET, -1), "lists -1 tokens"),
        (lambda content: b"lmgg\x0a\0\0\0silero-16k" + bytes(100), "voice activity detector"),
        (
            lambda content: b"lmgg" + struct.pack("<7i", 50257, 1024, 768, 12, 12, 1, 50257) + b"\1\0\0\0!" * 9,
            "text model",
        ),
        (lambda content: b"tjgg" + content[4:], "text model"),
        (lambda content: b"GGUF" + content[4:], "text model"),
        (lambda content: b"<!DOCTYPE html>", "HTML page"),
        (lambda content: b"RIFF\0\0\0\0WAVE", "audio or video file"),
    ],
)
def test_invalid_file_error_names_cause(valid_content, tmp_path, corrupt, message):
    (tmp_path / "m.bin").write_bytes(corrupt(valid_content))
    with pytest.raises(FormatError, match=message):
        read_whisper_bin(tmp_path / "m.bin")


def test_unknown_type_or_old_quantization_version_is_rejected(valid_content, tmp_path):
    for offset, value, message in [
        (valid_content.index(FIRST_TENSOR) - 12, 99, "type 99"),
        (44, 1007, "quantization version 1"),
    ]:
        (tmp_path / f"{offset}.bin").write_bytes(replace_int(valid_content, offset, value))
        with pytest.raises(UnsupportedError, match=message):
            read_whisper_bin(tmp_path / f"{offset}.bin")


def test_directory_of_whisper_files(tmp_path):
    (tmp_path / "ggml-base.bin").touch()
    assert resolve(tmp_path).name == "ggml-base.bin"
    (tmp_path / "ggml-base.en.bin").touch()
    assert resolve(f"{tmp_path}:base.en").name == "ggml-base.en.bin"
    with pytest.raises(InputError, match=r"add :NAME; choose from base, base\.en$"):
        resolve(tmp_path)


def test_mel_filters_match_whisper_cpp(peers, checkpoint):
    actual = read_whisper_bin(resolve(checkpoint[0]))
    expected = read_whisper_bin(peers / "models/ggml-tiny.bin")
    np.testing.assert_allclose(*(file.metadata["whisper.mel_filters"] for file in (actual, expected)), atol=1e-8)


def test_file_quantized_by_whisper_cpp(peers, checkpoint, tmp_path):
    command = [peers / "whisper/bin/whisper-quantize", resolve(checkpoint[0]), tmp_path / "q.bin", "q5_0"]
    subprocess.run(command, check=True, capture_output=True)
    tensor = read_whisper_bin(tmp_path / "q.bin").tensors["decoder.token_embedding.weight"]
    assert tensor.type.name == "q5_0"
    np.testing.assert_allclose(
        dequantize_tensor(tensor), checkpoint[1]["model.decoder.embed_tokens.weight"].ravel(), atol=0.016
    )
