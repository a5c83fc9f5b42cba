"""The files of a model directory or Hub repository."""

import io
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from op_table.errors import FormatError
from ov_frontend.formats.checkpoint.json_config import JsonConfig
from ov_frontend.formats.magic import reject_lfs_pointer
from ov_frontend.formats.reading import translate_parse_errors, translate_read_errors

_CHECKPOINT_SUFFIXES = (".json", ".safetensors", ".model", ".jinja", ".txt")


@dataclass(frozen=True)
class ModelFiles:
    """A model's files. `identity` changes when any of them does, and `fetch_file` downloads one if necessary."""

    origin: str
    names: frozenset[str]
    identity: object
    fetch_file: Callable[[str], Path]

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        with translate_read_errors(directory):
            # sentence-transformers stores its pooling config in a subdirectory.
            paths = [*directory.iterdir(), *directory.glob("*Pooling/config.json")]
            stats = {path.relative_to(directory).as_posix(): path.stat() for path in paths if path.is_file()}
        checkpoint_names = sorted(name for name in stats if name.endswith(_CHECKPOINT_SUFFIXES))
        versions = [(name, stats[name].st_size, stats[name].st_mtime_ns) for name in checkpoint_names]
        directory = directory.resolve()
        return cls(str(directory), frozenset(stats), (str(directory), versions), directory.joinpath)

    def read_bytes(self, name: str) -> bytes:
        path = self.fetch_file(name)
        with translate_read_errors(path):
            content = path.read_bytes()
        reject_lfs_pointer(f"{self.origin}/{name}", content)
        return content

    def read_text(self, name: str) -> str:
        try:
            return io.TextIOWrapper(io.BytesIO(self.read_bytes(name)), "utf-8-sig").read()
        except UnicodeError:
            raise FormatError(f"{self.origin}/{name} is not UTF-8 text; save it in that encoding") from None

    def read_config(self, name: str) -> JsonConfig:
        """Return the JSON object in the file `name`, or an empty one if the file does not exist."""
        location = f"{self.origin}/{name}"
        with translate_parse_errors(location):
            values = json.loads(self.read_bytes(name)) if name in self.names else {}
        if not isinstance(values, dict):
            raise FormatError(f"{location} should contain a JSON object")
        return JsonConfig(location, values)
