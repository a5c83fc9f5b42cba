"""Resolves a model source (a file, a directory, a Hub repository or an Ollama name) to a local model file."""

# The pathlib equivalents raise on a name that is too long, or on `~` with an unknown user.
# ruff: noqa: PTH110, PTH111, PTH112

import os
import re
from functools import partial
from pathlib import Path

from op_table.errors import InputError
from ov_frontend.formats import hub, npu_export, ollama
from ov_frontend.formats.checkpoint import IMPORT_QUANTS, import_checkpoint, is_checkpoint
from ov_frontend.formats.checkpoint.files import ModelFiles
from ov_frontend.formats.gguf_file import list_shard_names

_SOURCE_WITH_QUANT = re.compile(r"(.{2,}):([\w.-]+)")  # one letter before a colon is a Windows drive
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".ggml", ".ggraph", ".bin", ".safetensors", ".json", ".xml", ".onnx", ".pt", ".pth")
_QUANT_TAG = re.compile(r"(?<![A-Z0-9])(?:[IT]?Q\d|BF16|FP?16|FP?32|MXFP4|NVFP4)(?:_[A-Z0-9]{1,3})*(?![A-Z0-9])")
# Multimodal projectors, draft models and macOS metadata files.
_AUXILIARY_FILE = re.compile(r"(?i:mmproj)|^(?:mtp|dflash|eagle3|dspark)-|^\._")
_WHISPER_FILE = re.compile(r"ggml-([\w.-]+)\.bin", re.IGNORECASE)
_DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")  # the same order as llama.cpp's -hf


def resolve(source: str | os.PathLike[str]) -> Path:
    """Return the local model file for `source`, downloading or importing it first if necessary.

    For an NPU export, it is the manifest.
    """
    text = os.fspath(source)
    if not text.strip():
        raise InputError("the model source is empty: pass a file, a directory, or a repository such as org/repo")
    if isinstance(source, str) and source.startswith(ollama.PREFIX) and not os.path.exists(source):
        return ollama.find_model_blob(source.removeprefix(ollama.PREFIX))
    name = text
    quant = None
    if not os.path.exists(_expand_path(text)) and (match := _SOURCE_WITH_QUANT.fullmatch(text)):
        name = match[1]
        quant = match[2].upper()
    path = _expand_path(name)
    if os.path.isdir(path):
        if not quant and npu_export.is_export_directory(path):
            return npu_export.find_manifest(path)
        return _select_model(ModelFiles.from_directory(path), quant, allow_default=False)
    if os.path.exists(path):
        if quant:
            raise InputError(f"{path} is a single file, so the suffix :{quant} does not apply")
        return _follow_links_to_shards(path)
    if not (isinstance(source, str) and _REPOSITORY.fullmatch(name)) or name.lower().endswith(_FILE_SUFFIXES):
        raise InputError(f"no such file or directory: {str(_expand_path(text)) if text.startswith('~') else text!r}")
    if os.path.isdir(path.parent):
        raise InputError(f"no such file or directory: {name!r} (not a Hub name, since {path.parent} is a directory)")
    return hub.fetch_model(name, quant, partial(_select_model, quant=quant, allow_default=True))


def _expand_path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _follow_links_to_shards(path: Path) -> Path:
    """Return the first path in the symlink chain of `path` that is a shard with all siblings present, or else `path`.

    Links are followed one at a time: in the Hub cache a link has the shard's name, and its target is named by a hash.
    """
    current = path
    while True:
        names = list_shard_names(current.name)
        if len(names) > 1 and all(os.path.exists(current.with_name(name)) for name in names):
            return current
        if not current.is_symlink():
            return path
        current = current.parent / current.readlink()


def _select_model(files: ModelFiles, quant: str | None, allow_default: bool) -> Path:
    """Return the GGUF or whisper.cpp model in `files` that matches `quant`, or else import their checkpoint.

    Without `quant`, several GGUF models are an error unless `allow_default` is true.
    """
    models = sorted({list_shard_names(name)[0] for name in files.names if _is_gguf_model(name)})
    if len(models) > 1 and not quant and not allow_default:
        raise InputError(f"{files.origin} contains several models; specify one of: {', '.join(models)}")
    if selected := _find_by_quant(models, quant) if quant else _find_default_model(models):
        shards = list_shard_names(selected)
        if missing := [shard for shard in shards if shard not in files.names]:
            raise InputError(f"{files.origin} lacks {missing[0]}, one of {len(shards)} shards")
        paths = [files.fetch_file(shard) for shard in shards]
        return paths[0]
    whisper_files = {match[1].lower(): name for name in sorted(files.names) if (match := _WHISPER_FILE.fullmatch(name))}
    if quant and quant.lower() in whisper_files:
        return files.fetch_file(whisper_files[quant.lower()])
    import_quants = IMPORT_QUANTS if is_checkpoint(files) else ()
    if import_quants and quant in (None, *import_quants):
        return import_checkpoint(files, quant)
    if len(whisper_files) == 1 and not quant:
        return files.fetch_file(*whisper_files.values())
    gguf_tags = (_parse_quant_tag(name) or Path(name).name for name in models)
    if available := sorted({*import_quants, *whisper_files, *gguf_tags}):
        reason = f"has no {quant}" if quant else "contains several models, so add :NAME"
        raise InputError(f"{files.origin} {reason}; choose from {', '.join(available)}")
    if npu_export.WEIGHT_INDEX_NAME in files.names:
        raise InputError(
            f"{files.origin} has static models without {npu_export.MANIFEST_NAME}; only a language model that is "
            "exported without `bare` to a local directory can be loaded"
        )
    raise InputError(
        f"{files.origin} contains neither a GGUF model nor a safetensors checkpoint with its config.json, "
        "nor whisper.cpp's ggml-NAME.bin"
    )


def _is_gguf_model(path: str) -> bool:
    name = Path(path).name
    is_importance_matrix = "imatrix" in name.lower() and not _parse_quant_tag(name)
    return name.lower().endswith(".gguf") and not is_importance_matrix and not _AUXILIARY_FILE.search(name)


def _parse_quant_tag(path: str) -> str | None:
    """Return the last quantization tag in `path`, since `model-f16-Q4_0.gguf` is a Q4_0 file."""
    tags: list[str] = _QUANT_TAG.findall(path.upper())
    return re.sub("^FP", "F", tags[-1]) if tags else None


def _find_by_quant(models: list[str], quant: str) -> str | None:
    if _QUANT_TAG.fullmatch(quant):
        matches = [name for name in models if _parse_quant_tag(name) == _parse_quant_tag(quant)]
    else:  # delimited components of a name, such as UD-Q4_K_XL
        matches = [name for name in models if re.search(rf"(^|[-./]){re.escape(quant)}($|[-./])", name.upper())]
    return min(matches, key=len, default=None)  # a longer name is a variant of the base file


def _find_default_model(models: list[str]) -> str | None:
    preferred = [_find_by_quant(models, quant) for quant in _DEFAULT_QUANTS]
    return next(filter(None, [*preferred, *models]), None)
