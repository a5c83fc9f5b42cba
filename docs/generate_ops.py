"""Generate ops.md from the translator registry and the type table. A test fails if the page is out of date."""

import inspect
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import ov_frontend as ovf
from op_table.ggml.blocks import LAYOUTS
from op_table.ggml.tensor import VIEW_OPS
from op_table.ggml.types import TYPES, Type
from op_table.registry import TRANSLATORS, UNSUPPORTED_OPS, Translator
from ov_frontend import ggml

PAGE_TEMPLATE = """# Ops and types

This page lists the supported ggml ops and element types. `python docs/generate_ops.py` generates it.

## Ops

The view ops ({view_ops}) compute nothing.
They are [resolved from their shape, strides and offset](writes.md). Every other supported op has a translator:

| Ops | Description | File in `op_table/ops/` |
|---|---|---|
{op_rows}

## Unsupported ops

Converting a graph that contains one of these ops raises `UnsupportedError`.

| Ops | Reason |
|---|---|
{unsupported_rows}

A write to a tensor of a quantized type is also unsupported, as is a view that reinterprets one type as another.

## Types

Floating-point ops compute in f32, and each result is rounded to its tensor's type. An i64 value is exact in `run`; in a
converted model, plugins keep only its low 32 bits.

A quantized weight keeps ggml's values, stored as codes, scales and offsets. The group size is the number of values that
share a scale. The table compares the size of a 2048 × 64 matrix in ggml with the size of the constants that `convert`
creates for it with `precision="exact"`.

| Type | Code type | Group size | Bits per value, ggml | Bits per value, ov-frontend | Size ratio |
|---|---|---|---|---|---|
{type_rows}

A u4 code is an index into a lookup table of 16 integers. The CPU plugin expands these codes to i8 at compile time.

`precision="auto"` changes only q6_K. The fast kernels require a group size of 32, so each pair of its groups shares one
scale and uses 8-bit codes.
"""


def format_row(*cells: object) -> str:
    return "| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |"


def group_ops_by_value[T](values_by_op: Mapping[str, T]) -> dict[T, str]:
    """Return, for each distinct value, a Markdown list of the ops that map to it."""
    names_by_value = defaultdict(list)
    for name, value in sorted(values_by_op.items()):
        names_by_value[value].append(f"`{name}`")
    return {value: ", ".join(names) for value, names in names_by_value.items()}


def format_op_row(translator: Translator, op_names: str) -> str:
    description = inspect.getdoc(translator).splitlines()[0]
    return format_row(op_names, description, f"`{get_file_name(translator)}`")


def get_file_name(translator: Translator) -> str:
    return Path(inspect.getfile(translator)).name


def format_type_row(type_: Type) -> str:
    ne = [2048, 64]
    data = np.zeros(ne[0] * ne[1] // type_.block_size * type_.block_bytes, "u1")
    weight = ggml.new_tensor(type_, ne, role="weight", data=data)
    model = ovf.convert(ovf.Graph.of(ggml.mul_mat(weight, ggml.new_tensor("f32", ne[:1]))), "exact")
    constants = [op for op in model.get_ops() if op.get_type_name() == "Constant"]
    converted_bytes = sum(op.get_byte_size() for op in constants)
    code_type = max(constants, key=lambda op: op.get_byte_size()).get_element_type().get_type_name()
    group_size = LAYOUTS[type_.name].group_size if type_.name in LAYOUTS else ""
    bits_per_value = (f"{8 * n_bytes / weight.size:.2f}" for n_bytes in (data.size, converted_bytes))
    return format_row(f"`{type_}`", code_type, group_size, *bits_per_value, f"{converted_bytes / data.size:.2f}")


def render_page() -> str:
    # The types go first, because converting a graph populates TRANSLATORS.
    type_rows = [format_type_row(type_) for type_ in TYPES if not type_.is_integer]
    translators = sorted(group_ops_by_value(TRANSLATORS).items(), key=lambda item: (get_file_name(item[0]), item[1]))
    unsupported_ops = group_ops_by_value(UNSUPPORTED_OPS)
    return PAGE_TEMPLATE.format(
        view_ops=", ".join(f"`{op}`" for op in sorted(VIEW_OPS)),
        op_rows="\n".join(format_op_row(translator, op_names) for translator, op_names in translators),
        unsupported_rows="\n".join(format_row(op_names, reason) for reason, op_names in unsupported_ops.items()),
        type_rows="\n".join(type_rows),
    )


if __name__ == "__main__":
    Path(__file__).with_name("ops.md").write_text(render_page(), "utf-8")
