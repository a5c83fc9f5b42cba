"""OpenVINO GenAI loads the exported directories, and its results match ov_frontend's."""

import random

import numpy as np
import pytest

import ov_frontend as ovf
from ov_frontend.audio.decoding import read_audio
from ov_frontend.exports.tokenizers import write_tokenizers
from ov_frontend.formats.gguf_file import read_gguf
from ov_frontend.text.tokenizer import Tokenizer
from ov_frontend.text.tokenizers.pre_tokenizers import PRE_TOKENIZERS
from tests.embeddings.tiny_models import CLS, LAST, MEAN, TEXTS, write_bert
from tests.support.families import write_family
from tests.support.tiny_models import create_token_ids, write_tiny_model

TEXT_FRAGMENTS = [
    *(
        "Hello",
        " world",
        "it's",
        "WE'LL",
        " naïve",
        "Straße",
        "ΟΔΟΣ",
        "привет",
        "你好",
        "こんにちは",
        "한국어",
        "हिन्दी",
        "🦙",
    ),
    *(" ", "  ", " " * 19, "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u200b", "e\u0301", "ﬁ", "1", "1234567", "3.14"),
    *("...", "?!", "(a)", "_", "##", "<0x41>", "camelCase", " x = y;", "a" * 120, " Việt", "\x00", "\x7f", "!\x04!"),
]


def check_tokenizer(genai, file, directory, count):
    tokenizer = Tokenizer(file)
    rng = random.Random(0)
    fragments = TEXT_FRAGMENTS + [special.text for special in tokenizer.special_tokens.by_descending_length[-3:]]
    texts = ["", *fragments, *("".join(rng.choices(fragments, k=rng.randint(2, 9))) for _ in range(count))]
    write_tokenizers(tokenizer, directory, 512, False)
    actual = genai("tokenize_texts", directory, texts)
    for text, ids, ids_without_special_tokens, decoded_text in zip(texts, *actual.values(), strict=True):
        assert (text, ids) == (text, tokenizer.tokenize(text, parse_special=True))
        assert ids_without_special_tokens == tokenizer.tokenize(text, False, True)
        expected = b"".join(map(tokenizer.token_to_piece, ids)).decode(errors="replace")
        assert decoded_text == (expected.removeprefix(" ") if tokenizer.add_space_prefix else expected)


@pytest.mark.parametrize("name", ["llama-bpe", "llama-spm", "phi-3", "gemma-4", "mpt", "bert-bge", "nomic-bert-moe"])
def test_real_vocabularies_tokenize_identically(genai, peers, tmp_path, name):
    path = peers / f"llama-src/vendor/llama.cpp/models/ggml-vocab-{name}.gguf"
    check_tokenizer(genai, read_gguf(path), tmp_path, 300)


def test_every_pre_tokenizer_matches_or_is_rejected(genai, peers, tmp_path):
    file = read_gguf(peers / "llama-src/vendor/llama.cpp/models/ggml-vocab-gpt-2.gguf")
    rejected = []
    for key, count in (("tokens", 3256), ("token_type", 3256), ("merges", 3000)):
        del file.metadata[f"tokenizer.ggml.{key}"][count:]
    for name in {pre_tokenizer.patterns: name for name, pre_tokenizer in PRE_TOKENIZERS.items()}.values():
        file.metadata["tokenizer.ggml.pre"] = name
        try:
            check_tokenizer(genai, file, tmp_path, 60)
        except ovf.UnsupportedError:
            rejected.append(name)
    assert sorted(rejected) == ["domyn-small", "mmbert", "nemotron-3.5-embed", "soprano", "superbpe", "whitespace"]


@pytest.mark.parametrize(
    ("family", "is_paged"),
    [("qwen3moe", True), ("gemma3", True), *((name, False) for name in ("gemma2", "gpt-oss", "bloom", "llama4"))],
)
def test_generation_matches_and_unsupported_paging_fails(genai, tmp_path, family, is_paged):
    path = write_family(tmp_path / "tiny.gguf", family)
    directory = tmp_path / "out"
    prompts = [create_token_ids(45), create_token_ids(30, 1)]  # longer than the windows
    replies = ovf.load(path, precision="exact").generate_many(prompts, temperature=0, max_tokens=10)
    ovf.export(path, directory, precision="exact")
    for backend in ("PA", "SDPA") if is_paged else (None,):
        for actual, reply in zip(genai("generate_tokens", directory, prompts, backend, 10), replies, strict=True):
            assert actual[: len(reply.tokens)] == reply.tokens
    if not is_paged:
        with pytest.raises(RuntimeError):
            genai("generate_tokens", directory, prompts, "PA", 10)


@pytest.mark.parametrize(("write_model", "pooling"), [(write_bert, MEAN), (write_bert, CLS), (write_tiny_model, LAST)])
def test_embeddings_use_pooling_type_from_file(genai, tmp_path, write_model, pooling):
    path = write_model(tmp_path / "tiny.gguf", settings={"pooling_type": pooling})
    ovf.export(path, tmp_path / "out", precision="exact")
    expected = ovf.load(path, precision="exact").embed(TEXTS)
    np.testing.assert_allclose(genai("embed_texts", tmp_path / "out", TEXTS), expected, atol=1e-5)


def test_smollm2_chat_matches(genai, peers, tmp_path):
    path = peers / "models/smol-135m-Q8_0.gguf"
    question = "Why is the sky blue?"
    ovf.export(path, tmp_path / "out")
    model = ovf.load(path, kernels="openvino")  # the operations of the export, so that rounding is the same
    expected = model.chat([{"role": "user", "content": question}], temperature=0, max_tokens=24)
    assert genai("generate_reply", tmp_path / "out", question, 24) == expected.text


def test_whisper_transcribes_sample(genai, peers, tmp_path):
    audio = read_audio(peers / "whisper-src/whisper.cpp/samples/jfk.wav")
    np.save(tmp_path / "audio.npy", np.concatenate(list(audio.chunks)))
    ovf.export(peers / "models/ggml-tiny.bin", tmp_path / "out")
    requests = [{}, {"return_timestamps": True, "language": "<|en|>"}, {"num_beams": 2, "initial_prompt": "A speech."}]
    for text in genai("transcribe_samples", tmp_path / "out", tmp_path / "audio.npy", requests):
        words = "".join(character for character in text.lower() if character.isalpha() or character == " ").strip()
        assert words == (
            "and so my fellow americans ask not what your country can do for you ask what you can do for your country"
        )
