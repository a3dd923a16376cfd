"""The degrees of freedom of fixed effects that are learned by comparing a few groups.

The rule is about contrasts and not columns, so it does not depend on how a model is coded.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg, sparse

from _modelkit.numerics.compiled import Bools, Floats, floats
from hetglmm.design.matrices import Matrices
from hetglmm.inference.prediction import Effects

# With less of a contrast's variance from the groups, Satterthwaite's df would exceed 100.
_SHARE = 0.1
_ROUNDING = 1e-10


class ErrorStratum(NamedTuple):
    """The combinations of the fixed effects that one random effect's groups inform."""

    df: float
    root: Floats  # of their covariance; a column for each
    n_groups: float = np.inf


class Containment(NamedTuple):
    """Which contrasts of the fixed effects have few degrees of freedom."""

    strata: list[ErrorStratum]  # of a fit without penalties, first one for each column of Z
    root: Floats  # of the fixed effects' covariance if the groups did not differ
    rows_left: float = np.inf  # the limit of every other contrast, where σ is estimated

    @classmethod
    def of(cls, matrices: Matrices, effects: Effects, mean: Floats) -> Self:
        """A combination is learned from the groups if they say more of it than their rows do."""
        scale = _row_scales(matrices, effects, mean)
        X = matrices.fixed.values * scale[:, None]
        norms = np.linalg.norm(X, axis=0).clip(min=1e-300)
        basis, values, axes = np.linalg.svd(X / norms, full_matrices=False)
        seen = values > _ROUNDING * values.max(initial=0.0)
        basis, root, strata = basis[:, seen], (axes[seen] / values[seen, None] / norms).T, []
        for to_groups, information, variance in _random_columns(matrices, effects, scale):
            left, lengths, right = np.linalg.svd(to_groups @ basis, full_matrices=False)
            kept = (1 / (1 + variance * information)).clip(min=_ROUNDING)
            within = np.diag((1 - lengths**2).clip(min=0.0))
            between = ((left * lengths).T * kept) @ (left * lengths)
            shares, vectors = linalg.eigh(within, within + between)
            learned = root @ (right.T @ vectors[:, shares < 0.5])
            strata.append(_stratum(learned, len(information), variance))
        return cls(strata, root)

    @classmethod
    def of_columns(cls, matrices: Matrices, effects: Effects, mean: Floats, kept: Bools) -> Self:
        """For a penalized fit, which depends on its coding and may have more columns than rows.

        A column is learned from the groups if within each it is a multiple of a random one.
        """
        scale, strata = _row_scales(matrices, effects, mean), []
        X, places = matrices.fixed.values[:, kept] * scale[:, None], np.flatnonzero(kept)
        squares = (1 - _ROUNDING) * (X**2).sum(axis=0)
        for to_groups, information, variance in _random_columns(matrices, effects, scale):
            contained = places[((to_groups @ X) ** 2).sum(axis=0) >= squares]
            strata.append(_stratum(np.c_[: len(kept)] == contained, len(information), variance))
        return cls(strata, np.zeros((len(kept), 0)))

    @classmethod
    def of_each(cls, df: Floats) -> Self:
        """A contrast has the least `df` of the columns that it involves."""
        places = np.c_[: len(df)]
        limits = np.unique(df[np.isfinite(df)])
        strata = [
            ErrorStratum(limit, 1.0 * (places == np.flatnonzero(df == limit))) for limit in limits
        ]
        return cls(strata, np.zeros((len(df), 0)))

    def of_last(self, count: int) -> Self:
        """Without the leading columns, which stand for the levels of a Cox model's baseline."""
        first = len(self.root) - count
        strata = [stratum._replace(root=stratum.root[first:]) for stratum in self.strata]
        return self._replace(strata=strata, root=self.root[first:])

    def with_thresholds(self, places: range, noise: float = 0.0) -> Self:
        """With a row for every parameter, where the first stood for those at `places`.

        Their differences are learned from the rows, with an error of about `noise`.
        """
        if not len(places):
            return self

        def moved(root: Floats) -> Floats:
            between = np.zeros((places.start - len(root) + 1, root.shape[1]))
            return np.vstack([root[1:], between, -root[[0] * len(places)]])

        strata = [stratum._replace(root=moved(stratum.root)) for stratum in self.strata]
        gaps = np.pad(np.eye(len(places)) - 1 / len(places), [(places.start, 0), (0, 0)])
        return self._replace(strata=strata, root=np.hstack([moved(self.root), noise * gaps]))

    def with_residual(self, matrices: Matrices, effects: Effects) -> Self:
        """With a limit for the other contrasts too, if a residual variance is estimated."""
        if matrices.response.family.is_discrete:
            return self
        absorbed = [own.modes.size for own in effects.by_factor() if own.loadings.any()]
        n = matrices.nobs
        if matrices.response.family.weights_are_repeats:
            n = round((matrices.frequencies * matrices.response.trials).sum())
        left = n - max(absorbed, default=0) - self._n_within
        return self._replace(rows_left=max(left, 1.0))

    @property
    def limits(self) -> list[ErrorStratum]:
        """The strata that hold some combination."""
        return [stratum for stratum in self.strata if stratum.root.size]

    def df(self, contrasts: Floats) -> float:
        """Of one contrast, or the denominator's for several. Later parameters are ignored."""
        stratum = self._limiting(contrasts)
        return self.rows_left if stratum is None else stratum.df

    def each_df(self, contrasts: Floats) -> Floats:
        """Of each row by itself."""
        df, contrasts = np.full(len(contrasts), float(self.rows_left)), self._aligned(contrasts)
        floor = _SHARE * ((contrasts @ self.root) ** 2).sum(axis=1)
        for stratum in sorted(self.limits, key=lambda stratum: -stratum.df):
            between = ((contrasts @ stratum.root) ** 2).sum(axis=1)
            df[between - floor > _ROUNDING * (between + floor)] = stratum.df
        return df

    def units(self, contrasts: Floats) -> tuple[float, float]:
        """The groups or rows that the contrasts are learned from, and the `df` that they leave."""
        if (stratum := self._limiting(contrasts)) is None:
            return self.rows_left + self._n_within, self.rows_left
        return stratum.df + stratum.root.shape[1], stratum.df

    def _aligned(self, contrasts: Floats) -> Floats:
        rows = np.atleast_2d(contrasts)[:, : len(self.root)]
        missing = len(self.root) - rows.shape[1]
        return np.pad(rows, [(0, 0), (0, missing)]) if missing else rows

    def _limiting(self, contrasts: Floats) -> ErrorStratum | None:
        rows = self._aligned(contrasts)
        plain = rows @ self.root
        for stratum in sorted(self.limits, key=lambda stratum: stratum.df):
            own = rows @ stratum.root
            between, floor = own @ own.T, _SHARE * plain @ plain.T
            sizes = np.sqrt(between.diagonal() + floor.diagonal()).clip(min=1e-150)
            if np.linalg.eigvalsh((between - floor) / np.outer(sizes, sizes))[-1] > _ROUNDING:
                return stratum
        return None

    @property
    def _n_within(self) -> int:
        if not self.limits:
            return self.root.shape[1]
        sizes = np.linalg.norm(self.root, axis=1, keepdims=True).clip(min=1e-300)
        between = np.hstack([stratum.root for stratum in self.strata]) / sizes
        return self.root.shape[1] - int(np.linalg.matrix_rank(between, rtol=1e-6))


