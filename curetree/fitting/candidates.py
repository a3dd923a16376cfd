"""A penalized fit among many candidate columns, of which only a few are ever in use.

The fit holds just the columns in use. One product with the rest shows which of them break the
optimality conditions, and those join it.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from _modelkit.numerics.compiled import Bools, Floats, floats
from _modelkit.numerics.penalties import Penalty
from _modelkit.survival.followup import FollowUp
from _modelkit.survival.tail import Tail
from curetree.likelihood.em import Estimate, evaluate
from curetree.likelihood.parts import CureFit
from curetree.likelihood.proximal import MARGIN, Cost, maximize_penalized
from curetree.likelihood.sparsity import Sparsity

_ENTRANTS = 10  # the most columns that join at once


class PathFit(NamedTuple):
    """An estimate on the columns `in_use`."""

    estimate: Estimate
    in_use: Bools

    @property
    def params(self) -> Floats:
        """With a zero for each column that is not in use."""
        params = np.zeros(len(self.in_use))
        params[self.in_use] = self.estimate.params
        return params


class Candidates(NamedTuple):
    """Every column of both parts. A part without a penalty has None, and is never narrowed."""

    rows: FollowUp
    z: Floats | None
    cox_data: Any
    penalized: Bools  # for each parameter
    spread: Floats  # 0 where unpenalized, and for a column that is constant in these rows
    split: int
    tail: Tail | None = None  # that every fit is put under, if not its own

    @classmethod
    def of(
        cls,
        rows: FollowUp,
        z: Floats,
        latency: Any,
        sparsities: tuple[Sparsity | None, Sparsity | None],
        n_incidence: int,
    ) -> Self:
        """`n_incidence` counts the incidence's parameters, in case it has no penalty."""
        first, second = sparsities
        masks = [np.zeros(size, dtype=bool) for size in (n_incidence, len(latency.params))]
        spreads = [np.zeros(len(mask)) for mask in masks]
        if first is not None:
            masks[0], spreads[0] = first.penalized, _deviations(rows, z)
        if second is not None:
            masks[1], spreads[1] = second.penalized, _deviations(rows, latency.data.x)
        penalized = np.concatenate(masks)
        return cls(
            rows,
            None if first is None else z,
            None if second is None else latency.data,
            penalized,
            np.concatenate(spreads) * penalized,
            len(masks[0]),
        )

    def narrow(self, point: PathFit, in_use: Bools) -> CureFit:
        """The fit of `point` on other columns, among which are all of its nonzero ones."""
        incidence: Any = point.estimate.fit.incidence
        latency: Any = point.estimate.fit.latency
        params, first, second = point.params, in_use[: self.split], in_use[self.split :]
        if self.z is not None:
            incidence = incidence._replace(z=self.z[:, first]).at(params[: self.split][first])
        if self.cox_data is not None:
            latency = narrow_cox(latency, self.cox_data, second, params[self.split :][second])
        return evaluate(
            self.rows, incidence, latency.with_tail(self.tail) if self.tail else latency
        )

    def pulls(self, fit: CureFit) -> Floats:
        """The size of each penalized column's score, per patient and standard deviation."""
        scale = np.where(self.spread > 0, self.spread * self.rows.weight.sum(), np.inf)
        return np.abs(self.score(fit)) / scale

    def score(self, fit: CureFit) -> Floats:
        """The log-likelihood's slope in every column of a penalized part, in use or not."""
        weight, posterior = self.rows.weight, fit.posterior
        expected = _expected_events(posterior.uncured, fit.latency.cumhaz)
        if self.rows.entry is not None:
            expected -= _expected_events(posterior.entered, fit.latency.entry_cumhaz)
        score = np.zeros(len(self.spread))
        if self.z is not None:
            score[: self.split] = (weight * posterior.residual) @ self.z
        if self.cox_data is not None:
            score[self.split :] = (weight * (self.rows.event - expected)) @ self.cox_data.x
        return score

    def solve(
        self, point: PathFit, penalties: tuple[Penalty, Penalty], most: float
    ) -> PathFit | None:
        """The optimum that is reached from `point`. None if it selects more than `most` columns."""
        slopes = np.where(np.arange(len(self.spread)) < self.split, *(p.slope for p in penalties))
        settled = False
        while True:
            in_use = (point.params != 0) | ~self.penalized
            if (in_use & self.penalized).sum() > most:
                return None
            excess = self.pulls(point.estimate.fit) - MARGIN * slopes
            excess[point.in_use if settled else in_use] = 0.0
            entrants = np.argsort(-excess, kind="stable")[: min(_ENTRANTS, (excess > 0).sum())]
            if settled and not (len(entrants) and point.estimate.converged):
                return point
            if settled:  # Columns only join from here on, so that the loop must end.
                in_use = point.in_use.copy()
            in_use[entrants] = True
            point, settled = self.solve_on(point, penalties, in_use), True

    def solve_on(
        self, point: PathFit, penalties: tuple[Penalty, Penalty], in_use: Bools
    ) -> PathFit:
        """The optimum among the columns `in_use`."""
        split = int(in_use[: self.split].sum())
        cost = Cost(penalties, self.spread[in_use], split, self.rows.weight.sum())
        return PathFit(maximize_penalized(self.rows, self.narrow(point, in_use), cost), in_use)


def narrow_cox(latency: Any, data: Any, columns: Bools, params: Floats) -> Any:
    """A Cox latency with the baseline of `latency`, on some `columns` of `data`."""
    narrowed = data._replace(x=floats(data.x[:, columns]), centre=data.centre[columns])
    return latency._replace(data=narrowed).at(params)


def _expected_events(uncured: Floats, cumhaz: Floats) -> Floats:
    return uncured * np.where(uncured > 0, cumhaz, 0.0)  # infinite under the zero tail


def _deviations(rows: FollowUp, columns: Floats) -> Floats:
    share = rows.weight / rows.weight.sum()
    return np.sqrt(share @ (columns - share @ columns) ** 2) * (np.ptp(columns, axis=0) > 0)
