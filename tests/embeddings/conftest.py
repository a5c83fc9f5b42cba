import pytest

import ov_frontend as ovf
from tests.embeddings.tiny_models import write_bert


@pytest.fixture(scope="session")
def bert_file(tmp_path_factory):
    return write_bert(tmp_path_factory.mktemp("bert") / "bert.gguf")


@pytest.fixture(scope="session")
def bert(bert_file):
    return ovf.load(bert_file, precision="exact")
