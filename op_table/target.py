"""The capabilities of the device that a graph is translated for."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Self

from op_table.errors import InputError
from op_table.kernels.instruction_sets import InstructionSet
from op_table.registry import TRANSLATORS, Registry


class WeightLayout(Enum):
    """How the scales and offsets of quantized weights are stored. With "exact" precision, scales have no rounding."""

    # Lookup-table types such as IQ4_NL stay at 4 bits, and scales stay separate factors. This is the smallest layout,
    # but a plugin expands it slowly and keeps both copies, so it is only for models that are saved.
    COMPACT = auto()
    OFFSET_COLUMNS = auto()  # one f32 scale per group, and offsets as quantized columns of the matrix
    F16_SCALES = auto()  # one f16 scale and one f16 offset per group
    ROW_SCALES = auto()  # requantized to 8 bits, with one f16 scale per row and no offsets; never for "exact"


@dataclass(frozen=True)
class Target:
    """The defaults describe the CPU plugin, with the weight layout of `convert`."""

    precision: str = "auto"
    weight_layout: WeightLayout = WeightLayout.COMPACT
    f16_safe: bool = False  # emit patterns that do not overflow or lose positions in f16
    supports_loops: bool = True  # a Loop compiles to a loop, and its results are correct
    supports_any_broadcast: bool = True  # a Multiply may broadcast next to an axis of size 2
    supports_grouped_matmul: bool = True
    supports_paged_attention: bool = True
    fuses_gather: bool = True  # a Gather fuses with the decompression of its table
    prefers_gather: bool = True  # a Gather permutes single elements faster than Slice and Concat do
    # For the JIT-compiled matmul kernels. With None, a model has only standard OpenVINO operations.
    instruction_set: InstructionSet | None = None
    registry: Registry = field(default_factory=lambda: TRANSLATORS, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.precision not in ("auto", "exact"):
            raise InputError(f"precision must be 'auto' or 'exact', not {self.precision!r}")

    @classmethod
    def for_cpu(cls, precision: str) -> Self:
        return cls(precision, WeightLayout.OFFSET_COLUMNS)

    @classmethod
    def for_accelerator(cls, precision: str) -> Self:
        """Return the target of a GPU or an NPU. It uses only operations that every plugin has."""
        return cls(
            precision,
            WeightLayout.F16_SCALES,
            f16_safe=True,
            supports_loops=False,
            supports_any_broadcast=False,
            supports_grouped_matmul=False,
            supports_paged_attention=False,
            fuses_gather=False,
            prefers_gather=False,
        )

    @classmethod
    def for_npu(cls, precision: str) -> Self:
        """Return the target of an NPU, and of any device that runs an NPU's static models."""
        target = cls.for_accelerator(precision)
        return target if target.exact else replace(target, weight_layout=WeightLayout.ROW_SCALES)

    @property
    def exact(self) -> bool:
        return self.precision == "exact"

    @property
    def cache_type(self) -> str:
        """The element type of a KV cache."""
        return "f32" if self.exact else "f16"
