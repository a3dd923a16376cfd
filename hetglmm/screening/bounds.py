"""Upper bounds on a pair's Laplace score, far cheaper than the fit.

docs/pairs-method.md derives them. Each holds at every value of the model's parameters.
"""

import math

import numpy as np
from scipy.special import xlogy

from _modelkit.compiled import Floats, Ints
from hetglmm.engine.vectors import lean_kernel
from hetglmm.screening.counts import Narrow

_LONGEST_TABLE = 2**16

# The variance is covered by intervals of log(1 + variance × information). They are narrowest at
# its moment estimate. Any choice gives a true bound: these trade its time against its slack.
_NARROWEST = 0.35
_WIDENING = 0.5
_WIDEST = 1.0
_FIRST = 0.5
_PHI = 0.5
_FURTHEST = 12.0

# Rows of the work array, which has a column for each study on one side of the pair.
_Y, _N, _SHARE, _FITTED, _LOGIT, _LOG_VARIANCE, _LEVERAGE, _PRECISION, _DUAL = range(9)


def xlogx_table(totals: Ints) -> Floats:
    """x log x for the counts that can occur, or for as many as stay in the processor's cache."""
    x = np.arange(min(totals.reshape(-1, 2).sum(axis=1).max() + 1, _LONGEST_TABLE))
    return xlogy(x, x)


def free_table_bounds(counts: Narrow, totals: Ints, table: Floats) -> Floats:
    """For each counts[i, :, j], the log-likelihood of a free 2 × 2 table in each study."""
    bounds = np.zeros(counts.shape[::2])
    _add_free_tables(counts, totals, table, bounds)
    return bounds


def split_bounds(counts: Ints, totals: Ints) -> Floats:
    """For each row of counts, bound the score by one random intercept on each side of the pair.

    Unlike the free tables, this charges for differences between the studies.
    """
    bounds = np.zeros(len(counts))
    _add_sides(counts, totals, np.empty((9, len(totals) // 2)), bounds)
    return bounds


@lean_kernel
def _xlogx(x: int, table: Floats) -> float:
    return table[x] if x < len(table) else x * math.log(x)


@lean_kernel
def _add_free_tables(counts: Narrow, totals: Ints, table: Floats, bounds: Floats) -> None:
    for i in range(counts.shape[0]):
        for cell in range(0, len(totals), 2):
            all_successes, all_failures = totals[cell], totals[cell + 1]
            for j in range(counts.shape[2]):
                a, b = np.int64(counts[i, cell, j]), np.int64(counts[i, cell + 1, j])
                c, d = all_successes - a, all_failures - b
                above = _xlogx(a, table) + _xlogx(b, table) - _xlogx(a + b, table)
                below = _xlogx(c, table) + _xlogx(d, table) - _xlogx(c + d, table)
                bounds[i, j] += above + below


@lean_kernel
def _add_sides(counts: Ints, totals: Ints, work: Floats, bounds: Floats) -> None:
    for pair in range(len(counts)):
        for above in range(2):
            size = 0
            for cell in range(0, len(totals), 2):
                y, failures = counts[pair, cell], counts[pair, cell + 1]
                if not above:
                    y, failures = totals[cell] - y, totals[cell + 1] - failures
                if y + failures > 0:
                    work[_Y, size], work[_N, size] = y, y + failures
                    work[_SHARE, size] = (y + failures) / (totals[cell] + totals[cell + 1])
                    size += 1
            bounds[pair] += _side_bound(work, size)


@lean_kernel
def _side_bound(work: Floats, size: int) -> float:
    """Bound one side's term over every mean and variance, one interval of variances at a time."""
    y = n = share = 0.0
    for k in range(size):
        y, n, share = y + work[_Y, k], n + work[_N, k], share + work[_SHARE, k]
    if y == 0.0 or y == n:
        return 0.0
    pooled, pearson = y / n, 0.0
    spread = pooled * (1.0 - pooled)
    logit, log_variance = math.log(y / (n - y)), math.log(spread)
    for k in range(size):
        work[_FITTED, k], work[_LOGIT, k], work[_LOG_VARIANCE, k] = pooled, logit, log_variance
        pearson += (work[_Y, k] - pooled * work[_N, k]) ** 2 / (work[_N, k] * spread)
    peak, unit = math.log(max(pearson / share, 1.0)), share / (n * spread)

    best, position, low = -math.inf, 0.0, 0.0
    while True:
        width = min(_NARROWEST + _WIDENING * abs(position - peak), _WIDEST)
        if position == 0.0:
            width *= _FIRST
        middle = unit * math.expm1(position + _PHI * width)
        position += width
        high = unit * math.expm1(position)
        best = max(best, _interval_bound(work, size, low, middle, high))
        low = high
        if position > peak + 0.7:
            rest = _interval_bound(work, size, low, low, math.inf)
            if rest <= best + 0.05 or position > _FURTHEST:
                return max(best, rest)


@lean_kernel
def _interval_bound(work: Floats, size: int, low: float, middle: float, high: float) -> float:
    """Bound one side's term over every mean, and the variances from `low` to `high`."""
    endless = high == math.inf

    # A tangent to the log-determinant takes half a leverage off the successes and the failures.
    # One Newton step on what is left proposes residuals that sum to zero.
    bound = leverage = precision = mean = 0.0
    for k in range(size):
        y, n, share, fitted = work[_Y, k], work[_N, k], work[_SHARE, k], work[_FITTED, k]
        spread, taken = fitted * (1.0 - fitted), 0.0
        if low > 0.0 and 0.0 < y < n:
            ratio = middle * n * spread / share
            taken = share * ratio / (1.0 + ratio)
            bound -= 0.5 * (share * math.log(1.0 + ratio) - taken * work[_LOG_VARIANCE, k])
        y, n = y - 0.5 * taken, n - taken
        work[_LEVERAGE, k] = taken
        work[_PRECISION, k] = share * n * spread / (share + middle * n * spread)
        work[_DUAL, k] = work[_LOGIT, k] + (y - n * fitted) / (n * spread)
        leverage += taken
        precision += work[_PRECISION, k]
        mean += work[_PRECISION, k] * work[_DUAL, k]

    # Shrink them together, if need be, so that every fitted count stays in its range.
    shrink = 0.0 if endless else 1.0
    for k in range(size):
        residual = work[_PRECISION, k] * (work[_DUAL, k] - mean / precision)
        room = work[_Y, k] if residual > 0.0 else work[_N, k] - work[_Y, k]
        room -= 0.5 * work[_LEVERAGE, k]
        if shrink * abs(residual) > room:
            shrink = 0.9 * room / abs(residual)
        work[_DUAL, k] = residual

    squares = 0.0
    for k in range(size):
        residual, n = shrink * work[_DUAL, k], work[_N, k] - work[_LEVERAGE, k]
        fitted = (work[_Y, k] - 0.5 * work[_LEVERAGE, k] - residual) / n
        squares += residual * residual / work[_SHARE, k]
        if 1e-14 < fitted < 1.0 - 1e-14:
            log_p, log_q = math.log(fitted), math.log(1.0 - fitted)
            bound += n * (fitted * log_p + (1.0 - fitted) * log_q)
            if not endless:
                work[_FITTED, k], work[_LOGIT, k] = fitted, log_p - log_q
                work[_LOG_VARIANCE, k] = log_p + log_q

    # What remains is convex in the variance, so it is greatest at one end.
    if endless:
        return bound
    if low == 0.0:
        return bound + 0.5 * high * squares
    at_low = low * squares - leverage * math.log(low / middle)
    return bound + 0.5 * max(at_low, high * squares - leverage * math.log(high / middle))
