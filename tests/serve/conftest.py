import pytest

import ov_frontend as ovf
from tests.embeddings.tiny_models import write_bert, write_t5
from tests.serve.servers import run_server
from tests.speech.tiny_models import write_tiny_whisper as write_whisper
from tests.support.hybrids import write_hybrid
from tests.support.tiny_models import write_tiny_model


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("served")
    paths = {
        "llama": write_tiny_model(directory / "llama.gguf", settings={"context_length": 100_000}),
        "mamba": write_hybrid(directory / "mamba.gguf", "mamba"),
        "t5": write_t5(directory / "t5.gguf"),
        "bert": write_bert(directory / "bert.gguf", n_labels=1),
        "org/whisper": write_whisper(directory / "whisper.bin"),
    }
    return {name: ovf.load(path, precision="exact") for name, path in paths.items()}


@pytest.fixture(scope="package")
def server(models):
    with run_server(models) as handle:
        yield handle


@pytest.fixture
def client(server):
    return server.client
