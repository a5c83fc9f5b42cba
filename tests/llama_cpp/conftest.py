import sys

import pytest

from tests.support.tiny_models import write_tiny_model


@pytest.fixture
def llama_directory(peers, monkeypatch):
    directory = peers / "llama/bin"
    monkeypatch.setenv("OV_FRONTEND_LLAMA_CPP", str(directory))
    return directory


@pytest.fixture
def no_library(monkeypatch):
    monkeypatch.delenv("OV_FRONTEND_LLAMA_CPP", raising=False)
    monkeypatch.setitem(sys.modules, "llama_cpp", None)


@pytest.fixture
def model_path(tmp_path, llama_directory):
    return write_tiny_model(tmp_path / "my modèle.gguf", settings={"context_length": 1024})
