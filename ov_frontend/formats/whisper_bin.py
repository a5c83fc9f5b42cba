"""Reads whisper.cpp's `.bin` format into a `GGUFFile`.

The file contains the hyperparameters, the mel filters, the vocabulary, and then unaligned tensors until its end.
"""

import math
import mmap
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from op_table.errors import FormatError, UnsupportedError
from ov_frontend.formats.gguf_file import GGUFFile, StoredTensor, parse_tensor_type
from ov_frontend.formats.magic import check_magic, read_leading_bytes
from ov_frontend.formats.reading import map_file

MAGIC = b"lmgg"
HPARAM_NAMES = (
    *("n_vocab", "n_audio_ctx", "n_audio_state", "n_audio_head", "n_audio_layer"),
    *("n_text_ctx", "n_text_state", "n_text_head", "n_text_layer", "n_mels"),
)
N_FREQUENCIES = 201
# The field after the hyperparameters is the file type plus QUANT_VERSION_FACTOR times ggml's quantization version.
QUANT_VERSION = 2
QUANT_VERSION_FACTOR = 1000
# The largest Whisper has 32 encoder and 32 decoder layers. A small file with hundreds would take minutes to compile.
_MAX_LAYERS = 64
_MAX_VOCAB_SIZE = 1 << 20


def is_whisper_bin(path: Path) -> bool:
    """Return whether `path` starts with `MAGIC`. Other legacy ggml files do too; `read_whisper_bin` rejects them."""
    return read_leading_bytes(path).startswith(MAGIC)


def check_whisper_bin(path: Path) -> None:
    check_magic(path, MAGIC, "a Whisper model in whisper.cpp's format")


def read_whisper_bin(path: Path) -> GGUFFile:
    check_whisper_bin(path)
    return _WhisperParser(path, map_file(path)).read_file()


def check_hparams(location: object, hparams: Mapping[str, int]) -> None:
    """Raise `FormatError` if a hyperparameter is out of range, or a head count does not divide its state size."""
    for name, value in hparams.items():
        is_indivisible = name.endswith("_head") and value > 0 and hparams[name.replace("head", "state")] % value
        limit = _MAX_LAYERS if name.endswith("_layer") else _MAX_VOCAB_SIZE if name == "n_vocab" else math.inf
        if not 0 < value <= limit or is_indivisible:
            raise FormatError(f"{location} is corrupt: {name} cannot be {value}")


