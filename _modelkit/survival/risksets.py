"""Kernels for a baseline hazard that jumps at the event times. Each is linear in the rows.

The strata follow one another, and each opens with a step of no mass that stands for the time before
its first event. Breslow's rule gives each event time one step. Efron's gives d tied events d steps,
and exposes each of those rows to the mean of the d cumulative hazards. That makes both rules true
likelihoods.
"""

import math
from typing import NamedTuple

import numpy as np

from _modelkit.numerics.compiled import Floats, Ints, floats, ints, lean_kernel, sequential
from _modelkit.numerics.linalg import cholesky, cholesky_solve
from _modelkit.survival.followup import FollowUp, entry_times

# Under delayed entry a risk set is a difference, which can vanish far from the optimum. Newton's
# step counts it as at least this share of the one that the jump implies.
_LEAST_RISK = 0.2


class Steps(NamedTuple):
    """Where the baseline jumps, and which jumps each row lived through."""

    time: Floats  # of each step
    mass: Floats  # the weight of events at each step
    parts: Ints  # the number of steps at this step's time, on the last of them; else 0
    last: Ints  # each row's last step
    grid: Floats  # the event times of all strata
    key: Ints  # of each step: its stratum, then its place in `grid`
    end: Floats  # each stratum's last event time, or the last of all if it has none

    @property
    def stratum(self) -> Ints:
        """Of each step."""
        return self.key // (len(self.grid) + 1)

    def locate(self, times: Floats, stratum: Ints | int) -> Ints:
        """The last step of `stratum` that is not after each of `times`."""
        key = stratum * (len(self.grid) + 1) + _count_up_to(self.grid, times)
        return _count_up_to(self.key, key) - 1

    def reaching(self, last: Ints, scale: Floats, x: Floats | None = None) -> Floats:
        """Σ scale · (1, x) at each event time, over the rows whose `last` step is not before it.

        For one stratum under Breslow's rule, as is `at_risk`.
        """
        x = np.empty((len(last), 0)) if x is None else floats(x)
        sums = np.zeros((len(self.parts), x.shape[1] + 1))
        step_sums(x, floats(scale), self.parts, ints(last), np.zeros(len(last)), sums)
        return sums[:0:-1].cumsum(axis=0)[::-1]

    def at_risk(
        self, rows: FollowUp, at_exit: Floats, at_entry: Floats, x: Floats | None = None
    ) -> Floats:
        """The same over each risk set: the rows yet to leave, less those yet to enter."""
        sums = self.reaching(self.last, at_exit, x)
        if rows.entry is None:
            return sums
        return sums - self.reaching(self.locate(entry_times(rows), 0), at_entry, x)


def _count_up_to(grid: np.ndarray, values: np.ndarray) -> Ints:
    """How many of a sorted `grid` are at most each value. Sorted values are found far faster."""
    order, counts = values.argsort(axis=None), np.empty(values.size, dtype=np.int64)
    counts[order] = grid.searchsorted(values.ravel()[order], "right")
    return counts.reshape(values.shape)


def baseline_steps(rows: FollowUp, ties: str, stratum: Ints | int = 0, n_strata: int = 1) -> Steps:
    """Lay out the steps under Breslow's or Efron's rule for ties. Rows may be in any order."""
    events = np.flatnonzero(rows.event)
    grid, place = np.unique(rows.time[events], return_inverse=True)
    width, weight = len(grid) + 1, rows.weight[events]
    keys = (stratum if isinstance(stratum, int) else stratum[events]) * width + place + 1
    key, group = np.unique(np.append(keys, width * np.arange(n_strata)), return_inverse=True)
    mass = floats(np.bincount(group[: len(events)], weight, len(key)))
    if ties == "breslow":
        counts = np.ones(len(key), dtype=np.int64)
    elif np.all((patients := rows.patients[events]) == np.round(patients)):
        counts = np.maximum(ints(np.bincount(group[: len(events)], patients, len(key))), 1)
    else:  # Fractional weights are not repeated rows: each row is one tied event, as in R.
        counts = np.bincount(group)
    key, mass = key.repeat(counts), (mass / counts).repeat(counts)
    parts = np.zeros(len(key), dtype=np.int64)
    parts[counts.cumsum() - 1] = counts
    time = np.append(-np.inf, grid)[key % width]
    end = time[key.searchsorted(width * np.arange(1, n_strata + 1)) - 1]
    steps = Steps(time, mass, parts, key[:0], grid, key, np.where(end > -np.inf, end, grid[-1]))
    return steps._replace(last=steps.locate(rows.time, stratum))


def cumulate(jumps: Floats, mass: Floats) -> Floats:
    """Running sums that start afresh with each stratum."""
    return _cumulate(jumps, mass, np.zeros(len(jumps)))


@sequential
@lean_kernel
def _cumulate(jumps: Floats, mass: Floats, total: Floats) -> Floats:
    for k in range(1, len(jumps)):
        if mass[k] > 0.0:
            total[k] = total[k - 1] + jumps[k]
    return total


@lean_kernel
def row_hazards(
    total: Floats, parts: Ints, last: Ints, event: Floats, tied: Floats, hazard: Floats
) -> Floats:
    """Fill `hazard` with each row's cumulative hazard, from each step's. `tied` is scratch."""
    running = 0.0
    for k in range(1, len(total)):
        running += total[k]
        if parts[k] > 0:
            tied[k] = running / parts[k]
            running = 0.0
    for i in range(len(last)):
        hazard[i] = tied[last[i]] if event[i] > 0.0 else total[last[i]]
    return hazard


