"""A generalized linear model for one small group, kept finite by Firth's penalty.

Binary responses and counts maximise the log-likelihood plus half the log determinant of the
information (Firth 1993; Kosmidis and Firth 2021). Other families minimise the deviance.
"""

from typing import NamedTuple

import numpy as np
from scipy import optimize

from _modelkit.families import Family
from _modelkit.families.family import Extras
from _modelkit.numerics.compiled import Floats, Ints

_MOST_STEPS, _MOST_HALVINGS, _MOST_ROUNDS = 2000, 30, 30
_STENCIL = 1e-3  # for the slope and curvature of the log weights


class StudyRows(NamedTuple):
    """Rows of positive weight. The columns of `X` are independent, and the last is of interest."""

    family: Family
    y: Floats
    X: Floats
    weights: Floats  # trials or prior weights, times frequencies
    offset: Floats
    nobs: float

    @property
    def has_alpha(self) -> bool:
        """Whether the dispersion changes the shape of the variance, and not only its scale."""
        return self.family.is_discrete and bool(self.family.extras)

    def extras(self, alpha: float) -> Extras:
        """At a residual variance of 1."""
        return [alpha] if self.has_alpha else self.family.neutral

    def given(self, effect: float) -> "StudyRows":
        """The same rows with the last coefficient known."""
        return self._replace(X=self.X[:, :-1], offset=self.offset + effect * self.X[:, -1])


class StudyFit(NamedTuple):
    """`alpha` is the negative binomial's."""

    sample: StudyRows
    eta: Floats
    alpha: float

    @property
    def effect(self) -> float:
        """The last coefficient."""
        Q, R = np.linalg.qr(self.sample.X)
        return float(Q[:, -1] @ (self.eta - self.sample.offset) / R[-1, -1])

    @property
    def unit_variance(self) -> float:
        """Of `effect`, with a residual variance of 1."""
        return float(self._whitened()[1][-1, -1] ** -2)

    @property
    def newton_step(self) -> float:
        """How far one step from `eta` towards the likelihood's maximum moves `effect`."""
        Q, R, residuals = self._whitened()
        return float(Q[:, -1] @ residuals / R[-1, -1])

    @property
    def df(self) -> float:
        """For the dispersion, or infinite if the family has none."""
        return self.sample.nobs - self.sample.X.shape[1] if self.sample.family.extras else np.inf

    @property
    def variance(self) -> float:
        """Of `effect`, with Pearson's estimate of any residual variance, as R's `glm` has."""
        scale = 1.0 if self.sample.family.is_discrete else self.pearson(0.0) / self.df
        return scale * self.unit_variance

    @property
    def is_exact(self) -> bool:
        """Whether the residuals are only rounding."""
        misses = self.sample.y - self.sample.family.mean(self.eta)
        return bool(np.abs(misses).max() <= 1e-11 * np.abs(self.sample.y).max())

    def pearson(self, alpha: float) -> float:
        family, y = self.sample.family, self.sample.y
        mean = family.mean(self.eta)
        squares = (y - mean) ** 2 / family.variance(mean, self.sample.extras(alpha))
        return float(self.sample.weights @ squares)

    def jackknife(self, clusters: Ints) -> Floats:
        """How far each of the clusters 0, 1, ... moves `effect`, by one Newton step without it."""
        Q, R, residuals = self._whitened()
        return cluster_moves(Q, Q * residuals[:, None], clusters) / R[-1, -1]

    def at(self, effect: float) -> "StudyFit":
        """With this last coefficient, and the others refitted. If that fails, as it is."""
        given = fit(self.sample.given(effect), self.alpha)
        return self._replace(eta=given.eta) if given else self

    def _whitened(self) -> tuple[Floats, Floats, Floats]:
        """The QR factors of the weighted columns, and the Pearson residuals in the sense of η."""
        score, information = self.sample.weights * _terms(self.sample, self.eta, self.alpha)
        root = np.sqrt(information)
        Q, R = np.linalg.qr(root[:, None] * self.sample.X)
        return Q, R, score / root


