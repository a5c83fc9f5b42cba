import pytest

import ov_frontend as ovf
from tests.support.tiny_models import write_tiny_model


@pytest.fixture(scope="session")
def llama_path(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny-model") / "my modèle.gguf")


@pytest.fixture(scope="session")
def model(llama_path):
    return ovf.load(llama_path, precision="exact")
