"""The file names of an NPU export, and the parser of its manifest."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from op_table.errors import FormatError, UnsupportedError
from ov_frontend.formats.gguf_file import GGUFFile
from ov_frontend.formats.reading import translate_parse_errors, translate_read_errors

FORMAT_VERSION = 1
MANIFEST_NAME = "manifest.json"
METADATA_NAME = "metadata.json"
WEIGHTS_NAME = "weights.bin"
WEIGHT_INDEX_NAME = "weights.json"

_FIXED_NAMES = (MANIFEST_NAME, METADATA_NAME, WEIGHTS_NAME, WEIGHT_INDEX_NAME)
_FILE_NAME = re.compile(r"\w[\w.-]*", re.ASCII)  # without a separator or a drive, so it stays in the directory
_METADATA_TYPES = (bool, int, float, str)


class CallEntry(NamedTuple):
    model: str  # the name of an XML file
    inputs: list[str]
    outputs: list[str]


class StepEntry(NamedTuple):
    n_tokens: int
    n_rows: int
    n_outputs: int
    prelude: CallEntry | None
    calls: list[CallEntry]


@dataclass(frozen=True)
class Manifest:
    path: Path
    file_sizes: dict[str, int]
    context: int
    chunk: int
    fingerprint: str  # of the original model, for saved sequences
    token_weight_bytes: int
    kv_caches: list[str]
    states: list[str]
    steps: list[StepEntry]

    def read_file(self, name: str) -> bytes:
        with translate_read_errors(path := self.get_path(name)):
            return path.read_bytes()

    def get_path(self, name: str) -> Path:
        """Return the path of a file whose name and size have been checked."""
        if name not in self.file_sizes:
            raise FormatError(f"{self.path} is corrupt: `files` does not list {name!r}")
        return self.path.parent / name

    def read_metadata(self) -> GGUFFile:
        """Return the original file's metadata, which includes the tokenizer and chat template, without tensors."""
        with translate_parse_errors(self.get_path(METADATA_NAME)):
            metadata = json.loads(self.read_file(METADATA_NAME))
            for key, value in metadata.items():
                types = set(map(type, value)) if isinstance(value, list) else {type(value)}
                if len(types) > 1 or not types.issubset(_METADATA_TYPES):
                    raise TypeError(f"the value of {key!r} has no GGUF type")
        return GGUFFile(self.path.parent.absolute(), metadata, {})


def is_export_directory(directory: Path) -> bool:
    """Any one of the files may be missing, and other programs also use these names."""
    return sum((directory / name).exists() for name in _FIXED_NAMES) >= len(_FIXED_NAMES) - 1


def find_manifest(directory: Path) -> Path:
    _check_exists(path := directory / MANIFEST_NAME)
    return path


def is_manifest(path: Path) -> bool:
    return path.name == MANIFEST_NAME


def read_manifest(path: Path) -> Manifest:
    """Parse the manifest, and check that every file that it lists is complete."""
    with translate_read_errors(path), translate_parse_errors(path):
        fields = json.loads(path.read_bytes())
        if fields["format"] != FORMAT_VERSION:
            raise UnsupportedError(f"{path} has format {fields['format']!r}; this release reads {FORMAT_VERSION}")
        manifest = Manifest(
            path,
            {name: get_integer(fields["files"], name, minimum=0) for name in fields["files"]},
            get_integer(fields, "context"),
            get_integer(fields, "chunk"),
            str(fields["fingerprint"]),
            get_integer(fields, "token_weight_bytes", minimum=0),
            _get_strings(fields, "kv_caches"),
            _get_strings(fields, "states"),
            [_parse_step(step) for step in fields["steps"]],
        )
        listed_models = [entry["model"] for key in ("prefill", "decode") for entry in fields[key]]
        for name in (*manifest.file_sizes, *listed_models):
            if not _FILE_NAME.fullmatch(name):
                raise ValueError(f"{name!r} is not the name of a file in its directory")
    for name, expected_size in manifest.file_sizes.items():
        _check_exists(file := manifest.get_path(name))
        if (size := file.stat().st_size) != expected_size:
            raise FormatError(f"{file} is truncated or modified: it has {size:,} bytes, not {expected_size:,}")
    return manifest


def get_integer(fields: Mapping[Any, Any], key: str | int, minimum: int = 1) -> int:
    if type(value := fields[key]) is not int or value < minimum:
        raise ValueError(f"{key!r} must be an integer of at least {minimum}, not {value!r:.40}")
    return value


def _check_exists(path: Path) -> None:
    with translate_read_errors(path):
        if not path.is_file():
            raise FormatError(f"{path} is missing from the export; copy or export the directory again")


def _parse_step(fields: Mapping[str, Any]) -> StepEntry:
    n_tokens, n_rows, n_outputs = (get_integer(fields, key) for key in ("n_tokens", "n_rows", "n_outputs"))
    if not fields["calls"]:
        raise ValueError("a step has no calls")
    prelude = _parse_call(fields["prelude"]) if fields["prelude"] else None
    return StepEntry(n_tokens, n_rows, n_outputs, prelude, [_parse_call(call) for call in fields["calls"]])


def _parse_call(fields: Mapping[str, Any]) -> CallEntry:
    return CallEntry(str(fields["model"]), _get_strings(fields, "inputs"), _get_strings(fields, "outputs"))


def _get_strings(fields: Mapping[str, Any], key: str) -> list[str]:
    if not (isinstance(values := fields[key], list) and all(isinstance(value, str) for value in values)):
        raise TypeError(f"{key!r} must be a list of strings")
    return values
