"""Errors of predictions that read a family's own coefficients: thresholds, or extra zeros."""

import numpy as np

from _modelkit.families import Family, Ordinal, ZeroInflated
from _modelkit.families.links import LINKS, Link
from _modelkit.numerics.compiled import Floats
from hetglmm.inference.fitted import MixedFit
from hetglmm.inference.prediction import (
    SIDE_KINDS,
    DesignRows,
    predict_rows,
    response_mean,
    side_slice,
    unknown_variance,
)

_STEP = 1e-3


def reads_sides(family: Family, which: str) -> bool:
    return which in SIDE_KINDS or (which != "linear" and isinstance(family, Ordinal | ZeroInflated))


def limit_link(family: Family, which: str) -> Link:
    """The scale on which such a prediction is nearest to normal."""
    return SIDE_KINDS.get(which) or LINKS[family.link]


class Slopes:
    """Of predictions, one array for each ordinal level or else one in all, in what they read.

    Attributes
    ----------
    values : ndarray
        Rows by levels.
    centred : ndarray
        Where the slopes are taken: for a new group's own value, at effects of zero.
    in_eta, in_variance : ndarray
        Likewise. The variance is that over which a prediction averages.
    """

    def __init__(self, fit: MixedFit, rows: DesignRows, which: str) -> None:
        family, self._extras = fit.spec.family, fit.effects.extras
        self._family, self._rows, self._which = family, rows, which
        self.values = self.centred = np.c_[predict_rows(family, fit.effects, rows, which)]
        self.in_eta = self.in_variance = np.zeros(self.values.shape)
        if which in SIDE_KINDS:
            return
        self.eta = predict_rows(family, fit.effects, rows, "linear")
        variance = unknown_variance(fit.effects, rows) * (which == "marginal")
        moved = (self.at(self.eta + move, variance) for move in (-_STEP, 0.0, _STEP))
        below, self.centred, above = moved
        self.in_eta = (above - below) / (2 * _STEP)
        if which == "marginal":  # An average over a normal law obeys the heat equation.
            self.in_variance = (above - 2 * self.values + below) / (2 * _STEP**2)

    def at(self, eta: Floats, variance: Floats) -> Floats:
        return np.c_[response_mean(self._family, eta, variance, self._extras, self._rows.W)]

    def in_coefficients(self, level: int) -> Floats:
        """Rows by the family's coefficients."""
        family, W, values = self._family, self._rows.W, self.centred[:, level]
        slopes = np.zeros((len(values), family.n_coefficients))
        if isinstance(family, Ordinal):
            # A threshold moves the probability of all levels up to it, as η does the other way.
            edges = -self.in_eta.cumsum(axis=1)
            for k, sign in (level - 1, -1.0), (level, 1.0):
                if 0 <= k < family.n_coefficients:
                    from_top = self.in_eta[:, k + 1 :].sum(axis=1)
                    is_low = self.centred[:, : k + 1].sum(axis=1) < 0.5
                    slopes[:, k] = sign * np.where(is_low, edges[:, k], from_top)
            return slopes
        part = self._which if self._which in SIDE_KINDS else "zero_inflation"
        own, link = side_slice(family, part), SIDE_KINDS[part]
        side = W[:, own] @ np.array(self._extras[own])
        rate = link.slope(side) if part == self._which else -values * link.mean(side)
        slopes[:, own] = W[:, own] * rate[:, None]
        return slopes

    def centre(self, level: int) -> Floats:
        """The weights of the coefficients from which the level measures η: of its thresholds."""
        weights = np.zeros(self._family.n_coefficients)
        if self._family.is_ordinal:
            edges = [k for k in (level - 1, level) if 0 <= k < len(weights)]
            weights[edges] = 1 / len(edges)
        return weights

    def over(self, level: int, reach: Floats) -> Floats:
        """The least and the most that it is as η alone moves so far down and up."""
        centre, (low, high) = self.centre(level), self.eta + reach
        peak = np.clip(centre @ self._extras[: len(centre)], low, high)
        values = np.array([self.at(eta, 0 * eta)[:, level] for eta in (low, high, peak)])
        return np.array([values.min(axis=0), values.max(axis=0)])