def absorbed_df(matrices: Matrices, effects: Effects, mean: Floats) -> float:
    """The least that the random effects take from the rows: as much as any one of them does."""
    columns = _random_columns(matrices, effects, _row_scales(matrices, effects, mean))
    return max((float((1 - 1 / (1 + v * own)).sum()) for _, own, v in columns), default=0.0)


def _stratum(root: Floats, n_groups: int, variance: float) -> ErrorStratum:
    left = max(n_groups - root.shape[1], 1)
    # A variance of zero cannot be too large, so only one of its two tails remains.
    return ErrorStratum(left if variance else 2 * left, 1.0 * root, n_groups)


def _row_scales(matrices: Matrices, effects: Effects, mean: Floats) -> Floats:
    """The root of each row's information about η."""
    with np.errstate(all="ignore"):  # as a fit that failed may give
        weights = matrices.response.family.working_weights(
            mean, matrices.row_values(effects.extras)
        )
    weights = np.nan_to_num(weights, posinf=1e100).clip(1e-100, 1e100)
    return np.sqrt(matrices.frequencies * matrices.response.trials * weights)


def _random_columns(
    matrices: Matrices, effects: Effects, scale: Floats
) -> Iterator[tuple[sparse.csr_array, Floats, float]]:
    """For each: its unit vectors in the groups that inform it, their information, its variance."""
    columns, intercepts = [], []
    for own, share in zip(matrices.by_factor(), effects.by_factor(), strict=True):
        Z, variances = own.random.values, np.nan_to_num((share.loadings**2).sum(axis=1))
        columns += [(own.groups, z, variance) for z, variance in zip(Z.T, variances, strict=True)]
        if Z.shape[1] > 1 and np.ptp(Z, axis=0).all():
            # An effect for each level of a categorical holds an intercept too.
            mix = np.linalg.lstsq(Z, np.ones(len(Z)))[0]
            if np.allclose(Z @ mix, 1.0):
                intercepts.append((own.groups, np.ones(len(Z)), variances @ mix**2 / (mix @ mix)))
    for groups, z, variance in columns + intercepts:
        information = floats(np.bincount(groups, (z * scale) ** 2))
        unit = z * scale / np.sqrt(information.clip(min=1e-300))[groups]
        to_groups = sparse.csr_array((unit, (groups, np.arange(len(z)))))
        yield to_groups[information > 0], information[information > 0], variance
