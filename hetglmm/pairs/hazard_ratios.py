"""Hazard ratios of chosen pairs, by Laplace's approximation to Cox's partial likelihood.

The screens hold the baseline at no effect, which ranks pairs well but understates large ratios.
"""

import numpy as np
from scipy import sparse

from _modelkit.numerics.compiled import Bools, Floats, Ints, floats
from _modelkit.survival.hazard import RiskSets
from hetglmm.pairs.scores import RUNAWAY, fit_pairs

_MOST_ROUNDS = 60
_TOLERANCE = 1e-4
_LEAST_SD = 1e-3  # The likelihood is too flat to tell a smaller one from 0.
_NONE = 1e-9  # of a share or a sum of shares, which is then rounding error


class SplitRiskSets:
    """The share of each risk set that has each pair. Results are pairs by studies."""

    def __init__(self, sets: RiskSets, studies: Ints, indicators: Bools) -> None:
        """No stratum of `sets` may span studies."""
        study_of_stratum = np.zeros(sets.times.stratum.max() + 1, np.int64)
        study_of_stratum[sets.times.stratum] = studies
        steps, mass = sets.is_step, sets.steps.mass[sets.is_step]
        codes, self._study = np.unique(
            study_of_stratum[sets.stratum_of_step[steps]], return_inverse=True
        )
        self._by_study = sparse.csr_array((mass, (self._study, np.arange(len(mass)))))
        sums = sets.sums(sets.weight, floats(indicators))[steps]
        self._shares = sums[:, 1:] / sums[:, :1]
        self._shares[self._shares < _NONE], self._shares[self._shares > 1.0 - _NONE] = 0.0, 1.0
        self.null_loglik = float(-mass @ np.log(sums[:, 0]))

        self._events = np.zeros((indicators.shape[1], len(codes)))
        rows = np.flatnonzero(sets.events)
        own = sets.events[rows, None] * indicators[rows]
        np.add.at(self._events.T, codes.searchsorted(studies[rows]), own)
        self.excess = self._events - self._sum(self._shares)  # the log-rank test's
        self.is_informative = self._sum(self._shares * (1.0 - self._shares)) > 0.0

    def log_hazard_ratios(self) -> tuple[Floats, Floats]:
        """Their mean and SD in `pair + (0 + pair | study) + strata(study)`, or NaN for none."""
        # The events on each side at times when the other side was at risk too.
        above = (self._events - self._sum(self._shares == 1.0)).sum(axis=1) > 0.5
        below = (self._sum(self._shares > 0.0) - self._events).sum(axis=1) > 0.5
        effect = np.select([above & ~below, below & ~above], [np.inf, -np.inf], np.nan)
        sd, modes = np.full(len(effect), np.nan), np.zeros(self._events.shape)
        moving = np.flatnonzero(above & below)
        for _ in range(_MOST_ROUNDS):
            if not len(moving):
                break
            mean, spread, steps = self._round(moving, modes[moving])
            modes[moving] += steps.clip(-1.0, 1.0)
            is_finite = np.maximum(abs(mean), spread) <= RUNAWAY
            done = is_finite & (abs(steps).max(axis=1) < _TOLERANCE)
            effect[moving[done]], sd[moving[done]] = mean[done], spread[done]
            moving = moving[~done]
        return effect, np.where(sd < _LEAST_SD, 0.0, sd)

    def _round(self, pairs: Ints, modes: Floats) -> tuple[Floats, Floats, Floats]:
        """Fit the binomials that have the partial likelihoods' first three derivatives at `modes`.

        Returns the mean, the SD, and Newton's steps to the new modes.
        """
        shares = self._shares[:, pairs]
        risk = shares * np.exp(modes).T[self._study]
        shares = risk / (risk + (1.0 - shares))
        variances = shares * (1.0 - shares)
        score, information = self._events[pairs] - self._sum(shares), self._sum(variances)
        p = (self._sum(variances * shares) / information.clip(min=1e-300)).clip(_NONE, 1.0 - _NONE)
        # More trials, where the successes would otherwise fall outside them.
        n = np.maximum.reduce([information / (p * (1.0 - p)), -score / p, score / (1.0 - p)])
        n *= self.is_informative[pairs]
        exposure = p / (p + (1.0 - p) * np.exp(modes))
        counts = np.stack([(n * p + score).clip(0.0, n), exposure], axis=2)
        totals = np.stack([n, np.ones(n.shape)], axis=2)
        fits = fit_pairs(counts.reshape(len(n), -1), totals.reshape(len(n), -1), is_survival=True)
        mean, variance = fits.effect[:, None], fits.sd[:, None] ** 2
        steps = (mean - modes + variance * score) / (1.0 + variance * information)
        return fits.effect, fits.sd, steps

    def _sum(self, values: np.ndarray) -> Floats:
        """Over each study's events."""
        return (self._by_study @ values).T
