"""New follow-up for the fitted patients, drawn from a fit."""

import numpy as np
import pandas as pd
from scipy.special import expit

from _modelkit.arguments import check_count
from _modelkit.numerics.compiled import Floats, Ints
from _modelkit.survival.censoring import censoring_curve, end_of_follow_up
from curetree import limits
from curetree.centres.latency import Centred
from curetree.centres.laws import Shifts
from curetree.fitting.problem import Problem
from curetree.inference.quantiles import first_time
from curetree.inference.request import Request, read, require_all_causes
from curetree.likelihood.parts import CureFit, Latency, is_mixture
from curetree.likelihood.row import log_odds_given
from curetree.likelihood.variants import as_mixture


def simulate(
    problem: Problem, fit: CureFit, n: int, rng: np.random.Generator, conditional: bool
) -> pd.DataFrame:
    """`n` data sets, one after another, each with the patients in the caller's order."""
    check_count("n", n, least=1)
    rows = problem.rows
    require_all_causes(problem.spec, "simulate()")
    remedy = "Lower n, and call simulate() again for more."
    limits.refuse_over(limits.SIMULATED_ROWS, n * rows.patients.sum(), "simulated patients", remedy)
    order = np.argsort(rows.source)
    patients = order.repeat(rows.patients[order].astype(np.int64))  # positions in `rows`
    source = rows.source[patients]
    x, log_odds = problem.x[source], fit.incidence.predict(problem.z[source])
    survived = entry = np.zeros(len(x))
    if rows.entry is not None:
        survived = _cumhaz(fit.latency, x, log_odds, entry := rows.entry[patients])
    censoring = censoring_curve(rows)
    tables = []
    for _ in range(n):
        shifts = _shifts(problem, fit, source, rng, conditional)
        own_odds, own_hazard = _shifted(shifts, 1.0, log_odds, survived)
        cured = rng.random(len(x)) >= expit(log_odds_given(own_odds, own_hazard))
        end = end_of_follow_up(rows, patients, censoring, rng)
        needed = _shifted(shifts, -1.0, own_odds, own_hazard + rng.exponential(size=len(x)))[1]
        onset = np.where(cured, np.inf, _onset(fit.latency, x, log_odds, needed, end))
        if rows.background is not None:
            onset = np.minimum(onset, _other_deaths(problem, source, entry, end, rng))
        event = onset <= end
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


def _onset(latency: Latency, x: Floats, log_odds: Floats, needed: Floats, end: Floats) -> Floats:
    """When each row's cumulative hazard, if uncured, reaches what is `needed`."""
    return first_time(lambda times: _cumhaz(latency, x, log_odds, times) >= needed, end)


def _cumhaz(latency: Latency, x: Floats, log_odds: Floats, times: Floats) -> Floats:
    cumhaz = latency.predict(x, times[:, None])[:, 0]
    return cumhaz if is_mixture(latency) else as_mixture(log_odds, cumhaz)


def _other_deaths(
    problem: Problem, source: Ints, entry: Floats, end: Floats, rng: np.random.Generator
) -> Floats:
    """When each patient would die of another cause; infinite if not by `end`."""
    query = read(problem.spec, problem, Request(None, None, "survival", [0.0], None)).take(source)
    mortality, patients = query.mortality, query.patients
    assert mortality is not None and patients is not None

    def cumhaz(times: Floats) -> Floats:
        return mortality.cumhaz(patients, times[:, None])[:, 0]

    needed = cumhaz(entry) + rng.exponential(size=len(source))
    return first_time(lambda times: cumhaz(times) >= needed, end)
