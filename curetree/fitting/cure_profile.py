"""The profile likelihood of the cure fraction, with the hazard going on after the last event.

Without a long plateau, fewer cured patients and a lower hazard explain the data almost as well. The
information at the maximum cannot show that, so the ridge is followed. A point's *level* is the
log-odds of the mean probability of being uncured.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple, Self, cast

import numpy as np
from scipy import special

from _modelkit.numerics.compiled import Floats, lean_kernel
from _modelkit.numerics.newton import ascent_direction
from _modelkit.survival.followup import FollowUp
from _modelkit.survival.tail import Tail
from curetree.incidence.regression import Regression, scoring_step
from curetree.latency.extrapolation import baseline_of, count_strata, extrapolate, fading, with_tail
from curetree.likelihood.em import NOBODY, Estimate, evaluate
from curetree.likelihood.information import FLAT
from curetree.likelihood.parts import CureFit, Derivatives, Incidence
from curetree.likelihood.row import EStep, chances
from curetree.likelihood.uncertainty import invert_information

TOLERANCE = 0.02  # each point is within a seventh of a standard error of the ridge
ITERATIONS = 30
USUAL_LIMIT = float(special.ndtri(0.975))
_NEAR = 0.1  # in z
_FARTHEST = 3.3  # in z: the 99.9% limit
_LONGEST_STRIDE = 2.7  # in z, between points
_MOST_POINTS = 14
_NOISE = 1.0  # in the z of fading: what a hazard that falls as 1 / t shows by chance
# Where the likelihood is flat, it gains a little by curing exactly the patients on one side of a
# plane. A prior with this standard deviation, for the linear predictor's own, keeps it from that.
_SPREAD = 4.0
_OUTLYING = 5.0  # mean deviations, beyond which a covariate's value does not tighten that prior


class ProfilePoint(NamedTuple):
    """The best fit with one cure fraction."""

    fit: CureFit
    level: float
    z: float  # how far the data are from supporting it, in standard normal units
    root: Floats  # root rootᵀ is the covariance of the parameters, given the cure fraction


def _level_terms(weight: Floats, log_odds: Floats) -> tuple[float, Floats]:
    """The level; and for each row, its slope in the log-odds and that slope times 1 − 2π."""
    terms = np.empty((2, len(weight)))
    uncured, cured = _sum_chances(weight, log_odds, terms)
    terms *= 1.0 / uncured + 1.0 / cured
    return math.log(uncured) - math.log(cured), terms


@lean_kernel
def _sum_chances(weight: Floats, log_odds: Floats, terms: Floats) -> tuple[float, float]:
    uncured = cured = 1e-300
    for i in range(len(weight)):
        yes, no = chances(log_odds[i])
        uncured, cured = uncured + weight[i] * yes, cured + weight[i] * no
        terms[0, i] = weight[i] * yes * no
        terms[1, i] = terms[0, i] * (no - yes)
    return uncured, cured


def level_of(weight: Floats, log_odds: Floats) -> float:
    return _level_terms(weight, log_odds)[0]


class _Tethered(NamedTuple):
    """An incidence whose level is drawn to `target`. Whatever level it ends at, it is the best."""

    inner: Incidence
    weight: Floats
    precision: Floats  # of the prior on its parameters
    target: float
    stiffness: float
    level: float
    terms: Floats

    @property
    def params(self) -> Floats:
        return self.inner.params

    @property
    def log_odds(self) -> Floats:
        return self.inner.log_odds

    @property
    def penalty(self) -> float:
        prior = float(self.params @ self.precision @ self.params)
        return self.inner.penalty + (prior + self.stiffness * (self.level - self.target) ** 2) / 2

    def update(self, rows: FollowUp, posterior: EStep) -> Self:
        return scoring_step(self, *posterior.with_unseen(rows.weight))

    def at(self, params: Floats) -> Self:
        inner = self.inner.at(params)
        level, terms = _level_terms(self.weight, inner.log_odds)
        return self._replace(inner=inner, level=level, terms=terms)

    def derivatives(self, residual: Floats) -> Derivatives:
        pull = self.stiffness * (self.level - self.target)
        slopes, bends = self.terms
        jacobian, gradient, curvature = self.inner.derivatives(residual - pull * slopes)
        normal = slopes @ jacobian
        bend = (jacobian.T * bends) @ jacobian
        across = self.stiffness + pull * math.tanh(self.level / 2)
        curvature = curvature + pull * bend + across * np.outer(normal, normal) + self.precision
        gradient = gradient + pull * normal + self.precision @ self.params
        return Derivatives(jacobian, gradient, curvature)

    def settled(self, information: Floats, score: Floats) -> Floats:
        """`information` under the pull that one more step would leave.

        A climb stops short of its top. Where the likelihood is flat, the curvature of the pull
        that remains would pass for information about the slopes.
        """
        size, none = len(self.params), np.zeros(len(self.weight))
        jacobian, _, now = self.derivatives(none)
        rise = self.terms[0] @ jacobian @ ascent_direction(information, score)[0][:size]
        then = self._replace(target=self.target - rise).derivatives(none).curvature
        information = information.copy()
        information[:size, :size] += then - now
        return information

    def predict(self, z: Floats) -> Floats:
        return self.inner.predict(z)

    def without_rows(self) -> Self:
        return self


class _Support(NamedTuple):
    level: float
    loglik: float  # on a footing that compares between levels
    fading: float
    idle: float  # how many slopes are left to their priors, as all are where nobody is cured
    root: Floats


class Ridge:
    """The profile on either side of `summit`, which is the maximum nearest to `fit`."""

    def __init__(self, rows: FollowUp, fit: CureFit) -> None:
        """The incidence of `fit` is a regression, on the columns `z`."""
        columns = cast(Regression, fit.incidence).z.clip(-_OUTLYING, _OUTLYING)
        self.rows = rows
        share = rows.weight / rows.weight.sum()
        columns = columns - share @ columns
        self.precision = (columns.T * share) @ columns / _SPREAD**2
        self.top = self._climb(fit, 0.0, 0.0)

    @functools.cached_property
    def summit(self) -> ProfilePoint:
        return self._point(self.top)

    def point_near(self, start: CureFit, level: float, stride: float) -> ProfilePoint:
        """The point at about `level`, reached from `start`."""
        return self._point(self._climb(start, level, (8 / stride) ** 2, self._root))

    def walk(self, start: ProfilePoint, stride: float, past: float) -> Iterator[ProfilePoint]:
        """Points from `start` on, until the data reject them and the level is `past` too."""
        side = math.copysign(1.0, stride)
        for _ in range(_MOST_POINTS):
            if side * start.level > NOBODY or (
                start.z > _FARTHEST and side * (start.level - past) >= 0
            ):
                return
            target = float(np.clip(start.level + stride, -NOBODY - 0.5, NOBODY + 0.5))
            point = self.point_near(start.fit, target, min(abs(stride), 2.0))
            rise = point.z - start.z
            if not side * (point.level - start.level) > 0:
                stride /= 2
            elif rise > _LONGEST_STRIDE and start.z < _FARTHEST:
                stride *= max(1.2 / rise, 0.2)
            else:
                yield point
                start, stride = point, stride * 1.2 / max(rise, 0.4)

    def refined(self, points: list[ProfilePoint]) -> list[ProfilePoint]:
        """With another point wherever the usual limit lies well between two."""
        found = points[:1]
        for one, other in itertools.pairwise(points):
            inner, outer = sorted((one, other), key=lambda point: point.z)
            if inner.z + _NEAR < USUAL_LIMIT < outer.z - _NEAR:
                stride = (outer.level - inner.level) * (USUAL_LIMIT - inner.z) / (outer.z - inner.z)
                point = self.point_near(inner.fit, inner.level + stride, abs(stride) / 2)
                found += [point] * (one.level < point.level < other.level)
            found.append(other)
        return found

    def _climb(
        self, fit: CureFit, target: float, stiffness: float, root: Floats | None = None
    ) -> Estimate:
        weight = self.rows.weight
        start = _level_terms(weight, fit.log_odds)
        tethered = _Tethered(fit.incidence, weight, self.precision, target, stiffness, *start)
        estimate = extrapolate(
            self.rows, fit._replace(incidence=tethered), TOLERANCE, ITERATIONS, root
        )
        tethered, information = cast(_Tethered, estimate.fit.incidence), estimate.information
        if stiffness and np.isfinite(information).all():
            information = tethered.settled(information, estimate.score)
        fit = estimate.fit._replace(incidence=tethered.inner)
        return estimate._replace(fit=fit, information=information)

    @functools.cached_property
    def _root(self) -> Floats | None:
        spread = invert_information(self.top)
        return spread.root if spread.has_errors and not spread.flat.size else None

    @functools.cached_property
    def _best(self) -> _Support:
        return self._support(self.top)

    def _point(self, estimate: Estimate) -> ProfilePoint:
        best = self._best
        own = best if estimate is self.top else self._support(estimate)
        deviance = max(2 * (best.loglik - own.loglik), 0.0)
        deviance += max(own.fading**2 - max(best.fading, _NOISE) ** 2, 0.0)
        # Slopes that the summit can fit and this point cannot are degrees of freedom too.
        pvalue = special.chdtrc(1 + max(own.idle - best.idle, 0.0), min(deviance, 1000.0))
        return ProfilePoint(
            estimate.fit, own.level, float(abs(special.ndtri(pvalue / 2))), own.root
        )

    def _support(self, estimate: Estimate) -> _Support:
        fit, weight = estimate.fit, self.rows.weight
        params, (level, terms) = fit.incidence.params, _level_terms(weight, fit.log_odds)
        size, split = len(fit.params), len(params)
        loglik = fit.objective - params @ self.precision @ params / 2 + _allowance(self.rows, fit)
        root = np.eye(size, size - 1) / math.sqrt(FLAT)
        if np.isfinite(estimate.information).all():
            jacobian = fit.incidence.derivatives(np.zeros(len(weight))).jacobian
            normal = np.zeros(size)
            normal[:split] = terms[0] @ jacobian
            along = np.linalg.qr(normal[:, None], "complete")[0][:, 1:]
            values, vectors = np.linalg.eigh(along.T @ estimate.information @ along)
            root = along @ vectors / np.sqrt(np.maximum(np.abs(values), FLAT))
        priors = self.precision + fit.incidence.derivatives(np.zeros(len(weight))).curvature
        idle = min(float(np.sum(root[:split] * (priors @ root[:split]))), split - 1)
        return _Support(level, loglik, fading(self.rows, fit), idle, root)


def _allowance(rows: FollowUp, fit: CureFit) -> float:
    """What the likelihood charges too much for the quiet time after the last event.

    It charges E, the events that the fit expects then. Under the true model each stratum's is
    a standard exponential, not half a χ²: so E is exchanged for the half χ² that is as rare.
    """
    if baseline_of(fit.latency) is None:
        return 0.0
    still = evaluate(rows, fit.incidence, with_tail(fit.latency, Tail())).posterior
    expected = min(max(still.loglik - fit.posterior.loglik, 0.0), 500.0)
    chance = special.gammaincc(count_strata(fit), expected)
    return float(expected - special.ndtri(chance / 2) ** 2 / 2)
