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
        if not rows.event.any():
            self.times, self.survival, self._case = np.empty(0), np.ones(1), rows.event
            return
        self._steps = steps = baseline_steps(rows, "breslow")
        self.times, self.survival = steps.grid, np.append(1.0, kaplan_meier(rows).survival)
        self._case = rows.event * (-np.diff(self.survival) / steps.mass[1:])[steps.last - 1]

    def status(self, time: float) -> Status:
        rows = self.rows
        failed = (rows.time <= time) & (rows.event > 0)
        free = (self._entry < time) & (rows.time >= time) & ~failed
        survival = self.survival[self.times.searchsorted(time, "right")]
        return Status(self._case * failed, free * survival / (rows.weight @ free or 1.0))

    def influence(self, time: float, terms: Floats) -> Floats:
        """What one more patient of each row would add to `rows.weight @ terms`, to first order.

        Each term is the row's `status` at `time` times a loss less its mean. Beside that term, a
        patient moves the others' weights. For rows that all enter at 0.
        """
        rows = self.rows
        is_lost = (rows.event == 0) & (rows.time < time)
        losses, place = np.unique(rows.time[is_lost], return_inverse=True)
        lost, later = (
            np.bincount(place, rows.weight[is_lost]),
            rows.time.searchsorted(losses, "right"),
        )
        staying, owed = (
            np.append((rows.weight * v)[::-1].cumsum()[::-1], 0.0)[later] for v in (1.0, terms)
        )
        share = owed / np.where(staying > 0, staying, np.inf)
        exposed = losses.searchsorted(rows.time) + is_lost  # the losses that a row was open to
        moves = terms - np.append(0.0, (share * lost / (staying + lost)).cumsum())[exposed]
        moves[is_lost] += share[place]
        return moves

    def horizon(self, asked: float | None) -> float:
        """`asked`, checked; or the last event time at which enough patients are still followed."""
        rows = self.rows
        if asked is None:
            # Patients who have yet to enter are neither followed nor lost.
            unseen, remaining = (
                self._steps.reaching(last, rows.weight)[:, 0]
                for last in (self._steps.locate(self._entry, 0), self.times.searchsorted(rows.time))
            )
            followed = remaining - unseen
            least = _LEAST_SHARE_FOLLOWED * (rows.weight.sum() - unseen) * self.survival[1:]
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
    return pairs_by_row(rows, risk) @ rows.weight / 2


def pairs_by_row(rows: FollowUp, risk: Floats, stratum: Ints | None = None) -> Floats:
    """Both counts of `concordant_pairs` for one patient of each row, at either end of a pair.

    Pairs lie within a `stratum`.
    """
    size, events = len(risk), np.flatnonzero(rows.event)
    rank = np.unique(risk, return_inverse=True)[1] + 1
    # At one time: events leave the risk set, they are compared with it, and then others move.
    row = np.concatenate((np.arange(size), np.arange(size), events))
    time = np.concatenate((entry_times(rows), rows.time, rows.time[events]))
    turn = np.concatenate((np.full(size, 2), 2 - 2 * rows.event, np.ones(len(events))))
    change = np.repeat([1.0, -1.0, 0.0], [size, size, len(events)])
    order = np.lexsort((turn, time) if stratum is None else (turn, time, stratum[row]))
    row, change = row[order], change[order]

    def met(rank: Ints, amounts: Floats, signs: Floats) -> Floats:
        work, found = np.zeros((2, size + 1)), np.zeros((2, len(row)))
        _sweep_pairs(ints(rank[row]), floats(amounts * rows.weight[row]), work, found)
        return np.array([np.bincount(row, signs * own, size) for own in found])

    # An event meets those at risk. A row meets the events by its exit, less those by its entry.
    is_event = floats(change == 0.0)
    return met(rank, change, is_event) + met(size + 1 - rank, is_event, -change)


@lean_kernel
def _sweep_pairs(rank: Ints, amount: Floats, work: Floats, found: Floats) -> None:
    """Amounts join or leave a set, held as a Fenwick tree over the ranks.

    At an amount of 0, `found` gets how much of the set ranks lower, and its total.
    """
    tree, tied = work[0], work[1]
    total = 0.0
    for i in range(len(rank)):
        if amount[i] == 0.0:
            lower, node = tied[rank[i]] / 2, rank[i] - 1
            while node > 0:
                lower += tree[node]
                node -= node & -node
            found[0, i], found[1, i] = lower, total
        else:
            node = rank[i]
            total += amount[i]
            tied[node] += amount[i]
            while node < len(tree):
                tree[node] += amount[i]
                node += node & -node


def calibration_slope(risk: Floats, status: Status, weight: Floats) -> float:
    """The logistic slope of the status on the log-odds of `risk`: under 1 if risks are too bold."""
    from sklearn.linear_model import LogisticRegression

    counts = weight * (status.case + status.control) * weight.sum()
    known = counts > 0
    log_odds = logit(risk[known].clip(_EDGE, 1 - _EDGE))[:, None]
    # Heavy weights leave next to no penalty, whose keyword differs between releases.
    line = LogisticRegression(solver="lbfgs", tol=1e-8, max_iter=1000)
    return float(line.fit(log_odds, status.case[known] > 0, 1e8 * counts[known]).coef_[0, 0])
