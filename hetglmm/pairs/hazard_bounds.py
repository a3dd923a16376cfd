"""An upper bound on a pair's score against survival. docs/combining.md derives it.

In a study with n events, y have the pair where e were expected to.
"""

import numpy as np

from _modelkit.numerics.compiled import Floats, Ints, floats, inlined, lean_kernel
from hetglmm.pairs.counts import Narrow

# Where the two bounds meet, in sampling variances of a study's effect. Any value is valid.
_SPLIT = 1.25


def hazard_bounds(counts: Narrow, totals: Ints, floor: float = -np.inf) -> Floats:
    """For each counts[i, :, j]. A bound that falls under `floor` is not made any closer."""
    bounds, events, exposures = np.zeros(counts.shape[::2]), *map(floats, totals.reshape(-1, 2).T)
    _bound(counts, events, exposures, floor, np.empty((4, len(events))), bounds)
    return bounds


@lean_kernel
def _bound(
    counts: Narrow, events: Floats, exposures: Floats, floor: float, work: Floats, bounds: Floats
) -> None:
    for i in range(counts.shape[0]):
        for k in range(len(events)):
            n, exposure, rate = events[k], exposures[k], events[k] / exposures[k]
            for j in range(counts.shape[2]):
                own = np.float64(counts[i, 2 * k + 1, j])
                y = np.float64(counts[i, 2 * k, j])
                bounds[i, j] += _free_gain(y, n, rate * own, rate * (exposure - own))
        for j in range(counts.shape[2]):
            if bounds[i, j] >= floor:
                for k in range(len(events)):
                    work[0, k], work[1, k] = counts[i, 2 * k, j], counts[i, 2 * k + 1, j]
                bounds[i, j] = min(bounds[i, j], _closer(bounds[i, j], events, exposures, work))


@inlined
@lean_kernel
def _free_gain(y: float, n: float, e1: float, e0: float) -> float:
    """At least y log(y / e1) + (n − y) log((n − y) / e0), by log x ≤ (x − 1)(x + 5) / (4x + 2)."""
    u1, u0 = e1 * (4.0 * y + 2.0 * e1), e0 * (4.0 * (n - y) + 2.0 * e0)
    ratio = ((y + 2.0 * e1) * u0 + (n - y + 2.0 * e0) * u1) / (u0 * u1)
    return (y - e1) * (y - e1) * ratio if u0 * u1 > 0.0 else 0.0


@inlined
@lean_kernel
def _closer(free: float, events: Floats, exposures: Floats, work: Floats) -> float:
    """The larger of two bounds: for variances below `split`, and above. `work` starts as counts."""
    information = 0.0
    for k in range(len(events)):
        share = work[1, k] / exposures[k]
        work[1, k], work[2, k] = share * events[k], events[k] * share * (1.0 - share)
        information += work[2, k]
    if not information > 1e-9:
        return free
    split, score, information = _SPLIT * len(events) / information, 0.0, 0.0
    for k in range(len(events)):
        work[3, k] = 1.0 / (1.0 + split * work[2, k])
        score += work[3, k] * (work[0, k] - work[1, k])
        information += work[3, k] * work[2, k]
    mean, below, toll, outside = score / information, 0.0, 0.0, 0.0
    for k in range(len(events)):
        y, n, e = work[0, k], events[k], work[1, k]
        s = work[3, k] * (y - e - work[2, k] * mean)
        outside += 1.0 if (s > y + 1e-12) | (y - s > n + 1e-12) else 0.0
        below += _free_gain(y - s, n, e, n - e) + 0.5 * split * s * s
        x = split * y * (n - y) / n
        square = 6.0 * (1.0 + x) * (1.0 + x)
        toll += max(x * (square - split * (2.0 + x)) / ((2.0 + x) * square), 0.0)
    return free if outside > 0.0 else max(below, free - toll)
