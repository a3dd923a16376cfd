"""New follow-up for the fitted patients, drawn from a fit."""

import numpy as np
import pandas as pd
from scipy.special import expit

from _modelkit.arguments import check_count
from _modelkit.numerics.compiled import Bools, Floats, Ints
from _modelkit.survival.censoring import censoring_curve, end_of_follow_up
from curetree import limits
from curetree.fitting.problem import Problem
from curetree.likelihood.parts import CureFit, Latency
from curetree.likelihood.row import log_odds_given


def simulate(problem: Problem, fit: CureFit, n: int, rng: np.random.Generator) -> pd.DataFrame:
    """`n` data sets, one after another, each with the patients in the caller's order."""
    check_count("n", n, least=1)
    rows = problem.rows
    remedy = "Lower n, and call simulate() again for more."
    limits.refuse_over(limits.SIMULATED_ROWS, n * rows.weight.sum(), "simulated patients", remedy)
    order = np.argsort(rows.source)
    patients = order.repeat(rows.weight[order].astype(np.int64))  # positions in `rows`
    source = rows.source[patients]
    x, log_odds = problem.x[source], fit.incidence.predict(problem.z[source])
    survived = np.zeros(len(x))
    if rows.entry is not None:
        survived = fit.latency.predict(x, rows.entry[patients, None])[:, 0]
    uncured = expit(log_odds_given(log_odds, survived))
    censoring = censoring_curve(rows)
    tables = []
    for _ in range(n):
        cured = rng.random(len(x)) >= uncured
        end = end_of_follow_up(rows, patients, censoring, rng)
        onset = _first_time(fit.latency, x, survived + rng.exponential(size=len(x)), end)
        event = ~cured & (onset <= end)
        columns = {"time": np.where(event, onset, end), "event": event.astype(int), "cured": cured}
        tables.append(pd.DataFrame(columns, problem.frame.index[source]))
    return pd.concat(tables, keys=range(n), names=["simulation"])


def _first_time(latency: Latency, x: Floats, cumhaz: Floats, end: Floats) -> Floats:
    """When each row's cumulative hazard first reaches `cumhaz`; infinite if not by `end`."""

    def reached(bits: Ints) -> Bools:
        return latency.predict(x, bits.view(np.float64)[:, None])[:, 0] >= cumhaz

    # Positive floats sort as their bits do, so bisecting the bits lands exactly on a jump.
    early, late = np.full(len(x), -1), np.abs(end).view(np.int64)
    happens = reached(late)
    while (late - early > 1).any():
        middle = late - (late - early) // 2
        by_then = reached(middle)
        early, late = np.where(by_then, early, middle), np.where(by_then, middle, late)
    return np.where(happens, late.view(np.float64), np.inf)
