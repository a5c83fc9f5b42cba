import gc
import os
from functools import partial
from pathlib import Path

import pytest

import ov_frontend  # noqa: F401 (first, so that a test that imports openvino sends no telemetry)
from tests.references import llama_model
from tests.references.recorder import uses_recordings
from tests.references.reference import Reference


def pytest_configure(config):
    config.addinivalue_line("markers", "recorded: compares with a recorded result of ggml, llama.cpp or whisper.cpp")


def pytest_itemcollected(item):
    if uses_recordings(item):
        item.add_marker("recorded")


def _find_directory_or_skip(variable, default, description):
    directory = Path(os.environ.get(variable, default))
    if not (directory.is_dir() and (variable in os.environ or default)):
        pytest.skip(f"needs {description}; set {variable} to its directory")
    return directory


@pytest.fixture(scope="session")
def corpus():
    """The directory of the conformance corpus: graphs and tiny models, with ggml's results."""
    default = Path(__file__).parents[2] / "shared/corpus"
    return _find_directory_or_skip("OV_FRONTEND_CORPUS", default, "the conformance corpus")


@pytest.fixture(scope="session")
def peers():
    """The directory with a llama.cpp build in `llama/bin`, its source in `llama-src`, and real models in `models`."""
    return _find_directory_or_skip("OV_FRONTEND_PEERS", "", "llama.cpp and real model files")


@pytest.fixture(scope="session")
def genai_python(peers):
    """The interpreter of GenAI's separate environment, which it needs because it pins another OpenVINO version."""
    if not (python := peers / "genai/bin/python").exists():
        pytest.skip("needs OpenVINO GenAI in the `genai` directory of OV_FRONTEND_PEERS")
    return python


@pytest.fixture(autouse=True, scope="module")
def _frozen_heap():
    """Freeze the objects of earlier tests, which every gc.collect() in a memory test would otherwise traverse."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _isolated_cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("OV_FRONTEND_CACHE", str(tmp_path / "ov-frontend-cache"))


@pytest.fixture
def reference(request):
    """The recorded results of ggml, llama.cpp and whisper.cpp for this test. `python -m tests.references` records."""
    return Reference(request.node)


@pytest.fixture
def llama_logits(peers):
    """A function of (model_path, token_ids) that runs llama.cpp, and returns its logits at every position."""
    return partial(llama_model.compute_logits, peers / "llama/bin")
