"""Other accounts of the data than the fitted one, which every interval and test must allow for.

They are points of the cure fraction's profile likelihood, where follow-up leaves that flatter than
the standard error says; and for a tree, the model with the trends that the tree dropped. A value
is rejected only if the fit and all of these reject it.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from _modelkit.numerics.compiled import Floats
from _modelkit.survival.followup import FollowUp
from curetree.centres.fitting import described, with_variances_held
from curetree.centres.latency import Centred
from curetree.fitting.cure_profile import USUAL_LIMIT, ProfilePoint, Ridge, level_of
from curetree.fitting.problem import Problem
from curetree.fitting.working import Working
from curetree.incidence.tree.incidence import SoftTree
from curetree.latency.extrapolation import is_decisive, tail_name
from curetree.likelihood.em import NOBODY, Estimate
from curetree.likelihood.parts import CureFit, Parts, plain
from curetree.likelihood.scaling import Units
from curetree.likelihood.uncertainty import (
    Spread,
    cure_fraction_with_error,
    invert_information,
)

_BETWEEN = 12  # interpolated points from each point to the next
_FIRST_STRIDE = 2.5  # in standard errors, to land just past the 95% limit
# Wald's limits stand if the profile's are at most this much wider, and its summit this many
# standard errors away. Their error rate is then under 4.5% on that side, where 2.5% is meant.
_WIDER, _AWAY = 1.15, 0.3
_VAGUE = 1.0  # a standard error of the level beyond which no parabola describes the likelihood


class Sensitivity(NamedTuple):
    """An entry for each point, from the most cured to the fewest."""

    z: Floats  # how far the data are from supporting it, in standard normal units
    level: Floats  # the log-odds of the mean probability of being uncured
    level_error: Floats
    params: Floats  # as they are reported
    roots: Floats  # of their covariance
    parts: list[Parts]
    typical: CureFit | Parts  # the point whose errors serve all points' predictions
    summit: CureFit | Parts  # the point with the fewest cured that the data support fully
    spread: Spread  # of `typical`
    alone: bool  # whether the fit's own errors mean nothing, and are not counted
    is_profile: bool  # if not, it is one point, for a tree's dropped trends
    is_geometric: bool = False  # whether errors grow by a factor from point to point

    def limits(self, centres: Floats, errors: Floats, alpha: float) -> Floats:
        """The lowest and the highest value that some point supports. Points run along axis 0."""
        return reach(self.z, centres, errors, alpha, self.is_geometric)

    def cure_limits(self, alpha: float) -> Floats:
        """Of the cure fraction."""
        lowest, highest = self.limits(self.level, self.level_error, alpha)
        return special.expit([-highest, -lowest]) * [highest < NOBODY, 1]

    def contrast_limits(self, contrasts: Floats, alpha: float) -> Floats:
        errors = np.linalg.norm(contrasts @ self.roots, axis=2)
        return self.limits(self.params @ contrasts.T, errors, alpha)

    def single_statistics(self, contrasts: Floats, values: Floats) -> Floats:
        """The least χ² at which some point's limits reach down to each value; then up to it."""
        errors = np.linalg.norm(contrasts @ self.roots, axis=2)
        sides = np.array([[1.0], [-1.0]])
        with np.errstate(divide="ignore", invalid="ignore"):
            points = along(self.z, self.is_geometric, self.params @ contrasts.T - values, errors)
            return np.fmin.reduce(
                [z**2 + (sides * gap / e).clip(min=0.0) ** 2 for z, gap, e in points]
            )

    def joint_statistic(self, contrasts: Floats, values: Floats) -> float:
        """The same for all the hypotheses together."""
        roots, least = contrasts @ self.roots, math.inf
        if not roots.any(axis=(0, 2)).all():
            return least
        # Each point's errors lie on its own scale, so correlations are what is interpolated.
        errors = np.linalg.norm(roots, axis=2)
        scaled = roots / np.maximum(errors, 1e-300)[..., None]
        correlations = scaled @ scaled.mT + 1e-10 * np.eye(len(values))
        for z, gap, error, shape in along(
            self.z, self.is_geometric, self.params @ contrasts.T - values, errors, correlations
        ):
            least = min(least, float(z**2 + (gap / error) @ np.linalg.solve(shape, gap / error)))
        return least

    def with_excess(self, root: Floats, level: float) -> "Sensitivity":
        """With more doubt at every point: a `root` for the parameters, a variance for the level."""
        more = root * self.roots.any(axis=2, keepdims=True)
        roots, error = np.concatenate((self.roots, more), axis=2), self.level_error**2 + level
        return self._replace(roots=roots, level_error=np.sqrt(error))