@sequential
@lean_kernel
def step_sums(
    x: Floats, scale: Floats, parts: Ints, last: Ints, event: Floats, sums: Floats
) -> Floats:
    """Fill zeroed `sums` with Σ scale · (1, x) over the rows whose exposure ends at each step."""
    width = sums.shape[1]
    for i in range(len(last)):
        k = last[i]
        if event[i] > 0.0:  # Tied events gather on their first step, which no other row ends at.
            k -= parts[k] - 1
        sums[k, 0] += scale[i]
        for j in range(1, width):
            sums[k, j] += scale[i] * x[i, j - 1]
    for k in range(len(parts)):
        if parts[k] > 1:
            first = k - parts[k] + 1
            for j in range(width):
                sums[first, j] /= parts[k]
                for shared in range(first + 1, k + 1):
                    sums[shared, j] += sums[first, j]
    return sums


@sequential
@lean_kernel
def accumulate_back(sums: Floats, mass: Floats) -> Floats:
    """Turn `step_sums` into the sums over the risk sets."""
    for k in range(len(mass) - 2, 0, -1):
        if mass[k] > 0.0 and mass[k + 1] > 0.0:
            for j in range(sums.shape[1]):
                sums[k, j] += sums[k + 1, j]
    return sums


@sequential
@lean_kernel
def breslow_jumps(sums: Floats, mass: Floats, jumps: Floats, information: Floats) -> float:
    """Write the best jumps, and return the risk sets' part of the partial log-likelihood.

    Also takes the risk sets' squared means off the lower triangle of `information`, and turns
    `sums` into the sums over the risk sets.
    """
    width, loglik = accumulate_back(sums, mass).shape[1], 0.0
    for k in range(len(mass) - 1, 0, -1):
        if mass[k] == 0.0:
            continue
        jumps[k] = mass[k] / sums[k, 0]
        loglik -= mass[k] * math.log(sums[k, 0])
        for j in range(1, width):
            scaled = sums[k, j] / sums[k, 0] * jumps[k]
            for m in range(j):
                information[j - 1, m] -= scaled * sums[k, m + 1]
    return loglik


@sequential
@lean_kernel
def cox_direction(
    x: Floats, score: Floats, risk: Floats, hazard: Floats, information: Floats
) -> bool:
    """Complete the information that `breslow_jumps` began, and find Newton's step for β, if any.

    `score` comes in as the sum of x over the events and leaves as the step. `information` leaves as
    its Cholesky factor.
    """
    size = x.shape[1]
    for i in range(len(risk)):
        if risk[i] > 0.0:
            for j in range(size):
                expected = risk[i] * hazard[i] * x[i, j]
                score[j] -= expected
                for m in range(j + 1):
                    information[j, m] += expected * x[i, m]
    if not cholesky(information, size):
        return False
    cholesky_solve(information, score, size)
    return True


@sequential
@lean_kernel
def eliminate_baseline(
    jumps: Floats, mass: Floats, risk: Floats, missing: Floats, cross: Floats, pivots: Floats
) -> bool:
    """Gaussian elimination of the baseline from Newton's equations, last step first.

    In the cumulative hazards the information is tridiagonal: neighbours are joined by
    (risk set) / jump, which is Newton's method in the log jumps, and `missing` comes off the
    diagonal. `cross`, the information between each step and the parameters, is reduced in place.
    The rows of `pivots` receive the pivot, the reduced score and the stiffness carried from later
    steps. False if a pivot is not positive.
    """
    at_risk, stiffness, load, carry = 0.0, 0.0, 0.0, 0.0
    for k in range(len(jumps) - 1, -1, -1):
        if mass[k] == 0.0:  # Nothing is estimated here: an infinite pivot holds it still.
            at_risk, stiffness, load, carry = 0.0, 0.0, 0.0, 0.0
            pivots[0, k] = math.inf
            continue
        at_risk += risk[k]
        stiffness -= missing[k]
        link = max(at_risk, _LEAST_RISK * mass[k] / jumps[k]) / jumps[k]
        pivot = link + stiffness
        if not pivot > 0.0:
            return False
        if k + 1 < len(jumps):
            for j in range(cross.shape[1]):
                cross[k, j] += carry * cross[k + 1, j]
        score = mass[k] / jumps[k] - at_risk
        pivots[0, k], pivots[1, k], pivots[2, k] = pivot, score - load, stiffness
        carry = link / pivot
        load = carry * load + stiffness * score / pivot
        stiffness *= carry
    return True


@lean_kernel
def move_baseline(jumps: Floats, pivots: Floats, pull: Floats, fraction: float) -> None:
    """Back-substitute, given the reduced `cross` times the parameters' step, and move `jumps`."""
    shift = 0.0
    for k in range(len(jumps)):
        if pivots[0, k] == math.inf:
            shift = jumps[k] = 0.0
            continue
        change = (pivots[1, k] - pivots[2, k] * shift - pull[k]) / pivots[0, k]
        shift += change
        jumps[k] *= math.exp(fraction * change / jumps[k])
