"""R's polynomials and splines."""

import itertools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.interpolate import BSpline

from _modelkit import limits
from _modelkit.formula.functions.calling import Function, Learned, column, count, numbers
from _modelkit.numerics.compiled import Floats


def check_columns(n_columns: float) -> None:
    """Refuse a curve with a vast number of columns, before it is computed."""
    remedy = "Lower df or the degree, or give fewer knots."
    limits.refuse_over(limits.BASIS_COLUMNS, n_columns, "columns of a curve", remedy)


def recurrence(x: Floats, degree: int) -> tuple[float, list[tuple[float, float, float]]]:
    """Forsythe's recurrence for columns that are orthonormal on `x`: the first, and each step."""
    if not 1 <= degree < len(np.unique(x)):
        raise ValueError("The degree must be at least 1, and below the number of values.")
    constant, norm, steps = len(x) ** -0.5, 0.0, []
    before, current = np.zeros(len(x)), np.full(len(x), constant)
    for _ in range(degree):
        centre, lag = float(x @ current**2), norm
        following = (x - centre) * current - lag * before
        norm = float(np.linalg.norm(following))
        steps.append((centre, lag, norm))
        before, current = current, following / norm
    return constant, steps


def orthonormal(x: Floats, constant: float, steps: Sequence[Sequence[float]]) -> Floats:
    """The columns of `recurrence` at any `x`."""
    columns = [np.zeros(len(x)), np.full(len(x), constant)]
    for centre, lag, norm in steps:
        columns.append(((x - centre) * columns[-1] - lag * columns[-2]) / norm)
    return np.column_stack(columns[2:])


def _poly(
    state: Learned,
    *items: Any,
    degree: Any = 1,
    raw: Any = False,
    simple: Any = False,
    **named: Any,
) -> Floats:
    """Of several variables, every product up to the total degree."""
    if unknown := [name for name in named if name != "x" and not "degree".startswith(name)]:
        raise TypeError(f"It has no argument {unknown[0]!r}, only 'x', 'degree' and 'raw'.")
    given = [*([named.pop("x")] if "x" in named else []), *items, *named.values()]
    if len(given) == 3 and isinstance(given[2], bool):
        raw = given.pop()
    if len(given) == 2 and np.isscalar(given[1]):
        degree = given.pop()
    variables = np.column_stack([numbers(item) for item in given]).T
    degree = count(degree, "The degree", 1)
    check_columns(degree)
    check_columns(math.comb(degree + len(variables), degree) - 1)
    if raw:
        bases = [x[:, None] ** np.arange(1, degree + 1) for x in variables]
    else:
        if not state:
            state["recurrences"] = [recurrence(x[x == x], degree) for x in variables]
        bases = [
            orthonormal(x, *own) for x, own in zip(variables, state["recurrences"], strict=True)
        ]
    products = [(0, np.ones(variables.shape[1]))]
    for basis in bases:  # the first variable's power varies fastest
        powers = enumerate([1.0, *basis.T])
        pairs = itertools.product(powers, products)
        products = [(k + used, new * old) for (k, new), (used, old) in pairs if k + used <= degree]
    return np.column_stack([product for _, product in products[1:]])


def _knots(x: Floats, n_inner: int, inner: Any, boundary: Any, order: int) -> Floats:
    """Every knot, with the boundary repeated. By default the inner ones are at quantiles."""
    x = x[x == x]
    low, high = np.sort(column(boundary)) if boundary is not None else (x.min(), x.max())
    if not (low < high and np.isfinite([low, high]).all()):
        raise ValueError("A spline needs finite values that differ.")
    check_columns(order + (n_inner if inner is None else np.size(inner)) - 1)
    if inner is None:
        inner = np.quantile(x[(x >= low) & (x <= high)], np.linspace(0, 1, n_inner + 2)[1:-1])
        for end in low, high:  # With many tied values, R moves a knot off the boundary.
            if (others := inner[inner != end]).size:
                inner[inner == end] = end + (others[np.abs(others - end).argmin()] - end) / 8
    inner = np.sort(column(inner))
    if not ((inner >= low) & (inner <= high)).all():
        raise ValueError(f"The knots must lie within the boundary, {low:g} to {high:g}.")
    return np.concatenate([np.full(order, low), inner, np.full(order, high)])


