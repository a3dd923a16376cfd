"""Scores of predictions against censored follow-up."""

from typing import NamedTuple

import numpy as np
from scipy.special import logit

from _modelkit.numerics.compiled import Floats, Ints, floats, ints, lean_kernel
from _modelkit.survival.followup import FollowUp, entry_times
from _modelkit.survival.kaplan_meier import kaplan_meier
from _modelkit.survival.risksets import baseline_steps

# By default, predictions are judged no later than this many, and this share, are still followed.
_FEWEST_FOLLOWED = 10
_LEAST_SHARE_FOLLOWED = 0.2
_EDGE = 1e-6


class Status(NamedTuple):
    """What one patient of each row counts for, at one time. Over all patients they sum to 1."""

    case: Floats  # had the event by then
    control: Floats  # is known to be event-free then


class Censoring:
    """Inverse-probability weights, which let patients of known status stand for all.

    They split the Kaplan–Meier curve's mass among the patients, so they allow for delayed entry
    too. Censoring is taken to be independent of the covariates, and to follow a tied event.
    """

    def __init__(self, rows: FollowUp) -> None:
        self.rows, self._entry = rows, entry_times(rows)
        self._steps = steps = baseline_steps(rows, "breslow")
        self.times, self.survival = steps.grid, np.append(1.0, kaplan_meier(rows).survival)
        self._case = rows.event * (-np.diff(self.survival) / steps.mass[1:])[steps.last - 1]

    def status(self, time: float) -> Status:
        rows = self.rows
        failed = (rows.time <= time) & (rows.event > 0)
        free = (self._entry < time) & (rows.time >= time) & ~failed
        survival = self.survival[self.times.searchsorted(time, "right")]
        return Status(self._case * failed, free * survival / max(rows.weight @ free, 1.0))

    def horizon(self, asked: float | None) -> float:
        """`asked`, checked; or the last event time at which enough patients are still followed."""
        rows = self.rows
        if asked is None:
            outlived = self.times.searchsorted(rows.time)
            followed = self._steps.reaching(outlived, rows.weight)[:, 0]
            least = _LEAST_SHARE_FOLLOWED * rows.weight.sum() * self.survival[1:]
            enough = self.times[followed >= np.maximum(least, _FEWEST_FOLLOWED)]
            asked = enough[-1] if len(enough) else self.times[(len(self.times) - 1) // 2]
        if not all(part.any() for part in self.status(asked)):
            raise ValueError(
                f"The horizon ({asked:g}) needs patients with an event by then, and patients who "
                f"are followed that long without one. The first event is at {self.times[0]:g}, and "
                f"follow-up ends at {rows.time[-1]:g}."
            )
        return float(asked)


class Curve(NamedTuple):
    """An ROC curve, from (0, 0) to (1, 1)."""

    false_positive: Floats
    true_positive: Floats
    auc: float
    auc_se: float


def roc_curve(score: Floats, status: Status, weight: Floats) -> Curve:
    """A high score calls a case. The error is DeLong's, with the scores and weights as given."""
    level = np.unique(-score, return_inverse=True)[1]
    case, control = (part / (weight @ part) for part in status)
    true, false = (np.append(0.0, np.bincount(level, weight * p).cumsum()) for p in (case, control))
    cases_above = (true[level] + true[level + 1]) / 2
    controls_below = 1 - (false[level] + false[level + 1]) / 2
    auc = float(weight @ (case * controls_below))
    influence = case * (controls_below - auc) + control * (cases_above - auc)
    return Curve(false, true, auc, float(np.sqrt(weight @ influence**2)))


def mid_ranks(score: Floats, weight: Floats) -> Floats:
    """The share of patients with a lower score, counting half of those tied."""
    level = np.unique(score, return_inverse=True)[1]
    tied = np.bincount(level, weight)
    return ((tied.cumsum() - tied / 2) / tied.sum())[level]


def concordant_pairs(rows: FollowUp, risk: Floats) -> Floats:
    """Harrell's counts: the pairs in which the earlier event has the higher risk, and all pairs.

    A tie in risk counts half. A pair needs one patient to be at risk at the other's event.
    """
    size, events = len(risk), np.flatnonzero(rows.event)
    rank = np.unique(risk, return_inverse=True)[1] + 1
    # At one time: events leave the risk set, they are compared with it, and then others move.
    row = np.concatenate((np.arange(size), np.arange(size), events))
    time = np.concatenate((entry_times(rows), rows.time, rows.time[events]))
    turn = np.concatenate((np.full(size, 2), 2 - 2 * rows.event, np.ones(len(events))))
    change = np.repeat([1.0, -1.0, 0.0], [size, size, len(events)])
    order = np.lexsort((turn, time))
    row, work = row[order], np.zeros((2, size + 1))
    return np.array(_sweep_pairs(ints(rank[row]), floats(rows.weight[row]), change[order], work))


@lean_kernel
def _sweep_pairs(rank: Ints, weight: Floats, change: Floats, work: Floats) -> tuple[float, float]:
    """Rows join (+1), leave (−1) or meet (0) a risk set, held as a Fenwick tree over the ranks."""
    tree, tied = work[0], work[1]
    concordant = pairs = at_risk = 0.0
    for i in range(len(rank)):
        if change[i] == 0.0:
            lower, node = tied[rank[i]] / 2, rank[i] - 1
            while node > 0:
                lower += tree[node]
                node -= node & -node
            concordant += weight[i] * lower
            pairs += weight[i] * at_risk
        else:
            amount, node = change[i] * weight[i], rank[i]
            at_risk += amount
            tied[node] += amount
            while node < len(tree):
                tree[node] += amount
                node += node & -node
    return concordant, pairs


def calibration_slope(risk: Floats, status: Status, weight: Floats) -> float:
    """The logistic slope of the status on the log-odds of `risk`: under 1 if risks are too bold."""
    from sklearn.linear_model import LogisticRegression

    counts = weight * (status.case + status.control) * weight.sum()
    known = counts > 0
    log_odds = logit(risk[known].clip(_EDGE, 1 - _EDGE))[:, None]
    line = LogisticRegression(C=1e8, tol=1e-8, max_iter=1000)
    return float(line.fit(log_odds, status.case[known] > 0, counts[known]).coef_[0, 0])
