"""Tests for `explore.values`, `explore.translation` and `explore.profile`."""

import numpy as np
import pytest

import ov_frontend as ovf
from ov_frontend import explore, ggml
from tests.speech.tiny_models import create_noise
from tests.support.graphs import create_leaf, create_random_array
from tests.support.tiny_models import create_tiny_model_tensors, create_token_ids


def test_values_match_graph_before_passes(model):
    token_ids = create_token_ids(5)
    weights = create_tiny_model_tensors(n_layers=3)
    values = explore.values(model, "*", token_ids)
    x = weights["token_embd.weight"][0][token_ids]
    normed = x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-5) * weights["blk.0.attn_norm.weight"]
    # The passes reorder this matrix's rows, and merge it with two others.
    queries = normed @ weights["blk.0.attn_q.weight"][0].T + weights["blk.0.attn_q.bias"]
    np.testing.assert_allclose(values["blk.0.attn_q"], queries, atol=1e-4)
    np.testing.assert_allclose(values["logits"], model.sequence().extend(token_ids, logits="all"), atol=1e-4)
    assert values["blk.2.attention"].shape == (5, 4, 16)
    assert list(explore.values(model, "blk.*.ffn_down", "a")) == [f"blk.{layer}.ffn_down" for layer in range(3)]


def test_value_is_read_before_in_place_overwrite():
    first = ggml.scale(create_leaf(create_random_array(2, 4), "x"), 2).named("first")
    view = ggml.transpose(first).named("view")
    contiguous = ggml.cont(view)
    graph = ovf.Graph.of(contiguous, ggml.in_place(ggml.sqr(first)).named("second"))
    x = create_random_array(2, 4, seed=1)
    values = explore.values(graph, "*", {"x": x})
    assert (values["first"][0, 0] == 2 * x).all() and (values["view"][0, 0] == 2 * x.T).all()
    np.testing.assert_allclose(values["second"][0, 0], 4 * x**2, rtol=1e-6)


def test_values_cover_whisper_encoder_and_decoder(model_paths):
    values = explore.values(model_paths["whisper"], "SOFT_MAX", create_noise(1))
    assert len(values) == 2 and all(
        np.allclose(probabilities.sum(-1), 1, atol=1e-5) for probabilities in values.values()
    )
    assert explore.values(model_paths["whisper"], "encoder_hidden_states")["encoder_hidden_states"].shape[-1] == 64


@pytest.mark.parametrize("static", [False, True])
def test_node_traces_survive_passes_and_fusion(model, static):
    translation = explore.translation(model, static=static)

    def get_kernels_by_type(node):
        return {kernel.type: kernel for kernel in translation[node].kernels}

    assert "ReduceMean" in [operation.get_type_name() for operation in translation["blk.1.RMS_NORM"].operations]
    merged = get_kernels_by_type("blk.1.attn_k.MUL_MAT")["FullyConnected"]
    assert merged.name == get_kernels_by_type("blk.1.attn_v.MUL_MAT")["FullyConnected"].name
    assert merged.name != get_kernels_by_type("blk.0.attn_k.MUL_MAT")["FullyConnected"].name
    if not static:
        assert [trace.label for trace in get_kernels_by_type("blk.1.RMS_NORM")["RMS"].traces] == [
            "blk.1.RMS_NORM",
            "blk.1.attn_norm",
        ]
        assert "PagedAttention" in get_kernels_by_type("blk.1.attention") and "RoPE" in get_kernels_by_type(
            "blk.1.ROPE"
        )


def test_write_translates_to_scatter_update():
    cache = create_leaf(np.zeros((4, 4), "f4"), "cache", cache="slots")
    write = ggml.cpy(
        create_leaf(create_random_array(4)), ggml.view_1d(cache, 4, ggml.symbol("slot", max=3) * cache.nb[1])
    )
    svg = explore.translation(ovf.Graph.of(writes=[write])).draw(write).svg
    assert svg.count(">ScatterUpdate<") == 2  # the operation and its kernel


def test_probe_does_not_write_disk_cache(model, tmp_path, monkeypatch):
    monkeypatch.setenv("OV_FRONTEND_CACHE", str(tmp_path / "cache"))
    explore.values(model, "logits")
    assert not list(tmp_path.rglob("*.weights"))
    ovf.load(model.path)
    assert list(tmp_path.rglob("*.weights"))


def test_probe_does_not_affect_later_conversions(model, model_paths):
    def list_converted_operations():
        return [
            (op.get_type_name(), op.friendly_name.startswith("ggml"))
            for op in ovf.convert(model_paths["llama"]).get_ops()
        ]

    before = sorted(list_converted_operations())
    explore.values(model, "logits")
    assert sorted(list_converted_operations()) == before


@pytest.mark.parametrize(("model_name", "stage"), [("llama", "prompt"), ("hybrid", "prompt"), ("whisper", "step")])
def test_profile_attributes_time_to_ops_and_layers(model_paths, model_name, stage):
    profile = explore.profile(model_paths[model_name], stage=stage)
    assert {0, 1} <= {layer for layer, *_ in profile.by_layer.rows}
    matmul_kernels = "FullyConnected", "QuantizedMatMul"
    matmul_ops = [timing.op for timing in profile.timings if timing.kernel.startswith(matmul_kernels)]
    assert matmul_ops and all(op.startswith("MUL_MAT") for op in matmul_ops), matmul_ops
    assert any("FLASH_ATTN_EXT" in op for op, *_ in profile.by_op.rows)
    assert profile.plot()._repr_png_().startswith(b"\x89PNG")
