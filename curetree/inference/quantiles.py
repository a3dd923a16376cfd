"""The time by which a share of patients has had the event, with Brookmeyer and Crowley's limits."""

from collections.abc import Callable

import numpy as np

from _modelkit.numerics.compiled import Bools, Floats, Ints
from curetree.inference.prediction import Query
from curetree.likelihood.parts import CureFit, Parts

NEVER = 1e9  # times the last event


def first_time(reached: Callable[[Floats], Bools], end: Floats) -> Floats:
    """When a condition that then stays true first holds; infinite if not by `end`."""

    def by(bits: Ints) -> Bools:
        return reached(bits.view(np.float64))

    # Positive floats sort as their bits do, so bisecting the bits lands exactly on a jump.
    early, late = np.full(end.shape, -1), np.abs(end).view(np.int64)
    happens = by(late)
    while (late - early > 1).any():
        middle = late - (late - early) // 2
        by_then = by(middle)
        early, late = np.where(by_then, early, middle), np.where(by_then, middle, late)
    return np.where(happens, late.view(np.float64), np.inf)


def quantiles(query: Query, fit: CureFit | Parts, last_event: float) -> Floats:
    """Rows by the shares in `query.asked`. `query` is of survival."""
    assert query.asked is not None
    shares = query.asked

    def survival(times: Floats) -> Floats:
        return query._replace(times=times).put_to(fit)

    end = np.full((query.n_rows, len(shares)), NEVER * last_event)
    found = first_time(lambda times: survival(times) <= 1 - shares, end)
    return np.where(np.isnan(survival(end)), np.nan, found)


def crossings(times: Floats, curves: Floats, shares: Floats, is_smooth: bool) -> Floats:
    """When each curve first falls by each share. NaN for one that is missing before it does."""
    found, rows = np.empty((len(curves), len(shares))), np.arange(len(curves))
    for column, level in enumerate(1 - shares):
        is_over = ~(curves > level)
        after = is_over.argmax(axis=1)
        time, low, high = times[after], curves[rows, after], curves[rows, (after - 1).clip(min=0)]
        if is_smooth:
            part = np.divide(level - low, high - low, out=0 * low, where=high > low)
            time = time * (times[(after - 1).clip(min=0)] / time) ** part
        found[:, column] = np.where(is_over.any(axis=1), time + 0 * low, np.inf)
    return found
