import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import ov_frontend as ovf
from tests.embeddings.tiny_models import TEXTS, compute_cosine_similarities, write_bert


@pytest.mark.skipif(not find_spec("ray"), reason='needs Ray: pip install "ray[data]"')
def test_ray_example_embeds_files_and_reports_errors(tmp_path):
    model = write_bert(tmp_path / "bert.gguf")
    input_directory = tmp_path / "files"
    output_directory = tmp_path / "output"
    input_directory.mkdir()
    for index, data in enumerate([*(text.encode() for text in TEXTS), b"\xff"]):
        (input_directory / f"{index}.txt").write_bytes(data)
    example = Path(__file__).parents[2] / "docs/ray_files.py"
    subprocess.run([sys.executable, example, model, input_directory, output_directory], check=True)
    lines = [line for part in output_directory.iterdir() for line in part.read_text().splitlines()]
    *valid_rows, invalid_row = sorted(map(json.loads, lines), key=lambda row: row["path"])
    assert (
        compute_cosine_similarities(np.array([row["result"] for row in valid_rows]), ovf.load(model).embed(TEXTS)).min()
        > 0.999
    )
    assert "utf-8" in invalid_row["error"]
