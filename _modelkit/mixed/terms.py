"""Each row's log density and its derivatives, whatever the family."""

import math

import numpy as np

from _modelkit.families.density import Density
from _modelkit.mixed.data import GroupedData
from _modelkit.numerics.addresses import call_at
from _modelkit.numerics.compiled import Floats, floats, inlined, lean_kernel


@inlined
@lean_kernel
def fill_terms(
    data: GroupedData,
    first: int,
    n: int,
    precision: float,
    eta: Floats,
    s: Floats,
    w: Floats,
    w1: Floats,
    w2: Floats,
) -> float:
    """Write the weighted `Terms` of `n` rows from `first` on, and return the sum of their ℓ.

    η and the terms begin at that row.
    """
    k, y, weights, sides = data.sides.shape[1], data.y, data.weights, data.sides
    return call_at(
        data.density.terms, (first, n, k, precision, y, weights, sides, eta, s, w, w1, w2)
    )


@inlined
@lean_kernel
def fill_side_terms(
    data: GroupedData,
    first: int,
    n: int,
    precision: float,
    eta: Floats,
    one: int,
    other: int,
    out: Floats,
) -> float:
    """Likewise the `SideTerms`, each to a row of `out`. Returns the sum of the first."""
    k, y, weights, sides = data.sides.shape[1], data.y, data.weights, data.sides
    arguments = first, n, k, precision, y, weights, sides, eta, one, other, out, out.shape[1]
    return call_at(data.density.side_terms, arguments)


@inlined
@lean_kernel
def row_slopes(density: Density, y: float, eta: float, sides: Floats, out: Floats) -> float:
    """ℓ of one row at unit weight. `out` gets its slopes in η and in each side predictor."""
    return call_at(density.slopes, (y, eta, sides, len(sides), out))


def row_terms(data: GroupedData, eta: Floats, precision: float = 1.0) -> tuple[float, Floats]:
    """The sum of ℓ over all rows, and their s, w, w′ and w″."""
    terms = np.empty((4, len(eta)))
    return _all_terms(data, precision, floats(eta), terms), terms


def working_weights(data: GroupedData, eta: Floats, dispersion: float) -> Floats:
    """Each row's w."""
    return row_terms(data, eta, 1.0 / dispersion)[1][1]


def side_terms(data: GroupedData, eta: Floats, precision: float, one: int, other: int) -> Floats:
    """The `SideTerms` of all rows."""
    terms = np.empty((7, len(eta)))
    fill_side_terms(data, 0, len(eta), precision, eta, one, other, terms)
    return terms


def add_normalizer(
    data: GroupedData, params: Floats, gradient: Floats, hessian: Floats | None = None
) -> float:
    """What the rows' kernels leave to the family's `normalizer`. Adds its derivatives too."""
    if not data.tally.size:
        return 0.0
    with np.errstate(all="ignore"):
        value, slope, curvature = data.family.normalizer(data.tally, params[-1])
    gradient[-1] += slope
    if hessian is not None:
        hessian[-1:, -1:] += curvature
    return value if math.isfinite(slope) else math.nan


@lean_kernel
def _all_terms(data: GroupedData, precision: float, eta: Floats, terms: Floats) -> float:
    return fill_terms(data, 0, len(eta), precision, eta, terms[0], terms[1], terms[2], terms[3])
