"""Validates the `logit_bias` option."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from op_table.errors import InputError
from ov_frontend.runtime.validation import check_number
from ov_frontend.text.tokenizer import Tokenizer

_MAX_BIAS = 1e6


def parse_logit_bias(logit_bias: Any, tokenizer: Tokenizer, n_vocab: int) -> dict[int, float]:
    """Return the total bias of each token id. `logit_bias` is a dict, or a list of (token, bias) pairs."""
    pairs = list(logit_bias.items()) if isinstance(logit_bias, Mapping) else logit_bias
    if not isinstance(pairs, list | tuple) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs
    ):
        raise InputError("logit_bias must be a dict from token to bias, or a list of (token, bias) pairs")
    biases: dict[int, float] = defaultdict(float)
    for token, bias in pairs:
        is_banned = bias is False or (isinstance(bias, float) and bias == -math.inf)
        if not is_banned:
            check_number("a bias in logit_bias", bias, -_MAX_BIAS, _MAX_BIAS, False)
        for token_id in _resolve_token(token, tokenizer, accepts_decimal=isinstance(logit_bias, Mapping)):
            check_number("a token id in logit_bias", token_id, 0, n_vocab - 1, True)
            biases[int(token_id)] += -math.inf if is_banned else bias
    return biases


def _resolve_token(token: Any, tokenizer: Tokenizer, accepts_decimal: bool) -> list[Any]:
    if not isinstance(token, str):
        return [token]
    if accepts_decimal and token.removeprefix("-").isdecimal() and len(token) < 20:  # JSON's keys are strings
        return [int(token)]
    return tokenizer.tokenize(token, add_special=False, parse_special=True)
