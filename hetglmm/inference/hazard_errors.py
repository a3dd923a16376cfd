"""What the data leave unknown about a Cox model's baseline, and how that is tied to its effects.

Given the effects, the jumps are independent. The effects tie them together through each stratum's
level and a few smooth shapes, so only those are treated jointly. docs/glmm-method.md has the
formulas.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from _modelkit.mixed.conditional import Conditional
from _modelkit.mixed.cox.levels import VAST
from _modelkit.mixed.sparse.data import GroupingFactor, mixed_data
from _modelkit.numerics.compiled import Bools, Floats, Ints, floats
from hetglmm.design.response import POISSON
from hetglmm.inference.hazards import Hazards

_SHAPES = 4
_STEP = 1e-3  # of differences in a variance parameter, in standard errors


class BaselineErrors(NamedTuple):
    """Of the log cumulative hazard at each step of a `Baseline`.

    *Slopes* are in the fixed effects in the model, then in the variance parameters that have
    errors, then in the weights of the shapes.
    """

    slopes: Floats
    noise: Floats  # the variance that no slope and no level accounts for
    level_slopes: Floats  # of each stratum's level
    level_variances: Floats
    level_noise: Floats  # the part of those that would remain if the effects were known
    shape_slopes: Floats  # of the shapes' weights, in the parameters before them
    shape_covariance: Floats  # given those

    def covariance(self, of_parameters: Floats) -> Floats:
        """Of all that has slopes."""
        moves = np.vstack([np.eye(len(of_parameters)), self.shape_slopes])
        joint = moves @ of_parameters @ moves.T
        joint[len(of_parameters) :, len(of_parameters) :] += self.shape_covariance
        return joint


class Working:
    """The normal approximation about the modes, in which each stratum's level has a flat prior."""

    def __init__(self, hazards: Hazards) -> None:
        self.hazards, self.risk_sets = hazards, hazards.risk_sets
        own = self.risk_sets
        self.risk = own.weight * hazards.risk
        self.jumps = own.jumps(self.risk)
        self.shapes = self._shapes()
        self.shape_columns = own.averaged(self.jumps, self.shapes)
        self.shape_information = (self.shapes.T * own.steps.mass) @ self.shapes

    def _shapes(self) -> Floats:
        """Polynomials in the events' rank, orthonormal beside the levels."""
        mass, stratum = self.risk_sets.steps.mass, self.risk_sets.stratum_of_step
        totals = np.bincount(stratum, mass).clip(min=1e-300)
        shapes = legendre.legvander(2 * self.risk_sets.ranks - 1, _SHAPES)[:, 1:]
        shapes -= np.transpose([np.bincount(stratum, mass * v) / totals for v in shapes.T])[stratum]
        values, vectors = np.linalg.eigh((shapes.T * mass) @ shapes)
        return shapes @ (vectors / np.sqrt(values.clip(min=1e-6)))[:, values > 1e-6]

    def conditional(self, columns: Floats) -> Conditional:
        """Its fixed columns are these, and then the shapes."""
        hazards, own = self.hazards, self.risk_sets
        levels = GroupingFactor(own.times.stratum, np.ones((len(columns), 1)), [1])
        data = mixed_data(
            hazards.matrices.response.y,
            np.column_stack([columns, self.shape_columns]),
            [*hazards.factors, levels],
            POISSON,
            trials=own.is_exposed,
            frequencies=own.weight,
            offset=np.log(hazards.counts.expected.clip(min=1e-300)),
        )
        params = np.r_[np.zeros(len(data.rows.Xt)), hazards.entries, VAST]
        return Conditional(data, params, np.zeros((sum(data.levels.counts), len(data.rows.Zt))))


class Sensitivity:
    """For the fixed columns `kept`, and the entries of Γ whose standard `errors` are positive."""

    def __init__(self, hazards: Hazards, kept: Bools, errors: Floats) -> None:
        self._hazards, self._errors, self._working = hazards, errors, Working(hazards)
        own, risk = hazards.risk_sets, self._working.risk
        X = hazards.matrices.fixed.values[:, kept]
        self._origin = X[own.is_exposed.argmax()]
        self._means, self._p = own.means(risk, X - self._origin), X.shape[1]
        self._conditional = self._working.conditional(own.centred(risk, X))

    @functools.cached_property
    def baseline(self) -> BaselineErrors:
        hazards, working, p = self._hazards, self._working, self._p
        own, jumps = hazards.risk_sets, working.jumps
        total = hazards.summed(jumps)

        def so_far(by_step: Floats) -> Floats:
            sums = [hazards.summed(jumps * column) / total for column in by_step.T]
            return np.reshape(sums, (by_step.shape[1], len(total))).T

        shapes, mass = so_far(working.shapes), own.steps.mass
        events = floats(np.bincount(own.stratum_of_step, mass))
        noise = hazards.summed(jumps**2 / mass.clip(min=1e-300)) / total**2
        noise -= 1 / events[own.stratum_of_step[hazards.ends]] + (shapes**2).sum(axis=1)
        lost = self._conditional.missing_information(slice(p, None))
        covariance = floats(np.linalg.inv(working.shape_information - lost[:, p:]))
        strata, n_varied = np.arange(len(events)), len(self.steps)
        unknown = np.full((len(hazards.matrices.codes), len(strata)), -1)
        variances, slopes = next(
            self.of_rows(unknown, np.zeros((len(strata), len(hazards.axes))), strata, False)
        )
        return BaselineErrors(
            np.hstack([-so_far(self._means) - self._origin, self._variance_slopes(), shapes]),
            noise.clip(min=0.0),
            slopes,
            variances,
            1 / events.clip(min=1.0),
            np.pad(covariance @ lost[:, :p], ((0, 0), (0, n_varied))),
            covariance,
        )

    def of_rows(
        self, codes: Ints, Z: Floats, strata: Ints | None, is_moved: bool = True
    ) -> Iterator[tuple[Floats, Floats]]:
        """The variance and slopes of each row's zᵀb, with its stratum's level if that is given.

        First at the estimates, then after each of the `steps` in a variance parameter.
        """
        hazards, varied = self._hazards, np.flatnonzero(self._errors > 0)
        size = self._conditional.n_fixed + len(hazards.entries) + 1
        moves = np.eye(size)[self._conditional.n_fixed + varied] * self.steps[:, None]
        level = np.zeros(len(Z), dtype=np.int64) if strata is None else strata
        codes = np.vstack([codes[: len(hazards.factors)], level])
        U = np.column_stack([Z @ hazards.axes, np.full(len(Z), strata is not None)])
        for variances, slopes in self._conditional.of_rows(codes, U, moves[: size * is_moved]):
            yield variances, np.insert(slopes, [self._p] * len(varied), 0.0, axis=1)

    @property
    def steps(self) -> Floats:
        return _STEP * self._errors[self._errors > 0]

    def _variance_slopes(self) -> Floats:
        hazards, varied = self._hazards, np.flatnonzero(self._errors > 0)
        slopes, cumhaz = np.zeros((len(hazards.ends), len(varied))), hazards.baseline.cumhaz
        for slope, j, step in zip(slopes.T, varied, self.steps, strict=True):
            entries = hazards.entries + step * (np.arange(len(hazards.entries)) == j)
            slope[:] = np.log(hazards.summed(hazards.jumps_at(entries)) / cumhaz) / step
        return slopes
