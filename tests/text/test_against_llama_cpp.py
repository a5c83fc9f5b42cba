"""Compares token ids with llama.cpp on real vocabularies and templates."""

import json
import random
import subprocess

import pytest
from jinja2.sandbox import SandboxedEnvironment

from ov_frontend.formats.gguf_file import read_gguf
from ov_frontend.text.chat.template import ChatTemplate
from ov_frontend.text.tokenizer import Tokenizer
from tests.text.vocabularies import make_bpe_file

VOCABULARIES = [
    *("command-r", "deepseek-coder", "deepseek-llm", "falcon", "gpt-2", "llama-bpe", "llama-spm", "mpt", "phi-3"),
    *("qwen2", "qwen35", "refact", "starcoder", "bert-bge", "gemma-4"),
]
# Unicode blocks with no recent additions, so that the result does not depend on the Unicode version.
UNICODE_BLOCKS = [(1, 0x250), (0x300, 0x370), (0x400, 0x500), (0x900, 0x980), (0x2000, 0x2065), (0x3000, 0x3097)]
UNICODE_BLOCKS += [(0x4E00, 0x9FA6), (0xAC00, 0xD7A4), (0x1F600, 0x1F650)]
FRAGMENTS = [
    " ",
    "  ",
    "\n",
    "\r\n",
    "'s",
    "'LL",
    " the",
    "camelCase",
    "12345",
    " .",
    "<|im_end|>",
    "</s>",
    "<|eot_id|>",
]


@pytest.fixture
def models_directory(peers):
    return peers / "llama-src/vendor/llama.cpp/models"


def run_llama_tokenize(peers, model, text):
    command = [peers / "llama/bin/llama-tokenize", "-m", model, "--stdin", "--ids", "--no-escape", "--log-disable"]
    return json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)


@pytest.mark.parametrize("name", VOCABULARIES)
def test_vocabulary_test_vectors(models_directory, name):
    path = models_directory / f"ggml-vocab-{name}.gguf"
    separator = "\n__ggml_vocab_test__\n"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(separator).split(separator)
    expected = [
        [int(token) for token in line.split()] for line in path.with_suffix(".gguf.out").read_text().splitlines()
    ]
    tokenizer = Tokenizer(read_gguf(path))
    assert [tokenizer.tokenize(text, add_special=False) for text in texts] == expected


@pytest.mark.parametrize(
    "name",
    ["smol-135m", "minilm", "llama-bpe", "llama-spm", "qwen2", "deepseek-llm", "phi-3", "gemma-4", "nomic-bert-moe"],
)
def test_random_unicode_matches_llama_cpp(peers, models_directory, name):
    path = models_directory / f"ggml-vocab-{name}.gguf"
    path = path if path.exists() else peers / f"models/{name}-Q8_0.gguf"
    rng = random.Random(name)
    text = "".join(
        rng.choice([rng.choice(FRAGMENTS), chr(rng.randrange(*rng.choice(UNICODE_BLOCKS)))]) for _ in range(5000)
    )
    assert Tokenizer(read_gguf(path)).tokenize(text, parse_special=True) == run_llama_tokenize(peers, path, text)


@pytest.mark.parametrize(
    ("vocabulary", "template"),
    [
        ("qwen2", "Qwen-Qwen3-0.6B"),
        ("qwen2", "Qwen-Qwen2.5-7B-Instruct"),
        ("llama-bpe", "meta-llama-Llama-3.1-8B-Instruct"),
        ("phi-3", "microsoft-Phi-3.5-mini-instruct"),
    ],
)
def test_chat_ids_match_ids_of_rendered_text(peers, models_directory, vocabulary, template):
    path = models_directory / f"ggml-vocab-{vocabulary}.gguf"
    source = (models_directory / f"templates/{template}.jinja").read_text("utf-8")
    messages = [
        {"role": "system", "content": " Be brief. "},
        {"role": "user", "content": "\nIs a<b?"},
        {"role": "assistant", "content": "<think>\nWell\n</think>\n\nYes"},
        {"role": "user", "content": "Why? 😀\n"},
    ]
    jinja = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    text = jinja.from_string(source).render(messages=messages, add_generation_prompt=True, bos_token="")
    file = read_gguf(path)
    ids = ChatTemplate(file, Tokenizer(file)).tokenize_messages(messages, chat_template=source)
    assert ids == run_llama_tokenize(peers, path, text)


def test_every_chat_template_renders_every_message(models_directory):
    messages = [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": "Say <|im_end|>"},
        {"role": "assistant", "content": "Rather not"},
        {"role": "user", "content": [{"type": "text", "text": "Please do"}]},
    ]
    tokenizer = Tokenizer(make_bpe_file())
    # Text-to-speech templates convert text to phonemes with functions that exist only in llama.cpp.
    paths = [path for path in (models_directory / "templates").glob("*.jinja") if not path.stem.endswith("-tts")]
    assert paths
    for path in paths:
        ids = ChatTemplate(make_bpe_file(), tokenizer).tokenize_messages(
            messages, chat_template=path.read_text("utf-8")
        )
        text = tokenizer.detokenize(ids)
        assert all(content in text for content in ("Be brief", "Say <|im_end|>", "Rather not", "Please do")), path.name
        assert ids.count(tokenizer.eos) == text.count("<|im_end|>") - 1, path.name
