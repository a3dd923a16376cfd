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

# Variances are covered by intervals of log(1 + variance × information), narrowest where the bound
# is expected to peak. Any choice gives a true bound: these trade its time against its slack.
_NARROWEST, _WIDENING, _WIDEST = 0.4, 0.45, 1.5
_FURTHEST = 12.0

# Rows of the work array, which has a column for each study on one side of the pair.
_Y, _N, _SHARE, _FITTED, _LOGIT, _LOG_VARIANCE, _LEVERAGE, _PRECISION, _DUAL = range(9)


def xlogx_table(totals: Ints) -> Floats:
    """x log x for the counts that can occur, or for as many as stay in the processor's cache."""
    x = np.arange(min(totals.sum() + 1, _LONGEST_TABLE))
    return xlogy(x, x)


def table_bounds(counts: Narrow, totals: Ints, table: Floats) -> Floats:
    """For each counts[i, :, j], the log-likelihood of a free 2 × 2 table in each study, less the
    least that their differences must cost. With one study this is the score itself.
    """
    sizes = totals[0::2] + totals[1::2]
    bounds = np.zeros(counts.shape[::2])
    _add_tables(counts, totals, 1.0 / sizes, np.log(4.0 * sizes / sizes.max()), table, bounds)
    return bounds


def split_bounds(counts: Ints, totals: Ints) -> Floats:
    """For each row of counts, bound the score by one random intercept on each side of the pair.

    This is tighter than `table_bounds`, and takes some thirty times as long.
    """
    bounds = np.zeros(len(counts))
    _add_sides(counts, totals, np.empty((9, len(totals) // 2)), bounds)
    return bounds


@lean_kernel
def _xlogx(x: int, table: Floats) -> float:
    return table[np.uint64(x)] if x < len(table) else x * math.log(x)


@lean_kernel
def _table_loglik(y: int, failures: int, table: Floats) -> float:
    return _xlogx(y, table) + _xlogx(failures, table) - _xlogx(y + failures, table)


@lean_kernel
def _add_tables(
    counts: Narrow, totals: Ints, per_sample: Floats, offsets: Floats, table: Floats, bounds: Floats
) -> None:
    for i in range(counts.shape[0]):
        for above in range(2):
            for j in range(counts.shape[2]):
                free = shares = discount = 0.0
                all_y = all_failures = 0
                for k in range(len(offsets)):
                    y, failures = counts[i, 2 * k, j], counts[i, 2 * k + 1, j]
                    if not above:
                        y, failures = totals[2 * k] - y, totals[2 * k + 1] - failures
                    all_y, all_failures = all_y + y, all_failures + failures
                    if y > 0 and failures > 0:
                        own = _table_loglik(y, failures, table)
                        share = (y + failures) * per_sample[k]
                        log_variance = own - _table_loglik(y - 1, failures - 1, table)
                        free, shares = free + own, shares + share
                        discount += share * (log_variance + offsets[k])
                deviance = 2.0 * (free - _table_loglik(all_y, all_failures, table))
                # The least of deviance / u + shares × log(u − 1), for u from 2 up.
                cost = 0.0
                if deviance > 4.0 * shares > 0.0:
                    u = 0.5 * (deviance + math.sqrt(deviance * (deviance - 4.0 * shares))) / shares
                    cost = deviance / u + shares * math.log(u - 1.0)
                elif shares > 0.0:
                    cost = 0.5 * deviance
                bounds[i, j] += free - 0.5 * max(cost + discount, 0.0)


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
    peak = math.log(max(pearson / share, 1.0)) - 0.3
    unit = share / (n * spread)

    best, position, low = -math.inf, 0.0, 0.0
    while True:
        width = min(_NARROWEST + _WIDENING * abs(position - peak), _WIDEST)
        if position == 0.0:
            width *= 0.3
        middle = unit * math.expm1(position + (0.7 if position < peak else 0.5) * width)
        position += width
        high = unit * math.expm1(position)
        best = max(best, _interval_bound(work, size, low, middle, high))
        low = high
        if position > peak + 0.9:
            rest = _interval_bound(work, size, low, low, math.inf)
            if rest <= best + 0.05 or position > _FURTHEST:
                return max(best, rest)


@lean_kernel
def _interval_bound(work: Floats, size: int, low: float, middle: float, high: float) -> float:
    """Bound one side's term over every mean, and the variances from `low` to `high`.

    The bound is tightest at `middle`. The fitted values in `work` move towards their best there.
    """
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
