import json
import zipfile
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import ov_frontend as ovf
from op_table import ggml
from ov_frontend.formats import ggraph
from tests.support.graphs import create_leaf, create_quantized_weight, create_random_array


@pytest.fixture
def graph():
    cache = create_leaf(np.zeros((4, 8), "f2"), "cache", cache="slots")
    matmul = ggml.mul_mat(create_quantized_weight("q4_0", 32, 8), create_leaf(create_random_array(2, 32), "x"))
    write = ggml.cpy(matmul, ggml.view_2d(cache, 8, 2, 16, 16))
    return ovf.Graph.of(ggml.cast(ggml.scale(cache, 0.5, 2), "f32"), writes=[write])


def save_mutated_graph(graph, path, mutate, compression=zipfile.ZIP_STORED):
    graph.save(path)
    with zipfile.ZipFile(path) as archive:
        document, data = json.loads(archive.read("graph.json")), archive.read("data.bin")
    mutate(document, {tensor["name"] or tensor["op"]: tensor for tensor in document["tensors"]})
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("graph.json", json.dumps(document))
        archive.writestr("data.bin", data)
    return path


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
def test_save_and_load_round_trip(graph, tmp_path, compression):
    loaded = ovf.Graph.load(save_mutated_graph(graph, tmp_path / "naïve graph", lambda *_: None, compression))
    fields = ("op", "type", "ne", "nb", "op_params", "view_offs", "name", "role", "cache")
    for original, restored in zip(graph.tensors, loaded.tensors, strict=True):
        assert [getattr(original, name) for name in fields] == [getattr(restored, name) for name in fields]
    for expected, actual in zip(ovf.run(graph), ovf.run(loaded), strict=True):
        np.testing.assert_array_equal(actual, expected)
    assert len(ovf.convert(tmp_path / "naïve graph").outputs) == 2


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda document, tensors: tensors["VIEW"].update(view_offs=48), "outside its buffer"),
        (lambda document, tensors: tensors["VIEW"].update(view_offs=-2), "view_offs"),
        (lambda document, tensors: tensors["VIEW"].update(view_offs=1), "not block-aligned"),
        (lambda document, tensors: tensors["MUL_MAT"]["src"].append(document["nodes"][2]), "cycle"),
        (lambda document, tensors: tensors["MUL_MAT"].update(src=[0, 99]), "99 is not the index"),
        (lambda document, tensors: document.update(outputs=[-1]), "-1 is not the index"),
        (lambda document, tensors: document["nodes"].reverse(), "before it is computed"),
        (lambda document, tensors: tensors["x"].update(data=[0, 4]), "4 of 256 bytes"),
        (lambda document, tensors: tensors["x"].update(data=[10**6, 256]), "outside data.bin"),
        (lambda document, tensors: tensors["x"].update(ne=[32, 2]), "ne should be 4"),
        (lambda document, tensors: document.update(outputs=[0] * 300), "repeats 299"),
        (lambda document, tensors: tensors["x"].update(role="unknown"), "role"),
        (lambda document, tensors: tensors["SCALE"].update(ne=[2**20] * 4), "above the limit"),
        (lambda document, tensors: tensors["SCALE"].update(nb=[2**20, 16, 64, 64]), "strides that do not fit"),
        (lambda document, tensors: tensors["q4_0"].update(ne=[32, 2**20, 1, 1], nb=[0] * 4), "strides that do not fit"),
        (lambda document, tensors: tensors["x"].update(name="\ud800"), "not valid Unicode"),
        (lambda document, tensors: tensors["SCALE"].pop("type"), "lacks 'type'"),
        (lambda document, tensors: document.update(tensors=[1]), "not an object"),
    ],
)
def test_corrupt_graph_raises_format_error(graph, tmp_path, mutate, message):
    with pytest.raises(ovf.FormatError, match=message):
        ovf.Graph.load(save_mutated_graph(graph, tmp_path / "g", mutate))


