"""Builds the Whisper models and configuration files for GenAI's `WhisperPipeline`."""

from typing import Any

import openvino as ov

from op_table.emit import gather
from op_table.ggml import symbol
from op_table.value import Value, arange, constant, use_symbol_resolver
from ov_frontend.audio.decoding import SAMPLE_RATE
from ov_frontend.audio.mel import FFT_LENGTH, HOP_LENGTH
from ov_frontend.audio.search import MAX_INITIAL_TIMESTAMP_FRAME
from ov_frontend.audio.vocabulary import WhisperVocabulary
from ov_frontend.models.architectures.whisper import (
    CAUSAL_MASK,
    ENCODER_HIDDEN_STATES,
    INPUT_FEATURES,
    INPUT_IDS,
    POSITION_IDS,
    Whisper,
)
from ov_frontend.models.encoder import HIDDEN_STATES
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.translate.converter import get_input_leaves, get_named_inputs
from ov_frontend.translate.masks import to_additive_mask
from ov_frontend.translate.ports import Ports


def build_speech_encoder(whisper: Whisper, compiler: Compiler) -> ov.Model:
    encoder = compiler.scale_activations(whisper.encoder)
    ports = Ports()
    (mel,) = get_input_leaves(encoder)
    (encoder_output,) = encoder.outputs
    # The batch size is dynamic because GenAI releases this input by setting an empty batch.
    windows = ports.add_input(INPUT_FEATURES, "f32", [symbol("n_windows"), *mel.shape[2:]])
    get_value = compiler.create_converter().emit_nodes(encoder, ports, {mel: _gather_first_item(windows)})
    return ports.build_model({HIDDEN_STATES: get_value(encoder_output).reshape(*encoder_output.shape[1:])})


def build_speech_decoder(whisper: Whisper, compiler: Compiler) -> ov.Model:
    """Return the decoder, whose cross-attention cache is state and so is computed once per audio window.

    All sequences attend to the first batch item of the encoder output.
    """
    cross_kv = compiler.scale_activations(whisper.cross_kv)
    decoder = compiler.scale_activations(whisper.decoder)
    ports = Ports()
    leaves = get_named_inputs(decoder)
    n_seqs = symbol("n_seqs")
    n_tokens = leaves[POSITION_IDS].size
    (encoder_output,) = get_input_leaves(cross_kv)
    with use_symbol_resolver(ports.resolve_symbol):
        inputs = {INPUT_IDS: ports.add_input(INPUT_IDS, "i64", [n_seqs, n_tokens]).astype("i32")}
        encoder_states = _gather_first_item(
            ports.add_input(ENCODER_HIDDEN_STATES, "f32", [symbol("n_windows"), *encoder_output.shape[2:]])
        )
        inputs[POSITION_IDS] = positions = ports.add_input("cache_position", "i64", [n_tokens]).astype("i32")
        ports.symbol_values["n_kv"] = positions[n_tokens - 1] + 1
        inputs[CAUSAL_MASK] = to_additive_mask(arange(leaves[CAUSAL_MASK].ne[0]) <= positions[:, None])
        get_cross_value = compiler.create_converter().emit_nodes(cross_kv, ports, {encoder_output: encoder_states})
        for cache in cross_kv.outputs:
            inputs[cache.name] = ports.add_write_once_state(cache.name, get_cross_value(cache).reshape(*cache.shape))
        get_value = compiler.create_converter().emit_builder_graph(decoder, ports, inputs)
        logits = decoder.outputs[0]
        return ports.build_model({logits.name: get_value(logits).reshape(*logits.shape[1:])})


def _gather_first_item(batch: Value) -> Value:
    """Return `batch[:1]` as a gather, which has a static shape, unlike a slice."""
    return gather(batch, constant([0]), 0)


def list_token_pieces(vocabulary: WhisperVocabulary, n_vocab: int) -> list[bytes]:
    """Return the bytes of every token. A control token has its name, and a timestamp token is empty."""
    names = {
        vocabulary.end_id: "endoftext",
        vocabulary.start_id: "startoftranscript",
        vocabulary.translate_id: "translate",
        vocabulary.transcribe_id: "transcribe",
    }
    names |= {
        vocabulary.previous_text_id - 1: "startoflm",
        vocabulary.previous_text_id: "startofprev",
        vocabulary.no_speech_id: "nospeech",
    }
    names |= {vocabulary.no_timestamps_id: "notimestamps"} | {
        token: code for code, token in vocabulary.language_ids.items()
    }
    return [
        f"<|{names[token]}|>".encode() if token in names else vocabulary.decode_bytes([token])
        for token in range(n_vocab)
    ]


def build_speech_configs(whisper: Whisper, vocabulary: WhisperVocabulary) -> dict[str, dict[str, Any]]:
    n_samples = 2 * whisper.n_frames * HOP_LENGTH
    generation: dict[str, Any] = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), vocabulary.end_id)
    generation |= {
        "decoder_start_token_id": vocabulary.start_id,
        "no_timestamps_token_id": vocabulary.no_timestamps_id,
        "prev_sot_token_id": vocabulary.previous_text_id,
        "is_multilingual": vocabulary.is_multilingual,
        "max_length": whisper.n_context,
        "max_initial_timestamp_index": MAX_INITIAL_TIMESTAMP_FRAME,
        "begin_suppress_tokens": [*vocabulary.encode_text(" "), vocabulary.end_id],
        "suppress_tokens": [
            *vocabulary.annotation_ids,
            vocabulary.start_id,
            *range(vocabulary.translate_id, vocabulary.no_timestamps_id),
        ],
    }
    if vocabulary.is_multilingual:
        generation["lang_to_id"] = {f"<|{code}|>": token for code, token in vocabulary.language_ids.items()}
        generation["task_to_id"] = {"translate": vocabulary.translate_id, "transcribe": vocabulary.transcribe_id}
    features = {"feature_size": whisper.n_mels, "sampling_rate": SAMPLE_RATE, "hop_length": HOP_LENGTH}
    features |= {"n_fft": FFT_LENGTH, "n_samples": n_samples, "chunk_length": n_samples // SAMPLE_RATE}
    return {
        "config": {"model_type": "whisper", "max_source_positions": whisper.n_frames},
        "generation_config": generation,
        "preprocessor_config": features | {"nb_max_frames": 2 * whisper.n_frames},
    }
