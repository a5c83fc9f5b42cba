"""Error metrics between actual and expected arrays."""

import math

import numpy as np

from op_table.ggml.blocks import Array

_MASK_THRESHOLD = -6e4  # lower values are mask entries, which f16 stores as -65504 or -inf
_MIN_RMS = 1e-4  # the floor of the denominator, since f16 has little precision below it


def compute_relative_error(actual: Array, expected: Array) -> float:
    """Return RMS(actual - expected) / RMS(expected), or infinity if the sizes or the non-finite elements differ."""
    if actual.size != expected.size:
        return math.inf
    actual = actual.ravel()
    expected = expected.ravel()
    if expected.dtype.kind != "f":
        return float(np.mean(actual != expected)) ** 0.5 if expected.size else 0.0
    with np.errstate(all="ignore"):
        if not np.isfinite(actual.sum() + expected.sum()):
            is_nonfinite = ~(np.isfinite(actual) & np.isfinite(expected))
            is_equivalent = (
                (actual == expected)
                | (np.isnan(actual) & np.isnan(expected))
                | (np.maximum(actual, expected) < _MASK_THRESHOLD)
            )
            if (is_nonfinite & ~is_equivalent).any():
                return math.inf
            actual = actual[~is_nonfinite]
            expected = expected[~is_nonfinite]
    return _compute_rms(np.subtract(actual, expected, dtype="f8")) / max(_compute_rms(expected), _MIN_RMS)


def center_logits(logits: Array) -> Array:
    """Subtract each row's mean, since softmax is invariant to a constant offset."""
    with np.errstate(all="ignore"):
        return logits - logits.mean(-1, keepdims=True)


def compute_kl_divergence(actual: Array, expected: Array) -> float:
    """Return the mean Kullback-Leibler divergence between rows of logits, in nats."""
    with np.errstate(all="ignore"):
        actual_logprobs = _compute_log_softmax(actual)
        expected_logprobs = _compute_log_softmax(expected)
        return max(float((np.exp(expected_logprobs) * (expected_logprobs - actual_logprobs)).sum(-1).mean()), 0.0)


def _compute_log_softmax(logits: Array) -> Array:
    x = logits.astype("f8")
    return x - np.logaddexp.reduce(x, -1, keepdims=True)


def _compute_rms(x: Array) -> float:
    return math.sqrt(np.einsum("i,i", x, x, dtype="f8") / max(x.size, 1))
