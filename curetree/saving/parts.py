"""A fitted incidence and latency as records, and back, with or without the fitted rows."""

import math
from typing import cast

import numpy as np

from _modelkit.numerics.compiled import Floats, floats
from _modelkit.saving.checks import numbers, positions, require
from _modelkit.saving.hazards import grid_of, rounded_cumhaz
from _modelkit.saving.values import Record
from _modelkit.survival.followup import NO_ROWS, FollowUp
from _modelkit.survival.risksets import baseline_steps, cumulate
from _modelkit.survival.tail import Tail
from curetree import limits
from curetree.centres.fitting import LADDER, MOST_WORK
from curetree.centres.latency import Centred
from curetree.design.latencies import LATENCIES, ParametricKind
from curetree.fitting.problem import Problem
from curetree.incidence.adjusted import Adjusted
from curetree.incidence.learned import Learned
from curetree.incidence.regression import LINKS, Regression
from curetree.incidence.tree.incidence import SoftTree
from curetree.latency import parametric
from curetree.latency.aft import Aft
from curetree.latency.cox import Cox, rowless_cox
from curetree.likelihood.parts import Incidence, Latency
from curetree.saving.predictors import Describer, read_predictor, read_tree, tree_record

_CENTRED_FIELDS = ("kinds", "split", "gamma", "basis", "points", "effects")
_FEW = 2  # patients
_EMPTY = np.empty(0)


def incidence_record(incidence: Incidence, describer: Describer) -> Record:
    if isinstance(incidence, Adjusted):
        about = {"centre": incidence.centre, "trends": incidence.trends}
        return {"kind": "adjusted", **about, "coef": incidence.params}
    if isinstance(incidence, Learned):
        return {"kind": "learned", "predictor": describer(incidence.predictor)}
    if isinstance(incidence, SoftTree):
        nodes = tree_record(incidence.nodes, incidence.coding)
        return {"kind": "tree", **nodes, "always": incidence.slopes}
    assert isinstance(incidence, Regression)
    return {"kind": incidence.link.__name__, "coef": incidence.params}


def read_incidence(record: Record, z: Floats, log_odds: Floats = _EMPTY) -> Incidence:
    """On the rows `z`, which may be none. A learner's cross-fitted `log_odds` must be given."""
    if record["kind"] == "learned":
        return Learned(read_predictor(record["predictor"]), log_odds)
    if record["kind"] == "tree":
        nodes, coding = read_tree(record)
        always = z[:, len(coding.n_levels) :]
        slopes = numbers(record.get("always", _EMPTY), always.shape[1], finite=False)
        return SoftTree.of(nodes, coding, coding.features(z), always, slopes)
    coef = numbers(record["coef"], z.shape[1], finite=False)
    return Regression.of(LINKS[record["kind"]], z, coef)


def read_varied(record: Record, z: Floats, base: Incidence) -> Incidence:
    """An incidence that may be an adjustment of `base`, which is on the same rows."""
    if record["kind"] != "adjusted":
        return read_incidence(record, z)
    trends = numbers(record["trends"], None, 4, finite=False)
    positions(trends[:, 0], z.shape[1], None)
    coef = numbers(record["coef"], len(trends) + 2)
    return Adjusted(base, record["centre"], trends, _EMPTY, coef, _EMPTY).on(base.log_odds, z)


def latency_record(latency: Latency, rounded: bool) -> Record:
    """If `rounded`, the baseline no longer shows each patient's covariates."""
    about: Record
    if isinstance(latency, Centred):
        fields = {name: getattr(latency, name) for name in _CENTRED_FIELDS}
        return {"kind": "centres", "inner": latency_record(latency.inner, rounded), **fields}
    if isinstance(latency, Cox):
        baseline = _baseline(latency, rounded)
        about = {"kind": "cox", "centre": latency.data.centre, "baseline": baseline}
    elif isinstance(latency, Aft):
        baseline = _baseline(latency.errors, rounded, hides_times=len(latency.params) > 0)
        about = {"kind": "aft", "centre": latency.centre, "baseline": baseline}
    else:
        assert isinstance(latency, parametric.Parametric)
        about = {"kind": latency.distribution.name, "centre": latency.centre}
        about |= {"knots": latency.distribution.knots, "n_shape": latency.n_shape}
        about["is_mixture"] = latency.is_mixture
    return about | {"coef": latency.params}


def _baseline(cox: Cox, rounded: bool, hides_times: bool = False) -> Record:
    steps, tail = cox.data.steps, cox.data.tail
    kept, time, jumps = steps.mass > 0, steps.time, cox.jumps
    if rounded:
        kept = kept & (steps.parts > 0)
        errors = np.sqrt(cumulate(jumps**2 / np.maximum(steps.mass, 1e-300), steps.mass))[kept]
        total = rounded_cumhaz(cumulate(jumps, steps.mass)[kept], errors, steps.stratum[kept])
        jumps = np.zeros(len(jumps))
        jumps[kept] = total.groupby(steps.stratum[kept]).diff().fillna(total)
    stratum, time, jumps = steps.stratum[kept], time[kept], jumps[kept]
    if rounded and hides_times:
        time, jumps = _blurred(time, jumps, (steps.mass * steps.parts)[kept])
        stratum = np.zeros(len(time), dtype=np.int64)
    return {
        "n_strata": len(steps.end),
        "stratum": stratum,
        "time": time,
        "jump": jumps,
        "tail": tail.added,
        "tail_power": tail.power,
    }


