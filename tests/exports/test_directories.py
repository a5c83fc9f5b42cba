"""Tests of exported directories that do not need GenAI."""

import json

import numpy as np
import openvino as ov
import pytest
from click.testing import CliRunner

import ov_frontend as ovf
from ov_frontend.cli import dispatch_command
from ov_frontend.exports.patterns import serialize_character_map, to_pcre
from ov_frontend.text.tokenizers.character_map import CharacterMap
from ov_frontend.translate.signatures.paged import read_paged_windows
from tests.embeddings.tiny_models import CLS, RANK, write_bert, write_t5
from tests.speech import tiny_models as speech
from tests.support.adapters import create_lora_factors, write_adapter
from tests.support.families import write_family
from tests.support.hybrids import write_hybrid
from tests.support.tiny_models import create_tiny_model_tensors, create_token_ids, write_tiny_model


def create_infer_request(path):
    return ov.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}).create_infer_request()


def compute_logits(directory, ids):
    inputs = {
        "input_ids": [ids],
        "attention_mask": [[1] * len(ids)],
        "position_ids": [range(len(ids))],
        "beam_idx": [0],
    }
    return create_infer_request(directory / "openvino_model.xml").infer(
        {name: np.array(value) for name, value in inputs.items()}
    )["logits"][0]


def test_convert_command_exports_model_with_adapter(tmp_path):
    path = write_tiny_model(tmp_path / "tiny.gguf", metadata={"tokenizer.ggml.add_bos_token": True})
    adapter = write_adapter(
        tmp_path / "lora.gguf",
        create_lora_factors({"blk.0.attn_q.weight": create_tiny_model_tensors()["blk.0.attn_q.weight"][0]}, 4),
    )
    directory = tmp_path / "mon modèle"
    ids = create_token_ids(9)
    flags = ["convert", str(path), "-o", str(directory), "--lora", str(adapter), "--precision", "exact"]
    CliRunner().invoke(dispatch_command, flags, catch_exceptions=False)
    model = ovf.load(path, precision="exact", lora=adapter)
    np.testing.assert_allclose(compute_logits(directory, ids), model.sequence().extend(ids, "all"), atol=1e-3)
    assert {file_path.stem for file_path in directory.glob("*.xml")} == {
        "openvino_model",
        "openvino_tokenizer",
        "openvino_detokenizer",
    }
    assert {
        *json.loads((directory / "generation_config.json").read_text())["eos_token_id"]
    } == model.tokenizer.end_tokens
    assert (directory / "chat_template.jinja").read_text().startswith("{{ bos_token }}")


@pytest.mark.parametrize(("family", "windows"), [("gemma3", [20] * 5 + [0]), ("bloom", None), ("gemma2", None)])
def test_paged_rewrite_preserves_windows_or_fails(tmp_path, family, windows):
    path = write_family(tmp_path / "tiny.gguf", family)
    directory = tmp_path / "out"
    ids = create_token_ids(50)
    ovf.export(path, directory, precision="exact")
    expected = ovf.load(path, precision="exact").sequence().extend(ids, "all")
    np.testing.assert_allclose(compute_logits(directory, ids), expected, atol=1e-3)
    model = ov.Core().read_model(directory / "openvino_model.xml")
    assert ("pipeline_type: LM" in (directory / "graph.pbtxt").read_text()) == (windows is None)
    if windows:
        assert read_paged_windows(model) == windows
    else:
        with pytest.raises(RuntimeError):
            read_paged_windows(model)


def test_every_embedding_row_is_the_pooled_vector(tmp_path):
    path = write_bert(tmp_path / "bert.gguf", settings={"pooling_type": CLS})
    ids = np.array([create_token_ids(5)])
    ovf.export(path, tmp_path / "out", precision="exact")
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    rows = create_infer_request(tmp_path / "out/openvino_model.xml").infer(inputs)["last_hidden_state"][0]
    np.testing.assert_allclose(rows, ovf.load(path, precision="exact").embed(ids, False).repeat(5, 0), atol=1e-5)


@pytest.mark.parametrize("device", ["CPU", "GPU"])
def test_whisper_recomputes_cross_attention_for_each_window(tmp_path, device):
    path = speech.write_tiny_whisper(tmp_path / "whisper.bin")
    ovf.export(path, tmp_path / "out", device, precision="exact")
    encoder, decoder = (
        create_infer_request(tmp_path / f"out/openvino_{part}_model.xml") for part in ("encoder", "decoder")
    )
    runner = ovf.load(path, precision="exact").runner
    shape = (1, speech.N_MELS, 2 * speech.N_FRAMES)
    for mel in np.random.default_rng(0).random((2, *shape), "f4"):
        runner.encode_audio(mel[0])
        runner.reset_cache()
        decoder.reset_state()
        inputs = {"encoder_hidden_states": encoder.infer(mel)[0], "beam_idx": np.array([0])}
        for ids, positions in (([5, 6], [0, 1]), ([7], [2])):
            actual = decoder.infer(inputs | {"input_ids": np.array([ids]), "cache_position": np.array(positions)})
            np.testing.assert_allclose(actual["logits"][:, -1], runner.decode_tokens([ids], [0]), atol=1e-3)


@pytest.mark.parametrize(
    ("write_model", "message"),
    [
        (write_t5, "T5"),
        (lambda path: write_hybrid(path, "mamba"), "recurrent"),
        (lambda path: write_bert(path, settings={"pooling_type": RANK}, n_labels=1), "reranker"),
        (lambda path: write_tiny_model(path, metadata={"tokenizer.ggml.pre": "soprano"}), "soprano"),
    ],
)
def test_unsupported_model_leaves_no_files_and_suggests_bare(tmp_path, write_model, message):
    path = write_model(tmp_path / "tiny.gguf")
    with pytest.raises(ovf.UnsupportedError, match=f"{message}.*--bare"):
        ovf.export(path, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [path]
    ovf.export(path, tmp_path / "out", bare=True)
    assert {file_path.suffix for file_path in (tmp_path / "out").iterdir()} == {".xml", ".bin"}


def test_set_operators_become_lookaheads():
    assert (
        to_pcre(r"[\p{L}--[a-z]]+\u00e9[[a-f]&&[d-z]]")
        == r"(?:(?!(?:[a-z]))[\p{L}])+\x{00e9}(?:(?=(?:[d-z]))(?:[a-f]))"
    )


def test_character_map_round_trip():
    rules = {"A": "a", "É": "e", "\u200b": "", "你": " 你 ", "𐐀": "𐐨"}
    text = "AÉÈb\u200b你好𐐀"
    assert CharacterMap(serialize_character_map(rules), "map").normalize_text(text) == text.translate(
        str.maketrans(rules)
    )


@pytest.mark.parametrize("method", ["for GenAI", "bare", "by the caller"])
def test_saved_16_bit_weights_stay_16_bits_once_compiled(tmp_path, method):
    path = write_tiny_model(tmp_path / "tiny.gguf", type_name="f16")
    xml_path = tmp_path / "out/openvino_model.xml"
    if method == "by the caller":
        ov.save_model(ovf.convert(path), xml_path, compress_to_fp16=False)
    else:
        ovf.export(path, xml_path.parent, bare=method == "bare")
    nodes = create_infer_request(xml_path).get_compiled_model().get_runtime_model().get_ops()
    matmuls = [node for node in nodes if node.get_rt_info()["layerType"].astype(str) == "FullyConnected"]
    assert {node.get_input_element_type(1).get_type_name() for node in matmuls} == {"f16"}