def compute_tensor_shapes(hparams: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
    """Return the shape, outermost first, of every tensor of a model with `hparams`."""
    audio_width = hparams["n_audio_state"]
    text_width = hparams["n_text_state"]
    shapes: dict[str, tuple[int, ...]] = {
        "encoder.positional_embedding": (hparams["n_audio_ctx"], audio_width),
        "encoder.conv1.weight": (audio_width, hparams["n_mels"], 3),
        "encoder.conv1.bias": (audio_width, 1),
        "encoder.conv2.weight": (audio_width, audio_width, 3),
        "encoder.conv2.bias": (audio_width, 1),
        "decoder.positional_embedding": (hparams["n_text_ctx"], text_width),
        "decoder.token_embedding.weight": (hparams["n_vocab"], text_width),
    }
    modules: dict[str, tuple[int, ...]] = {"encoder.ln_post": (audio_width,), "decoder.ln": (text_width,)}
    for stack, width, n_layers, attentions in (
        ("encoder", audio_width, hparams["n_audio_layer"], ["attn"]),
        ("decoder", text_width, hparams["n_text_layer"], ["attn", "cross_attn"]),
    ):
        block = {"mlp_ln": (width,), "mlp.0": (4 * width, width), "mlp.2": (width, 4 * width)}
        for attention in attentions:
            block[f"{attention}_ln"] = (width,)
            block |= {f"{attention}.{projection}": (width, width) for projection in ("query", "key", "value", "out")}
        modules |= {f"{stack}.blocks.{i}.{name}": shape for i in range(n_layers) for name, shape in block.items()}
    for name, shape in modules.items():
        shapes[f"{name}.weight"] = shape
        if not name.endswith(".key"):
            shapes[f"{name}.bias"] = shape[:1]
    return shapes


class _WhisperParser:
    """A cursor over a whisper.cpp file."""

    def __init__(self, path: Path, memory: mmap.mmap) -> None:
        self.path = path
        self.memory = memory
        self.offset = len(MAGIC)

    def read_file(self) -> GGUFFile:
        if self.memory[8:14] == b"silero":
            raise FormatError(f"{self.path} is whisper.cpp's voice activity detector, not a transcription model")
        hparams = dict(zip(HPARAM_NAMES, self.read_ints(len(HPARAM_NAMES)), strict=True))
        file_type, *filters_shape = self.read_ints(3)
        if filters_shape != [hparams["n_mels"], N_FREQUENCIES]:
            raise FormatError(
                f"{self.path} is not a Whisper model: it is corrupt, or another model (such as a text model) "
                "in the legacy ggml format"
            )
        check_hparams(self.path, hparams)
        filters = self.read_bytes(4 * math.prod(filters_shape)).view("<f4").reshape(filters_shape).copy()
        if not np.isfinite(filters).all():
            raise self.create_error("its mel filters are not finite")
        metadata: dict[str, Any] = {f"whisper.{name}": value for name, value in hparams.items()}
        metadata |= {"general.architecture": "whisper", "whisper.mel_filters": filters}
        metadata["whisper.tokens"] = self.read_tokens(hparams["n_vocab"])
        tensors = self.read_tensors(compute_tensor_shapes(hparams))
        quant_version = file_type // QUANT_VERSION_FACTOR
        if quant_version != QUANT_VERSION and any(tensor.type.is_quantized for tensor in tensors.values()):
            raise UnsupportedError(
                f"{self.path} has quantization version {quant_version}, and ggml supports only {QUANT_VERSION}; "
                "download a current file"
            )
        return GGUFFile(self.path, metadata, tensors)

    def read_tokens(self, n_vocab: int) -> list[bytes]:
        (count,) = self.read_ints(1)
        if not 0 < count <= n_vocab:
            raise self.create_error(f"it lists {count} tokens for n_vocab={n_vocab}")
        # Every load reads about 50,000 tokens, so this loop uses only local variables.
        memory = self.memory
        offset = self.offset
        unpack_length = struct.Struct("<I").unpack_from
        tokens = []
        try:
            for _ in range(count):
                start = offset + 4
                offset = start + unpack_length(memory, offset)[0]
                tokens.append(memory[start:offset])
        except struct.error:
            raise FormatError(f"{self.path} is truncated or corrupt: it ends inside its vocabulary") from None
        self.read_bytes(offset - self.offset)
        return tokens

    def read_tensors(self, shapes: dict[str, tuple[int, ...]]) -> dict[str, StoredTensor]:
        tensors: dict[str, StoredTensor] = {}
        while self.offset < len(self.memory):
            tensor = self.read_tensor(shapes)
            tensors[tensor.name] = tensor
        if not tensors:
            raise FormatError(f"{self.path} has no weights: it is truncated, or one of whisper.cpp's for-tests files")
        if missing := [name for name in shapes if name not in tensors]:
            raise FormatError(f"{self.path} is truncated: it lacks {missing[0]}; download it again")
        return tensors

    def read_tensor(self, shapes: dict[str, tuple[int, ...]]) -> StoredTensor:
        rank, name_length, type_id = self.read_ints(3)
        if not (1 <= rank <= 4 and 0 < name_length < 256):
            raise self.create_error(f"invalid tensor header at offset {self.offset - 12:,}")
        ne = self.read_ints(rank) + (1,) * (4 - rank)
        name = self.read_bytes(name_length).tobytes().decode(errors="replace")
        if name not in shapes or ne != (*reversed(shapes[name]), 1, 1, 1)[:4]:
            raise self.create_error(f"its hyperparameters imply no tensor {name!r} with ne={list(ne[:rank])}")
        type_ = parse_tensor_type(self.path, name, type_id, ne[0])
        return StoredTensor(name, type_, ne, self.read_bytes(type_.count_bytes(math.prod(ne))))

    def read_ints(self, count: int) -> tuple[int, ...]:
        return tuple(self.read_bytes(4 * count).view("<i4").tolist())

    def read_bytes(self, size: int) -> NDArray[np.uint8]:
        start = self.offset
        self.offset += size
        if self.offset > len(self.memory):
            raise FormatError(f"{self.path} is truncated after {len(self.memory):,} bytes; download it again")
        return np.frombuffer(self.memory, np.uint8, size, start)

    def create_error(self, reason: str) -> FormatError:
        return FormatError(f"{self.path} is corrupt: {reason}")
