"""A family's kernels as machine code of their own, which the engines call by address.

So an engine is compiled once for all families, and a family only when it is first fitted.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import types

from _modelkit.families.family import Family
from _modelkit.numerics.addresses import VECTOR, address_of, moved

# The first row and the count, the number of side predictors, and the precision. Then all rows'
# responses, weights and side predictors, and η from the first row on.
_ROWS = *[types.intp] * 3, types.float64, *[VECTOR] * 4
TERMS_ARGUMENTS = *_ROWS, *[VECTOR] * 4
_families: dict[int, Family] = {}
_BARE = Family("")


class Density(NamedTuple):
    """What kernels know of a family. It holds only in the process that made it."""

    terms: int
    side_terms: int
    slopes: int
    is_scaled: bool
    is_linear: bool
    key: int

    @property
    def family(self) -> Family:
        return _families[self.key]

    def __reduce__(self) -> tuple[Any, ...]:
        return density_of, (self.family,)


@functools.cache
def density_of(family: Family) -> Density:
    """Compiles the family's kernels, or finds them on disk."""
    _families[id(family)] = family
    row, side_row = family.kernels
    addresses = _loop(row), _side_loop(side_row) if side_row else 0, _slopes(family.slopes)
    return Density(*addresses, family.is_scaled, family.is_linear, id(family))


def bare_density(terms: int) -> Density:
    """Of rows that belong to no family, and whose loop over `terms` is at this address."""
    return Density(terms, 0, 0, False, False, id(_families.setdefault(id(_BARE), _BARE)))


@functools.cache
def _slopes(row: Callable[..., float]) -> int:
    def slopes(y, eta, sides, k, out):  # type: ignore[no-untyped-def]
        return row(y, eta, sides, k, out)

    return address_of(slopes, row, (types.float64, types.float64, VECTOR, types.intp, VECTOR))


@functools.cache
def _loop(row: Callable[..., Any]) -> int:
    def terms(first, n, k, precision, y, weights, sides, eta, s, w, w1, w2):  # type: ignore[no-untyped-def]
        total = 0.0
        for i in range(n):
            found = row(y[first + i], eta[i], moved(sides, k * (first + i)))
            weight = weights[first + i] * precision
            total += weight * found[0]
            s[i], w[i] = weight * found[1], weight * found[2]
            w1[i], w2[i] = weight * found[3], weight * found[4]
        return total

    return address_of(terms, row, TERMS_ARGUMENTS)


@functools.cache
def _side_loop(row: Callable[..., Any]) -> int:
    def side_terms(first, n, k, precision, y, weights, sides, eta, one, other, out, width):  # type: ignore[no-untyped-def]
        total = 0.0
        for i in range(n):
            found = row(y[first + i], eta[i], moved(sides, k * (first + i)), one, other)
            weight = weights[first + i] * precision
            total += weight * found[0]
            for term in range(7):
                out[term * width + i] = weight * found[term]
        return total

    return address_of(side_terms, row, (*_ROWS, types.intp, types.intp, VECTOR, types.intp))
