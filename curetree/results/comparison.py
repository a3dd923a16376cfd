"""Cure models side by side."""

import itertools
from typing import Any, cast

import numpy as np
import pandas as pd
from scipy import linalg, special

from _modelkit.numerics.compiled import Floats
from _modelkit.results.comparison import check_same_rows, comparison_table, spans
from _modelkit.results.hypotheses import least_statistic
from curetree.fitting.problem import Problem
from curetree.results.cure import MixtureCureResults


def compare(*results: MixtureCureResults) -> pd.DataFrame:
    """Information criteria, and a likelihood-ratio test of each fit against the one before it.

    Where follow-up is short, the statistic is the least among the fits that it cannot tell apart.
    A test needs two nested regressions without penalties. Any other pair gets a `note` instead.

    Parameters
    ----------
    *results : MixtureCureResults
        Two or more fits to the same rows, whose likelihoods are of one kind: all Cox, with the same
        `tail`, `ties` and strata, or all parametric. If `tail="auto"` chose differently for them,
        all are compared under the power tail. To compare any others, use `cross_validate`.

    Returns
    -------
    pandas.DataFrame
        By formula: `n_params`, `llf`, `aic`, `bic`, `icq`, `chi2`, `df`, `pvalue` and `note`.
    """
    if len(results) < 2 or not all(isinstance(fit, MixtureCureResults) for fit in results):
        raise TypeError("compare takes two or more fitted cure models: compare(first, second).")
    for number, fit in enumerate(results, 1):
        if np.isnan(fit.aic):
            raise ValueError(
                f"Fit {number} maximises no likelihood, as its incidence is learned or its latency "
                "is aft(), so it has no criteria. Compare it by cross_validate()."
            )
        _check_rows(results[0].record.problem, fit.record.problem)
    chosen = all(fit.record.spec.tail == "auto" for fit in results)
    if chosen and len({fit.tail for fit in results}) > 1:
        results = tuple(fit if fit.tail == "power" else _under_power(fit) for fit in results)
    for fit in results:
        _check_likelihood(results[0], fit)
    table = comparison_table(results, _objection)
    for place, pair in enumerate(itertools.pairwise(results), 1):
        smaller, larger = sorted(pair, key=lambda fit: fit.n_params)
        if larger.record.rivals and not np.isnan(table.pvalue.iloc[place]):
            contrasts = _restriction(smaller.record.problem, larger.record.problem)
            chi2 = least_statistic(larger.record, contrasts, np.zeros(len(contrasts)))
            if chi2 < table.chi2.iloc[place]:
                test = chi2, len(contrasts), special.chdtrc(len(contrasts), chi2)
                table.iloc[place, -4:] = [*test, "allows for short follow-up"]
    table.insert(4, "icq", [fit.icq for fit in results])
    return table


def _under_power(fit: MixtureCureResults) -> MixtureCureResults:
    problem, build = fit.record.problem, cast(Any, type(fit.model))
    return build(problem._replace(spec=problem.spec._replace(tail="power"))).fit()


def _follow_up(problem: Problem) -> pd.DataFrame:
    """Each row's response and weight, in an order that does not depend on the caller's."""
    rows = problem.rows
    entry = 0.0 if rows.entry is None else rows.entry
    columns = {"time": rows.time, "event": rows.event, "weight": rows.weight, "entry": entry}
    labels = pd.util.hash_pandas_object(problem.frame.index[rows.source]).to_numpy()
    table = pd.DataFrame({**columns, "label": labels}, rows.source)
    return table.sort_values(list(table))


def _check_rows(one: Problem, other: Problem) -> None:
    first, second = _follow_up(one), _follow_up(other)
    check_same_rows(first["label"], second["label"])
    if not np.array_equal(first, second):
        raise ValueError(
            "The fits have different times, events or weights, so their likelihoods cannot be "
            "compared. Give them the same Surv(...) and the same rows."
        )


def _check_likelihood(one: MixtureCureResults, other: MixtureCureResults) -> None:
    first, second = one.record.problem, other.record.problem
    if (one.tail == "parametric") != (other.tail == "parametric"):
        raise ValueError(
            "A Cox latency's likelihood holds jumps and a parametric one's holds densities, so "
            "they cannot be compared. Use cross_validate()."
        )
    if one.tail != other.tail:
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


def _objection(smaller: MixtureCureResults, larger: MixtureCureResults) -> str | None:
    small, large = smaller.record.problem, larger.record.problem
    if not (small.incidence.is_regression and large.incidence.is_regression):
        return "the data chose the incidence's form"
    if smaller.path is not None or larger.path is not None:
        return "a fit is penalized"
    if smaller.unsettled or larger.unsettled:
        return "a coefficient is infinite"
    one_rate = small.incidence.columns.has_intercept and len(small.incidence.columns.names) == 1
    nested = (
        (one_rate or small.spec.incidence.kind == large.spec.incidence.kind)
        and small.spec.latency.kind == large.spec.latency.kind
        and all(map(spans, _matrices(large), _matrices(small)))
    )
    return None if nested else "not nested"


def _restriction(small: Problem, large: Problem) -> Floats:
    """The contrasts of the larger model's `params` that are zero in the smaller."""
    blocks = []
    for inner, outer in zip(_matrices(small), _matrices(large), strict=True):
        lengths = np.linalg.norm(outer, axis=0)
        within = np.linalg.lstsq(outer / lengths, inner)[0]
        blocks.append(np.linalg.qr(within, "complete")[0][:, inner.shape[1] :].T * lengths)
    if baseline := len(large.latency.not_ratios):  # the intercept leads, and the others come last
        blocks[1] = np.pad(blocks[1], ((0, 0), (1, baseline - 1)))
    return linalg.block_diag(*blocks)


def _matrices(problem: Problem) -> tuple[Floats, Floats]:
    """Of both parts. The latency's is centred, since its baseline takes up any constant."""
    order = _follow_up(problem).index
    x = problem.latency.columns.matrix[order]
    return problem.incidence.columns.matrix[order], x - x.mean(axis=0)
