import struct

import pytest

from op_table.errors import FormatError, UnsupportedError
from ov_frontend.formats.gguf_file import read_gguf
from ov_frontend.formats.sources import resolve
from tests.formats.checkpoints import (
    BOS_ID,
    BYTE_LEVEL,
    EOS_ID,
    N_VOCAB,
    QWEN2_PATTERN,
    THINK_ID,
    build_byte_level_tokenizer,
    build_split_pre_tokenizer,
    edit_json,
    write_checkpoint,
    write_json,
)

LLAMA3_PATTERN = QWEN2_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
MODEL = build_byte_level_tokenizer()["model"]
PIECES = [("<unk>", 0, 2), ("<s>", 0, 3), ("</s>", 0, 3), ("<0x0A>", 0, 6), ("▁a", -1, 1), ("ab", -2, 1), ("a", -3, 1)]


@pytest.fixture
def directory(tmp_path):
    write_checkpoint(tmp_path / "model")
    return tmp_path / "model"


def import_tokenizer_metadata(directory):
    metadata = read_gguf(resolve(directory)).metadata
    return {key.removeprefix("tokenizer.").removeprefix("ggml."): value for key, value in metadata.items()}


def build_post_processor(*items):
    single = [{"SpecialToken": {"id": item}} if item else {"Sequence": {"id": "A"}} for item in items]
    return {"type": "Sequence", "processors": [BYTE_LEVEL, {"type": "TemplateProcessing", "single": single}]}


def serialize_sentencepiece_model(model_type=2, add_prefix=1, remove_extra_whitespaces=0):
    def encode_field(number, content):
        return bytes([number << 3 | 2, len(content)]) + content

    pieces = [
        encode_field(1, text.encode()) + struct.pack("<BfBB", 0x15, score, 0x18, token_type)
        for text, score, token_type in PIECES
    ]
    trainer = bytes([0x18, model_type, 0x20, 0x80, 0x01])
    normalizer = bytes([0x18, add_prefix, 0x20, remove_extra_whitespaces])
    return b"".join(encode_field(1, piece) for piece in pieces) + encode_field(2, trainer) + encode_field(3, normalizer)


def test_byte_level_vocabulary(directory):
    metadata = import_tokenizer_metadata(directory)
    assert (metadata["model"], metadata["merges"]) == ("gpt2", ["h e", "l l", "he ll", "hell o"])
    assert len(metadata["tokens"]) == len(metadata["token_type"]) == N_VOCAB
    assert metadata["tokens"][259:264] == ["hello", "<s>", "<|end|>", "<think>", "[PAD263]"]
    assert metadata["token_type"][259:264] == [1, 3, 3, 4, 5]
    assert (metadata["bos_token_id"], metadata["eos_token_id"]) == (BOS_ID, EOS_ID)


def test_string_merges_and_nfc_normalizer_are_imported(directory):
    edit_json(directory / "tokenizer.json", model=MODEL | {"merges": ["h e"]}, normalizer={"type": "NFC"})
    metadata = import_tokenizer_metadata(directory)
    assert (metadata["merges"], metadata["normalizer.nfc"]) == (["h e"], True)


@pytest.mark.parametrize(
    ("pre_tokenizer", "ignore_merges", "name"),
    [
        (BYTE_LEVEL, False, "gpt-2"),
        (
            {"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": True}, BYTE_LEVEL]},
            False,
            "smollm",
        ),
        (build_split_pre_tokenizer(QWEN2_PATTERN), False, "qwen2"),
        (build_split_pre_tokenizer(LLAMA3_PATTERN), True, "llama-bpe"),
        (build_split_pre_tokenizer(LLAMA3_PATTERN), False, "smaug-bpe"),
        (build_split_pre_tokenizer(TEKKEN_PATTERN), True, "tekken"),
    ],
)
def test_pre_tokenizer_name_is_derived_from_structure(directory, pre_tokenizer, ignore_merges, name):
    edit_json(directory / "tokenizer.json", pre_tokenizer=pre_tokenizer, model=MODEL | {"ignore_merges": ignore_merges})
    assert import_tokenizer_metadata(directory)["pre"] == name


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pre_tokenizer": build_split_pre_tokenizer("[a-z]+")}, r"pre_tokenizer.*\[a-z\]"),
        ({"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}}, "pre_tokenizer"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "pre_tokenizer.*Whitespace"),
        ({"model": MODEL | {"ignore_merges": True}}, "ignore_merges"),
        ({"model": MODEL | {"type": "Unigram"}}, "Unigram"),
        ({"normalizer": {"type": "NFKC"}}, "NFKC"),
        ({"post_processor": build_post_processor("<s>", "<think>", None)}, "post_processor"),
    ],
)
def test_unsupported_tokenizer_is_rejected(directory, change, message):
    edit_json(directory / "tokenizer.json", **change)
    with pytest.raises(UnsupportedError, match=message):
        resolve(directory)


