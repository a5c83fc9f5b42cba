"""Tiny models under the names that the docs and notebooks use. An existing path takes precedence over a Hub name."""

import numpy as np

import ov_frontend as ovf
from ov_frontend import ggml
from tests.audio.recordings import write_media, write_wav
from tests.embeddings.tiny_models import write_bert, write_t5
from tests.speech import tiny_models as speech
from tests.support.adapters import create_lora_factors, write_adapter
from tests.support.tiny_models import create_tiny_model_tensors, write_tiny_model

LANGUAGE_MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDING_MODEL_ID = "sentence-transformers/all-MiniLM-L6-v2"
SPEECH_MODEL_ID = "openai/whisper-base"


def write_placeholders(directory):
    def prepare_path(name):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        return directory / name

    write_tiny_model(prepare_path(f"{LANGUAGE_MODEL_ID}/tiny.gguf"), type_name="q8_0")
    write_bert(prepare_path(f"{EMBEDDING_MODEL_ID}/tiny.gguf"))
    write_bert(prepare_path("cross-encoder/ms-marco-MiniLM-L6-v2/tiny.gguf"), n_labels=1)
    write_t5(prepare_path("google/flan-t5-small/tiny.gguf"))
    write_tiny_model(
        prepare_path("arcee.gguf"), "arcee", tensors={f"blk.{layer}.ffn_gate.weight": None for layer in range(2)}
    )
    for name in (f"{SPEECH_MODEL_ID}/ggml-tiny.bin", "ggml-small-q5_1.bin"):
        speech.write_tiny_whisper(prepare_path(name))
    for seed, name in enumerate(("style.gguf", "facts.gguf")):
        write_adapter(
            prepare_path(name),
            create_lora_factors(
                {"blk.0.attn_q.weight": create_tiny_model_tensors()["blk.0.attn_q.weight"][0]}, 2, seed
            ),
        )
    write_media(prepare_path("talk.mp3"), "mp3")
    write_media(prepare_path("film.mp4"), "aac", has_video=True)
    write_wav(prepare_path("talk.wav"), speech.create_noise(1))
    prepare_path("texts.txt").write_text("A cat sleeps.\nRates rose.\n")
    ovf.Graph.of(ggml.silu(ggml.from_numpy(np.ones(4), role="input"))).save(prepare_path("FILE.ggraph"))
    return directory
