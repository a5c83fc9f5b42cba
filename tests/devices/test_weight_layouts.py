from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import psutil
import pytest

import ov_frontend as ovf
from op_table import ggml
from op_table.ggml.blocks import decode_blocks
from op_table.ggml.types import get_type
from op_table.kernels.matrix import MatrixShape
from op_table.kernels.selection import create_random_blocks
from op_table.target import Target
from op_table.weights.decompression import pack_weight
from op_table.weights.row_scales import quantize_rows
from ov_frontend import explore
from tests.explore.test_displays import extract_svg_text
from tests.support.graphs import compute_nmse
from tests.support.tiny_models import create_token_ids, write_tiny_model


def read_constant(value):
    return value.output.get_node().get_tensor_view().data


@pytest.mark.parametrize("type_name", ["q4_0", "q4_1", "q8_0", "q2_K", "q4_K", "q6_K", "iq4_xs", "mxfp4"])
def test_row_scales_are_within_half_a_step(type_name):
    type_ = get_type(type_name)
    blocks = create_random_blocks(type_, MatrixShape(1, 600, 512), np.random.default_rng(0))  # several chunks
    tensor = ggml.new_tensor(type_, [512, 600], "w", role="weight", data=blocks.reshape(-1))
    weight = pack_weight(tensor, Target.for_npu("auto"))
    codes = read_constant(weight.codes)[:, 0]
    scales = read_constant(weight.scale[0]).astype("f4")
    assert (abs(codes * scales - decode_blocks(type_, blocks)[0]) <= 0.501 * scales).all()
    assert (abs(codes).max(1) >= 120).all()


def test_zero_subnormal_and_non_finite_rows():
    values = np.array([[0, 0], [1.1e-5, -1e-5], [np.nan, 1], [np.inf, 1]], "f4")
    codes, scales = quantize_rows(values.copy())
    np.testing.assert_allclose(codes[:2] * scales[:2].astype("f4"), values[:2], rtol=0.01)
    assert not np.isfinite(scales[2:]).any()


@pytest.mark.parametrize(("type_name", "falls_back"), [("q4_0", True), ("q8_0", False)])
def test_groups_are_kept_if_larger_layout_does_not_fit(tmp_path, monkeypatch, caplog, type_name, falls_back):
    path = write_tiny_model(tmp_path / "m.gguf", type_name=type_name, n_embd=256)
    token_ids = create_token_ids(8)
    expected = ovf.load(path, precision="exact").sequence().extend(token_ids)
    requantize = Mock(wraps=quantize_rows)
    monkeypatch.setattr("op_table.weights.packing.quantize_rows", requantize)
    with monkeypatch.context() as patch:
        free_bytes = path.stat().st_size * (3 if falls_back else 1.5)
        patch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=free_bytes))
        model = ovf.load(path, static=True, chunk=8)
    assert ("keeping the file's groups" in caplog.text) == falls_back
    assert compute_nmse(expected, model.sequence().extend(token_ids)) < 5e-3
    assert requantize.called != falls_back


def test_translation_for_npu_needs_no_npu(tmp_path):
    translation = explore.translation(write_tiny_model(tmp_path / "m.gguf", type_name="q4_0"), device="NPU")
    lowering = translation["blk.0.ffn_down"]
    (codes,) = (
        value for node in lowering.operations for value in node.input_values() if value.element_type.bitwidth < 16
    )
    assert (codes.element_type.get_type_name(), codes.shape[1]) == ("i8", 1)
    assert not lowering.kernels
    assert "NPU" in str(translation) and "runs as" not in str(translation)
    assert "MatMul" in extract_svg_text(translation.draw("blk.0.ffn_down"))
