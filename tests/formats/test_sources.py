import subprocess
import sys
from pathlib import Path

import pytest

from op_table.errors import InputError
from ov_frontend.formats import hub
from ov_frontend.formats.sources import resolve


@pytest.fixture(autouse=True)
def _offline_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "fetch_model", lambda *arguments: pytest.fail(f"{arguments} was sent to the Hub"))


def create_files(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


@pytest.mark.parametrize("name", ["m.gguf", "org/repo", "blobs/sha256-0a", "ein Ordner/模型.GGUF"])
def test_file_resolves_to_itself(name):
    create_files(name)
    assert resolve(name) == resolve(Path(name)) == Path(name)


def test_tilde_expands_to_home_directory(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    create_files("m.gguf")
    assert resolve("~/m.gguf") == tmp_path / "m.gguf"


@pytest.mark.parametrize(
    "source",
    [
        "model",
        "models/foo.gguf",
        "models/foo.GGUF:Q8_0",
        "models/ggml-base.bin",
        "existing/foo",
        "./org/repo",
        "../repo",
        "a/b/c",
        "~nobody-at-all/repo",
        "C:\\models\\foo",
        "org/re po",
        "org/re\npo",
        "nul\0byte",
        pytest.param("x" * 5000, id="too long"),
        Path("org/repo"),
    ],
)
def test_mistyped_path_is_not_sent_to_hub(source):
    create_files("existing/other")
    with pytest.raises(InputError, match=r"^no such file or directory: [^\n]*$"):
        resolve(source)


def test_empty_source_is_rejected():
    create_files("m.gguf")
    with pytest.raises(InputError, match="the model source is empty"):
        resolve("")


def test_directory_resolves_to_its_only_model():
    create_files(
        "f/m-00001-of-00002.gguf", "f/m-00002-of-00002.gguf", "f/mmproj-F16.gguf", "f/imatrix.gguf", "f/._m.gguf"
    )
    assert resolve("f").name == "m-00001-of-00002.gguf"


def test_directory_with_several_models_requires_quant():
    create_files("directory/m-Q4_0.gguf", "directory/m-Q8_0.gguf")
    with pytest.raises(InputError, match=r"several models.*m-Q4_0\.gguf, m-Q8_0\.gguf"):
        resolve("directory")
    assert resolve("directory:q4_0").name == "m-Q4_0.gguf"


def test_directory_without_model_is_rejected():
    create_files("directory/config.json", "directory/pytorch_model.bin")
    with pytest.raises(InputError, match="neither a GGUF model nor a safetensors checkpoint"):
        resolve("directory")


def test_quant_suffix_on_file_is_rejected():
    create_files("m.gguf")
    with pytest.raises(InputError, match="single file"):
        resolve("m.gguf:Q8_0")


@pytest.mark.parametrize(
    ("quant", "expected", "others"),
    [
        ("Q4_K", "model-Q4_K.gguf", ["m-Q4_K_M.gguf", "m-Q4_K_S.gguf"]),
        ("F16", "model.f16.gguf", ["m-BF16.gguf", "m-f16-Q4_0.gguf", "mmproj-F16.gguf"]),
        ("F16", "qwen2.5-fp16.gguf", ["m-BF16.gguf"]),
        ("Q4_0", "long_model_q4_0.gguf", ["m-Q4_0_4_4.gguf", "m-IQ4_0.gguf"]),
        ("Q4_K_M", "m-Q4_K_M.gguf", ["m-UD-Q4_K_M.gguf"]),
        ("ud-Q4_K_M", "m-UD-Q4_K_M.gguf", ["m-Q4_K_M.gguf"]),
        ("IQ4_XS", "m-imatrix-IQ4_XS.gguf", ["imatrix.gguf"]),
        ("other.gguf", "other.gguf", ["m.gguf"]),
    ],
)
def test_quant_matches_exact_tag(quant, expected, others):
    create_files(*(f"directory/{name}" for name in (expected, *others)))
    assert resolve(f"directory:{quant}").name == expected


def test_local_file_imports_no_hub_client_or_converter():
    create_files("m.gguf")
    script = "import sys; from ov_frontend.formats.sources import resolve; resolve('m.gguf'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "ov_frontend.formats.hub" in modules
    assert not {"huggingface_hub", "gguf", "filelock", "sentencepiece", "google.protobuf"} & set(modules)