@pytest.mark.parametrize(
    "mutate",
    [
        lambda document, tensors: tensors["MUL_MAT"]["src"].pop(),
        lambda document, tensors: tensors["x"].update(ne=[16, 2, 1, 1]),
    ],
)
def test_operand_mismatch_error_names_the_node(graph, tmp_path, mutate):
    with pytest.raises(ovf.FormatError, match=r"MUL_MAT .* is malformed"):
        ovf.run(ovf.Graph.load(save_mutated_graph(graph, tmp_path / "g", mutate)))


def test_null_operands_are_accepted(graph, tmp_path):
    def pad_operands(document, _):
        for tensor in document["tensors"]:
            tensor["src"] = (tensor.get("src", []) + [None] * 10)[:10]

    np.testing.assert_array_equal(
        ovf.run(ovf.Graph.load(save_mutated_graph(graph, tmp_path / "g", pad_operands)))[0], ovf.run(graph)[0]
    )


def test_newer_format_version_raises_unsupported_error(graph, tmp_path):
    with pytest.raises(ovf.UnsupportedError, match="format 2"):
        ovf.Graph.load(save_mutated_graph(graph, tmp_path / "g", lambda document, tensors: document.update(format=2)))


def test_inflation_limit_rejects_archive_and_save_stays_within_it(tmp_path, monkeypatch):
    zeros = ovf.Graph.of(ggml.neg(create_leaf(np.zeros(1 << 18, "f4"))))
    zeros.save(tmp_path / "g")
    monkeypatch.setattr(ggraph, "MAX_INFLATED_BYTES", 1000)
    with pytest.raises(ovf.FormatError, match="inflates to 1,048,576 bytes"):
        ovf.Graph.load(tmp_path / "g")
    zeros.save(tmp_path / "g")
    assert len(ovf.Graph.load(tmp_path / "g").nodes) == 1


def test_json_size_limit_applies_to_save_and_load(graph, tmp_path, monkeypatch):
    graph.save(tmp_path / "g")
    monkeypatch.setattr(ggraph, "MAX_JSON_BYTES", 100)
    with pytest.raises(ovf.FormatError, match="above the limit of 100"):
        ovf.Graph.load(tmp_path / "g")
    with pytest.raises(ovf.InputError, match="too large"):
        graph.save(tmp_path / "g")


def test_oversized_result_raises_device_error(tmp_path, monkeypatch):
    ovf.Graph.of(ggml.repeat(create_leaf(create_random_array(1)), 2**15, 2**15)).save(tmp_path / "g")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=8e9))
    for load_function in (ovf.convert, lambda path: ovf.run(ovf.Graph.load(path))):
        with pytest.raises(ovf.DeviceError, match=r"REPEAT .* needs about 17\.2 GB"):
            load_function(tmp_path / "g")


def test_parameter_beyond_32_bits_raises_input_error():
    with pytest.raises(ovf.InputError, match="does not fit"):
        ggml.node("ROPE", "f32", [2], n_ctx_orig=2**31)


def test_truncated_or_missing_file_raises(graph, tmp_path):
    graph.save(tmp_path / "g")
    (tmp_path / "g").write_bytes((tmp_path / "g").read_bytes()[:-30])
    with pytest.raises(ovf.FormatError, match=r"is not a \.ggraph file"):
        ovf.Graph.load(tmp_path / "g")
    with pytest.raises(ovf.InputError, match="cannot read"):
        ovf.Graph.load(tmp_path / "absent")


def test_failed_save_preserves_existing_file(graph, tmp_path):
    graph.save(tmp_path / "g")
    with pytest.raises(ovf.InputError, match="bind the symbols n"):
        ovf.Graph.of(ggml.new_tensor("f32", [ggml.symbol("n")])).save(tmp_path / "g")
    with pytest.raises(ovf.InputError, match="cannot write"):
        graph.save(tmp_path / "absent" / "g")
    assert len(ovf.Graph.load(tmp_path / "g").nodes) == len(graph.nodes)
    assert [path.name for path in tmp_path.iterdir()] == ["g"]
