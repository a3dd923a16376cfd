"""How much the centres differ: limits for the standard deviations, and each centre's cure rate."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from _modelkit.numerics.compiled import Floats
from curetree.centres.fitting import centred, coarsened
from curetree.centres.profile import Line, profile_residual, profile_sd
from curetree.fitting.cure_profile import ProfilePoint, level_of
from curetree.fitting.problem import Problem
from curetree.inference.sampling import spread_evenly
from curetree.inference.sensitivity import Sensitivity, levels, reach
from curetree.likelihood.em import Estimate
from curetree.likelihood.parts import CureFit, Parts
from curetree.likelihood.uncertainty import Spread

_MANY_CENTRES = 30  # at which Student's limits are within 5% of normal ones
_MOST_PATIENTS = 500  # who stand for all in a centre's rate
_SHIFTS = np.sinh(np.linspace(-4.0, 4.0, 321))


class Account(NamedTuple):
    """What a line of fits says of each centre's shift, and lastly of a new centre's."""

    z: Floats
    centres: Floats  # fits by centres
    errors: Floats


class Rates(NamedTuple):
    """The cure rate that all the patients would have in each centre, and lastly in a median one.

    A rate is held as the shift of every patient's predictor that would give it. Limits are normal
    on that scale, on which a random intercept is.
    """

    curve: Floats  # the log-odds of the rate at each of `_SHIFTS`
    accounts: list[Account]  # the fit's own first
    sizes: Floats  # each centre's patients over its events

    def at(self, shifts: Floats) -> Floats:
        return special.expit(np.interp(shifts, _SHIFTS, self.curve))

    @property
    def estimates(self) -> Floats:
        return self.at(self.accounts[0].centres[0])

    def limits(self, alpha: float) -> Floats:
        """A known centre's are confidence limits, and the last is a prediction interval."""
        lower, upper = np.stack([reach(*account, alpha) for account in self.accounts], axis=1)
        blank = 0 * self.accounts[0].errors[0]
        return self.at(np.array([upper.max(axis=0), lower.min(axis=0)])) + blank

    def anonymous(self) -> Self:
        accounts = [Account(z, c[:, -1:], e[:, -1:]) for z, c, e in self.accounts]
        return self._replace(accounts=accounts, sizes=self.sizes[:, :0])


class Variation(NamedTuple):
    """Every interval also allows for the `lines`, along each of which one variance grows."""

    curves: list[Floats]  # of each standard deviation's profile
    lines: list[Sensitivity]  # whose `typical` fit is their second point
    rates: Rates | None  # None without random effects in the incidence

    @classmethod
    def of(
        cls, problem: Problem, estimate: Estimate, spread: Spread, sensitivity: Sensitivity | None
    ) -> Self:
        design, rows = problem.spec.random, problem.rows
        assert design is not None
        fit, blocks = coarsened(rows, estimate.fit), design.blocks
        curves, found = [np.empty((2, 0))] * len(blocks), []
        for effect in range(len(blocks) if spread.has_errors else 0):
            curves[effect], line = profile_sd(rows, fit, blocks, design.axes, effect)
            found.append(line)
            is_few = len(centred(fit).effects.modes) < _MANY_CENTRES
            if is_few and np.count_nonzero(blocks == blocks[effect]) > 1:
                found.append(profile_residual(rows, fit, blocks, effect))
        lines = [_line(problem, line) for line in found if len(line) > 1]
        rates = _rates(problem, estimate.fit, spread, lines, sensitivity) if design.split else None
        return cls(curves, lines, rates)


def _line(problem: Problem, line: Line) -> Sensitivity:
    rows, weight = problem.rows, problem.rows.weight
    points = [
        ProfilePoint(own.fit, level_of(weight, own.fit.log_odds), z, own.root) for z, own in line
    ]
    units, typical = problem.spec.units(len(points[0].fit.incidence.params)), points[1]
    return Sensitivity(
        np.array([point.z for point in points]),
        *levels(rows, points),
        np.array([units.of_params(point.fit.params) for point in points]),
        np.array([units.of_params(point.root) for point in points]),
        [],
        typical.fit,
        typical.fit,
        Spread(typical.root, typical.root[:, :0]),
        alone=False,
        is_profile=False,
        is_geometric=True,
    )


