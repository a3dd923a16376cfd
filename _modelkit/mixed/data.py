"""The rows of a mixed model as kernels read them, and the layout of its parameters."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from _modelkit.families import Family
from _modelkit.families.density import Density, density_of
from _modelkit.numerics.compiled import Floats, Ints, floats, ints


class GroupedData(NamedTuple):
    """Rows sorted by group. X and Z are transposed, so that loops over rows are contiguous."""

    y: Floats  # on the scale of the mean: a proportion for the binomial
    weights: Floats  # trials or prior weights, times frequency weights
    offset: Floats
    Xt: Floats  # fixed columns by rows
    Zt: Floats  # random columns by rows
    Wt: Floats  # likewise a column for each of the family's `side_extras`: by default, of ones
    sides: Floats  # rows by side predictors, as `at` last set them
    starts: Ints  # group k holds rows starts[k] to starts[k + 1] - 1, and may be empty
    density: Density
    constant: float  # the part of the log-likelihood that no parameter enters
    nobs: float  # the sum of the frequency weights
    tally: Floats  # for the family's `normalizer`
    repeats: Floats  # of each group, or empty; not for families with extras

    @property
    def family(self) -> Family:
        return self.density.family

    def take(self, rows: Ints | slice, starts: Ints) -> "GroupedData":
        """Some of the rows, in new groups. The sums over all rows are kept."""
        y, weights, offset, sides = (
            v[rows] for v in (self.y, self.weights, self.offset, self.sides)
        )
        Xt, Zt, Wt = (floats(columns[:, rows]) for columns in (self.Xt, self.Zt, self.Wt))
        return GroupedData(y, weights, offset, Xt, Zt, Wt, sides, starts, *self[-5:])

    def at(self, params: Floats) -> "GroupedData":
        """With the side predictors of a vector that ends with the extras, on the kernels' scale."""
        if not len(self.Wt):
            return self
        family, sides = self.family, np.zeros(self.sides.shape)
        if family.has_known_side:
            sides[:, -1] = self.sides[:, -1]
        values = params[len(params) - len(family.extras) :]
        for extra, column, value in zip(family.side_extras, self.Wt, values, strict=False):
            sides[:, extra.side] += value * column
        return GroupedData(*self[:6], sides, *self[7:])

    def precision(self, params: Floats) -> float:
        """1/σ² for such a vector, or 1."""
        return math.exp(min(-2.0 * params[-1], 700.0)) if self.density.is_scaled else 1.0

    def extra_slopes(self, by_row: Floats) -> list[float]:
        """The gradient in the extras, from the rows' slopes in each side predictor and in log σ."""
        pairs = zip(self.family.side_extras, self.Wt, strict=True)
        sides = [column @ by_row[extra.side] for extra, column in pairs]
        return [*sides, by_row[-1].sum()] if self.density.is_scaled else sides


def group_rows(
    y: ArrayLike,
    X: ArrayLike,
    Z: ArrayLike,
    groups: ArrayLike,
    family: Family,
    *,
    trials: ArrayLike = 1.0,
    frequencies: ArrayLike = 1.0,
    offset: ArrayLike = 0.0,
    W: ArrayLike | None = None,
    order: Ints | None = None,
) -> GroupedData:
    """Sort rows stably by their group codes 0, 1, ..., and leave out those of zero weight.

    X, Z and W are rows by columns. `trials` are prior weights outside the binomial family. `order`
    is a `row_order` that also sorts within the groups. W may leave out its last columns of ones.
    """
    groups = ints(groups)
    per_row = [np.asarray(v, dtype=float) for v in (y, trials, frequencies, offset)]
    if order is None:
        order = row_order(groups[None], per_row[1] * per_row[2])
    y, trials, frequencies, offset = (
        values.take(order) if values.ndim else np.full(len(order), values) for values in per_row
    )
    Wt, sides = np.ones((len(family.side_extras), len(y))), np.zeros((len(y), family.n_sides))
    if W is not None:
        Wt[: np.shape(W)[1]] = np.asarray(W).take(order, axis=0).T
    if family.has_known_side:
        sides[:, -1] = family.known_side(trials)
    return GroupedData(
        y=y,
        weights=trials * frequencies,
        offset=offset,
        Xt=floats(np.asarray(X).take(order, axis=0).T),
        Zt=floats(np.asarray(Z).take(order, axis=0).T),
        Wt=Wt,
        sides=sides,
        starts=groups.take(order).searchsorted(np.arange(groups.max() + 2)),
        density=density_of(family),
        constant=float(frequencies @ family.constants(y, trials)),
        nobs=float(frequencies.sum()),
        tally=_tally(family.tallied(y, trials, frequencies)),
        repeats=np.zeros(0),
    )


def row_order(keys: Ints, weights: Floats) -> Ints:
    """The rows that have weight, sorted by the last row of `keys`, then by those before it."""
    # NumPy sorts narrow integers by radix, in linear time.
    order = np.lexsort(keys.astype(np.min_scalar_type(keys.max())))
    return (
        order if weights.min() > 0.0 else order[np.broadcast_to(weights, order.shape)[order] > 0.0]
    )


def _tally(rows: tuple[Floats, Floats] | None) -> Floats:
    if rows is None:
        return np.zeros((2, 0))
    distinct, codes = np.unique(rows[0], return_inverse=True)
    return np.array([distinct, np.bincount(codes, rows[1])])


class Layout(NamedTuple):
    """Which coefficients are free. All others are zero.

    A parameter vector holds β[fixed], then Γ[rows, cols], then the family's extras.
    Γ has a row for each column of Z, and `rank` columns.
    """

    fixed: Ints
    rows: Ints
    cols: Ints
    rank: int


def count_params(data: GroupedData, layout: Layout) -> int:
    """The length of a parameter vector."""
    return len(layout.fixed) + len(layout.rows) + len(data.family.extras)
