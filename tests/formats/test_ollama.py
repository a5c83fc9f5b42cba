import hashlib
import json
import sys

import pytest

import ov_frontend as ovf
from ov_frontend import explore
from ov_frontend.cli.serve import _resolve_model_names
from ov_frontend.formats import ollama
from ov_frontend.formats.sources import resolve
from tests.support.gguf_files import write_gguf
from tests.support.tiny_models import write_tiny_model

LIBRARY = "registry.ollama.ai/library"


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "mon dépôt"))
    return tmp_path / "mon dépôt"


def write_model(store, manifest, **layers):
    """Write `manifest` and its blobs, and return them by layer type. The default model blob is unique to `manifest`."""
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    default_blob = write_gguf(store / "new", {"general.name": manifest}).read_bytes()
    layers = {
        layer_type: content for layer_type, content in ({"model": default_blob} | layers).items() if content is not None
    }
    blobs = {}
    manifest_layers = []
    for layer_type, content in layers.items():
        digest = hashlib.sha256(content).hexdigest()
        blobs[layer_type] = store / "blobs" / f"sha256-{digest}"
        blobs[layer_type].write_bytes(content)
        manifest_layers.append(
            {"mediaType": f"application/vnd.ollama.image.{layer_type}", "digest": f"sha256:{digest}"}
        )
    (path := store / "manifests" / manifest).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"schemaVersion": 2, "layers": manifest_layers or None}))
    return blobs


@pytest.mark.parametrize(
    ("name", "manifest"),
    [
        ("qwen2.5", f"{LIBRARY}/qwen2.5/latest"),
        ("qwen2.5:0.5b-q4_K_M", f"{LIBRARY}/qwen2.5/0.5b-q4_K_M"),
        ("Qwen2.5:0.5B-Q4_k_m", f"{LIBRARY}/qwen2.5/0.5b-q4_K_M"),
        ("library/qwen2.5", f"{LIBRARY}/qwen2.5/latest"),
        ("someone/qwen2.5:7b", "registry.ollama.ai/someone/qwen2.5/7b"),
        ("hf.co/Org/Repo-GGUF:Q8_0", "hf.co/Org/Repo-GGUF/Q8_0"),
        ("https://hf.co/org/repo-gguf", "hf.co/Org/Repo-GGUF/latest"),
    ],
)
def test_name_resolves_to_model_blob(store, name, manifest):
    write_model(store, f"{LIBRARY}/qwen2.5/7b")
    expected = write_model(store, manifest, license=b"free", projector=b"GGUF")["model"]
    assert resolve(f"ollama:{name}") == expected


def test_user_store_takes_precedence_over_linux_service_store(tmp_path, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.setattr(ollama, "_LINUX_SERVICE_STORE", tmp_path / "service")
    service_blob = write_model(tmp_path / "service", f"{LIBRARY}/a/latest")["model"]
    if sys.platform == "linux":
        assert resolve("ollama:a") == service_blob
    user_blob = write_model(tmp_path / ".ollama/models", f"{LIBRARY}/a/latest")["model"]
    assert resolve("ollama:a") == user_blob
    monkeypatch.setenv("OLLAMA_MODELS", f'"{tmp_path / "service"}" ')
    assert resolve("ollama:a") == service_blob


def test_missing_model_error_lists_available_models(store):
    with pytest.raises(ovf.InputError, match=r"cannot read .*dépôt.*`ollama pull a`"):
        resolve("ollama:a")
    for manifest in (f"{LIBRARY}/a/1b", "registry.ollama.ai/me/b/latest", "hf.co/org/c/Q4_0"):
        blobs = write_model(store, manifest)
    with pytest.raises(ovf.InputError, match=r"has hf\.co/org/c:Q4_0, a:1b, me/b:latest; run `ollama pull a`"):
        resolve("ollama:a")
    blobs["model"].unlink()
    with pytest.raises(ovf.InputError, match=r"lacks its blob .*`ollama pull hf\.co/org/c:Q4_0`"):
        resolve("ollama:hf.co/org/c:Q4_0")


@pytest.mark.parametrize(
    "name", ["", "../../a", "a:..", "../library/a", "/a", "a\\..\\b", "a/b/c/d", "a:", "a*", "a\n"]
)
def test_invalid_name_cannot_escape_store(store, name):
    write_model(store, f"{LIBRARY}/a/latest")
    with pytest.raises(ovf.InputError, match="is not the name of an Ollama model"):
        resolve(f"ollama:{name}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "../new"}]}', "not a SHA-256"),
        ('{"layers": [', "is corrupt"),
        ("{}", "lacks 'layers'"),
        pytest.param(" " * 5_000_000, "above the manifest limit", id="huge"),
    ],
)
def test_corrupt_manifest_is_rejected(store, content, message):
    write_model(store, f"{LIBRARY}/a/latest")
    (store / "manifests" / LIBRARY / "a/latest").write_text(content)
    with pytest.raises(ovf.FormatError, match=message):
        resolve("ollama:a")


def test_model_with_adapter_is_rejected(store):
    blobs = write_model(store, f"{LIBRARY}/a/latest", adapter=b"GGUF")
    with pytest.raises(ovf.UnsupportedError, match=f"{blobs['model'].name} with --lora .*{blobs['adapter'].name}"):
        resolve("ollama:a")


@pytest.mark.parametrize("layers", [{}, {"tensor": b"weights"}])
def test_model_without_gguf_blob_is_rejected(store, layers):
    write_model(store, f"{LIBRARY}/a/latest", model=None, **layers)
    with pytest.raises(ovf.UnsupportedError, match="not one GGUF file"):
        resolve("ollama:a")


def test_ignored_template_and_system_prompt_log_warnings(store, tmp_path, caplog):
    with_template = write_gguf(tmp_path / "m", {"tokenizer.chat_template": "{{ messages }}"}).read_bytes()
    write_model(store, f"{LIBRARY}/a/latest", model=with_template, template=b"{{ .Prompt }}", params=b"{}")
    resolve("ollama:a")
    assert not caplog.text
    write_model(store, f"{LIBRARY}/a/latest", template=b"{{ .Prompt }}", system=b"Be brief.")
    resolve("ollama:a")
    assert "chats use ChatML" in caplog.text
    assert "SYSTEM and MESSAGE lines are not used" in caplog.text


def test_name_and_blob_path_work_in_every_entry_point(store, tmp_path):
    model_path = write_tiny_model(tmp_path / "m.gguf", n_layers=1)
    blob = write_model(store, f"{LIBRARY}/tiny/1b", model=model_path.read_bytes())["model"]
    logits = [ovf.load(source).sequence().extend([1, 2]).tolist() for source in (model_path, "ollama:tiny:1b", blob)]
    assert logits[0] == logits[1] == logits[2]
    cached = [path.name for path in (tmp_path / "ov-frontend-cache/compiled").glob("sha256-*.stamp")]
    assert len(cached) == 1
    for source in ("ollama:tiny:1b", str(blob)):
        assert explore.inspect(source).layers == 1
        assert ovf.load_tokenizer(source).tokenize("hello") == ovf.load_tokenizer(model_path).tokenize("hello")
        assert ovf.convert(source).output().any_name == "logits"
    assert _resolve_model_names(("ollama:tiny:1b", str(blob)), ()) == ["ollama:tiny:1b", blob.name]
