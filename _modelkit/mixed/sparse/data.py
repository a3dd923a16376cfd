"""The rows of a mixed model with any number of grouping factors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from _modelkit.families import Family
from _modelkit.mixed.covariance import block_slices
from _modelkit.mixed.data import GroupedData, group_rows, row_order
from _modelkit.numerics.compiled import Floats, Ints, ints
from _modelkit.survival.hazard import Times


class GroupingFactor(NamedTuple):
    """A grouping factor with the random effects that vary over its levels."""

    codes: ArrayLike  # each row's level: 0, 1, ...
    Z: ArrayLike  # rows by columns
    blocks: Sequence[int]  # the sizes of the runs of correlated columns


class AtRisk(NamedTuple):
    """The rows of a Cox model, with what its fit without random effects says."""

    times: Times
    risk: Floats  # each row's relative hazard
    beta: Floats
    separating: tuple[int, ...]  # the columns of X that have no finite estimate

    def take(self, rows: Ints) -> "AtRisk":
        return self._replace(times=self.times.take(rows), risk=self.risk[rows])


class Levels(NamedTuple):
    """Which level each row has in each factor, and which factor each column of Z belongs to."""

    codes: Ints  # factors by rows
    counts: list[int]  # of levels, empty ones included
    owners: Ints
    at_risk: AtRisk | None = None  # in a Cox model, which jumps of the baseline each row meets

    def take(self, rows: Ints) -> "Levels":
        at_risk = self.at_risk and self.at_risk.take(rows)
        return self._replace(codes=self.codes.take(rows, axis=1), at_risk=at_risk)

    @property
    def spans(self) -> list[slice]:
        """Each factor's rows in a table that lists the levels of one factor after another."""
        return block_slices(self.counts)

    def runs(self, factor: int) -> tuple[Ints, Ints]:
        """The rows in the order of one factor's levels, and where each level starts among them."""
        codes = self.codes[factor]
        sizes = np.bincount(codes, minlength=self.counts[factor])
        return ints(row_order(codes[None], np.ones(1))), ints(np.append(0, sizes.cumsum()))


class MixedData(NamedTuple):
    """Rows sorted by the factor with most levels. Z holds the factors' columns side by side."""

    rows: GroupedData
    levels: Levels
    blocks: list[int]

    def is_sparse(self, reml: bool) -> bool:
        """Whether the likelihood does not fall apart into a sum over groups."""
        return reml or len(self.levels.counts) > 1 or self.levels.at_risk is not None


def mixed_data(
    y: ArrayLike,
    X: ArrayLike,
    factors: Sequence[GroupingFactor],
    family: Family,
    *,
    trials: ArrayLike = 1.0,
    frequencies: ArrayLike = 1.0,
    offset: ArrayLike = 0.0,
    W: ArrayLike | None = None,
    at_risk: AtRisk | None = None,
) -> MixedData:
    """Gather the rows as `group_rows` does for one factor."""
    n = np.shape(y)[0]
    factors = factors or [GroupingFactor(np.zeros(n), np.zeros((n, 0)), [])]
    codes = ints([np.asarray(factor.codes) for factor in factors])
    counts = (codes.max(axis=1) + 1).tolist()
    # Rows that share all their levels end up side by side.
    keys = codes.take(sorted(range(len(counts)), key=counts.__getitem__), axis=0)
    order = row_order(keys, np.multiply(trials, frequencies))
    Z = np.concatenate([factor.Z for factor in factors], axis=1)
    per_row = {"trials": trials, "frequencies": frequencies, "offset": offset}
    rows = group_rows(y, X, Z, keys[-1], family, **per_row, W=W, order=order)
    owners = np.arange(len(factors)).repeat([sum(factor.blocks) for factor in factors])
    blocks = [size for factor in factors for size in factor.blocks]
    return MixedData(rows, Levels(codes, counts, owners, at_risk).take(order), blocks)