class Several(NamedTuple):
    """Lines of points that run in different directions from the fit."""

    lines: list[Sensitivity]

    def contrast_limits(self, contrasts: Floats, alpha: float) -> Floats:
        lower, upper = np.stack([one.contrast_limits(contrasts, alpha) for one in self.lines], 1)
        return np.array([lower.min(axis=0), upper.max(axis=0)])

    def single_statistics(self, contrasts: Floats, values: Floats) -> Floats:
        return np.fmin.reduce([one.single_statistics(contrasts, values) for one in self.lines])

    def joint_statistic(self, contrasts: Floats, values: Floats) -> float:
        return min(one.joint_statistic(contrasts, values) for one in self.lines)


def reach(
    points: Floats, centres: Floats, errors: Floats, alpha: float, is_geometric: bool = False
) -> Floats:
    """As `Sensitivity.limits`, for `points` with these values of z."""
    lower, upper = np.full(centres.shape[1:], np.inf), np.full(centres.shape[1:], -np.inf)
    critical = -special.ndtri(alpha / 2)
    with np.errstate(invalid="ignore"):  # between two infinities of opposite sign
        for z, centre, error in along(points, is_geometric, centres, errors, within=critical):
            margin = math.sqrt(critical**2 - z**2) * error
            lower, upper = np.fmin(lower, centre - margin), np.fmax(upper, centre + margin)
    return np.array([lower, upper])


def along(
    z: Floats, is_geometric: bool, *arrays: Floats, within: float = math.inf
) -> Iterator[list[Floats]]:
    """z and each array at the points, and at even steps between them, where z is `within`.

    The second array has errors.
    """
    places = np.arange((len(z) - 1) * _BETWEEN + 1) / _BETWEEN
    for place in places[np.abs(np.interp(places, np.arange(len(z)), z)) < within]:
        k, share = int(place), place % 1
        found = [(1 - share) * v[k] + share * v[k + 1] if share else v[k] for v in (z, *arrays)]
        if is_geometric and share:
            found[2] = arrays[1][k] ** (1 - share) * arrays[1][k + 1] ** share
        yield found


