"""The rows beside what the fitted model would have given in their place."""

import dataclasses
from typing import NamedTuple

import numpy as np

from _modelkit.mixed.likelihood import Likelihood
from _modelkit.numerics.compiled import Floats, Ints, floats
from hetglmm.design.matrices import Column, Columns, Matrices
from hetglmm.inference.posterior import Posterior
from hetglmm.inference.prediction import Effects

_CELLS = 200_000  # of the draws that are held at one time


class Statistics(NamedTuple):
    """Of some data sets, each at its own modes."""

    pearson: Floats  # the mean square of Pearson's residuals
    zeros: Floats  # how many standard deviations their number lies above `expected_zeros`
    expected_zeros: Floats


class Simulator:
    """Draws responses for `matrices`, each of whose rows is one observation.

    Attributes
    ----------
    centre : ndarray
        Each row's linear predictor, as the other rows of its groups tell it.
    """

    def __init__(self, matrices: Matrices, effects: Effects) -> None:
        self._family, self._response = matrices.response.family, matrices.response
        self._values = matrices.row_values(effects.extras)
        self._fixed = self.centre = matrices.offset + matrices.fixed.values @ effects.beta
        self._spread = np.zeros(len(self._fixed))
        self._factors = [
            (codes, matrices.random.values[:, own.columns] @ own.loadings)
            for codes, own in zip(matrices.codes, effects.by_factor(), strict=True)
            if own.loadings.any()
        ]
        if not self._factors:
            return
        # A column without an effect carries each row's number through the engine's sorting.
        numbers = Columns(floats(np.c_[: len(self._fixed)]), (Column("", "", ""),))
        marked = dataclasses.replace(matrices, fixed=numbers, offset=self._fixed)
        posterior = Posterior(marked, effects._replace(beta=np.zeros(1)))
        self._params = self._family.from_reported(posterior.params).params
        self._rows = posterior.data.rows.at(self._params)
        self._order: Ints = self._rows.Xt[0].astype(np.int64)
        self._point = Likelihood(posterior.data).point
        eta, state = self._modes(self._response.y), self._point.state
        # Take each row's own part out of the mode, the variance and the skew of its η.
        # Extra zeros can curve upwards, but the other rows leave η no vaguer than no rows would.
        prior = sum((U[self._order] ** 2).sum(axis=1) for _, U in self._factors)
        least = state.h / np.maximum(prior, 1e-100)
        left = np.maximum(1.0 - state.w * state.h, least).clip(min=1e-12)
        skew = state.move - 0.5 * state.w1 * state.h**2
        shift = np.empty(len(eta))
        shift[self._order] = (state.h * state.s + skew) / left
        self._spread[self._order] = np.sqrt(state.h / left)
        self.centre = eta - shift

    def quantiles(self, n: int, rng: np.random.Generator) -> Floats:
        """Where each response falls among `n` draws given the other rows. That is uniform."""
        y = self._response.y
        below, tied, valid = np.zeros((3, len(y)))
        for _ in range(n):
            drawn = self._draw(self.centre + self._spread * rng.standard_normal(len(y)), rng)
            below, tied, valid = below + (drawn < y), tied + (drawn == y), valid + ~np.isnan(drawn)
        return (below + rng.random(len(y)) * (tied + 1)) / (valid + 1)

    def observed(self) -> Statistics:
        return self._statistics(self._response.y[None])

    def simulated(self, n: int, rng: np.random.Generator) -> Statistics:
        """Of `n` data sets with new effects. Their modes follow them as the fit's did the data."""
        at_once, parts = max(1, _CELLS // len(self._fixed)), []
        for first in range(0, n, at_once):
            draws = [self._draw(self._new_eta(rng), rng) for _ in range(min(at_once, n - first))]
            parts.append(self._statistics(np.array(draws)))
        return Statistics(*np.hstack(parts))

    def _new_eta(self, rng: np.random.Generator) -> Floats:
        eta = self._fixed.copy()
        for codes, U in self._factors:
            eta += np.einsum(
                "ij,ij->i", U, rng.standard_normal((codes.max() + 1, U.shape[1]))[codes]
            )
        return eta

    def _draw(self, eta: Floats, rng: np.random.Generator) -> Floats:
        family = self._family
        return family.draw(family.mean(eta), self._response.trials, self._values, rng)

    def _modes(self, y: Floats) -> Floats:
        """η with the effects at their modes for these responses, or NaN."""
        if not self._factors:
            return self._fixed
        eta = np.full(len(y), np.nan)
        if np.isfinite(self._point.on(self._rows._replace(y=y[self._order]), self._params)):
            eta[self._order] = self._point.state.eta
        return eta

    def _statistics(self, y: Floats) -> Statistics:
        family, trials = self._family, self._response.trials
        mean = family.mean(np.array(list(map(self._modes, y))))
        variance = family.variance(mean, self._values).clip(min=1e-100)
        squares = trials * (y - family.expected(mean, self._values)) ** 2 / variance
        chances = family.distribution(mean, trials, self._values).pmf(0 * y)
        expected, spread = chances.sum(axis=1), np.sqrt((chances * (1 - chances)).sum(axis=1))
        zeros = ((y == 0).sum(axis=1) - expected) / spread.clip(min=1e-100)
        return Statistics(squares.mean(axis=1), zeros, expected)
