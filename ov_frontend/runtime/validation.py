"""Checks of the arguments that users pass to a model."""

import math
import operator
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

from op_table.errors import InputError


def check_number(name: str, value: Any, minimum: float, maximum: float = math.inf, integer: bool = True) -> None:
    if not (isinstance(value, Integral if integer else Real) and minimum <= float(value) <= maximum):
        bounds = f"of at least {minimum:g}" if maximum == math.inf else f"from {minimum:g} to {maximum:g}"
        raise InputError(f"{name} must be {'an integer' if integer else 'a number'} {bounds}, not {value!r}")


def validate_token_ids(ids: Iterable[int], n_vocab: int, context: int, n_past: int = 0) -> list[int]:
    """Return `ids` as a list. They must be in the vocabulary, and fit in `context` after `n_past` cached tokens."""
    try:
        if isinstance(ids, bytes):
            raise TypeError
        token_ids = list(map(operator.index, ids))
    except TypeError:
        raise InputError(f"expected a list of token ids, not {ids!r:.60}") from None
    if not token_ids:
        raise InputError("the prompt has no tokens")
    for token_id in (min(token_ids), max(token_ids)):
        if not 0 <= token_id < n_vocab:
            raise InputError(f"the token id {token_id} is outside the vocabulary of {n_vocab} tokens")
    if n_past + len(token_ids) > context:
        raise InputError(f"{n_past + len(token_ids)} tokens do not fit in the context of {context}")
    return token_ids
