"""An upper bound on a pair's Laplace score, far cheaper than the fit.

docs/selection-method.md derives it. It holds at every value of the model's parameters.
"""

import math

import numpy as np
from scipy.special import xlogy

from _modelkit.numerics.compiled import Floats, Ints, lean_kernel
from hetglmm.pairs.counts import Narrow

_LONGEST_TABLE = 2**16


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
