"""A regression on top of an incidence that is held, so that any incidence can be varied."""

from typing import NamedTuple, Self

import numpy as np

from _modelkit.numerics.compiled import Floats
from _modelkit.survival.followup import FollowUp
from curetree.incidence.regression import scoring_step
from curetree.likelihood.parts import Derivatives, Incidence
from curetree.likelihood.row import EStep

_TRUSTED = 8.0  # log-odds beyond this only say that π is 0 or 1, and could not be shifted back
_TRENDS_SD = 2.0  # prior, of all the trends' sum


class Adjusted(NamedTuple):
    """logit π = ζ + shift + scale · (ζ − centre) + trends, where ζ is the log-odds of `base`.

    Each trend is linear in a column of `z`, or in the indicator of one of its levels.
    """

    base: Incidence
    centre: float
    trends: Floats  # a row for each: the column, the level or NaN, and its centre and spread
    columns: Floats  # of the training rows: ζ, and then what `params` multiply
    params: Floats
    log_odds: Floats

    @classmethod
    def of(cls, base: Incidence, rows: FollowUp, z: Floats, trends: Floats) -> Self:
        """The adjustment that changes nothing."""
        centre = float(np.average(base.log_odds.clip(-_TRUSTED, _TRUSTED), weights=rows.weight))
        params = np.zeros(len(trends) + 2)
        return cls(base, centre, trends, z[:0], params, params[:0]).on(base.log_odds, z)

    def on(self, log_odds: Floats, z: Floats) -> Self:
        """On other rows, to which `base` gives these log-odds."""
        column, level, centre, spread = self.trends.T
        values = z[:, column.astype(int)]
        values = (np.where(np.isnan(level), values, values == level) - centre) / spread
        held = log_odds.clip(-_TRUSTED, _TRUSTED)
        columns = np.column_stack((held, np.ones(len(z)), held - self.centre, values))
        return self._replace(columns=columns).at(self.params)

    @property
    def z(self) -> Floats:
        return self.columns[:, 1:]

    @property
    def precision(self) -> Floats:
        """Of weak priors, which keep terms that `base` already has from being collinear."""
        count = len(self.trends)
        return np.concatenate(([0.0, 1.0], np.full(count, count / _TRENDS_SD**2)))

    @property
    def penalty(self) -> float:
        return float(0.5 * self.precision @ self.params**2)

    def update(self, rows: FollowUp, posterior: EStep) -> Self:
        return scoring_step(self, *posterior.with_unseen(rows.weight))

    def at(self, params: Floats) -> Self:
        return self._replace(params=params, log_odds=self.columns @ np.append(1.0, params))

    def derivatives(self, residual: Floats) -> Derivatives:
        precision = self.precision
        return Derivatives(self.z, precision * self.params, np.diag(precision))

    def predict(self, z: Floats) -> Floats:
        return self.on(self.base.predict(z), z).log_odds

    def without_rows(self) -> Self:
        columns = np.empty((0, len(self.params) + 1))
        return self._replace(base=self.base.without_rows(), columns=columns).at(self.params)
