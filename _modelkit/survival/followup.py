"""Follow-up times, sorted once so that every later pass over them is linear."""

from typing import NamedTuple

import numpy as np

from _modelkit.numerics.compiled import Floats, Ints, floats


class FollowUp(NamedTuple):
    """Rows in order of time. Every per-row array in the solver is in this order."""

    time: Floats
    event: Floats  # 1 for an event, 0 for a censored row
    weight: Floats  # how many patients the row stands for; positive
    source: Ints  # where the row stands in the caller's arrays
    entry: Floats | None = None  # when observation began; None if at 0 for everyone

    def reweighted(self, weight: Floats) -> "FollowUp":
        """The rows under new weights, given in the caller's order. Rows of weight 0 leave."""
        weight = floats(weight[self.source])
        kept = np.flatnonzero(weight)
        entry = None if self.entry is None else self.entry[kept]
        return FollowUp(self.time[kept], self.event[kept], weight[kept], self.source[kept], entry)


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
