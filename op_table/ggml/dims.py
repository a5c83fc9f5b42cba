"""Dimensions: an int, or a polynomial over named symbols, floor divisions and minima.

Arithmetic returns a canonical form, so equal polynomials compare equal and a constant result is an int.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from op_table.errors import InputError, UnsupportedError


@dataclass(frozen=True)
class Atom:
    """An irreducible, nonnegative factor: a symbol, or `//` or `min` of two operands."""

    name: str
    operands: Shape = ()
    bounds: Shape = field(default=(), compare=False)  # upper bounds of the atom's value

    def __str__(self) -> str:
        if self.name == "//":
            return "({}) // ({})".format(*self.operands)
        return f"min{self.operands}" if self.operands else self.name


type Monomial = tuple[Atom, ...]
type Term = tuple[Monomial, int]


@dataclass(frozen=True)
class Expr:
    """A sum of terms, highest degree first. Create one with `symbol` and arithmetic operators."""

    terms: tuple[Term, ...]

    def __add__(self, other: Dim) -> Dim:
        return self if other == 0 else _sum_terms(self.terms + _get_terms(other))

    def __mul__(self, other: Dim) -> Dim:
        if type(other) is int and other:  # fast path: a nonzero int factor preserves the order of the terms
            return self if other == 1 else Expr(tuple((atoms, n * other) for atoms, n in self.terms))
        return _sum_terms((a + b, m * n) for a, m in self.terms for b, n in _get_terms(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide_dims(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide_dims(other, self)

    def __repr__(self) -> str:
        products = ("*".join([str(n)] * (n != 1 or not atoms) + list(map(str, atoms))) for atoms, n in self.terms)
        return " + ".join(products).replace("+ -", "- ")


type Dim = int | Expr
type Shape = tuple[Dim, ...]


def symbol(name: str, max: Dim | None = None) -> Dim:
    """Return a size or offset that is known only at run time. An upper bound `max` lets views lower to slices."""
    return _to_expr(Atom(name, bounds=() if max is None else (max,)))


def minimum(a: Dim, b: Dim) -> Dim:
    if is_at_most(a, b):
        return a
    return b if is_at_most(b, a) else _to_expr(Atom("min", (a, b), (a, b)))


def to_int(dim: Dim) -> int:
    """Return `dim` as an int. Raise UnsupportedError if it is symbolic."""
    if isinstance(dim, Expr):
        raise UnsupportedError(f"a static size is required, but {dim} is symbolic")
    return dim


def multiply_dims(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def divide_dims(a: Dim, b: Dim) -> Dim | None:
    """Return `a / b` if it is an integer for every value of the symbols, otherwise None."""
    if b == 0:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return None if a % b else a // b
    if isinstance(a, Expr) and type(b) is int:
        return None if any(n % b for _, n in a.terms) else Expr(tuple((atoms, n // b) for atoms, n in a.terms))
    result: Dim = 0
    while a != 0:
        step = _divide_terms(_get_terms(a)[0], _get_terms(b)[0])
        if step is None:
            return None
        result = result + step
        a = a - step * b
    return result


def divmod_dims(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """Return `q, r` with `a == q * b + r`: `divmod` for ints, and otherwise `q` holds the terms that `b` divides."""
    multiplier = divide_dims(a, b)
    if multiplier is None:
        multiplier = 0
        for atoms, n in _get_terms(a):
            multiplier += n // b if not atoms and isinstance(b, int) else divide_dims(_sum_terms([(atoms, n)]), b) or 0
    return multiplier, a - multiplier * b


def compute_upper_bound(dim: Dim) -> float:
    """Return an upper bound of `dim`, derived from each symbol's `max`, or infinity if there is none."""
    if isinstance(dim, int):
        return dim
    positive_atoms = {atom for atoms, n in dim.terms if n > 0 for atom in atoms}
    if not positive_atoms:
        return dict(dim.terms).get((), 0)
    # Substitute the atom whose bounds depend on other atoms first, so that those can cancel.
    atom = max(positive_atoms, key=lambda atom: (_compute_bound_depth(atom), str(atom)))

    def substitute_bound(bound: Dim) -> Dim:
        return sum(
            n * multiply_dims(bound if a == atom and n > 0 else _to_expr(a) for a in atoms) for atoms, n in dim.terms
        )

    return min((compute_upper_bound(substitute_bound(bound)) for bound in atom.bounds), default=math.inf)


