import json
import re
import runpy
from pathlib import Path

import httpx2
import pytest
from huggingface_hub import errors

import ov_frontend as ovf
from ov_frontend.formats.sources import resolve
from tests.support.placeholders import LANGUAGE_MODEL_ID
from tests.support.tiny_models import write_tiny_model

NOTEBOOK_DIRECTORY = Path(__file__).parents[2] / "notebooks"
parametrize_notebooks = pytest.mark.parametrize(
    "path", sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb")), ids=lambda path: path.stem
)
# These take a minute with the real model, so that run requires the peers. The values are the weight types they load.
SLOW_NOTEBOOKS = {"5_static_models_for_the_npu": ["Q8_0"], "6_quantisation_fidelity_and_speed": ["F16", "Q8_0", "Q4_0"]}


def read_code_cells(path):
    return [cell for cell in json.loads(path.read_text("utf-8"))["cells"] if cell["cell_type"] == "code"]


def read_source_code(path):
    return "".join(line for cell in read_code_cells(path) for line in cell["source"])


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    """One cache directory for all notebooks, so that each checkpoint is imported once."""
    return tmp_path_factory.mktemp("cache")


def run_notebook(path):
    runpy.run_path(str(NOTEBOOK_DIRECTORY / "refresh.py"))["execute_notebook"](path)


def is_hub_unavailable(error):
    """Return whether the network or the Hub caused `error`, rather than a fault in the product or its client."""
    network_errors = httpx2.TransportError, errors.HfHubHTTPError, errors.OfflineModeIsEnabled
    return error is not None and (isinstance(error, network_errors) or is_hub_unavailable(error.__cause__))


@parametrize_notebooks
def test_notebook_runs(path, shared_cache, monkeypatch, request):
    if path.stem in SLOW_NOTEBOOKS:
        request.getfixturevalue("peers")
    monkeypatch.setenv("OV_FRONTEND_CACHE", str(shared_cache))
    for name in re.findall(r'"((?:HuggingFaceTB|openai)/[\w.-]+)"', read_source_code(path)):
        try:
            resolve(name)
        except ovf.InputError as error:
            if not is_hub_unavailable(error):
                raise
            pytest.skip(f"needs {name}: {error}")
    run_notebook(path)


@pytest.mark.parametrize("name", SLOW_NOTEBOOKS)
def test_slow_notebook_runs_with_tiny_models(name, tmp_path, monkeypatch):
    (directory := tmp_path / LANGUAGE_MODEL_ID).mkdir(parents=True)
    for type_name in SLOW_NOTEBOOKS[name]:
        write_tiny_model(directory / f"tiny-{type_name}.gguf", settings={"context_length": 512}, type_name=type_name)
    monkeypatch.chdir(tmp_path)
    run_notebook(NOTEBOOK_DIRECTORY / f"{name}.ipynb")


@parametrize_notebooks
def test_notebook_does_not_import_openvino_before_telemetry_is_disabled(path):
    assert "import openvino" not in read_source_code(path).partition("import ov_frontend")[0]


@parametrize_notebooks
def test_saved_notebook_is_small_with_outputs_and_no_paths(path):
    cells = read_code_cells(path)
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1)), "run notebooks/refresh.py"
    assert path.stat().st_size < 250_000
    outputs = [output for cell in cells for output in cell["outputs"]]
    texts = "".join(line for output in outputs for line in output.get("text") or output["data"]["text/plain"])
    assert outputs and not re.search(r"(?<![\w.])/\w+/|[A-Z]:\\", texts)
