"""Whether two fits can be compared, and whether one is a special case of the other."""

import numpy as np
import pandas as pd
from scipy import linalg

from _modelkit.numerics.compiled import Floats
from _modelkit.results.comparison import check_same_rows, spans
from curetree.fitting.problem import Problem
from curetree.results.cure import MixtureCureResults

# The distributions of which each is a special case.
_WITHIN = {
    "exponential": ("weibull", "gompertz", "gamma", "gengamma", "flexible"),
    "weibull": ("gengamma", "flexible"),
    "gamma": ("gengamma",),
    "lognormal": ("gengamma",),
}


def adds_cure(smaller: MixtureCureResults, larger: MixtureCureResults) -> bool:
    return larger.record.spec.has_cure and not smaller.record.spec.has_cure


def _follow_up(problem: Problem) -> pd.DataFrame:
    """Each row's response and weight, in an order that does not depend on the caller's."""
    rows = problem.rows
    entry = 0.0 if rows.entry is None else rows.entry
    columns = {"time": rows.time, "event": rows.event, "weight": rows.weight, "entry": entry}
    columns["background"] = -1.0 if rows.background is None else rows.background
    labels = pd.util.hash_pandas_object(problem.frame.index[rows.source]).to_numpy()
    table = pd.DataFrame({**columns, "label": labels}, rows.source)
    return table.sort_values(["time", "event", "label", "weight", "entry", "background"])


def check_rows(one: Problem, other: Problem) -> None:
    first, second = _follow_up(one), _follow_up(other)
    check_same_rows(first["label"], second["label"])
    if (one.spec.population is None) != (other.spec.population is None) or not np.allclose(
        first, second, rtol=1e-10, atol=0
    ):
        raise ValueError(
            "The fits have different times, events, weights or background mortality, so they "
            "cannot be compared. Give them the same Surv(...), options and rows."
        )


def check_likelihood(one: MixtureCureResults, other: MixtureCureResults) -> None:
    first, second = one.record.problem, other.record.problem
    if (one.tail == "parametric") != (other.tail == "parametric"):
        raise ValueError(
            "A Cox latency's likelihood holds jumps and a parametric one's holds densities, so "
            "they cannot be compared. Use cross_validate()."
        )
    if one.tail != other.tail and "flat" not in (one.tail, other.tail):
        raise ValueError(
            f"The fits have different tails ({one.tail!r} and {other.tail!r}), so their "
            "likelihoods cannot be compared. Give both one tail, as by update(tail='power')."
        )
    same_strata = np.array_equal(_strata(first), _strata(second))
    if first.latency.ties != second.latency.ties or not same_strata:
        raise ValueError(
            "The fits differ in ties or strata, so their baselines differ in size and their "
            "likelihoods cannot be compared. Make those the same, or use cross_validate()."
        )


def _strata(problem: Problem) -> Floats:
    """Codes in order of appearance, so that equal partitions are equal."""
    order = _follow_up(problem).index
    stratified = problem.latency.columns.strata is not None
    return pd.factorize(problem.x[order, -1] if stratified else np.zeros(len(order)))[0]


def objection(smaller: MixtureCureResults, larger: MixtureCureResults) -> str | None:
    small, large = smaller.record.problem, larger.record.problem
    is_cure_added = adds_cure(smaller, larger)
    if is_cure_added and smaller.tail == "flat":
        return "a Cox baseline levels off without cure too; use a parametric latency"
    if is_cure_added and large.spec.random:
        return "only the cure model has random effects"
    if not (small.incidence.is_regression and large.incidence.is_regression):
        return "the data chose the incidence's form"
    if smaller.path is not None or larger.path is not None:
        return "a fit is penalized"
    infinite = smaller.unsettled + larger.unsettled
    if any(name.startswith("latency:") or not is_cure_added for name in infinite):
        return "a coefficient is infinite"
    one_rate = small.incidence.columns.has_intercept and len(small.incidence.columns.names) == 1
    pairs = list(zip(_matrices(large), _matrices(small), strict=True))
    nested = (
        (one_rate or is_cure_added or small.spec.incidence.kind == large.spec.incidence.kind)
        and small.spec.is_mixture == large.spec.is_mixture
        and large.spec.has_cure >= small.spec.has_cure
        and (has_same_law(small, large) or _is_special_case(small, large))
        and all(spans(*pair) for pair in pairs)
        and _has_effects_of(large, small)
    )
    if nested and small.centres and not (small.spec.random or large.centres):
        return "only the smaller model has errors by cluster"
    return None if nested else "not nested"


def has_same_law(small: Problem, large: Problem) -> bool:
    first, second = small.spec.latency, large.spec.latency
    return first.kind == second.kind and np.array_equal(first.knots, second.knots)


def _is_special_case(small: Problem, large: Problem) -> bool:
    """Whether the smaller model's distribution is the larger's at some of its shapes."""
    inner, outer = small.spec.latency, large.spec.latency
    if small.spec.random or large.spec.random or (inner.beside and inner.kind != "lognormal"):
        return False
    if inner.kind == outer.kind == "flexible":
        return bool(np.isclose(np.reshape(inner.knots, (-1, 1)), outer.knots).any(axis=1).all())
    return outer.kind in _WITHIN.get(inner.kind, ())


def _has_effects_of(large: Problem, small: Problem) -> bool:
    """Whether every covariance of the smaller model's random effects is one of the larger's."""
    if not (small.spec.random and small.centres):
        return True
    if not (large.spec.random and large.centres):
        return False
    codes, columns = [], []
    for problem, centres in (small, small.centres), (large, large.centres):
        order, split = _follow_up(problem).index, centres.design.split
        codes.append(pd.factorize(centres.codes[order])[0])
        matrix = linalg.block_diag(centres.matrix[order, :split], centres.matrix[order, split:])
        columns.append([matrix[:, centres.design.blocks == b] for b in set(centres.design.blocks)])
    within = all(any(spans(outer, inner) for outer in columns[1]) for inner in columns[0])
    same_link = (
        not small.centres.design.split or small.spec.incidence.kind == large.spec.incidence.kind
    )
    return within and same_link and np.array_equal(*codes)


def restriction(small: Problem, large: Problem) -> Floats:
    """The contrasts of the larger model's `params` that are zero in the smaller."""
    blocks = []
    for inner, outer in zip(_matrices(small), _matrices(large), strict=True):
        lengths = np.linalg.norm(outer, axis=0)
        within = np.linalg.lstsq(outer / lengths, inner)[0]
        blocks.append(np.linalg.qr(within, "complete")[0][:, inner.shape[1] :].T * lengths)
    if baseline := len(large.latency.not_ratios):  # the intercept leads, and the others follow
        blocks[1] = np.pad(blocks[1], ((0, 0), (1, baseline - 1)))
    return linalg.block_diag(*blocks)


def _matrices(problem: Problem) -> tuple[Floats, Floats, Floats]:
    """Of both parts and of the shape. The last two are centred: a baseline takes up a constant."""
    order, columns = _follow_up(problem).index, problem.latency.columns
    shape = columns.beside.matrix if columns.beside else columns.matrix[:, :0]
    x, shape = (own[order] - own.mean(axis=0) for own in (columns.matrix, shape))
    return problem.incidence.columns.matrix[order], x, shape