def is_at_most(a: Dim, b: Dim) -> bool:
    """Return whether `a <= b` is provable for every value of the symbols."""
    return compute_upper_bound(a - b) <= 0


def find_symbols(dim: Dim) -> set[Atom]:
    atoms = {atom for atoms, _ in _get_terms(dim) for atom in atoms}
    return {inner for atom in atoms for inner in set().union(*map(find_symbols, atom.operands)) or {atom}}


def evaluate_dim(
    dim: Dim, resolve_symbol: Callable[[Atom], Any], min_function: Callable[[Any, Any], Any] = minimum
) -> Any:
    """Compute `dim` in the type that `resolve_symbol` returns: ints, dimensions, or values of an OpenVINO model."""
    if isinstance(dim, int):
        return dim

    def evaluate_atom(atom: Atom) -> Any:
        if not atom.operands:
            return resolve_symbol(atom)
        a, b = (evaluate_dim(operand, resolve_symbol, min_function) for operand in atom.operands)
        return a // b if atom.name == "//" else min_function(a, b)

    terms = (reduce(operator.mul, [*map(evaluate_atom, atoms)] + [n] * (n != 1 or not atoms)) for atoms, n in dim.terms)
    return reduce(operator.add, terms)


def bind_symbols(dim: Dim, values: Mapping[str, int]) -> Dim:
    """Return `dim` with each symbol in `values` replaced by its value."""

    def resolve_symbol(atom: Atom) -> Dim:
        bounds = tuple(bind_symbols(bound, values) for bound in atom.bounds)
        if atom.name not in values:
            return _to_expr(Atom(atom.name, bounds=bounds))
        value = operator.index(values[atom.name])
        if value < 0 or any(value > compute_upper_bound(bound) for bound in bounds):
            raise InputError(f"{atom.name} = {value} is outside its range, 0 to {bounds[0] if bounds else 'infinity'}")
        return value

    return evaluate_dim(dim, resolve_symbol)


def _to_expr(atom: Atom) -> Expr:
    return Expr((((atom,), 1),))


def _get_terms(dim: Dim) -> tuple[Term, ...]:
    return dim.terms if isinstance(dim, Expr) else (((), operator.index(dim)),)


def _sum_terms(terms: Iterable[Term]) -> Dim:
    coefficients: Counter[Monomial] = Counter()
    for atoms, n in terms:
        coefficients[tuple(sorted(atoms, key=str))] += n
    nonzero_terms = sorted(
        ((atoms, n) for atoms, n in coefficients.items() if n), key=lambda t: (-len(t[0]), *map(str, t[0]))
    )
    return Expr(tuple(nonzero_terms)) if nonzero_terms and nonzero_terms[0][0] else coefficients[()]


def _divide_terms(a: Term, b: Term) -> Dim | None:
    dividend_atoms = Counter(a[0])
    divisor_atoms = Counter(b[0])
    return (
        _sum_terms([(tuple((dividend_atoms - divisor_atoms).elements()), a[1] // b[1])])
        if divisor_atoms <= dividend_atoms and a[1] % b[1] == 0
        else None
    )


def _floor_divide_dims(a: Dim, b: Dim) -> Dim:
    exact = divide_dims(a, b)
    return _to_expr(Atom("//", (a, b), (a,))) if exact is None else exact


def _compute_bound_depth(atom: Atom) -> int:
    return max(
        (1 + _compute_bound_depth(a) for bound in atom.bounds for atoms, _ in _get_terms(bound) for a in atoms),
        default=0,
    )
