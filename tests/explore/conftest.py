import pytest

import ov_frontend as ovf
from tests.embeddings.tiny_models import write_bert, write_t5
from tests.speech import tiny_models as speech
from tests.support.hybrids import write_hybrid
from tests.support.tiny_models import write_tiny_model

MODEL_WRITERS = {
    "llama": lambda path: write_tiny_model(path, n_layers=3),
    "hybrid": lambda path: write_hybrid(path, "lfm2"),
    "whisper": speech.write_tiny_whisper,
    "bert": write_bert,
    "t5": write_t5,
}


@pytest.fixture(scope="session")
def model_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("private-directory")
    return {
        model_name: write_model(directory / f"secret-{model_name}") for model_name, write_model in MODEL_WRITERS.items()
    }


@pytest.fixture(scope="session")
def model(model_paths):
    return ovf.load(model_paths["llama"], precision="exact")
