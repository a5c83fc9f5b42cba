"""A model file's tensors as graph leaves, with a record of which ones the builder used."""

import re
from dataclasses import dataclass, field, replace
from typing import Self

from op_table import ggml
from op_table.errors import FormatError, UnsupportedError
from op_table.ggml import Tensor
from op_table.ggml.dims import Dim
from ov_frontend.formats.gguf_file import GGUFFile
from ov_frontend.formats.lora import LORA_A_SUFFIX, LORA_B_SUFFIX

# Tensors that a graph may leave unused: a reranker's classifier, and scales for computing in 8 bits or fewer, which
# llama.cpp's default path also ignores.
_OPTIONAL_SUFFIXES = (".input_scale", ".k_scale", ".v_scale", "cls.output.weight", "cls.output.bias")
_MAX_REPORTED_NAMES = 3


@dataclass(frozen=True)
class Weights:
    file: GGUFFile
    layer: int | None = None
    _leaves: dict[str, Tensor] = field(default_factory=dict)
    _ignored_suffixes: list[str] = field(default_factory=list)

    def select_layer(self, layer: int) -> Self:
        return replace(self, layer=layer)

    def __contains__(self, name: str) -> bool:
        name = self.qualify_name(name)
        return name in self.file.tensors and not f".{name}".endswith(tuple(self._ignored_suffixes))

    def ignore_tensors(self, *suffixes: str) -> None:
        """Treat a tensor as absent if the last dot-separated components of its name equal one of `suffixes`."""
        self._ignored_suffixes.extend(f".{suffix}" for suffix in suffixes)

    def __call__(self, name: str, *ne: Dim | None) -> Tensor:
        """Return the leaf of the tensor `name`, which must have the sizes `ne`. None matches any size."""
        name = self.qualify_name(name)
        stored = self.file.tensors.get(name)
        if stored is None:
            raise FormatError(f"{self.file.path} lacks the tensor {name}")
        expected = [actual if n is None else n for actual, n in zip(stored.ne, (*ne, 1, 1, 1), strict=False)]
        if list(stored.ne) != expected or 0 in expected:
            raise FormatError(f"{self.file.path}: {name} has the sizes {list(stored.ne)}; expected {expected}")
        if stored.type.is_integer:
            raise UnsupportedError(f"{self.file.path}: the weight {name} has the unsupported type {stored.type}")
        if name not in self._leaves:
            self._leaves[name] = ggml.new_tensor(stored.type, stored.ne, name, role="weight", data=stored.data)
        return self._leaves[name]

    def get_optional(self, name: str, *ne: Dim | None) -> Tensor | None:
        return self(name, *ne) if name in self else None

    def get_lora_factors(self, name: str) -> tuple[Tensor, Tensor] | None:
        """Return LoRA's down and up projections for the matrix `name`, or None if it has no adapter."""
        if name + LORA_A_SUFFIX not in self:
            return None
        down = self(name + LORA_A_SUFFIX, None, None, None)
        return down, self(name + LORA_B_SUFFIX, None, None, down.ne[2])

    def check_all_used(self, skipped_layers: range = range(0)) -> None:
        """Raise UnsupportedError if a tensor outside `skipped_layers` is unused, since the results would be wrong.

        If a layer is selected, only its tensors are checked.
        """
        exempt_suffixes = tuple(
            suffix + lora_suffix
            for suffix in (*_OPTIONAL_SUFFIXES, *self._ignored_suffixes)
            for lora_suffix in ("", LORA_A_SUFFIX, LORA_B_SUFFIX)
        )
        selected = (name for name in self.file.tensors if name.startswith(self.qualify_name("")))
        required = [name for name in selected if not f".{name}".endswith(exempt_suffixes)]
        layers = {name: int(match[1]) for name in required if (match := re.match(r"blk\.(\d{1,9})\.", name))}
        unused = [name for name in required if name not in self._leaves and layers.get(name, -1) not in skipped_layers]
        if unused:
            names = ", ".join(map(repr, unused[:_MAX_REPORTED_NAMES]))
            if len(unused) > _MAX_REPORTED_NAMES:
                names += f" and {len(unused) - _MAX_REPORTED_NAMES} more"
            raise UnsupportedError(f"{self.file.path}: unsupported tensors {names}")

    def qualify_name(self, name: str) -> str:
        """Return `name` with the layer's prefix, as it is stored in the file."""
        return name if self.layer is None else f"blk.{self.layer}.{name}"
