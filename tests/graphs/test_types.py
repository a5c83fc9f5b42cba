import gguf
import numpy as np
import openvino as ov
import pytest

import ov_frontend as ovf
from op_table import ggml
from op_table.ggml.blocks import LAYOUTS, decode_blocks
from op_table.ggml.types import TYPES, get_type
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.device import Device
from ov_frontend.runtime.runners.graph import compile_graph
from tests.support.graphs import (
    compile_for_cpu,
    compute_nmse,
    convert_graph,
    count_executed_ops,
    create_leaf,
    create_quantized_weight,
    create_random_array,
    evaluate_tensor,
)

QUANTIZED_TYPES = [type_.name for type_ in TYPES if type_.is_quantized]
FOUR_OR_EIGHT_BITS = ["q4_0", "q4_1", "q4_K", "iq4_nl", "iq4_xs", "mxfp4", "nvfp4", "q8_0", "f8_e4m3"]


def dequantize_weight(weight):
    return decode_blocks(weight.type, weight.read_blocks())


@pytest.mark.parametrize("name", [name for name in LAYOUTS if name.upper() in gguf.GGMLQuantizationType.__members__])
def test_decoding_matches_gguf_package(name):
    weight = create_quantized_weight(name, 512, 6)
    gguf_type = gguf.GGMLQuantizationType[name.upper()]
    assert (gguf_type.value, *gguf.GGML_QUANT_SIZES[gguf_type]) == (
        weight.type.id,
        weight.type.block_size,
        weight.type.block_bytes,
    )
    if name == "q1_0":
        return  # the gguf package defines its block size, but cannot dequantize it
    expected = gguf.dequantize(weight.read_bytes().reshape(6, -1), gguf_type)
    np.testing.assert_array_equal(dequantize_weight(weight)[0, 0], expected)


@pytest.mark.parametrize(
    ("name", "block", "expected_prefix"),
    [
        ("q1_0", [0x00, 0x40, 0b1101] + [0] * 15, [2, -2, 2, 2, -2]),
        ("q2_0", [0x00, 0x38, 0b11100100] + [0] * 15, [-0.5, 0, 0.5, 1, -0.5]),
        ("f8_e4m3", [0xFE], [-448]),
        ("f8_e4m3", [0x03], [3 / 512]),
    ],
)
def test_decoding_of_types_missing_from_gguf_package(name, block, expected_prefix):
    assert decode_blocks(get_type(name), np.array([block], "u1"))[: len(expected_prefix)].tolist() == expected_prefix


@pytest.mark.parametrize("name", QUANTIZED_TYPES)
def test_matmul_gather_and_cast_match_dequantized_weight(name):
    weight = create_quantized_weight(name, 512, 32)
    x = create_random_array(3, 512)
    rows = np.array([31, 0, 7], "i4")
    second_half = ggml.view_2d(weight, 256, 4, weight.nb[1], weight.nb[1] // 2)
    consumers = (
        ggml.mul_mat(weight, create_leaf(x, "x")),
        ggml.get_rows(weight, create_leaf(rows, "rows")),
        ggml.cast(second_half, "f32"),
    )
    graph = ovf.Graph.of(*consumers)
    values = dequantize_weight(weight)[0, 0].astype("f8")
    converted_results = compile_for_cpu(graph)({"x": x[None, None], "rows": rows[None, None, None]}).to_tuple()
    for results in (ovf.run(graph, precision="exact"), converted_results):
        for actual, expected in zip(results, (x @ values.T, values[rows], values[:4, 256:]), strict=True):
            assert compute_nmse(expected, actual[0, 0]) < 1e-11
    assert compute_nmse(x @ values.T, evaluate_tensor(consumers[0], "auto")[0, 0]) < 2e-4


@pytest.mark.parametrize("name", [*QUANTIZED_TYPES, "f16", "bf16"])
def test_weights_stay_packed_in_saved_model(name, tmp_path):
    weight = create_quantized_weight(name, 1024, 64)
    ov.save_model(
        convert_graph(ovf.Graph.of(ggml.mul_mat(weight, create_leaf(create_random_array(1, 1024))))),
        tmp_path / "m.xml",
        False,
    )
    size = (tmp_path / "m.bin").stat().st_size
    assert size <= (1.1 * weight.nbytes if name in (*FOUR_OR_EIGHT_BITS, "f16", "bf16") else weight.size * 9.1 / 8)
    actual = ov.compile_model(tmp_path / "m.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(
        create_random_array(1, 1024)[None, None]
    )
    assert compute_nmse(create_random_array(1, 1024) @ dequantize_weight(weight)[0, 0].T, actual[0][0, 0]) < 1e-3


@pytest.mark.parametrize("name", [*LAYOUTS, "f16"])
def test_plugin_keeps_weights_packed(name):
    model = compile_for_cpu(
        ovf.Graph.of(ggml.mul_mat(create_quantized_weight(name, 512, 64), create_leaf(create_random_array(1, 512)))),
        "auto",
    )
    constants = [op for op in model.get_runtime_model().get_ops() if op.get_rt_info()["layerType"] == "Const"]
    largest = max(constants, key=lambda op: np.prod(op.get_output_shape(0)))
    assert largest.get_output_element_type(0).bitwidth <= (16 if name == "f16" else 8)


def test_decoding_matches_ggml(reference):
    graph = ovf.Graph.of(*(ggml.cast(create_quantized_weight(name, 512, 4), "f32") for name in QUANTIZED_TYPES))
    for name, expected, actual in zip(
        QUANTIZED_TYPES, reference.compute_graph(graph), ovf.run(graph, precision="exact"), strict=True
    ):
        assert compute_nmse(expected, actual) < 1e-13, name


@pytest.mark.parametrize("width", [256, 1024, 1280])
@pytest.mark.parametrize("name", ["q4_1", "q5_1", "q2_K", "q4_K", "q5_K"])
def test_block_offsets_need_one_matmul_on_cpu(name, width):
    weight = create_quantized_weight(name, width, 32)
    x = create_random_array(3, width) + 0.5
    rows = np.array([31, 0, 7], "i4")
    consumers = (
        ggml.mul_mat(weight, create_leaf(x, "x")),
        ggml.get_rows(weight, create_leaf(rows, "rows")),
        ggml.cast(weight, "f32"),
    )
    values = dequantize_weight(weight)[0, 0]
    no_dynamic_quantization = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    results = ovf.run(ovf.Graph.of(*consumers), config=no_dynamic_quantization)
    for actual, expected in zip(results, (x @ values.T, values[rows], values), strict=True):
        assert compute_nmse(expected, actual[0, 0]) < 1e-4
    compiler = Compiler(Device.for_inference("CPU", "auto"))
    assert count_executed_ops(compile_graph(ovf.Graph.of(consumers[0]), compiler))["FullyConnected"] == 1
