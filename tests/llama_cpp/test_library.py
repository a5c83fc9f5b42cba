import ctypes
import shutil
import sys

import numpy as np
import pytest

import ov_frontend as ovf
from ov_frontend.llama_cpp import layout, library, structs
from tests.support.tiny_models import write_tiny_model


def test_missing_library_error_has_install_hint(no_library, tmp_path):
    with pytest.raises(ovf.UnsupportedError, match=r"'xverse'.*ov-frontend\[llama-cpp\].*OV_FRONTEND_LLAMA_CPP"):
        ovf.load(write_tiny_model(tmp_path / "x.gguf", "xverse"))
    with pytest.raises(ovf.UnsupportedError, match=r"ov-frontend\[llama-cpp\]"):
        ovf.load(write_tiny_model(tmp_path / "tiny.gguf"), graphs="llama.cpp")


def test_installed_package_is_located_without_import(no_library, tmp_path, monkeypatch):
    (tmp_path / "llama_cpp").mkdir()
    (tmp_path / "llama_cpp/__init__.py").write_text("raise SystemExit")
    monkeypatch.delitem(sys.modules, "llama_cpp")
    monkeypatch.syspath_prepend(tmp_path)
    assert library.find_library_directory() == tmp_path / "llama_cpp/lib"


def test_invalid_library_directory_raises_input_error(tmp_path, monkeypatch):
    monkeypatch.setenv("OV_FRONTEND_LLAMA_CPP", str(tmp_path))
    model_path = write_tiny_model(tmp_path / "tiny.gguf")
    with pytest.raises(ovf.InputError, match="no shared library named ggml-base"):
        ovf.load(model_path, graphs="llama.cpp")
    shutil.copy(model_path, tmp_path / "libggml-base.so")
    with pytest.raises(ovf.InputError, match="cannot open"):
        ovf.load(model_path, graphs="llama.cpp")


@pytest.mark.parametrize(
    ("class_name", "field", "struct_name"),
    [
        ("GgmlTensor", "view_src", "ggml_tensor"),
        ("GgmlDevice", "supports_op", "ggml_backend_device"),
        ("GgmlBackend", "graph_compute", "ggml_backend"),
        ("GgmlBufferType", "alloc_buffer_n", "ggml_backend_buffer"),
        ("GgmlBuffer", "clear", "ggml_backend_buffer"),
        ("GgmlGraph", "uid", "ggml_cgraph"),
        ("LlamaCppModelParams", "load_mode", "llama_model_params"),
        ("LlamaCppContextParams", "moe_cache_size", "llama_context_params"),
    ],
)
def test_struct_layout_mismatch_raises_unsupported_error(llama_directory, monkeypatch, class_name, field, struct_name):
    fields = list(getattr(structs, class_name)._fields_)
    fields.insert([name for name, _ in fields].index(field), ("added", ctypes.c_void_p))
    mismatched_struct = type(class_name, (ctypes.Structure,), {"_fields_": fields})
    monkeypatch.setattr(structs, class_name, mismatched_struct)
    if struct_name.endswith("_params"):
        monkeypatch.setitem(
            library._SIGNATURES, struct_name.replace("_params", "_default_params"), (mismatched_struct,)
        )
    monkeypatch.setattr(library, "open_ggml", library.open_ggml.__wrapped__)
    with pytest.raises(ovf.UnsupportedError, match=rf"with ggml \d.* layout of {struct_name};"):
        library.open_llama.__wrapped__(llama_directory)


def test_graph_is_copied_from_pointer(llama_directory, tmp_path):
    ggml = library.SharedLibraries(llama_directory, "ggml-base")
    (ggml_base,) = ggml._libraries
    for function, n_operands in ((ggml_base.ggml_mul_mat, 2), (ggml_base.ggml_relu, 1), (ggml_base.ggml_set_input, 0)):
        function.restype = ctypes.c_void_p
        function.argtypes = [ctypes.c_void_p] * (n_operands + 1)
    weight, x = np.random.default_rng(0).standard_normal((2, 3, 4), "f4")
    with layout.open_scratch_context(ggml) as context:
        leaves = [ggml.ggml_set_name(ggml.ggml_new_tensor_2d(context, 0, 4, 3), name) for name in (b"w", b"x")]
        for leaf, values in zip(leaves, (weight, x), strict=True):
            ctypes.memmove(ggml.ggml_get_data(leaf), values.tobytes(), values.nbytes)
        ggml_base.ggml_set_input(leaves[1])
        pointer = ggml.ggml_new_graph_custom(context, 8, False)
        ggml.ggml_build_forward_expand(pointer, ggml_base.ggml_relu(context, ggml_base.ggml_mul_mat(context, *leaves)))
        graphs = [ovf.Graph(pointer), ovf.Graph(ctypes.c_void_p(pointer), library=llama_directory)]
        ctypes.memset(ggml.ggml_get_data(leaves[0]), 0, weight.nbytes)  # each graph has copied the weight
    graphs[1].save(tmp_path / "copy.ggraph")
    for graph in (graphs[0], ovf.Graph.load(tmp_path / "copy.ggraph")):
        assert np.allclose(ovf.run(graph, precision="exact")[0], np.maximum(x @ weight.T, 0), atol=1e-6)
        assert [port.any_name for port in ovf.convert(graph).inputs] == ["x"]


@pytest.mark.parametrize("value", [None, 0, True, "model.ggraph", ctypes.c_void_p()])
def test_invalid_pointer_raises_input_error(value):
    with pytest.raises(ovf.InputError, match="pointer to a ggml_cgraph"):
        ovf.Graph(value)
