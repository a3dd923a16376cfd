"""Kernels for a baseline hazard that jumps at the event times. Each is linear in the rows.

The jumps are numbered from 1; step 0 stands for the time before the first event. Breslow's rule
gives each event time one step. Efron's gives d tied events d steps, and exposes each of those
rows to the mean of the d cumulative hazards. That makes both rules true likelihoods.
"""

import math
from typing import NamedTuple

import numpy as np

from _modelkit.compiled import Floats, Ints, ints, kernel
from _modelkit.linalg import cholesky, cholesky_solve
from curetree.solver.followup import FollowUp


class Steps(NamedTuple):
    """Where the baseline jumps, and which jumps each row lived through."""

    time: Floats  # of each step
    mass: Floats  # the weight of events at each step
    parts: Ints  # the number of steps at this step's time, on the last of them; else 0
    last: Ints  # each row's last step


def baseline_steps(rows: FollowUp, ties: str) -> Steps:
    """Lay out the steps under Breslow's or Efron's rule for ties."""
    events = np.flatnonzero(rows.event)
    time, weight = rows.time[events], rows.weight[events]
    starts = np.flatnonzero(np.concatenate(([True], time[1:] > time[:-1])))
    mass = np.add.reduceat(weight, starts)
    if ties == "breslow":
        counts = np.ones(len(starts), dtype=np.int64)
    elif np.all(weight == np.round(weight)):
        counts = ints(mass)
    else:  # Fractional weights are not repeated rows: each row is one tied event, as in R.
        counts = np.diff(starts, append=len(events))
    step_time = np.concatenate(([-np.inf], time[starts].repeat(counts)))
    parts = np.zeros(len(step_time), dtype=np.int64)
    parts[counts.cumsum()] = counts
    step_mass = np.concatenate(([0.0], (mass / counts).repeat(counts)))
    return Steps(step_time, step_mass, parts, step_time.searchsorted(rows.time, "right") - 1)


@kernel
def row_hazards(jumps: Floats, parts: Ints, last: Ints, event: Floats, tail: Floats) -> Floats:
    """The cumulative baseline hazard of each row, plus its entry of `tail`."""
    total = np.zeros(len(jumps))
    tied = np.zeros(len(jumps))
    running = 0.0
    for k in range(1, len(jumps)):
        total[k] = total[k - 1] + jumps[k]
        running += total[k]
        if parts[k] > 0:
            tied[k] = running / parts[k]
            running = 0.0
    hazard = np.zeros(len(last))
    for i in range(len(last)):
        hazard[i] = tied[last[i]] if event[i] > 0.0 else total[last[i]] + tail[i]
    return hazard


@kernel
def step_sums(x: Floats, scale: Floats, parts: Ints, last: Ints, event: Floats) -> Floats:
    """Σ scale · (1, x) over the rows whose exposure ends at each step."""
    width = x.shape[1] + 1
    sums = np.zeros((len(parts), width))
    tied = np.zeros(width)
    for i in range(len(last)):
        k = last[i]
        if event[i] > 0.0 and parts[k] > 1:
            tied[0] += scale[i]
            for j in range(1, width):
                tied[j] += scale[i] * x[i, j - 1]
        else:
            sums[k, 0] += scale[i]
            for j in range(1, width):
                sums[k, j] += scale[i] * x[i, j - 1]
        if parts[k] > 1 and (i + 1 == len(last) or last[i + 1] > k):
            for j in range(width):
                for shared in range(k - parts[k] + 1, k + 1):
                    sums[shared, j] += tied[j] / parts[k]
                tied[j] = 0.0
    return sums


@kernel
def breslow_jumps(sums: Floats, mass: Floats, jumps: Floats, information: Floats) -> float:
    """Write the best jumps, and return the partial log-likelihood for x centred on the events.

    Also takes the risk sets' squared means off the lower triangle of `information`.
    """
    width = sums.shape[1]
    at_risk = np.zeros(width)
    loglik = 0.0
    for k in range(len(mass) - 1, 0, -1):
        for j in range(width):
            at_risk[j] += sums[k, j]
        jumps[k] = mass[k] / at_risk[0]
        loglik -= mass[k] * math.log(at_risk[0])
        for j in range(1, width):
            scaled = at_risk[j] / at_risk[0] * jumps[k]
            for m in range(1, j + 1):
                information[j - 1, m - 1] -= scaled * at_risk[m]
    return loglik


@kernel
def cox_direction(x: Floats, risk: Floats, hazard: Floats, information: Floats) -> Floats:
    """Complete the information that `breslow_jumps` began, and return Newton's step for β.

    `information` becomes its Cholesky factor. The step is zero if there is none.
    """
    size = x.shape[1]
    score = np.zeros(size)
    for i in range(len(risk)):
        if risk[i] > 0.0:
            for j in range(size):
                expected = risk[i] * hazard[i] * x[i, j]
                score[j] -= expected
                for m in range(j + 1):
                    information[j, m] += expected * x[i, m]
    if not cholesky(information, size):
        return np.zeros(size)
    cholesky_solve(information, score, size)
    return score


@kernel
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
    for k in range(len(jumps) - 1, 0, -1):
        at_risk += risk[k]
        stiffness -= missing[k]
        link = at_risk / jumps[k]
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


@kernel
def move_baseline(jumps: Floats, pivots: Floats, pull: Floats, fraction: float) -> Floats:
    """Back-substitute, given the reduced `cross` times the parameters' step, and take the step."""
    moved = np.zeros(len(jumps))
    shift = 0.0
    for k in range(1, len(jumps)):
        change = (pivots[1, k] - pivots[2, k] * shift - pull[k]) / pivots[0, k]
        shift += change
        moved[k] = jumps[k] * math.exp(fraction * change / jumps[k])
    return moved
