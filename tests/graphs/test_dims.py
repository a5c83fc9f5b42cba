import random

import pytest

from op_table.errors import InputError
from op_table.ggml.dims import bind_symbols, compute_upper_bound, divide_dims, divmod_dims, is_at_most, minimum, symbol

a = symbol("a")
b = symbol("b")


def test_equivalent_polynomials_compare_equal():
    assert (a + b) * (a - b) == a * a - b * b
    assert (a + 2) * 3 - 3 * a == 6
    assert repr(4 * a * b - b + 1) == "4*a*b - 1*b + 1"


def test_symbolic_division():
    assert divide_dims((a + b) * (a + 3) * 8, 2 * a + 6) == 4 * (a + b)
    assert divide_dims(3 * a, 2) is None
    assert divmod_dims(128 * a + b + 130, 64) == (2 * a + 2, b + 2)
    assert bind_symbols((a + 31) // 32 * 32, {"a": 33}) == 64


def test_upper_bounds_use_only_declared_maxima():
    n_tokens = symbol("n_tokens", max=448)
    n_past = symbol("n_past", max=448 - n_tokens)
    assert compute_upper_bound(64 * (n_past + n_tokens)) == 64 * 448
    assert not is_at_most(n_past + n_tokens, 447)
    assert not is_at_most(a, 10**9)
    assert minimum(n_tokens, 512) == n_tokens
    with pytest.raises(InputError, match="n_past = 440"):
        bind_symbols(n_past, {"n_past": 440, "n_tokens": 9})


@pytest.mark.parametrize("seed", range(40))
def test_random_expressions_match_integer_arithmetic(seed):
    rng = random.Random(seed)
    values = {"p": rng.randint(1, 20), "q": rng.randint(1, 9)}
    pairs = [(symbol("p", max=20), values["p"]), (symbol("q", max=9), values["q"]), (3, 3), (8, 8)]
    for _ in range(7):
        x, m = rng.choice(pairs)
        y, n = rng.choice(pairs)
        choices = [(x + y, m + n), (x * y, m * n), (minimum(x, y), min(m, n)), (x // 4 + 1, m // 4 + 1)]
        pairs.append(rng.choice(choices))
        assert bind_symbols(pairs[-1][0], values) == pairs[-1][1]
        assert compute_upper_bound(x - y) >= m - n
        assert bind_symbols(divmod_dims(x, y)[0] * y + divmod_dims(x, y)[1], values) == m