def assess(
    problem: Problem, estimate: Estimate, spread: Spread, units: Units
) -> Sensitivity | None:
    """None if the fit's own errors say all."""
    if not (estimate.converged and problem.spec.has_cure):
        return None
    if isinstance(estimate.fit.latency, Centred):  # The variances have a profile of their own.
        estimate = with_variances_held(estimate)
        spread = invert_information(estimate)
    rows, fit, is_tree = problem.rows, estimate.fit, isinstance(estimate.fit.incidence, SoftTree)
    working = Working.of(rows, problem.z[rows.source], estimate, problem.incidence.is_regression)
    stand_in = working.estimate.fit
    inner = (
        spread if stand_in is fit and spread.has_errors else invert_information(working.estimate)
    )
    level = level_of(rows.weight, stand_in.log_odds)
    error = _level_error(rows, stand_in, inner.root)
    if is_tree:
        error = float(np.maximum(error, _level_error(rows, fit, spread.root)))
    points = []
    if problem.spec.tail != "zero":
        rival = estimate.rival
        is_close = rival is not None and not is_decisive(rival, fit)
        other = level_of(rows.weight, rival.log_odds) if rival and is_close else level
        points = _profile(working, level, error, other)
    if is_profile := bool(points):
        points = [working.restored(point, inner) for point in points]
    elif is_tree and inner.has_errors:
        points = [ProfilePoint(stand_in, level, 0.0, inner.root)]
    else:
        return None

    # Only the parameters that the stand-in shares with the fit, and estimates, are varied.
    own, theirs = len(fit.incidence.params), len(stand_in.incidence.params)
    varied = np.arange(own if stand_in is fit else 0)
    if estimate.path is None and problem.latency.has_likelihood:
        varied = np.append(varied, np.arange(own, len(units.scale)))
    source = np.where(varied < own, varied, varied - own + theirs)
    params = np.tile(estimate.params, (len(points), 1))
    params[:, varied] = [point.fit.params[source] for point in points]
    roots = np.zeros((len(points), len(units.scale), points[0].root.shape[1]))
    roots[:, varied] = [point.root[source] for point in points]
    if count := len(problem.spec.incidence.beside_names):
        # The stand-in scales the terms that always act, and adds to each.
        always, theirs_too = slice(own - count, own), slice(theirs - count, theirs)
        slopes = estimate.params[always]
        for place, point in enumerate(points):
            params[place, always] += slopes * point.fit.params[1] + point.fit.params[theirs_too]
            roots[place, always] = np.outer(slopes, point.root[1]) + point.root[theirs_too]
    z = np.array([point.z for point in points])
    typical = points[int(np.argmax(z <= 2.5))]
    return Sensitivity(
        z,
        *levels(rows, points),
        units.of_params(params.T).T,
        np.array([units.of_params(root) for root in roots]),
        [point.fit.without_rows() for point in points],
        described(rows, typical.fit)[0],
        points[np.flatnonzero(z == 0)[-1]].fit,
        Spread(typical.root, typical.root[:, :0]),
        is_profile and not error < _VAGUE,
        is_profile,
    )


def levels(rows: FollowUp, points: list[ProfilePoint]) -> tuple[Floats, Floats]:
    """With their errors, and over all centres. A point's own level is that of a median one."""
    found = np.array([point.level for point in points])
    overall, errors = np.transpose([_level(rows, point.fit, point.root) for point in points])
    if isinstance(points[0].fit.latency, Centred):
        found = np.where(np.abs(found) < NOBODY, overall, found)
    return found, np.nan_to_num(errors)


def _level_error(rows: FollowUp, fit: CureFit, root: Floats) -> float:
    return _level(rows, fit._replace(latency=plain(fit.latency)), root)[1]


def _level(rows: FollowUp, fit: CureFit, root: Floats) -> tuple[float, float]:
    fraction, error = cure_fraction_with_error(rows, fit, Spread(root, root[:, :0]))
    return -special.logit(fraction), error / (fraction - fraction**2 or 1)


def _profile(working: Working, level: float, error: float, other: float) -> list[ProfilePoint]:
    """No points if Wald's limits, from `level` and `error`, hold. `other` is a second summit."""
    pooled, error = working.for_profile(), error or math.inf  # as where no direction is settled
    ridge = Ridge(working.rows, pooled)
    start, stride = ridge.summit, _FIRST_STRIDE * (error if error < _VAGUE / 2 else _VAGUE / 2)
    first = ridge.point_near(start.fit, start.level + stride, stride)
    moved = start.fit.params - pooled.params
    if (
        error < _VAGUE
        and other == level
        and moved @ ridge.top.information @ moved < _AWAY**2
        and first.z > USUAL_LIMIT
        and first.level - min(level, start.level) < _WIDER * first.z * error
    ):
        return []
    fewer = [first] if first.level > start.level and first.z < 3 else []
    fewer += ridge.walk((fewer or [start])[0], stride * (1 + (first.z < 1)), other)
    if tail_name(pooled) == "zero" and error < _VAGUE and level < start.level - error:
        # The fit's own limits reach beyond the plateau, so one point there is enough.
        return [ridge.point_near(pooled, level, stride), *ridge.refined([start, *fewer])]
    return ridge.refined([*reversed([*ridge.walk(start, -stride, other)]), start, *fewer])
