"""A baseline hazard as each row's exposure, which makes a Cox model a model of counts."""

from typing import NamedTuple

import numpy as np

from _modelkit.numerics.compiled import Floats, Ints, floats, ints
from _modelkit.survival import risksets
from _modelkit.survival.cox import CoxData
from _modelkit.survival.followup import FollowUp
from _modelkit.survival.tail import Tail

TIES = ("efron", "breslow")


class Times(NamedTuple):
    """When each row was at risk, and under which baseline."""

    stop: Floats
    start: Floats | None  # None if every row starts at 0
    stratum: Ints
    ties: str = "efron"

    def take(self, rows: np.ndarray) -> "Times":
        start = None if self.start is None else self.start[rows]
        return Times(self.stop[rows], start, self.stratum[rows], self.ties)

    def _resumed(self, weight: Floats, may_resume: Floats) -> Floats:
        """The share of each row that goes on in another, as its stop is when others start.

        Rows name no patient, so those that stop together and `may_resume` share alike.
        """
        if self.start is None:
            return np.zeros(len(weight))
        times, codes = np.unique(np.append(self.start, self.stop), return_inverse=True)
        starts, stops = np.split(codes, 2)
        beginning = np.bincount(starts, weight * (self.start > 0), len(times))
        ending = np.bincount(stops, weight * may_resume, len(times))
        return may_resume * (beginning / ending.clip(min=1e-300)).clip(max=1.0)[stops]

    def is_split(self, weight: Floats) -> bool:
        """Whether most rows that start late continue another. If not, each row is a patient."""
        late = 0.0 if self.start is None else weight @ (self.start > 0)
        return bool(weight @ self._resumed(weight, np.ones(len(weight))) > late / 2)

    def patients(self, event: Floats, weight: Floats) -> Floats:
        """Weights under which a patient counts once, however their follow-up was cut into rows."""
        return weight * (1.0 - self.is_split(weight) * self._resumed(weight, 1.0 - event))


class RiskSets:
    """Of rows in any order, whose `weight` says how many patients each stands for.

    A row's *risk* is its weight times its relative hazard, and *jumps* are those of the baseline at
    each of the `steps`.
    """

    def __init__(self, times: Times, event: Floats, weight: Floats) -> None:
        event, self.weight = floats(event * (weight > 0)), floats(weight)
        rows = FollowUp(floats(times.stop), event, self.weight, np.arange(len(event)), times.start)
        self.times, n_strata = times, int(times.stratum.max()) + 1
        self._data = CoxData.of(rows, floats(times.stratum[:, None]), Tail(), times.ties, n_strata)
        self._before = None if times.start is None else self._data.until_entry()
        self.steps, self.events = self._data.steps, self._data.events
        self.is_step = self.steps.mass > 0  # Each stratum opens with one that is not.
        self.stratum_of_step = ints(self.steps.stratum)
        # The other rows are in no risk set, and say nothing.
        entered = self.steps.last * 0 if self._before is None else self._before.steps.last
        self.is_exposed = (weight > 0) & self.is_step[self.steps.last] & (self.steps.last > entered)

    @property
    def ranks(self) -> Floats:
        """Of each step among its stratum's events, from 0 to 1."""
        mass = self.steps.mass
        totals = np.bincount(self.stratum_of_step, mass).clip(min=1e-300)
        return (risksets.cumulate(mass, mass) - mass / 2) / totals[self.stratum_of_step]

    def with_columns(self, x: Floats) -> CoxData:
        """For the partial likelihood. The columns should be near 0 in a typical row."""
        return self._data._replace(x=floats(x), centre=np.zeros(x.shape[1]))

    def exposure(self, jumps: Floats) -> Floats:
        """The sum of the jumps that each row lived through."""
        total = risksets.cumulate(jumps, self.steps.mass)
        at_exit = self._data.by_row(total)
        return at_exit if self._before is None else at_exit - total[self._before.steps.last]

    def sums(self, risk: Floats, x: Floats | None = None) -> Floats:
        """Σ risk · (1, x) over the risk set of each step."""
        x = self._data.x if x is None else floats(x)
        sums = self._data.sums(x, risk)
        if self._before is not None:
            sums -= self._before.sums(x, risk)
        return risksets.accumulate_back(sums, self.steps.mass)

    def jumps(self, risk: Floats) -> Floats:
        """Breslow's estimate, with Efron's steps for ties if they were asked for."""
        return np.divide(
            self.steps.mass, self.sums(risk)[:, 0], out=0.0 * self.steps.mass, where=self.is_step
        )

    def expected(self, risk: Floats) -> Floats:
        """Each row's events, at those jumps."""
        return risk * self.exposure(self.jumps(risk))

    def means(self, risk: Floats, x: Floats) -> Floats:
        """Of the columns, over the risk set of each step."""
        sums = self.sums(risk, x)
        return sums[:, 1:] / np.where(self.is_step, sums[:, 0], np.inf)[:, None]

    def averaged(self, jumps: Floats, values: Floats) -> Floats:
        """Each row's mean of columns that have a value at each step, weighted by the jumps.

        It is how the row's log exposure moves when the log jumps move by a column.
        """
        sums = np.zeros((values.shape[1], len(self.weight)))
        for own, column in zip(sums, values.T, strict=True):
            own[:] = self.exposure(jumps * column)
        return (sums / np.where(self.is_exposed, self.exposure(jumps), np.inf)).T

    def centred(self, risk: Floats, x: Floats) -> Floats:
        """What the baseline cannot take over of each column: 0 for a function of time alone."""
        x = x - x[self.is_exposed.argmax()]
        return (x - self.averaged(self.jumps(risk), self.means(risk, x))) * self.is_exposed[:, None]

    def log_exposure(self, linear: Floats) -> Floats:
        """The offset at which each row's expected events are exp(`linear` + offset), or else 0."""
        centre = np.average(linear[self.is_exposed], weights=self.weight[self.is_exposed])
        risk = self.weight * np.exp(np.where(self.is_exposed, linear - centre, -np.inf))
        return np.log(np.where(self.is_exposed, self.exposure(self.jumps(risk)), 1.0)) - centre

    def to_partial(self, jumps: Floats, log_exposure: Floats) -> float:
        """What takes the counts' log-likelihood to the scale of the partial log-likelihood."""
        mass = self.steps.mass[self.is_step]
        return float(mass @ (np.log(jumps[self.is_step] / mass) + 1.0) - self.events @ log_exposure)
