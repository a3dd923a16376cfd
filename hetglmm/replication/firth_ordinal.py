"""A cumulative link model for one small group, kept finite by Firth's penalty.

It maximises the log-likelihood plus half the log determinant of the information, as `firth` does,
and with two levels the two agree. The group has thresholds between the levels that it shows.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import optimize

from _modelkit.families import Ordinal
from _modelkit.families.links import LINKS
from _modelkit.numerics.compiled import Floats, Ints, floats, ints
from hetglmm.design.response import Response
from hetglmm.replication.firth import cluster_moves

# On the slope of the objective, along axes that are about one standard error long.
_TOLERANCE, _ENOUGH = 1e-8, 1e-4


class OrdinalRows(NamedTuple):
    """Rows of positive weight. The columns are orthonormal, and the last is of interest."""

    family: Ordinal
    y: Ints
    X: Floats
    weights: Floats
    offset: Floats
    unit: float  # the effect for which a coefficient of 1 on the last column stands

    @classmethod
    def of(cls, response: Response, X: Floats, weights: Floats, offset: Floats) -> Self:
        """The columns of `X` are independent, and the first is constant."""
        response, (Q, R) = response.with_seen_levels(), np.linalg.qr(X)
        assert isinstance(response.family, Ordinal)
        return cls(response.family, ints(response.y), Q[:, 1:], weights, offset, 1.0 / R[-1, -1])


class OrdinalFit(NamedTuple):
    """The model at some thresholds and coefficients, in that order."""

    sample: OrdinalRows
    params: Floats
    chances: Floats  # rows by levels
    edges: Floats  # θ − η, rows by thresholds
    scores: Floats  # of each row's log chance of each level, in the parameters
    information: Floats

    @classmethod
    def of(cls, sample: OrdinalRows, params: Floats) -> Self:
        family, count = sample.family, sample.family.n_coefficients
        eta, thresholds = sample.offset + sample.X @ params[count:], params[:count]
        chances = family.probabilities(eta, thresholds.tolist()).clip(min=1e-200)
        edges = thresholds - eta[:, None]
        rises = LINKS[family.link].slope(edges)[..., None] * _edge_slopes(sample)
        scores = np.diff(rises, axis=1, prepend=0.0, append=0.0) / chances[..., None]
        root = (np.sqrt(sample.weights[:, None] * chances)[..., None] * scores).reshape(
            chances.size, -1
        )
        return cls(sample, params, chances, edges, scores, root.T @ root)

    @property
    def effect(self) -> float:
        return float(self.params[-1] * self.sample.unit)

    @property
    def variance(self) -> float:
        return float(np.linalg.inv(self.information)[-1, -1] * self.sample.unit**2)

    @property
    def unit_variance(self) -> float:
        return self.variance

    @property
    def df(self) -> float:
        return np.inf

    @property
    def row_scores(self) -> Floats:
        y = self.sample.y
        return self.sample.weights[:, None] * self.scores[np.arange(len(y)), y]

    @property
    def newton_step(self) -> float:
        """How far one step towards the likelihood's maximum moves `effect`."""
        step = np.linalg.solve(self.information, self.row_scores.sum(axis=0))
        return float(step[-1] * self.sample.unit)

    def at(self, effect: float) -> "OrdinalFit":
        """With this last coefficient, and the others refitted. If that fails, as it is."""
        own, last = self.sample, effect / self.sample.unit
        given = fit(own._replace(X=own.X[:, :-1], offset=own.offset + last * own.X[:, -1]))
        return self.of(own, np.append(given.params, last)) if given else self

    def jackknife(self, clusters: Ints) -> Floats:
        """How far each of the clusters 0, 1, ... moves `effect`, by one Newton step without it."""
        (n, count), sample = self.chances.shape, self.sample
        weights = np.sqrt(sample.weights[:, None] * self.chances)[..., None]
        Q, R = np.linalg.qr((weights * self.scores).reshape(n * count, -1))
        scores = np.zeros(Q.shape)
        scores[::count] = np.linalg.solve(R.T, self.row_scores.T).T
        return cluster_moves(Q, scores, clusters.repeat(count)) * sample.unit / R[-1, -1]

    def objective(self) -> tuple[float, Floats]:
        """The penalized log-likelihood, and its gradient."""
        sample, link = self.sample, LINKS[self.sample.family.link]
        value = sample.weights @ np.log(self.chances[np.arange(len(sample.y)), sample.y])
        value += 0.5 * np.linalg.slogdet(self.information)[1]
        solved, slopes = self.scores @ np.linalg.pinv(self.information), _edge_slopes(sample)
        # The penalty's slope in each edge, over the density there. `bend` is that of its log.
        bend = -np.tanh(self.edges / 2.0) if sample.family.link == "logit" else -self.edges
        pull = 0.5 * np.diff((solved * self.scores).sum(axis=2), axis=1)
        pull -= bend * (np.diff(solved, axis=1) * slopes).sum(axis=2)
        pull *= sample.weights[:, None] * link.slope(self.edges)
        return float(value), self.row_scores.sum(axis=0) + np.tensordot(pull, slopes)


def _edge_slopes(sample: OrdinalRows) -> Floats:
    """Of θ − η in the parameters: rows by thresholds by parameters."""
    count, (n, p) = sample.family.n_coefficients, sample.X.shape
    slopes = np.zeros((n, count, count + p))
    slopes[..., :count], slopes[..., count:] = np.eye(count), -sample.X[:, None]
    return slopes


@np.errstate(all="ignore")  # A step that overflows has no finite value, and is shortened.
def fit(sample: OrdinalRows) -> OrdinalFit | None:
    """The fit, or None if no maximum was found."""
    count, p = sample.family.n_coefficients, sample.X.shape[1]
    first = sample.family.starting_sides(floats(sample.y), sample.offset, sample.weights)
    start = OrdinalFit.of(sample, np.append(first, np.zeros(p)))
    # The search takes the logs of the thresholds' gaps, which keeps them in order.
    origin = np.concatenate([first[:1], np.log(np.diff(first)), np.zeros(p)])

    def placed(searched: Floats) -> tuple[Floats, Floats]:
        """The parameters, and their slopes in the `searched` ones."""
        params, slopes = searched.copy(), np.eye(count + p)
        gaps = np.exp(searched[1:count])
        params[1:count] = searched[0] + gaps.cumsum()
        slopes[:count, :count] = np.tri(count) * np.append(1.0, gaps)
        return params, slopes

    slopes = placed(origin)[1]
    values, vectors = np.linalg.eigh(slopes.T @ start.information @ slopes)
    axes = vectors / np.sqrt(values.clip(min=1e-10 * values[-1]))

    def loss(white: Floats) -> tuple[float, Floats]:
        params, slopes = placed(origin + axes @ white)
        here = OrdinalFit.of(sample, params)
        if not np.isfinite(here.information).all():
            return np.inf, white
        value, gradient = here.objective()
        return -value, -gradient @ slopes @ axes

    found = optimize.minimize(loss, np.zeros(count + p), jac=True, method="BFGS", tol=_TOLERANCE)
    if not (np.isfinite(found.fun) and np.abs(found.jac).max() < _ENOUGH):
        return None
    return OrdinalFit.of(sample, placed(origin + axes @ found.x)[0])
