"""A static decoder runs as segments, which equal layers share."""

from collections import Counter

import numpy as np
import openvino as ov
import pytest
from click.testing import CliRunner

import ov_frontend as ovf
from ov_frontend.cli import dispatch_command
from ov_frontend.formats.cache_directory import get_cache_directory, list_cache_entries
from ov_frontend.runtime.backend import disk_cache
from ov_frontend.runtime.backend.compiler import Compiler
from ov_frontend.runtime.backend.device import Device, get_core
from ov_frontend.runtime.backend.shape_buckets import DecoderBuckets, TokenLimits
from tests.support import families
from tests.support.graphs import compute_nmse
from tests.support.hybrids import write_hybrid
from tests.support.tiny_models import create_token_ids, write_tiny_model


@pytest.fixture
def compiled_segments(monkeypatch):
    """Every model that is compiled, except host subgraphs."""
    compile_model = Compiler.compile_model
    segments = []

    def record_and_compile(compiler, model, properties):
        if model.friendly_name != "prelude":
            segments.append(model)
        return compile_model(compiler, model, properties)

    monkeypatch.setattr(Compiler, "compile_model", record_and_compile)
    return segments


def compute_logits(model):
    sequence = model.sequence()
    return np.concatenate([sequence.extend(create_token_ids(11), "all"), sequence.extend([3]), sequence.extend([4, 5])])


def write_gemma4(path, monkeypatch):
    """Three layers have their own KV cache, three share one, and all have per-layer inputs and a scalar weight."""
    spec = families.create_gemma4_spec([True, True, False, True, True, False], n_shared=3, per_layer_width=8)
    monkeypatch.setitem(families.TINY_MODELS, "gemma4", spec)
    return families.write_family(path, "gemma4")


@pytest.mark.parametrize(
    ("write_model", "expected_layer_counts"),
    [
        (lambda path, _: families.write_family(path, "llama experts"), [2]),
        (lambda path, _: write_hybrid(path, "lfm2"), [2, 1]),
        (write_gemma4, [2, 1, 2, 1]),
    ],
    ids=["experts", "hybrid", "shared KV"],
)
def test_equal_layers_share_compiled_model(tmp_path, monkeypatch, write_model, expected_layer_counts):
    path = write_model(tmp_path / "m.gguf", monkeypatch)
    expected = compute_logits(ovf.load(path, precision="exact"))
    monkeypatch.setattr(Device, "takes_weights_as_inputs", True)
    model = ovf.load(path, precision="exact", static=True, context=32, chunk=8)
    prefill, decode = ([id(call.model) for call in r._calls] for r in model.runner.models._requests.values())
    # The layers follow the host subgraph, if there is one, and the embeddings. Prefill then selects a row.
    layer_count = sum(expected_layer_counts)
    assert list(Counter(prefill[-2 - layer_count : -2]).values()) == expected_layer_counts
    assert list(Counter(decode[-1 - layer_count : -1]).values()) == expected_layer_counts
    assert prefill[-1] == decode[-1]
    assert compute_nmse(expected, compute_logits(model)) < 1e-8


@pytest.mark.parametrize(("takes_weights_as_inputs", "expected_count"), [(True, 4 + 4), (False, 4 + 4 + 2 * 2 * 2)])
def test_growing_cache_compiles_nothing(
    tmp_path, monkeypatch, compiled_segments, takes_weights_as_inputs, expected_count
):
    """There are 4 segments outside the layers, and 4 shapes. Each layer's constants are compiled for 2 token counts."""
    path = write_tiny_model(tmp_path / "m.gguf", settings={"context_length": 1024})
    token_ids = create_token_ids(700)
    expected = ovf.load(path, precision="exact").generate(token_ids, temperature=0, ignore_eos=True, max_tokens=3)
    compiled_segments.clear()
    monkeypatch.setattr(Device, "takes_weights_as_inputs", takes_weights_as_inputs)
    model = ovf.load(path, precision="exact", static=True)
    assert len(compiled_segments) == expected_count
    assert model.generate(token_ids, temperature=0, ignore_eos=True, max_tokens=3).tokens == expected.tokens
    assert len(compiled_segments) == expected_count


@pytest.mark.parametrize("limits", [(1, 8), (2, 8), (700, 1), (1023, 64), (1100, 100), (4096, 128), (5000, 2048)])
def test_listed_shapes_are_those_that_steps_select(limits):
    buckets = DecoderBuckets(TokenLimits(*limits), has_attention=True)
    selected = {buckets.select_shape(n_tokens, n_past) for n_tokens in (1, 2) for n_past in range(limits[0])}
    assert set(buckets.list_shapes()) == selected


def create_relu_model():
    parameter = ov.op.Parameter(ov.Type.f32, ov.Shape([2]))
    model = ov.Model([ov.opset13.relu(parameter)], [parameter])
    model.input().set_names({"x"})
    model.output().set_names({"y"})
    return model


@pytest.fixture
def blob_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OV_FRONTEND_CACHE", str(tmp_path / "cache"))
    return disk_cache.DiskCache("m", "key")


def test_failed_compilation_leaves_no_cache_entry(blob_cache):
    with pytest.raises(RuntimeError, match="NO_SUCH_PROPERTY"):
        blob_cache.load_or_compile_model(get_core(), create_relu_model(), "CPU", {"NO_SUCH_PROPERTY": 1})
    assert not [path for path in get_cache_directory().rglob("m-*") if path.suffix != ".lock"]


def test_blob_is_imported_from_mapped_file(blob_cache):
    class RecordingCore(ov.Core):
        def import_model(self, blob, *arguments):
            blobs.append(blob)
            return super().import_model(blob, *arguments)

    blobs = []
    for _ in range(2):
        compiled_model = blob_cache.load_or_compile_model(RecordingCore(), create_relu_model(), "CPU", {})
    assert compiled_model([np.array([-1, 2], "f4")])[0].tolist() == [0, 2]
    (entry,) = list_cache_entries(get_cache_directory())
    with entry.path.open("r+b") as file:  # a copy in memory would not see this write
        file.seek(-4, 2)
        file.write(b"test")
    assert blobs[0].data[-4:].tobytes() == b"test"


def test_compile_command_fills_cache(tmp_path, blob_cache):
    path = write_tiny_model(tmp_path / "m.gguf", type_name="q4_0", n_layers=1)
    result = CliRunner().invoke(dispatch_command, ["compile", str(path), "--static", "-c", "16"])
    assert result.exit_code == 0 and str(get_cache_directory()) in result.output
    assert (paths := {entry.path for entry in list_cache_entries(get_cache_directory())})
    ovf.load(path, static=True, context=16)
    assert {entry.path for entry in list_cache_entries(get_cache_directory())} == paths