def cluster_moves(Q: Floats, scores: Floats, clusters: Ints) -> Floats:
    """Each cluster's pull on the last coordinate, where the information is the identity.

    A row has its `scores`, and the outer product of its row of `Q` as its share of the information.
    """
    n, p = clusters.max() + 1, Q.shape[1]
    sums, shares = np.zeros((n, p, 1)), np.zeros((n, p, p))
    np.add.at(sums[:, :, 0], clusters, scores)
    np.add.at(shares, clusters, Q[:, :, None] * Q[:, None, :])
    return (np.linalg.pinv(np.eye(p) - shares, rcond=1e-9, hermitian=True) @ sums)[:, -1, 0]


def fit(sample: StudyRows, alpha: float | None = None) -> StudyFit | None:
    """The fit, or None if there is no maximum. An unknown `alpha` makes Pearson's χ² its df."""
    found = _maximize(sample, alpha or 0.0)
    for _ in range(_MOST_ROUNDS if alpha is None and sample.has_alpha else 0):
        if found is None or abs((moment := _moment_alpha(found)) - found.alpha) <= 1e-6 * moment:
            break
        found = _maximize(sample, moment)
    return found


def _moment_alpha(found: StudyFit) -> float:
    if found.pearson(0.0) <= found.df:
        return 0.0
    ratios = found.sample.y * np.exp(-found.eta)
    most = 2 * found.sample.weights @ (ratios - 1) ** 2 / found.df
    return optimize.brentq(lambda alpha: found.pearson(alpha) - found.df, 0.0, most)


def _terms(sample: StudyRows, eta: Floats, alpha: float) -> Floats:
    """The score and the expected information about η in each row, at unit weight."""
    family = sample.family
    mean, slope = family.mean(eta), family.mean_slope(eta)
    inside = family.inside(mean, 1e-14) if family.is_binomial else mean
    ratio = slope / family.variance(inside, sample.extras(alpha))
    return np.array([(sample.y - mean) * ratio, np.maximum(slope * ratio, 1e-300)])


def _loss(sample: StudyRows, basis: Floats, eta: Floats, alpha: float) -> float:
    """The deviance, with any penalty."""
    deviances = sample.family.deviance(sample.y, sample.family.mean(eta), sample.extras(alpha))
    loss = sample.weights @ deviances.clip(min=0.0)
    if sample.family.is_discrete:
        information = sample.weights * _terms(sample, eta, alpha)[1]
        loss -= np.linalg.slogdet(basis.T * information @ basis)[1]
    return float(loss)


def _step(sample: StudyRows, basis: Floats, eta: Floats, alpha: float) -> tuple[Floats, float]:
    """Fisher's scoring step in η, and the fall in the loss that it promises."""
    scores, informations = _terms(sample, eta + _STENCIL * np.array([[-1], [0], [1]]), alpha)
    score, information = sample.weights * scores[1], sample.weights * informations[1]
    if sample.family.is_discrete:
        spread = np.linalg.solve(basis.T * information @ basis, basis.T)
        leverage = information * (basis.T * spread).sum(axis=0)
        below, at, above = np.log(informations)
        score = score + leverage * (above - below) / (4 * _STENCIL)
        # Without the penalty's curvature, steps in a nearly saturated model swing to and fro.
        information = information + leverage * (at - (above + below) / 2).clip(0) / _STENCIL**2
    step = basis @ np.linalg.solve(basis.T * information @ basis, basis.T @ score)
    return step, float(score @ step)


@np.errstate(all="ignore")  # A step that overflows has no finite loss, and is halved.
def _maximize(sample: StudyRows, alpha: float) -> StudyFit | None:
    basis = np.linalg.qr(sample.X)[0]  # so that the columns' units and origins do not matter
    start = sample.family.starting_eta(sample.y, sample.weights) - sample.offset
    eta = sample.offset + basis @ (basis.T @ start)
    loss = _loss(sample, basis, eta, alpha)
    for _ in range(_MOST_STEPS):
        try:
            step, promised = _step(sample, basis, eta, alpha)
        except np.linalg.LinAlgError:
            return None
        size = 1.0 if sample.family.is_discrete else abs(loss) / sample.nobs + 1e-300
        if promised <= 1e-12 * size:
            return StudyFit(sample, eta + step, alpha)
        for _ in range(_MOST_HALVINGS):
            if (lower := _loss(sample, basis, eta + step, alpha)) < loss:
                break
            step /= 2
        else:  # Rounding hides any further gain.
            found = StudyFit(sample, eta, alpha)
            return found if promised <= 1e-5 * size or found.is_exact else None
        eta, loss = eta + step, lower
    return None
