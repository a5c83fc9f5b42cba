import struct

import gguf
import numpy as np
import pytest

from op_table.errors import Error, FormatError, InputError, UnsupportedError
from ov_frontend.formats.gguf_file import read_gguf
from tests.support.gguf_files import write_gguf

VALUES = np.arange(192, dtype="f4").reshape(3, 64)
METADATA = {"count": 7, "signed": -3, "ratio": 0.5, "flag": True, "words": ["a", "ü", ""], "ids": [1, -2]}


@pytest.fixture
def model(tmp_path):
    return write_gguf(tmp_path / "model.gguf", METADATA, {"dense": VALUES, "quantized": (VALUES, "q8_0")})


def write_shards(directory, names="abc"):
    directory.mkdir(exist_ok=True)
    write_gguf(directory / "m.gguf", METADATA, dict.fromkeys(names, VALUES), split_max_tensors=1)
    return sorted(directory.glob("m-*.gguf"))


def patch_field(path, marker, offset, layout, value):
    """Overwrite the value that is `offset` bytes after the end of `marker`."""
    content = bytearray(path.read_bytes())
    struct.pack_into(layout, content, content.index(marker) + len(marker) + offset, value)
    path.write_bytes(content)


def test_metadata_and_tensors_round_trip(model):
    file = read_gguf(model)
    assert file.metadata == {"general.architecture": "llama"} | METADATA
    dense, quantized = file.tensors.values()
    assert (dense.name, dense.type.name, dense.ne) == ("dense", "f32", (64, 3, 1, 1))
    assert dense.data.tobytes() == VALUES.tobytes()
    assert quantized.data.tobytes() == gguf.quantize(VALUES, gguf.GGMLQuantizationType.Q8_0).tobytes()


def test_get_metadata_checks_presence_and_type(model):
    file = read_gguf(model)
    assert (
        file.get_metadata("count", float),
        file.get_metadata("absent", int, 4),
        file.get_metadata("flag", bool),
    ) == (7.0, 4, True)
    with pytest.raises(FormatError, match="lacks the metadata key absent"):
        file.get_metadata("absent", int)
    for key, value_type in (("words", str), ("flag", int), ("flag", float), ("ratio", int)):
        with pytest.raises(FormatError, match=f"{key} should be of type {value_type.__name__}"):
            file.get_metadata(key, value_type)


@pytest.mark.parametrize("name", ["sha256-0123abcd", "MODEL.GGUF", "mein Modell ü 模型.gguf", "m-00001-of-00002.gguf"])
def test_unsharded_file_opens_under_any_name(model, name):
    assert list(read_gguf(model.rename(model.with_name(name))).tensors) == ["dense", "quantized"]


def test_truncation_at_any_offset_raises_format_error(model):
    content = model.read_bytes()
    for size in [*range(1, 400), len(content) - 40]:
        truncated = model.with_name(f"{size}.gguf")
        truncated.write_bytes(content[:size])
        with pytest.raises(FormatError, match="truncated"):
            read_gguf(truncated)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html><html>", "HTML page"),
        (b"\xef\xbb\xbf\r\n <html>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (struct.pack("<Q", 80) + b'{"a": {}}', "safetensors"),
        (b' <\0\0\0\0\0\0{"a": {}}', "safetensors"),
        (b"tjgg\3\0\0\0", "before GGUF"),
        (b"PK\3\4", "zip"),
        (bytes(100), "starts with"),
    ],
)
def test_wrong_format_error_names_actual_format(tmp_path, content, message):
    (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(FormatError, match=message):
        read_gguf(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("marker", "offset", "layout", "value", "error", "message"),
    [
        (b"GGUF", 0, "<I", 4, UnsupportedError, "GGUF version 4"),
        (b"GGUF", 0, ">I", 3, UnsupportedError, "big-endian"),
        (b"GGUF", 4, "<Q", 2**60, FormatError, "corrupt"),
        (b"GGUF", 12, "<Q", 2**17 + 1, FormatError, "131,073 metadata keys, above the limit"),
        (b"words", 8, "<Q", 2**22 + 1, FormatError, "4,194,305 array items, above the limit"),
        (b"words", 16, "<Q", 2**27, FormatError, "header bytes, above the limit"),
        (b"dense", 4, "<Q", 2**31, FormatError, r"has ne=\[2147483648"),
        (b"count", 0, "<I", 99, FormatError, "value of type 99"),
        (b"words", 4, "<I", 9, UnsupportedError, "nested arrays"),
        (b"ratio", -5, "5s", b"count", FormatError, "'count' twice"),
        (b"dense", 0, "<I", 5, FormatError, "5 dimensions"),
        (b"dense", 20, "<I", 999, UnsupportedError, "'dense': the element type 999"),
        (b"quantized", 4, "<Q", 48, FormatError, "not a multiple of the block size"),
        (b"quantized", 24, "<Q", 64, FormatError, "tensors overlap"),
        (b"quantized", 24, "<Q", 2, FormatError, "not aligned"),
    ],
)
def test_invalid_header_field_is_rejected(model, marker, offset, layout, value, error, message):
    patch_field(model, marker, offset, layout, value)
    with pytest.raises(error, match=message):
        read_gguf(model)


def test_version_2_opens(model):
    patch_field(model, b"GGUF", 0, "<I", 2)
    assert read_gguf(model).metadata["count"] == 7


def test_corrupt_header_byte_parses_or_raises_single_line_error(model):
    content = model.read_bytes()
    messages = []
    for offset in range(360):
        corrupt_path = model.with_name(f"{offset}.gguf")
        corrupt_path.write_bytes(content[:offset] + bytes([content[offset] ^ 0xFF]) + content[offset + 1 :])
        try:
            read_gguf(corrupt_path)
        except Error as error:
            messages.append(str(error))
    assert len(messages) > 100
    assert not any("\n" in message for message in messages)


def test_unreadable_path_raises_input_error(tmp_path):
    for path in (tmp_path, tmp_path / "absent.gguf"):
        with pytest.raises(InputError, match="cannot read"):
            read_gguf(path)


def test_any_shard_opens_all_shards(tmp_path):
    shards = write_shards(tmp_path / "split ü")
    assert len(shards) == 3
    for shard in shards:
        file = read_gguf(shard)
        assert (file.path, list(file.tensors), file.metadata["count"]) == (shards[0], ["a", "b", "c"], 7)


def test_missing_shard_error_names_shard(tmp_path):
    first, second, _ = write_shards(tmp_path)
    second.unlink()
    with pytest.raises(FormatError, match=f"missing: {second.name}"):
        read_gguf(first)


@pytest.mark.parametrize("name", ["model.gguf", "m-00007-of-00003.gguf"])
def test_renamed_shard_is_rejected(tmp_path, name):
    with pytest.raises(FormatError, match="is not named like"):
        read_gguf(write_shards(tmp_path)[0].rename(tmp_path / name))


def test_reordered_or_foreign_shards_are_rejected(tmp_path):
    shards = write_shards(tmp_path / "model")
    other_shards = write_shards(tmp_path / "other", "cab")
    other_shards[1].replace(shards[1])
    with pytest.raises(FormatError, match="are inconsistent"):
        read_gguf(shards[0])
    other_shards[1].write_bytes(other_shards[2].read_bytes())
    with pytest.raises(FormatError, match="is not shard 2 of 3"):
        read_gguf(other_shards[0])
