"""The weight layouts that the NPU benchmarks compare."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest.mock import patch

import numpy as np

from op_table.ggml import to_int
from op_table.ggml.blocks import decode_blocks
from op_table.ggml.tensor import Tensor
from op_table.target import Target, WeightLayout
from op_table.weights.constants import copy_to_constant
from op_table.weights.decompression import PackedWeight, pack_weight
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.device import Device

LAYOUT_NAMES = ("rows", "packed", "groups128")


@contextmanager
def create_layout_compiler(device_name: str, layout_name: str) -> Iterator[Compiler]:
    """Yield a compiler of static models. It has no disk cache, since "groups128" is not a layout of the library."""
    device = Device.for_export(device_name, "auto", static=True)
    if layout_name == "packed":
        device = replace(device, target=replace(device.target, weight_layout=WeightLayout.F16_SCALES))
    is_patched = layout_name == "groups128"
    with patch("ov_frontend.translate.memory.pack_weight", _pack_groups_of_128) if is_patched else nullcontext():
        yield Compiler(device)


def _pack_groups_of_128(tensor: Tensor, target: Target) -> PackedWeight:
    """Requantize a layer's matrix by Q4_0's rule, in groups of 128. Other weights get one 8-bit scale per row."""
    width, row_count = map(to_int, tensor.ne[:2])
    if not tensor.owner.name.startswith("blk.") or width % 128 or tensor.ne[2:] != (1, 1):
        return pack_weight(tensor, target)
    groups = decode_blocks(tensor.type, tensor.read_blocks()).reshape(row_count, -1, 128)
    scales = (np.take_along_axis(groups, abs(groups).argmax(2, keepdims=True), 2) / -8).astype("f2")
    codes = np.rint(groups / np.where(scales == 0, 1, scales).astype("f4")).clip(-8, 7).astype("i1").view("u1")
    packed_codes = copy_to_constant(codes[..., ::2] & 15 | codes[..., 1::2] << 4, "i4", groups.shape)
    return PackedWeight(
        (row_count, width), packed_codes, None, (copy_to_constant(scales, "f16", groups.shape[:2]),), ()
    )
