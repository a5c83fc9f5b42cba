"""Tests of `inspect` on an architecture that has no builder."""

from ov_frontend import explore
from tests.support.tiny_models import write_tiny_model


def test_missing_library_reports_install_hint(no_library, tmp_path):
    info = explore.inspect(write_tiny_model(tmp_path / "x.gguf", "xverse"))
    assert not info.supported and info.parameters > 0
    assert "'xverse' has no builder" in repr(info) and "OV_FRONTEND_LLAMA_CPP" in repr(info)


def test_llama_cpp_decides_architecture_support(model_path, tmp_path):
    known, unknown = (explore.inspect(write_tiny_model(tmp_path / name, name)) for name in ("xverse", "novel"))
    assert (known.supported, known.graphs) == (True, "llama.cpp") and "with llama.cpp's graphs" in repr(known)
    assert not unknown.supported and "unknown model architecture: 'novel'" in unknown.reason
    assert str(tmp_path) not in unknown.reason
    assert explore.inspect(model_path).graphs == "builders"