def _rates(
    problem: Problem,
    fit: CureFit,
    spread: Spread,
    lines: Sequence[Sensitivity],
    sensitivity: Sensitivity | None,
) -> Rates:
    rows, centres, patients = problem.rows, problem.centres, _Patients(problem, fit)
    assert centres is not None
    own, error = patients.shifts(fit), patients.errors(fit, spread)
    accounts = [Account(np.zeros(1), own[None], error[None])]
    for line in lines:
        errors = np.array([error, patients.errors(line.typical, line.spread)])
        accounts.append(Account(line.z[:2], np.array([own, patients.shifts(line.typical)]), errors))
    if sensitivity is not None:
        shifts = np.array(list(map(patients.shifts, sensitivity.parts)))
        error = patients.errors(sensitivity.typical, sensitivity.spread)
        accounts.append(Account(sensitivity.z, shifts, error + 0 * shifts))
    codes = centres.codes[rows.source]
    sizes = [np.bincount(codes, weight) for weight in (rows.weight, rows.weight * rows.event)]
    return Rates(patients.curve, accounts, np.array(sizes))


class _Patients:
    """The fitted patients, placed in each centre in turn."""

    def __init__(self, problem: Problem, fit: CureFit) -> None:
        assert problem.centres is not None
        rows, latency = problem.rows, centred(fit)
        self._link, self._split = latency.laws[0], latency.split
        Z = problem.centres.matrix[rows.source, : self._split]
        table = np.column_stack((fit.log_odds, Z, problem.z[rows.source]))
        _, first, kind = np.unique(table, return_index=True, return_inverse=True, axis=0)
        weight = np.bincount(kind.ravel(), rows.weight).astype(float)
        chosen, self._shares = spread_evenly(np.arange(len(first)), weight, _MOST_PATIENTS)
        self._places = first[chosen]
        self._z, self._Z = problem.z[rows.source[self._places]], Z[self._places]
        self.curve = self._log_odds(self._predictors(fit) + _SHIFTS[:, None])

    def _predictors(self, fit: CureFit | Parts) -> Floats:
        return self._link.of_log_odds(fit.incidence.predict(self._z))

    def _log_odds(self, predictors: Floats) -> Floats:
        uncured, cured = (own @ self._shares + 1e-300 for own in self._link.chances(predictors))
        return np.log(cured) - np.log(uncured)

    def shifts(self, fit: CureFit | Parts) -> Floats:
        latency, own = centred(fit), self._predictors(fit)
        modes = np.pad(latency.effects.modes, ((0, 1), (0, 0)))
        effects = modes @ latency.gamma[: self._split].T
        blocks = np.array_split(effects, 1 + len(effects) // 1000)
        found = np.concatenate([self._log_odds(own + some @ self._Z.T) for some in blocks])
        return np.interp(-found, -self.curve, _SHIFTS)

    def errors(self, fit: CureFit | Parts, spread: Spread) -> Floats:
        """Of the patients' mean predictor, in which each counts by how far it moves their cure."""
        latency, incidence, first = centred(fit), fit.incidence, slice(self._split)
        modes, _, roots, following = latency.effects
        if roots is None or following is None or not spread.has_errors:
            return np.full(len(modes) + 1, np.nan)
        predictors = self._predictors(fit)
        weight = self._shares * (self._link.tail(predictors)[1] + 1e-300)
        weight, stretch = weight / weight.sum(), self._link.stretch(predictors)[0]
        jacobian = incidence.derivatives(np.zeros(len(incidence.log_odds))).jacobian[self._places]
        mean, slopes = weight @ self._Z, np.zeros((len(modes) + 1, len(spread.root)))
        loading = mean @ latency.gamma[first]
        slopes[:, : jacobian.shape[1]] = (weight * stretch) @ jacobian
        slopes[:-1] += loading @ following
        slopes[:-1, len(spread.root) - len(latency.basis) :] += (
            modes @ (mean @ latency.basis[:, first]).T
        )
        own = np.append(np.sum((loading @ roots) ** 2, axis=1), loading @ loading)
        return np.sqrt(np.sum((slopes @ spread.root) ** 2, axis=1) + own)
