"""New follow-up for the fitted patients, drawn from a fit."""

import numpy as np
import pandas as pd
from scipy.special import expit

from _modelkit.arguments import check_count
from _modelkit.numerics.compiled import Bools, Floats, Ints
from _modelkit.survival.censoring import censoring_curve, end_of_follow_up
from curetree import limits
from curetree.centres.latency import Centred
from curetree.centres.laws import Shifts
from curetree.fitting.problem import Problem
from curetree.likelihood.parts import CureFit, Latency
from curetree.likelihood.row import log_odds_given


def simulate(
    problem: Problem, fit: CureFit, n: int, rng: np.random.Generator, conditional: bool
) -> pd.DataFrame:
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
    censoring = censoring_curve(rows)
    tables = []
    for _ in range(n):
        shifts = _shifts(problem, fit, source, rng, conditional)
        own_odds, own_hazard = _shifted(shifts, 1.0, log_odds, survived)
        cured = rng.random(len(x)) >= expit(log_odds_given(own_odds, own_hazard))
        end = end_of_follow_up(rows, patients, censoring, rng)
        needed = _shifted(shifts, -1.0, own_odds, own_hazard + rng.exponential(size=len(x)))[1]
        onset = _first_time(fit.latency, x, needed, end)
        event = ~cured & (onset <= end)
        columns = {"time": np.where(event, onset, end), "event": event.astype(int), "cured": cured}
        tables.append(pd.DataFrame(columns, problem.frame.index[source]))
    return pd.concat(tables, keys=range(n), names=["simulation"])


def _shifts(
    problem: Problem, fit: CureFit, source: Ints, rng: np.random.Generator, conditional: bool
) -> Shifts | None:
    """From new effects for every centre, or from the fitted ones."""
    latency, centres = fit.latency, problem.centres
    if not isinstance(latency, Centred) or centres is None:
        return None
    if not conditional:
        modes = rng.normal(size=latency.effects.modes.shape)
        latency = latency.but(effects=latency.effects._replace(modes=modes))
    return latency.shifts(centres.matrix[source], centres.codes[source])


def _shifted(shifts: Shifts | None, sign: float, log_odds: Floats, cumhaz: Floats) -> list[Floats]:
    """From a median centre to each patient's own, or with a `sign` of −1 back again."""
    if shifts is None:
        return [log_odds, cumhaz]
    moved = shifts._replace(mean=sign * shifts.mean).averaged(log_odds[:, None], cumhaz[:, None])
    return [column[:, 0] for column in moved]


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
