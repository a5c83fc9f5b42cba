"""A valid model produces the same logits regardless of its storage layout, name or symlinks."""

import os
import shutil
import struct
import subprocess

import gguf
import pytest

import ov_frontend as ovf
from ov_frontend.cli.serve import _resolve_model_names
from ov_frontend.formats.gguf_file import read_gguf
from ov_frontend.formats.sources import resolve
from tests.support.gguf_files import write_gguf
from tests.support.tiny_models import create_tiny_model_tensors, write_tiny_model


def compute_logits(source):
    return ovf.load(source).sequence().extend([1, 2, 3]).tolist()


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny") / "m.gguf", n_layers=1)


def rewrite_model(model_path, path, metadata=None, **writer_options):
    path.parent.mkdir(exist_ok=True)
    return write_gguf(
        path, read_gguf(model_path).metadata | (metadata or {}), create_tiny_model_tensors(n_layers=1), **writer_options
    )


def read_tensors(source):
    return {
        name: (tensor.type, tensor.ne, tensor.data.tobytes())
        for name, tensor in read_gguf(resolve(source)).tensors.items()
    }


def create_symlink(path, target):
    path.parent.mkdir(exist_ok=True)
    try:
        path.symlink_to(os.path.relpath(target, path.parent))
    except OSError:
        pytest.skip("requires permission to create symbolic links")
    return path


@pytest.fixture
def shards(model_path, tmp_path):
    rewrite_model(model_path, tmp_path / "split/m.gguf", split_max_tensors=6)
    return sorted((tmp_path / "split").iterdir())


def test_version_2_uppercase_shards_in_read_only_unicode_directory(model_path, tmp_path):
    directory = tmp_path / "mes modèles 模型"
    rewrite_model(model_path, directory / "M.gguf", split_max_tensors=6)
    for path in list(directory.iterdir()):
        path.write_bytes(b"GGUF" + struct.pack("<I", 2) + path.read_bytes()[8:])
    paths = [path.rename(path.with_name(path.name.upper())) for path in sorted(directory.iterdir())]
    for path in (*paths, directory):
        path.chmod(0o555)
    try:
        assert compute_logits(paths[1]) == compute_logits(model_path)
        assert resolve(directory) == paths[0].resolve()
        assert sorted(directory.iterdir()) == paths
    finally:
        for path in (*paths, directory):
            path.chmod(0o755)


def test_served_name_drops_uppercase_extension(tmp_path):
    (tmp_path / "Model-1.5B.GGUF").touch()
    assert _resolve_model_names((str(tmp_path / "Model-1.5B.GGUF"),), ()) == ["Model-1.5B"]


@pytest.mark.parametrize("alignment", [1, 8, 64, 4096])
def test_custom_alignment(model_path, tmp_path, alignment):
    assert read_tensors(
        rewrite_model(model_path, tmp_path / "m.gguf", {"general.alignment": alignment})
    ) == read_tensors(model_path)


def test_unaligned_weight_addresses(model_path, tmp_path):
    path = rewrite_model(model_path, tmp_path / "m.gguf", {"general.alignment": 1, "general.name": "ab"})
    assert read_gguf(path).tensors["output.weight"].data.ctypes.data % 4
    assert compute_logits(path) == compute_logits(model_path)


def test_shards_from_llama_gguf_split(model_path, peers, tmp_path):
    split = [peers / "llama/bin/llama-gguf-split", "--split-max-tensors", "6", "--no-tensor-first-split"]
    subprocess.run([*split, model_path, tmp_path / "m"], check=True, capture_output=True)
    assert [read_tensors(shard) for shard in tmp_path.glob("m-*.gguf")] == [read_tensors(model_path)] * 4


def test_symlink_to_file_or_directory(model_path, tmp_path):
    assert (
        read_tensors(create_symlink(tmp_path / "current", model_path))
        == read_tensors(create_symlink(tmp_path / "directory", model_path.parent))
        == read_tensors(model_path)
    )
    with pytest.raises(ovf.InputError, match="no such file"):
        resolve(create_symlink(tmp_path / "dangling.gguf", tmp_path / "absent"))


def test_symlink_to_one_shard_finds_other_shards(model_path, shards, tmp_path):
    for name in ("current.gguf", shards[1].name):
        assert read_tensors(create_symlink(tmp_path / name, shards[1])) == read_tensors(model_path)


def test_shard_names_only_on_symlinks(model_path, shards, tmp_path):
    """This is the layout of the Hub cache."""
    blobs = [shutil.move(shard, tmp_path / f"blob{number}") for number, shard in enumerate(shards)]
    links = [
        create_symlink(tmp_path / "snapshot" / shard.name, blob) for shard, blob in zip(shards, blobs, strict=True)
    ]
    for source in (links[2], links[0].parent, create_symlink(tmp_path / "current.gguf", links[1])):
        assert read_tensors(source) == read_tensors(model_path)


def test_big_endian_and_version_1_are_rejected(model_path, tmp_path):
    with pytest.raises(ovf.UnsupportedError, match="big-endian GGUF is not supported"):
        ovf.load(rewrite_model(model_path, tmp_path / "big.gguf", endianess=gguf.GGUFEndian.BIG))
    (tmp_path / "old.gguf").write_bytes(b"GGUF" + struct.pack("<III", 1, 0, 0))  # its counts have 32 bits
    with pytest.raises(ovf.UnsupportedError, match="GGUF version 1 is not supported"):
        ovf.load(tmp_path / "old.gguf")