@pytest.mark.parametrize(
    ("post_processor", "options", "expected"),
    [
        (None, {}, (False, False)),
        (build_post_processor("<s>", None), {}, (True, False)),
        (build_post_processor(None, "<|end|>"), {}, (False, True)),
        (build_post_processor("<s>", None), {"add_bos_token": False}, (False, False)),
        (BYTE_LEVEL, {"add_bos_token": True}, (True, False)),
    ],
)
def test_add_bos_and_add_eos_flags(directory, post_processor, options, expected):
    edit_json(directory / "tokenizer.json", post_processor=post_processor)
    edit_json(directory / "tokenizer_config.json", **options)
    metadata = import_tokenizer_metadata(directory)
    assert (metadata["add_bos_token"], metadata["add_eos_token"]) == expected


def test_extra_eos_ids_are_imported_except_normal_tokens(directory):
    write_json(
        directory / "generation_config.json", {"eos_token_id": [2, BOS_ID, EOS_ID, THINK_ID], "pad_token_id": -1}
    )
    metadata = import_tokenizer_metadata(directory)
    assert [metadata.get(f"{role}_token_id") for role in ("eos", "eot", "eom", "padding")] == [
        EOS_ID,
        BOS_ID,
        THINK_ID,
        None,
    ]


def test_chat_templates(directory):
    assert "chat_template" not in import_tokenizer_metadata(directory)
    edit_json(directory / "tokenizer_config.json", chat_template="one")
    assert import_tokenizer_metadata(directory)["chat_template"] == "one"
    templates = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "base"}]
    edit_json(directory / "tokenizer_config.json", chat_template=templates)
    metadata = import_tokenizer_metadata(directory)
    assert [metadata[f"chat_template{suffix}"] for suffix in ("", "s", ".tool_use")] == ["base", ["tool_use"], "tools"]
    (directory / "chat_template.jinja").write_bytes("\ufeffü\r\nfile".encode())
    assert import_tokenizer_metadata(directory)["chat_template"] == "ü\nfile"
    (directory / "chat_template.jinja").write_bytes(b"")
    with pytest.raises(FormatError, match=r"chat_template\.jinja is empty"):
        resolve(directory)


@pytest.mark.parametrize("id_", ["1", None, -1])
def test_invalid_token_id_raises_format_error(directory, id_):
    edit_json(directory / "tokenizer.json", model=MODEL | {"vocab": {"a": 0, "b": id_}})
    with pytest.raises(FormatError, match="the token 'b' has no valid id"):
        resolve(directory)


@pytest.mark.parametrize("add_prefix", [True, False])
def test_sentencepiece_model(directory, add_prefix):
    (directory / "tokenizer.json").unlink()
    (directory / "tokenizer.model").write_bytes(serialize_sentencepiece_model(add_prefix=add_prefix))
    write_json(directory / "added_tokens.json", {"<|end|>": 7, "<beyond>": N_VOCAB})
    metadata = import_tokenizer_metadata(directory)
    assert list(zip(metadata["tokens"], metadata["scores"], metadata["token_type"], strict=True))[:7] == PIECES
    assert [metadata[key] for key in ("model", "bos_token_id", "eos_token_id")] == ["llama", 1, 7]
    assert (metadata["add_bos_token"], metadata["add_space_prefix"]) == (True, add_prefix)


@pytest.mark.parametrize(
    ("content", "error", "message"),
    [
        (serialize_sentencepiece_model(model_type=1), UnsupportedError, "only SentencePiece's BPE"),
        (serialize_sentencepiece_model(remove_extra_whitespaces=1), UnsupportedError, "collapses spaces"),
        (serialize_sentencepiece_model()[:-2], FormatError, r"tokenizer\.model is truncated"),
        (
            serialize_sentencepiece_model().replace(b"ab", b"a\xff"),
            FormatError,
            r"tokenizer\.model is corrupt: piece 5",
        ),
        (None, FormatError, "neither tokenizer.json nor tokenizer.model"),
    ],
)
def test_unusable_sentencepiece_model_is_rejected(directory, content, error, message):
    (directory / "tokenizer.json").unlink()
    if content:
        (directory / "tokenizer.model").write_bytes(content)
    with pytest.raises(error, match=message):
        resolve(directory)


@pytest.mark.parametrize(
    ("stages", "add_space_prefix"),
    [
        ({"normalizer": {"type": "Prepend", "prepend": "▁"}}, True),
        ({"normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}}, False),
        ({"pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}}, True),
    ],
)
def test_sentencepiece_scores_follow_merge_order(directory, stages, add_space_prefix):
    vocab = {text: id_ for id_, (text, _, _) in enumerate(PIECES)}
    model = {"type": "BPE", "byte_fallback": True, "unk_token": "<unk>", "vocab": vocab, "merges": ["a b", "▁ a"]}
    added_tokens = [{"id": id_, "content": PIECES[id_][0], "special": True} for id_ in (1, 2)]
    write_json(directory / "tokenizer.json", {"model": model, "added_tokens": added_tokens} | stages)
    metadata = import_tokenizer_metadata(directory)
    assert metadata["token_type"][:7] == [token_type for _, _, token_type in PIECES]
    assert metadata["scores"][vocab["ab"]] > metadata["scores"][vocab["▁a"]]
    assert metadata["add_space_prefix"] == add_space_prefix
