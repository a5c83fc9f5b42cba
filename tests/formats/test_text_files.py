"""Checkpoint text files in the encodings that Windows editors and PowerShell write."""

import pytest

import ov_frontend as ovf
from ov_frontend.formats.gguf_file import read_gguf
from ov_frontend.formats.sources import resolve
from tests.formats.checkpoints import write_checkpoint

TEMPLATE = "{% for message in messages %}\né {{ message.content }}\n{% endfor %}"


@pytest.fixture
def directory(tmp_path):
    write_checkpoint(tmp_path / "model")
    (tmp_path / "model/chat_template.jinja").write_bytes(TEMPLATE.encode())
    return tmp_path / "model"


def reencode_files(paths, encoding, newline="\r\n"):
    for path in paths:
        path.write_text(path.read_text("utf-8"), encoding, newline=newline)


@pytest.mark.parametrize(("json_encoding", "newline"), [("utf-8-sig", "\r"), ("utf-16", "\r\n")])
def test_byte_order_mark_and_line_endings_are_ignored(directory, json_encoding, newline):
    expected = read_gguf(resolve(directory)).metadata
    reencode_files(directory.glob("*.json"), json_encoding)
    reencode_files(directory.glob("*.jinja"), "utf-8-sig", newline)
    assert read_gguf(resolve(directory)).metadata == expected
    assert expected["tokenizer.chat_template"] == TEMPLATE


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_non_utf8_template_is_rejected(directory, encoding):
    reencode_files(directory.glob("*.jinja"), encoding)
    with pytest.raises(ovf.FormatError, match=r"chat_template\.jinja is not UTF-8"):
        resolve(directory)
