"""RoPE and sliding windows at large positions, compared with formulas instead of llama.cpp."""

import numpy as np
import pytest

import ov_frontend as ovf
from ov_frontend import explore
from tests.support.families import write_family
from tests.support.graphs import compute_nmse
from tests.support.tiny_models import create_token_ids, write_tiny_model

N_TOKENS = 2000
ORIGINAL_CONTEXT = 500
PAIR_INDICES = np.arange(8)
BASE_FREQUENCIES = 10000.0 ** (-PAIR_INDICES / 8)
FREQUENCY_FACTORS = np.geomspace(1, 8, 8)
SCALING_SETTINGS = {"rope.scaling.factor": 4.0, "rope.scaling.original_context_length": ORIGINAL_CONTEXT}
# Over ORIGINAL_CONTEXT, pair 0.8 would rotate 32 times and pair 3.8 once, so YaRN's ramp spans pairs 0 to 4.
YARN_RAMP = (PAIR_INDICES / 4).clip(0, 1)
YARN_FREQUENCIES = BASE_FREQUENCIES * (1 - YARN_RAMP + YARN_RAMP / 4)


@pytest.mark.parametrize(
    ("architecture", "settings", "tensors", "frequencies", "magnitude_scale"),
    [
        (
            "llama",
            {"rope.freq_base": 5e5},
            {"rope_freqs.weight": FREQUENCY_FACTORS},
            5e5 ** (-PAIR_INDICES / 8) / FREQUENCY_FACTORS,
            1,
        ),
        ("llama", SCALING_SETTINGS | {"rope.scaling.type": "linear"}, {}, BASE_FREQUENCIES / 4, 1),
        ("qwen2", SCALING_SETTINGS | {"rope.scaling.type": "none"}, {}, BASE_FREQUENCIES, 1),
        ("qwen2", SCALING_SETTINGS | {"rope.scaling.type": "yarn"}, {}, YARN_FREQUENCIES, 1 + 0.1 * np.log(4)),
    ],
)
def test_rope_rotates_keys_by_configured_frequencies(
    tmp_path, architecture, settings, tensors, frequencies, magnitude_scale
):
    def to_complex(keys):
        """Return each rotated pair as a complex number. Llama pairs adjacent elements; Qwen pairs the two halves."""
        heads = keys.reshape(N_TOKENS, 2, 16)
        real, imaginary = (heads[..., ::2], heads[..., 1::2]) if architecture == "llama" else np.split(heads, 2, -1)
        return real + 1j * imaginary

    settings = settings | {"context_length": N_TOKENS}
    path = write_tiny_model(tmp_path / "m.gguf", architecture, settings, tensors=tensors, n_layers=1)
    values = explore.values(path, "blk.0.*", create_token_ids(N_TOKENS))
    unrotated, rotated = (to_complex(values[f"blk.0.{name}"]) for name in ("attn_k", "ROPE#2"))
    rotations = magnitude_scale * np.exp(1j * np.arange(N_TOKENS)[:, None, None] * frequencies)
    np.testing.assert_allclose(rotated, unrotated * rotations, atol=5e-3)


@pytest.mark.parametrize("static", [False, True])
def test_token_affects_only_positions_within_sliding_windows(tmp_path, static):
    """Each of the 4 layers has a window of 20 tokens, so a token affects the next 4 * 19 positions."""
    path = write_family(tmp_path / "m.gguf", "cohere2", {"attention.sliding_window_pattern": [True] * 4})
    model = ovf.load(path, precision="exact", static=static, chunk=64)
    token_ids = create_token_ids(300)
    first, second = (
        model.sequence().extend([*token_ids[:100], token_id, *token_ids[101:]], "all") for token_id in (1, 2)
    )
    assert compute_nmse(first[101:120], second[101:120]) > 1e-4
    assert compute_nmse(first[101 + 4 * 19 :], second[101 + 4 * 19 :]) < 1e-12
