"""Validated access to the metadata under a model's architecture prefix."""

from typing import NoReturn

from op_table.errors import FormatError, UnsupportedError
from ov_frontend.formats.gguf_file import GGUFFile

# ggml stores op parameters as int32 and float32.
_MAX_SIZE = 2**31 - 1
_MIN_FLOAT = 1e-38
_MAX_FLOAT = 1e38


class Hyperparameters:
    def __init__(self, file: GGUFFile) -> None:
        self.file = file
        self.prefix = file.get_metadata("general.architecture", str) + "."

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.file.metadata

    def get_value[T](self, key: str, default: T) -> T:
        """Return the value of `key`, which must have the type of `default`."""
        return self.file.get_metadata(self.prefix + key, type(default), default)

    def get_size(self, key: str, default: int | None = None, layer: int | None = None, minimum: int = 1) -> int:
        """Return an integer of at least `minimum`. If `layer` is set, the file may store a list that it indexes."""
        value = self.file.metadata.get(self.prefix + key, default)
        if isinstance(value, list) and layer is not None and layer < len(value):
            value = value[layer]
        if not isinstance(value, int) or not minimum <= value <= _MAX_SIZE:
            self._reject_value(key, value)
        return int(value)

    def get_float(self, key: str, default: float | None = None, positive: bool = False) -> float:
        """Return a non-negative float. If `positive`, 0 is rejected too."""
        value = self.file.metadata.get(self.prefix + key, default)
        if not isinstance(value, int | float):
            self._reject_value(key, value)
        if not (_MIN_FLOAT <= value <= _MAX_FLOAT or (value == 0 and not positive)):
            self._reject_value(key, value)
        return float(value)

    def get_choice[T](self, key: str, *choices: T) -> T:
        """Return the value of `key`, which must be in `choices`. The first choice is the default."""
        value = self.get_value(key, choices[0])
        if value not in choices:
            raise UnsupportedError(f"{self.file.path}: {self.prefix}{key} = {value!r} is not supported")
        return value

    def _reject_value(self, key: str, value: object) -> NoReturn:
        reason = "is missing" if value is None else f"cannot be {value!r:.60}"
        raise FormatError(f"{self.file.path}: the metadata key {self.prefix}{key} {reason}")
