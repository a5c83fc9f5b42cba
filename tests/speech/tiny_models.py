"""A tiny Whisper with random weights, and a fake network with scripted probabilities."""

import struct
from pathlib import Path

import gguf
import numpy as np

from ov_frontend.audio.transcription import Transcriber, TranscriptionOptions
from ov_frontend.audio.vocabulary import WhisperVocabulary
from ov_frontend.formats.gguf_file import GGUFFile
from ov_frontend.formats.whisper_bin import HPARAM_NAMES, MAGIC, compute_tensor_shapes

PIECES = [bytes([byte]) for byte in range(256)] + [b" a", b"ab", b" ab"]
N_VOCAB = len(PIECES) + 2 + 99 + 6 + 1501
N_FRAMES = 100
N_CONTEXT = 40
N_MELS = 8
FILTERS = np.random.default_rng(0).random((N_MELS, 201), "f4") / 100


def create_vocabulary(n_vocab=N_VOCAB, pieces=PIECES):
    return WhisperVocabulary(GGUFFile(Path("tiny.bin"), {"whisper.n_vocab": n_vocab, "whisper.tokens": pieces}, {}))


VOCABULARY = create_vocabulary()


def write_tiny_whisper(path, matrix_type="F16", nan_tensor=None, convolution_type="F32", **size_overrides):
    """Write a tiny Whisper in whisper.cpp's format. `nan_tensor` names a tensor to fill with NaN."""
    sizes = (
        dict(zip(HPARAM_NAMES, (N_VOCAB, N_FRAMES, 64, 2, 1, N_CONTEXT, 64, 2, 2, N_MELS), strict=True))
        | size_overrides
    )
    filters = np.resize(FILTERS, (sizes["n_mels"], 201))
    parts = [MAGIC, struct.pack("13i", *sizes.values(), 2001, *filters.shape), filters.tobytes()]
    parts += [struct.pack("i", len(PIECES)), *(struct.pack("i", len(piece)) + piece for piece in PIECES)]
    rng = np.random.default_rng(0)
    for name, shape in compute_tensor_shapes(sizes).items():
        values = rng.standard_normal(shape, "f4") / 6 + (len(shape) == 1 and name.endswith("weight"))
        if "token_embedding" in name and not size_overrides:
            # Make letters, and timestamps inside the window, the most probable tokens.
            values[[*b"abcdefgh", 256, 258, *range(get_timestamp_token(0), get_timestamp_token(0) + N_FRAMES, 10)]] *= 5
        values *= np.nan if name == nan_tensor else 1
        weight_type = {2: matrix_type, 3: convolution_type}.get(len(shape), "F32")
        type_ = gguf.GGMLQuantizationType[weight_type if name.endswith("weight") else "F32"]
        parts += [struct.pack(f"{3 + len(shape)}i", len(shape), len(name), type_, *shape[::-1]), name.encode()]
        parts.append(gguf.quantize(values, type_).tobytes())
    path.write_bytes(b"".join(parts))
    return path


def create_noise(seconds, seed=0):
    return np.random.default_rng(seed).standard_normal(round(seconds * 16000), "f4") / 10


def get_timestamp_token(seconds):
    return VOCABULARY.first_timestamp_id + round(seconds * 50)


def encode_parts(*parts):
    """Return the token ids of `parts`: a str is text, and a number is a timestamp in seconds."""
    return [
        token for part in parts for token in (part.encode() if isinstance(part, str) else [get_timestamp_token(part)])
    ]


def create_logits(probabilities):
    """Return logits for `probabilities`, a dict by token id. All other tokens are improbable."""
    logits = np.full(N_VOCAB, -40, "f4")
    logits[list(probabilities)] = np.log(list(probabilities.values()))
    return logits


class ScriptedNetwork:
    """A fake network. `script(prompt, generated)` returns the probabilities of the next token."""

    n_frames = 1500
    n_context = 448

    def __init__(self, script, no_speech=1e-3, language="en"):
        self.script = script
        self.prompts = []
        self.n_windows = 0
        self.first_step_probabilities = {
            VOCABULARY.no_speech_id: no_speech,
            VOCABULARY.language_ids[language]: 1 - no_speech,
        }

    def encode_audio(self, mel):
        self.n_windows += 1

    def reset_cache(self):
        self.sequences = [[]]

    def compute_cross_attention(self, tokens):
        """Yield cross-attention weights that divide the window evenly among the tokens."""
        n_rows = len(tokens) - 3
        rows = np.arange(self.n_frames) * n_rows // self.n_frames == np.arange(-3, n_rows)[:, None]
        yield rows[None].astype("f4")

    def decode_tokens(self, tokens, parents):
        self.sequences = [[*self.sequences[parent], *row] for row, parent in zip(tokens, parents, strict=True)]
        if tokens[0][-1] == VOCABULARY.start_id:
            return create_logits(self.first_step_probabilities)[None]
        if VOCABULARY.start_id < tokens[0][-1] < VOCABULARY.first_timestamp_id:
            self.prompts.append(self.sequences[0])
        prompt = self.prompts[-1]
        return np.stack([create_logits(self.script(prompt, sequence[len(prompt) :])) for sequence in self.sequences])


def create_fixed_script(tokens):
    return lambda prompt, generated: {[*tokens, VOCABULARY.end_id][min(len(generated), len(tokens))]: 1}


def transcribe_window(network, window, **options):
    defaults = TranscriptionOptions(None, False, "", True, False, 1, [0], 0.6, True, 0)
    transcription = Transcriber(network, VOCABULARY, FILTERS, TranscriptionOptions(**vars(defaults) | options))
    return [segment for segments in transcription.transcribe_windows(window) for segment in segments]