def _blurred(residuals: Floats, jumps: Floats, counts: Floats) -> tuple[Floats, Floats]:
    """An exact residual and an event time would give xᵀβ, so one that few share is moved.

    It goes earlier, so that a curve still has its step at the visit that found the event. A step
    of no size keeps the tail from starting early too.
    """
    error = np.sqrt(np.cov(residuals, aweights=counts, bias=True) / counts.sum())
    grid = grid_of(error / 2 or 1e-6)
    places = np.floor(residuals / grid) * grid
    moved = np.maximum.accumulate(np.where(counts > _FEW, residuals, places))
    if counts[-1] > _FEW:
        return moved, jumps
    return np.append(moved, places[-1] + grid), np.append(jumps, 0.0)


def read_latency(record: Record) -> Latency:
    """A latency that predicts, and has no rows."""
    if record["kind"] == "centres":
        return _read_centred(record)
    coef, centre = numbers(record["coef"], None, finite=False), record["centre"]
    if record["kind"] == "cox":
        return _read_cox(record["baseline"], coef, numbers(centre, len(coef)), logged=False)
    if record["kind"] == "aft":
        errors = _read_cox(record["baseline"], _EMPTY, _EMPTY, logged=True)
        return Aft(NO_ROWS, np.empty((0, len(coef))), centre, coef, errors)
    kind = LATENCIES[record["kind"]]
    assert isinstance(kind, ParametricKind)
    knots, n_shape = record.get("knots", ()), record.get("n_shape", 0)
    require(len(knots) <= limits.SPLINE_DF + 1 and 0 <= n_shape < len(coef), "the distribution")
    is_mixture = record.get("is_mixture", True)
    return parametric.Parametric(kind.distribution(knots), centre, coef, n_shape, is_mixture)


def _read_centred(record: Record) -> Centred:
    latency = Centred(read_latency(record["inner"]), **{n: record[n] for n in _CENTRED_FIELDS})
    rank, (modes, is_known, *errors) = len(latency.points), latency.effects
    limits.refuse_over(limits.RANDOM_EFFECTS, rank, "random effects", "The file is damaged.")
    require(
        set(latency.points) <= set(LADDER) and math.prod(latency.points) <= MOST_WORK, "the rule"
    )
    require(latency.laws and 0 <= latency.split <= rank, "the random effects")
    numbers(latency.basis, None, rank, rank)
    numbers(is_known, len(numbers(modes, None, rank)))
    for array in errors:
        if array is not None:
            numbers(array, len(modes), rank, None, finite=False)
    return latency.but(gamma=numbers(latency.gamma, rank, rank))


def _read_cox(baseline: Record, coef: Floats, centre: Floats, logged: bool) -> Cox:
    time = numbers(baseline["time"], None)
    n, n_strata = len(time), baseline["n_strata"]
    stratum, ones = positions(baseline["stratum"], n_strata, n), np.ones(n)
    # Each saved jump stands as an event, so that Efron's several at one time stay apart.
    steps = baseline_steps(FollowUp(time, ones, ones, np.arange(n)), "efron", stratum, n_strata)
    require((steps.time[steps.mass > 0] == time).all(), "the baseline's order")
    jumps = np.zeros(len(steps.mass))
    jumps[steps.mass > 0] = numbers(baseline["jump"], n, finite=False)
    tail = Tail(float(baseline.get("tail_power", 0.0)), float(baseline["tail"]))
    return rowless_cox(steps, jumps, coef, centre, tail, logged)


def with_rows(latency: Latency, problem: Problem) -> Latency:
    """The latency from `read_latency`, on the rows that it was fitted to."""
    rows, x = problem.rows, problem.x[problem.rows.source]
    if isinstance(latency, Centred):
        fresh = problem.with_centres(rows, with_rows(latency.inner, problem))
        assert isinstance(fresh, Centred)
        require(fresh.effects.modes.shape == latency.effects.modes.shape, "the centres' effects")
        return latency.but(inner=fresh.inner, terms=fresh.terms)
    if isinstance(latency, Cox):
        return _placed(cast(Cox, problem.latency.start(rows, x, latency.data.tail)), latency)
    if isinstance(latency, Aft):
        moved = latency._replace(rows=rows, x=floats(x)).at(latency.params)
        return moved._replace(errors=_placed(moved.errors, latency.errors))
    assert isinstance(latency, parametric.Parametric)
    return latency.on(rows, x)


def _placed(start: Cox, saved: Cox) -> Cox:
    jumps = np.zeros(len(start.jumps))
    jumps[start.data.steps.mass > 0] = saved.jumps[saved.data.steps.mass > 0]
    moved = np.exp((start.data.centre - saved.data.centre) @ saved.params)
    return Cox.of(start.data, saved.params, jumps * moved)
