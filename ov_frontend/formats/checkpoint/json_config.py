"""Type-checked access to a checkpoint's JSON objects."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from op_table.errors import FormatError, UnsupportedError

_REQUIRED: Any = object()


@dataclass(frozen=True)
class JsonConfig:
    """A JSON object, with its `location` for error messages. A null value counts as absent."""

    location: str
    values: dict[str, Any]

    def get_value[T](self, key: str, value_type: type[T], default: T = _REQUIRED) -> T:
        """Return the value for `key`, which must be a `value_type`, and present unless `default` is passed."""
        value = self.values.get(key)
        if value is None:
            if default is _REQUIRED:
                raise FormatError(f"{self.location} lacks {key}")
            return default
        if value_type is float and type(value) is int:
            value = float(value)
        elif value_type is int and type(value) is float and value.is_integer():
            value = int(value)
        if type(value) is not value_type:
            raise FormatError(
                f"{self.location}: {key} should be of type {value_type.__name__}, not {_format_value(value)}"
            )
        return value

    def get_positive[T: (int, float)](self, key: str, value_type: type[T], default: T = _REQUIRED) -> T:
        """Return the number for `key`, which must be positive and fit in GGUF's 32-bit types."""
        value = self.get_value(key, value_type, default)
        if not 0 < value < (2**32 if value_type is int else 1e38):
            raise FormatError(f"{self.location}: {key} cannot be {value}")
        return value

    def get_section(self, key: str) -> JsonConfig:
        return JsonConfig(f"{self.location}: {key}", self.get_value(key, dict, {}))

    def require_values(self, supported_values: Mapping[str, object]) -> None:
        """Raise `UnsupportedError` if a key of `supported_values` is present with another value."""
        for key, value in supported_values.items():
            if self.values.get(key) not in (None, value):
                self.reject_key(key)

    def reject_key(self, key: str) -> NoReturn:
        raise UnsupportedError(f"{self.location}: {key} = {_format_value(self.values.get(key))} is not supported")


def _format_value(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 300 else text[:300] + "..."
