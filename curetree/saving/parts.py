"""A fitted incidence and latency as records, and back, with or without the fitted rows."""

from typing import Any

import numpy as np

from _modelkit.compiled import Floats, floats, ints
from _modelkit.saving.checks import numbers, positions, require
from _modelkit.saving.values import Record
from curetree.saving.predictors import Describer, read_predictor, read_tree, tree_record
from curetree.solver import links, parametric
from curetree.solver.aft import Aft
from curetree.solver.cox import Cox, CoxData, start_cox
from curetree.solver.followup import NO_ROWS, FollowUp
from curetree.solver.learned import Learned
from curetree.solver.logit import Logit
from curetree.solver.parts import Incidence, Latency
from curetree.solver.risksets import baseline_steps
from curetree.tails import tail_name
from curetree.tree import SoftTree

_LINKS = {"probit": links.probit, "cloglog": links.cloglog}
_FAMILIES = {
    "weibull": parametric.WEIBULL,
    "lognormal": parametric.LOGNORMAL,
    "loglogistic": parametric.LOGLOGISTIC,
}
_EMPTY = np.empty(0)


def incidence_record(incidence: Incidence, describer: Describer) -> Record:
    if isinstance(incidence, Learned):
        return {"kind": "learned", "predictor": describer(incidence.predictor)}
    if isinstance(incidence, SoftTree):
        return {"kind": "tree", **tree_record(incidence.nodes, incidence.coding)}
    link = _name(incidence.link, _LINKS) if isinstance(incidence, links.Linked) else "logit"
    return {"kind": link, "coef": incidence.params}


def read_incidence(record: Record, z: Floats, log_odds: Floats = _EMPTY) -> Incidence:
    """On the rows `z`, which may be none. A learner's cross-fitted `log_odds` must be given."""
    if record["kind"] == "learned":
        return Learned(read_predictor(record["predictor"]), log_odds)
    if record["kind"] == "tree":
        nodes, coding = read_tree(record)
        return SoftTree.of(nodes, coding, coding.features(z))
    coef = numbers(record["coef"], z.shape[1], finite=False)
    if record["kind"] == "logit":
        return Logit(z, coef, z @ coef)
    link = _LINKS[record["kind"]]
    return links.Linked(link, z, coef, *link(z @ coef))


def latency_record(latency: Latency) -> Record:
    about: Record
    if isinstance(latency, Cox):
        about = {"kind": "cox", "centre": latency.data.centre, "baseline": _baseline(latency)}
    elif isinstance(latency, Aft):
        about = {"kind": "aft", "centre": latency.centre, "baseline": _baseline(latency.errors)}
    else:
        assert isinstance(latency, parametric.Parametric)
        about = {"kind": _name(latency.family, _FAMILIES), "centre": latency.centre}
    return about | {"coef": latency.params}


def _baseline(cox: Cox) -> Record:
    steps = cox.data.steps
    jumping = steps.mass > 0
    return {
        "n_strata": len(steps.end),
        "stratum": (steps.key // (len(steps.grid) + 1))[jumping],
        "time": steps.time[jumping],
        "jump": cox.jumps[jumping],
        "tail": cox.data.tail,
    }


def read_latency(record: Record) -> Latency:
    """A latency that predicts, and has no rows."""
    coef, centre = numbers(record["coef"], None, finite=False), record["centre"]
    if record["kind"] == "cox":
        return _read_cox(record["baseline"], coef, numbers(centre, len(coef)))
    if record["kind"] == "aft":
        errors = _read_cox(record["baseline"], _EMPTY, _EMPTY)
        tail = tail_name(errors)
        return Aft(NO_ROWS, np.empty((0, len(coef))), tail, centre, coef, errors)
    family, x = _FAMILIES[record["kind"]], np.empty((0, len(coef) - 1))
    return parametric.Parametric(family, NO_ROWS, x, centre, coef, _EMPTY, 0.0)


def _read_cox(baseline: Record, coef: Floats, centre: Floats) -> Cox:
    time = numbers(baseline["time"], None)
    n, n_strata = len(time), baseline["n_strata"]
    stratum, ones = positions(baseline["stratum"], n_strata, n), np.ones(n)
    # Each saved jump stands as an event, so that Efron's several at one time stay apart.
    steps = baseline_steps(FollowUp(time, ones, ones, np.arange(n)), "efron", stratum, n_strata)
    require((steps.time[steps.mass > 0] == time).all(), "the baseline's order")
    jumps = np.zeros(len(steps.mass))
    jumps[steps.mass > 0] = numbers(baseline["jump"], n, finite=False)
    x, steps = np.empty((0, len(coef))), steps._replace(last=ints(_EMPTY))
    data = CoxData(x, centre, _EMPTY, steps, float(baseline["tail"]), _EMPTY)
    return Cox(data, coef, jumps, _EMPTY, _EMPTY)


def with_rows(latency: Latency, rows: FollowUp, x: Floats, ties: str) -> Latency:
    """The latency from `read_latency`, on the rows that it was fitted to."""
    if isinstance(latency, Cox):
        n_strata = len(latency.data.steps.end) if x.shape[1] > len(latency.params) else 0
        return _placed(start_cox(rows, x, tail_name(latency), ties, n_strata), latency)
    if isinstance(latency, Aft):
        moved = latency._replace(rows=rows, x=floats(x)).at(latency.params)
        return moved._replace(errors=_placed(moved.errors, latency.errors))
    assert isinstance(latency, parametric.Parametric)
    return latency._replace(rows=rows, x=x).at(latency.params)


def _placed(start: Cox, saved: Cox) -> Cox:
    jumps = np.zeros(len(start.jumps))
    jumps[start.data.steps.mass > 0] = saved.jumps[saved.data.steps.mass > 0]
    return start._placed(saved.params, jumps)


def _name(value: Any, known: dict[str, Any]) -> str:
    return next(name for name, one in known.items() if one == value)
