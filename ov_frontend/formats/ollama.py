"""Finds models in Ollama's local store. A manifest, whose path is the model's name, lists blobs by digest."""

import json
import logging
import os
import re
import sys
from collections import defaultdict
from pathlib import Path

from op_table.errors import FormatError, InputError, UnsupportedError
from ov_frontend.formats.gguf_file import read_gguf
from ov_frontend.formats.reading import translate_parse_errors, translate_read_errors

log = logging.getLogger(__name__)

PREFIX = "ollama:"

_DEFAULT_HOST = "registry.ollama.ai"
_DEFAULT_NAMESPACE = "library"
_DEFAULT_TAG = "latest"
_MODEL_NAME = re.compile(r"(?:(?:(?:https?://)?(\w[\w.:-]*)/)?(\w[\w-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?", re.ASCII)
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_LINUX_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")
_MAX_MANIFEST_BYTES = 1 << 22
_MAX_NAMES_IN_ERROR = 20


def find_model_blob(name: str) -> Path:
    """Return the GGUF blob of the model `name`, which has the syntax that `ollama run` accepts."""
    store, manifest = _find_manifest(name)
    blobs = _read_blob_paths(store, manifest)
    if len(blobs["model"]) != 1:
        raise UnsupportedError(f"{PREFIX}{name} is not one GGUF file: it may be a cloud model, or in safetensors")
    (model,) = blobs["model"]
    if adapters := blobs["adapter"]:
        raise UnsupportedError(
            f"{PREFIX}{name} has a LoRA adapter, which is not loaded automatically; "
            f"pass the model as {model} with --lora {','.join(map(str, adapters))}"
        )
    if not model.exists():
        raise InputError(f"{PREFIX}{name} lacks its blob {model}; run `ollama pull {name}`")
    if blobs["system"] or blobs["messages"]:
        log.warning("%s%s: its Modelfile's SYSTEM and MESSAGE lines are not used", PREFIX, name)
    if "tokenizer.chat_template" not in read_gguf(model).metadata and (blobs["template"] or blobs["prompt"]):
        log.warning("%s%s has only Ollama's Go template; chats use ChatML unless chat_template is set", PREFIX, name)
    return model


def _list_stores() -> list[Path]:
    if override := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):  # cmd.exe's `set` keeps the quotes
        return [Path(override)]
    user_store = Path.home() / ".ollama" / "models"
    return [user_store, _LINUX_SERVICE_STORE] if sys.platform == "linux" else [user_store]


def _find_manifest(name: str) -> tuple[Path, Path]:
    """Return the store and the manifest for `name`, which is only compared with listed names to prevent traversal."""
    if not (match := _MODEL_NAME.fullmatch(name)):
        raise InputError(f"{name!r} is not the name of an Ollama model, such as llama3.2:1b or hf.co/org/repo:Q4_K_M")
    components = [match[1] or _DEFAULT_HOST, match[2] or _DEFAULT_NAMESPACE, match[3], match[4] or _DEFAULT_TAG]
    requested_name = "/".join(components).lower()
    reasons = []
    for store in _list_stores():
        try:
            full_names = _list_manifest_names(store / "manifests")
        except OSError as error:
            reasons.append(f"cannot read {store} ({error.strerror})")
            continue
        for full_name in full_names:
            if full_name.lower() == requested_name:
                return store, store / "manifests" / full_name
        short_names = [*map(_shorten_name, full_names[:_MAX_NAMES_IN_ERROR])]
        if len(full_names) > _MAX_NAMES_IN_ERROR:
            short_names.append("...")
        reasons.append(f"{store} has {', '.join(short_names) or 'none'}")
    hint = f"run `ollama pull {name}`, or set OLLAMA_MODELS"
    raise InputError(f"Ollama has no model {name}: {'; '.join(reasons)}; {hint}")


def _list_manifest_names(directory: Path) -> list[str]:
    """Return the manifests in `directory`, each as `host/namespace/model/tag`."""
    paths = [path for host in directory.iterdir() for path in host.glob("*/*/[!.]*") if path.is_file()]
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def _shorten_name(full_name: str) -> str:
    name = full_name.removeprefix(f"{_DEFAULT_HOST}/{_DEFAULT_NAMESPACE}/").removeprefix(f"{_DEFAULT_HOST}/")
    model, _, tag = name.rpartition("/")
    return f"{model}:{tag}"


def _read_blob_paths(store: Path, manifest: Path) -> dict[str, list[Path]]:
    """Return the blob paths in `manifest`, keyed by the last component of their media type."""
    with translate_read_errors(manifest):
        if (size := manifest.stat().st_size) > _MAX_MANIFEST_BYTES:
            raise FormatError(f"{manifest} has {size:,} bytes, above the manifest limit of {_MAX_MANIFEST_BYTES:,}")
        content = manifest.read_bytes()
    blobs = defaultdict(list)
    with translate_parse_errors(manifest):
        for layer in json.loads(content)["layers"] or []:
            if not (digest := _DIGEST.fullmatch(layer["digest"])):
                raise ValueError(f"{layer['digest']!r:.80} is not a SHA-256 digest")
            layer_type = layer["mediaType"].removeprefix("application/vnd.ollama.image.")
            blobs[layer_type].append(store / "blobs" / f"sha256-{digest[1]}")
    return blobs
