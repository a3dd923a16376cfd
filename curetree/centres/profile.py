"""The profile likelihood of one effect's standard deviation.

Maximum likelihood forgets that the intercepts and the baseline were fitted to these same centres,
and with few of them it finds too little variation. So the profile is adjusted as the restricted
likelihood is (Cox and Reid, 1987). It runs along log(variance + v), with v about the variance of
one centre's own estimate, on which it is nearly a parabola.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.interpolate import CubicSpline

from _modelkit.numerics.compiled import Floats, Ints
from _modelkit.survival.followup import FollowUp
from curetree.centres.fitting import PROFILE_ERROR, ROUGH, centred, described, free_entries, refined
from curetree.centres.latency import LARGEST_SD, Centred
from curetree.likelihood.em import evaluate, maximize
from curetree.likelihood.information import FLAT
from curetree.likelihood.parts import CureFit

_FARTHEST = 2.2  # in z; limits beyond it are extrapolated
_STRIDE = 1.3  # in z
_WIDEST = 1.1  # about the z at which a larger variance widens other 95% limits most
_MOST_POINTS = 7  # on either side
_CEILING = 0.75 * LARGEST_SD
_GRID = 200


class Point(NamedTuple):
    """The best fit with one standard deviation."""

    place: float
    loglik: float  # adjusted
    fit: CureFit
    root: Floats  # of the covariance of the other parameters


Line = list[tuple[float, Point]]  # z and the point, from the estimate upwards


def profile_sd(
    rows: FollowUp, fit: CureFit, blocks: Ints, axes: Floats, effect: int
) -> tuple[Floats, Line]:
    """Of the `effect`th row of `axes` times the solver's effects: z over it, and its line.

    z is the signed root of the adjusted deviance, corrected for its skew.
    """
    walk = _Walk(rows, fit, blocks, axes[effect], effect, is_last=False)
    if not (points := walk.explore((1, -1))):
        return np.empty((2, 0)), []
    grid, z = walk.roots(points)
    units = np.interp(grid, [p.place for p in points], [walk.unit(p.fit) for p in points])
    sd = units * np.sqrt((np.exp(grid) - walk.noise).clip(min=0.0))
    if points[0].place == walk.floor:
        sd[0], z = 0.0, z.clip(min=_at_zero(z[0], walk.n_correlated))
    return np.array([z, sd]), walk.line(points)


def profile_residual(rows: FollowUp, fit: CureFit, blocks: Ints, effect: int) -> Line:
    """The line along which the part of an effect that the others do not predict grows.

    A few centres often fit a correlation of ±1. One effect then seems as well known as the other,
    however large its variance is made.
    """
    walk = _Walk(rows, fit, blocks, np.eye(len(blocks))[effect], effect, is_last=True)
    return walk.line(points) if (points := walk.explore((1,))) else []


def _between(places: Floats, logliks: Floats, grid: Floats) -> Floats:
    """A spline through the points, which may peak only beside the highest.

    Of two that nearly coincide one is left out, as their slope is mostly the climbs' error.
    """
    least, kept = 0.1 * np.diff(places).mean(), [0]
    for k in range(1, len(places) - 1):
        if min(places[k] - places[kept[-1]], places[-1] - places[k]) > least:
            kept.append(k)
    places, logliks = places[[*kept, -1]], logliks[[*kept, -1]]
    ceiling = np.maximum(logliks[:-1], logliks[1:])
    ceiling[ceiling == logliks.max()] = np.inf
    return np.minimum(CubicSpline(places, logliks)(grid), ceiling[places[1:-1].searchsorted(grid)])


def _at_zero(z: float, count: int) -> float:
    """A variance of zero also takes away the correlations of its `count` effects.

    So its deviance follows a mixture of two χ² with more freedom (Stram and Lee, 1994).
    """
    if count == 1 or z >= 0:
        return z
    return float(min(special.ndtri(special.chdtrc([count - 1, count], z**2).mean()), 0.0))


def limits_of(curve: Floats, critical: float) -> tuple[float, float]:
    """Of the standard deviation, at this z. Infinite where the data set no limit."""
    z, sd = curve
    if not len(z):
        return math.nan, math.nan
    lower, upper = np.interp([-critical, critical], z, sd)
    if critical > z[-1]:
        rate = math.log(sd[-1] / np.interp(z[-1] - 0.5, z, sd)) / 0.5 if z[-1] > 1.5 else math.inf
        upper = sd[-1] * np.exp(rate * (critical - z[-1]))
    if -critical < z[0] and sd[0] > 0:
        slope = (np.interp(z[0] + 0.5, z, sd) - sd[0]) / 0.5
        lower = max(sd[0] + slope * (-critical - z[0]), 0.0)
    return float(lower), float(upper)


class _Walk:
    """Holds a standard deviation as one entry of Γ, on axes that put its effect first or last."""

    def __init__(
        self, rows: FollowUp, fit: CureFit, blocks: Ints, row: Floats, effect: int, is_last: bool
    ) -> None:
        latency, rank = centred(fit), len(blocks)
        own, turn, spin = np.flatnonzero(blocks == blocks[effect]), np.eye(rank), np.eye(rank)
        square, order = np.ix_(own, own), own[::-1] if is_last else own
        turn[np.ix_(own, order)] = np.linalg.qr(row[own, None], "complete")[0]
        spin[square] = np.linalg.qr((turn.T @ latency.gamma)[square].T)[0]
        basis, held = turn @ free_entries(blocks), order[0]
        self._entry = np.outer(turn[:, held], np.eye(rank)[held])
        if np.sum(self._entry * (latency.gamma @ spin)) < 0:
            spin[:, held] *= -1
        points = np.array(latency.points)
        points[order] = [points[effect], *np.delete(points[own], own == effect)]
        turned = latency.but(
            gamma=latency.gamma @ spin,
            basis=basis[np.abs(np.tensordot(basis, self._entry)) < 0.5],
            points=tuple(points.tolist()),
            effects=latency.effects._replace(modes=latency.effects.modes @ spin),
        )
        sd, self._fit = float(np.sum(self._entry * turned.gamma)), fit._replace(latency=turned)
        self._rows, self._effect, self._length = rows, effect, float(np.linalg.norm(row))
        self._count, self._checked = len(latency.effects.modes), max(sd, 0.4)
        self.noise = (1 + (effect < latency.split)) * self._count / float(rows.weight @ rows.event)
        self._origin, self.floor = math.log(sd**2 + self.noise), math.log(self.noise)
        self.n_correlated, self._is_last = len(own), is_last

    def explore(self, sides: tuple[int, ...]) -> list[Point]:
        """Points in order of their places, or none if the likelihood is out of reach."""
        points = [start := self.point(self._fit, self._origin)]
        for side in () if math.isnan(start.loglik) else sides:
            self.extend(points, start, side)
        if len(points) < 2:
            return []
        # Predictions take one point, which should lie where it matters.
        grid, z = self.roots(points)
        place = float(np.interp(_WIDEST, z, grid))
        near = min(points, key=lambda point: abs(point.place - place))
        if abs(np.interp(near.place, grid, z) - _WIDEST) > 0.4 and abs(near.place - place) > 1e-6:
            points.append(self.point(near.fit, place))
        return sorted((p for p in points if not math.isnan(p.loglik)), key=lambda p: p.place)

    def line(self, points: list[Point]) -> Line:
        grid, z = self.roots(points)
        above = [point for point in points if point.place >= self._origin]
        first, *higher = [(float(np.interp(point.place, grid, z)), point) for point in above]
        return [first, *higher[int(np.argmin([abs(z - _WIDEST) for z, _ in higher] or [0])) :]]

    def roots(self, points: list[Point]) -> tuple[Floats, Floats]:
        """A fine grid of places, and z on it.

        A variance from ν degrees of freedom is skewed, which shifts the root by √(2 / ν) / 3
        (Barndorff-Nielsen, 1986). The last point gives ν, as if its deviance were a χ² variable's.
        """
        places, logliks = np.array(sorted((point.place, point.loglik) for point in points)).T
        grid = np.union1d(np.linspace(places[0], places[-1], _GRID), places)
        along = _between(self._smooth(places), logliks, self._smooth(grid))
        gaps = grid - grid[along.argmax()]
        z = np.maximum.accumulate(np.sqrt(2 * (along.max() - along)) * np.sign(gaps))
        df = z[-1] ** 2 / max(gaps[-1] + math.expm1(-gaps[-1]), 1e-12)
        return grid, z - math.sqrt(2 / np.clip(df, 1, max(self._count - 1, 1))) / 3

    def _smooth(self, places: Floats) -> Floats:
        """A scale on which the profile is smooth down to zero.

        A covariance is linear in the standard deviation, so it puts a cusp in the variance there.
        """
        if self.n_correlated == 1 or self._is_last:
            return places
        return np.arcsinh(np.sqrt(np.expm1(places - self.floor).clip(min=0.0)))

    def unit(self, fit: CureFit) -> float:
        return self._length * abs(centred(fit).scales[self._effect])

    def extend(self, points: list[Point], start: Point, side: int) -> None:
        """Add points to one side, until the data reject them or the range ends."""
        floor, ceiling = self.floor, math.log(_CEILING**2 + self.noise)
        farthest = _FARTHEST + 0.3 * (side < 0) * (self.n_correlated - 1)  # for `_at_zero`
        last, stride = start, _STRIDE * math.sqrt(2 / max(self._count - 1, 1))
        stride += (side > 0) / max(self._count - 1, 1)  # to pass the adjusted maximum
        for _ in range(_MOST_POINTS):
            place = float(np.clip(last.place + side * stride, floor, ceiling))
            if side * (place - last.place) < 1e-6:
                return
            point = self.point(last.fit, place)
            if math.isnan(point.loglik):
                stride /= 2
                continue
            if all(abs(point.place - other.place) > 1e-6 for other in points):
                points.append(point)
            top = max(other.loglik for other in points)
            before, after = (math.sqrt(2 * (top - one.loglik)) for one in (last, point))
            if after - before > 1.6 * _STRIDE and place > floor:
                stride *= _STRIDE / (after - before)
            elif after > farthest:
                if len(points) > 2:
                    return
                stride /= 2
            else:
                last, stride = point, stride * min(_STRIDE / max(after - before, 1e-3), 2.0)

    def point(self, near: CureFit, place: float) -> Point:
        rows, sd = self._rows, math.sqrt(max(math.exp(place) - self.noise, 0.0))
        latency: Centred = centred(near)
        gamma = latency.gamma + (sd - np.sum(self._entry * latency.gamma)) * self._entry
        fit = evaluate(rows, near.incidence, latency.but(gamma=gamma))
        if sd > 1.5 * self._checked:
            fit, self._checked = refined(rows, fit, PROFILE_ERROR), sd
        estimate = maximize(rows, fit, tolerance=ROUGH / 2, max_iterations=20)
        fit, left = described(rows, estimate.fit)
        if not np.isfinite(estimate.information).all():
            return Point(place, math.nan, fit, estimate.information)
        values, vectors = np.linalg.eigh(estimate.information)
        root = vectors / np.sqrt(np.where(np.abs(values) > FLAT, np.abs(values), np.inf))
        # The climb stops short, by half its decrement.
        loglik = fit.objective + min(np.sum((estimate.score @ root) ** 2), ROUGH) / 2 - left / 2
        return Point(place, float(loglik), fit, root)
