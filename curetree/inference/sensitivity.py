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
from curetree.fitting.cure_profile import NOBODY, USUAL_LIMIT, ProfilePoint, Ridge, level_of
from curetree.fitting.problem import Problem
from curetree.fitting.working import Working
from curetree.incidence.tree.incidence import SoftTree
from curetree.latency.extrapolation import is_decisive, tail_name
from curetree.likelihood.em import Estimate
from curetree.likelihood.parts import CureFit, Parts
from curetree.likelihood.scaling import Units
from curetree.likelihood.uncertainty import (
    Spread,
    cure_fraction,
    cure_fraction_error,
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

    def limits(self, centres: Floats, errors: Floats, alpha: float) -> Floats:
        """The lowest and the highest value that some point supports. Points run along axis 0."""
        lower, upper = np.full(centres.shape[1:], np.inf), np.full(centres.shape[1:], -np.inf)
        critical = -special.ndtri(alpha / 2)
        with np.errstate(invalid="ignore"):  # between two infinities of opposite sign
            for z, centre, error in self._along(centres, errors, within=critical):
                margin = math.sqrt(critical**2 - z**2) * error
                lower, upper = np.fmin(lower, centre - margin), np.fmax(upper, centre + margin)
        return np.array([lower, upper])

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
            along = self._along(self.params @ contrasts.T - values, errors)
            return np.fmin.reduce(
                [z**2 + (sides * gap / e).clip(min=0.0) ** 2 for z, gap, e in along]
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
        for z, gap, error, shape in self._along(
            self.params @ contrasts.T - values, errors, correlations
        ):
            least = min(least, float(z**2 + (gap / error) @ np.linalg.solve(shape, gap / error)))
        return least

    def _along(self, *arrays: Floats, within: float = math.inf) -> Iterator[tuple[Floats, ...]]:
        """z and each array at the points, and at even steps between them, where z is `within`."""
        places = np.arange((len(self.z) - 1) * _BETWEEN + 1) / _BETWEEN
        for place in places[np.interp(places, np.arange(len(self.z)), self.z) < within]:
            k, share = int(place), place % 1
            yield tuple(
                (1 - share) * v[k] + share * v[k + 1] if share else v[k] for v in (self.z, *arrays)
            )


def assess(
    problem: Problem, estimate: Estimate, spread: Spread, units: Units
) -> Sensitivity | None:
    """None if the fit's own errors say all."""
    if not estimate.converged:
        return None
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
    z = np.array([point.z for point in points])
    typical = points[int(np.argmax(z <= 2.5))]
    return Sensitivity(
        z,
        np.array([point.level for point in points]),
        np.nan_to_num([_level_error(rows, point.fit, point.root) for point in points]),
        units.of_params(params.T).T,
        np.array([units.of_params(root) for root in roots]),
        [point.fit.without_rows() for point in points],
        typical.fit,
        points[np.flatnonzero(z == 0)[-1]].fit,
        Spread(typical.root, typical.root[:, :0]),
        is_profile and not error < _VAGUE,
        is_profile,
    )


def _level_error(rows: FollowUp, fit: CureFit, root: Floats) -> float:
    fraction = cure_fraction(rows, fit)
    return cure_fraction_error(rows, fit, Spread(root, root[:, :0])) / (fraction - fraction**2 or 1)


def _profile(working: Working, level: float, error: float, other: float) -> list[ProfilePoint]:
    """No points if Wald's limits, from `level` and `error`, hold. `other` is a second summit."""
    pooled = working.for_profile()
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
