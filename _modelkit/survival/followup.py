"""Follow-up times, sorted once so that every later pass over them is linear."""

from typing import NamedTuple

import numpy as np

from _modelkit.numerics.compiled import Floats, Ints, floats


class FollowUp(NamedTuple):
    """Rows in order of time. Every per-row array in the solver is in this order."""

    time: Floats
    event: Floats  # 1 for an event, 0 for a censored row
    weight: Floats  # that of all the row's patients; positive
    source: Ints  # where the row stands in the caller's arrays
    entry: Floats | None = None  # when observation began; None if at 0 for everyone
    background: Floats | None = None  # the hazard of other causes at exit, in relative survival
    case: Floats | None = None  # the weight of each of the row's patients, if it is not 1

    @property
    def patients(self) -> Floats:
        """How many each row stands for."""
        return self.weight if self.case is None else np.round(self.weight / self.case)

    def by_caller(self, values: Floats) -> Floats:
        """A value for each row in the caller's order, where no row has left."""
        placed = np.empty(len(values))
        placed[self.source] = values
        return placed

    def reweighted(self, weight: Floats) -> "FollowUp":
        """The rows under new weights, given in the caller's order. Rows of weight 0 leave."""
        weight = floats(weight[self.source])
        kept = np.flatnonzero(weight)
        fields = self._replace(weight=weight)
        return FollowUp._make(None if values is None else values[kept] for values in fields)

    def recounted(self, counts: Floats) -> "FollowUp":
        """The same, from how many patients each row now has."""
        rows = self.reweighted(counts)
        return rows if rows.case is None else rows._replace(weight=rows.weight * rows.case)


NO_ROWS = FollowUp(np.empty(0), np.empty(0), np.empty(0), np.empty(0, dtype=np.int64))


def entry_times(rows: FollowUp) -> Floats:
    """When each row came under observation: −∞ unless delayed, so in time for an event at 0."""
    entry = np.zeros(len(rows.time)) if rows.entry is None else rows.entry
    return np.where(entry > 0, entry, -np.inf)


def sort_rows(
    time: Floats, event: Floats, weight: Floats | None = None, entry: Floats | None = None
) -> FollowUp:
    """Sort by time, leaving out rows of weight 0. Covariates follow as `x[rows.source]`."""
    order = np.argsort(time, kind="stable")
    entry = floats(entry[order]) if entry is not None and entry.any() else None
    rows = FollowUp(floats(time[order]), floats(event[order]), np.ones(len(order)), order, entry)
    return rows if weight is None else rows.reweighted(weight)