def _basis(knots: Floats, degree: int) -> BSpline:
    check_columns(len(knots) - degree - 2)  # they may come from a file
    return BSpline(knots, np.eye(len(knots) - degree - 1), degree)


def _bs(
    state: Learned,
    x: Any,
    df: Any = None,
    knots: Any = None,
    degree: Any = 3,
    intercept: bool = False,
    Boundary_knots: Any = None,
    warn_outside: bool = True,
    *,
    include_intercept: bool = False,
    lower_bound: Any = None,
    upper_bound: Any = None,
) -> Floats:
    """The last three arguments are patsy's spellings."""
    x, degree = column(x), count(degree, "The degree", 0)
    first = 0 if intercept or include_intercept else 1
    if not state:
        if Boundary_knots is None:
            Boundary_knots = [
                np.nanmin(x) if lower_bound is None else lower_bound,
                np.nanmax(x) if upper_bound is None else upper_bound,
            ]
        n_inner = 0 if df is None else max(0, count(df, "df", 1) - degree - 1 + first)
        state["all_knots"] = _knots(x, n_inner, knots, Boundary_knots, degree + 1)
    low, high = state["all_knots"][[0, -1]]
    if warn_outside and ((x < low) | (x > high)).any():
        warnings.warn(
            f"bs() covers {low:g} to {high:g}, and beyond that continues as a polynomial, which "
            "may stray far. Widen it with Boundary.knots=, or use ns().",
            stacklevel=2,
        )
    return _basis(state["all_knots"], degree)(x)[:, first:]


def _ns(
    state: Learned,
    x: Any,
    df: Any = None,
    knots: Any = None,
    intercept: bool = False,
    Boundary_knots: Any = None,
) -> Floats:
    """Cubic B-splines, rotated to those with no curvature at the boundary, and straight beyond."""
    x, first = column(x), 0 if intercept else 1
    if not state:
        n_inner = 0 if df is None else max(0, count(df, "df", 1) - 2 + first)
        all_knots = _knots(x, n_inner, knots, Boundary_knots, 4)
        if all_knots[4] == all_knots[0] or all_knots[-5] == all_knots[-1]:
            raise ValueError("So many values are tied that a knot is on the boundary. Give knots=.")
        # Adding 0 clears any -0, whose sign would flip a Householder reflection away from R's.
        curvature = _basis(all_knots, 3)(all_knots[[0, -1]], 2)[:, first:] + 0.0
        state.update(all_knots=all_knots, rotation=np.linalg.qr(curvature.T, "complete")[0][:, 2:])
    basis, nearest = _basis(state["all_knots"], 3), x.clip(*state["all_knots"][[0, -1]])
    columns, outside = basis(nearest), np.flatnonzero(x != nearest)
    columns[outside] += (x - nearest)[outside, None] * basis(nearest[outside], 1)
    return columns[:, first:] @ state["rotation"]


def _nsk(
    state: Learned,
    x: Any,
    df: Any = None,
    knots: Any = None,
    intercept: bool = False,
    b: float = 0.05,
    Boundary_knots: Any = None,
) -> Floats:
    """survival's natural spline, whose coefficients are its heights at the knots."""
    x = column(x)
    if not state:
        if Boundary_knots is None or Boundary_knots is True:
            shares = [b, 1 - b] if Boundary_knots is None else [0, 1]
            Boundary_knots = np.nanquantile(x, shares)
        if knots is not None:  # The outermost of all the knots are the boundary.
            given = np.unique(column(knots))
            if Boundary_knots is not False:
                low, high = np.sort(column(Boundary_knots))
                given = np.unique([min(low, given[0]), *given, max(high, given[-1])])
            knots, Boundary_knots = given[1:-1], given[[0, -1]]
        tied: Learned = {}
        _ns(tied, x, df, knots, intercept, Boundary_knots)
        _ns(state, x, None, np.unique(tied["all_knots"])[1:-1], intercept, Boundary_knots)
        heights = _ns(state, state["all_knots"][3 if intercept else 4 : -3], intercept=intercept)
        state["rotation"] = state["rotation"] @ np.linalg.inv(heights)
    return _ns(state, x, intercept=intercept)


FUNCTIONS = {
    "poly": Function(_poly),
    "bs": Function(_bs),
    "ns": Function(_ns),
    "nsk": Function(_nsk),
}
