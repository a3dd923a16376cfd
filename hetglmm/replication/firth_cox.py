"""Cox's model for one small group, kept finite by Firth's penalty.

It maximises the partial log-likelihood plus half the log determinant of the information (Heinze
and Schemper 2001), which has a maximum even if the likelihood is monotone.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from _modelkit.design.collinearity import independent_columns
from _modelkit.numerics.compiled import Bools, Floats, Ints, floats
from _modelkit.numerics.newton import backtrack
from _modelkit.survival.cox import partial_likelihood
from _modelkit.survival.hazard import RiskSets, Times
from hetglmm.replication.firth import cluster_moves

_MOST_STEPS = 200


class CoxRows(NamedTuple):
    """Rows with some event. The last column of `X` is of interest."""

    risk_sets: RiskSets
    X: Floats
    offset: Floats

    @classmethod
    def of(
        cls, times: Times, event: Floats, weights: Floats, X: Floats, offset: Floats
    ) -> "CoxRows":
        times = times._replace(stratum=np.unique(times.stratum, return_inverse=True)[1])
        risk_sets = RiskSets(times, event, weights)
        used = risk_sets.is_exposed
        offset = (offset - offset[used].mean()) * used
        return cls(risk_sets, (X - X[used].mean(axis=0)) * used[:, None], offset)

    def independent(self) -> Bools:
        """The columns that neither the baseline nor those before them can take over."""
        own = self.risk_sets.centred(self.risk_sets.weight, self.X)
        own[:, np.abs(own).max(axis=0) <= 1e-9 * np.abs(self.X).max(axis=0)] = 0.0
        return independent_columns(own)


class CoxFit(NamedTuple):
    """At any `params`. It answers as `StudyFit` does."""

    sample: CoxRows
    params: Floats
    loglik: float
    root: Floats  # the information's lower Cholesky factor
    direction: Floats  # Newton's step for the plain likelihood
    jumps: Floats

    @classmethod
    def of(cls, sample: CoxRows, params: Floats) -> "CoxFit":
        risk_sets = sample.risk_sets
        weight = risk_sets.weight * np.exp(sample.offset)
        found = partial_likelihood(risk_sets.with_columns(sample.X), weight, params)
        return cls(
            sample, params, found.loglik, np.tril(found.factor), found.direction, found.jumps
        )

    @property
    def objective(self) -> float:
        """With the penalty."""
        return self.loglik + float(np.log(self.root.diagonal()).sum())

    @property
    def df(self) -> float:
        return np.inf

    @property
    def effect(self) -> float:
        return float(self.params[-1])

    @property
    def variance(self) -> float:
        return float(self.root[-1, -1] ** -2)

    @property
    def unit_variance(self) -> float:
        return self.variance

    @property
    def newton_step(self) -> float:
        return float(self.direction[-1])

    def at(self, effect: float) -> "CoxFit":
        """With this last coefficient, and the others refitted. If that fails, as it is."""
        risk_sets, X, offset = self.sample
        given = fit(CoxRows(risk_sets, X[:, :-1], offset + effect * X[:, -1]))
        return CoxFit.of(self.sample, np.append(given.params, effect)) if given else self

    def jackknife(self, clusters: Ints) -> Floats:
        """By the score residuals. The first column stands for the baseline's level."""
        risk_sets, risk, columns = self.sample.risk_sets, self._risk, self._whitened
        expected, centred = risk * risk_sets.exposure(self.jumps), risk_sets.centred(risk, columns)
        by_row = risk_sets.with_columns(columns).by_row
        at_event = [by_row(floats(mean)) for mean in risk_sets.means(risk, columns).T]
        events, level = risk_sets.events, expected.sum() ** -0.5
        scores = events[:, None] * (columns - np.transpose(at_event)) - expected[:, None] * centred
        Q = np.sqrt(expected)[:, None] * np.column_stack([np.full(len(risk), level), centred])
        scores = np.column_stack([level * (events - expected), scores])
        return cluster_moves(Q, scores, clusters) / self.root[-1, -1]

    def penalized_score(self) -> Floats:
        """The gradient of `objective`, in coordinates where the information is the identity.

        The penalty's part is half the sum, over the risk sets, of the third central moments.
        """
        risk_sets, risk, columns = self.sample.risk_sets, self._risk, self._whitened
        squares = (columns**2).sum(axis=1)
        moments = risk_sets.means(risk, np.column_stack([columns, squares]))
        means, mean_square = moments[:, :-1], moments[:, -1]
        rest = risk_sets.exposure(self.jumps * (2 * (means**2).sum(axis=1) - mean_square))
        for column, mean in zip(columns.T, means.T, strict=True):
            rest -= 2 * column * risk_sets.exposure(self.jumps * mean)
        exposure = risk_sets.exposure(self.jumps)
        return (risk_sets.events + risk * (exposure * (squares / 2 - 1) + rest / 2)) @ columns

    @property
    def _risk(self) -> Floats:
        risk_sets, X, offset = self.sample
        return risk_sets.weight * np.exp(offset + X @ self.params)

    @property
    def _whitened(self) -> Floats:
        return solve_triangular(self.root, self.sample.X.T, lower=True, check_finite=False).T


@np.errstate(all="ignore")  # A step that overflows has no finite objective, and is halved.
def fit(sample: CoxRows) -> CoxFit | None:
    """For `independent` columns. None if no maximum is found."""
    found = CoxFit.of(sample, np.zeros(sample.X.shape[1]))
    if not len(found.params):
        return found
    for _ in range(_MOST_STEPS if np.isfinite(found.objective) else 0):
        score = found.penalized_score()
        promised = float(score @ score)
        if promised <= 1e-13:
            return found
        if (better := _ascend(found, score)) is None:  # Rounding hides any further gain.
            return found if promised <= 1e-5 else None
        found = better
    return None


def _ascend(start: CoxFit, score: Floats) -> CoxFit | None:
    """A step must keep a quarter of its promise, as it ignores the penalty's curvature."""
    step = solve_triangular(start.root.T, score, check_finite=False)

    def move(fraction: float) -> CoxFit | None:
        trial = CoxFit.of(start.sample, start.params + fraction * step)
        return trial if trial.objective - start.objective > fraction * (score @ score) / 4 else None

    return backtrack(move, lambda trial: trial.objective, start.objective)
