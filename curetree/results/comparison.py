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
    A test of a variance allows for the boundary at zero. With `cluster`, the test is Wald's.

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
    table = comparison_table(results, _objection, _added_variances)
    for place, pair in enumerate(itertools.pairwise(results), 1):
        smaller, larger = sorted(pair, key=lambda fit: fit.n_params)
        if not np.isnan(table.pvalue.iloc[place]) and not _added_variances(smaller, larger):
            table.iloc[place, -4:] = _allowing(smaller, larger, table.iloc[place, -4:].tolist())
    table.insert(4, "icq", [fit.icq for fit in results])
    return table


def _allowing(
    smaller: MixtureCureResults, larger: MixtureCureResults, test: list[Any]
) -> list[Any]:
    """A test of coefficients, with what the plain likelihood ratio leaves out."""
    record = larger.record
    is_clustered = record.spec.centres is not None and not record.spec.random
    if not (record.rivals or is_clustered) or _n_variances(smaller) < _n_variances(larger):
        return test
    contrasts = _restriction(smaller.record.problem, record.problem)
    rank = len(contrasts)
    if is_clustered:
        wald = larger.wald_test(contrasts, use_f=True)
        note = f"Wald's test by cluster, as F({rank}, {wald.df_denom:.1f})"
        return [float(wald.statistic) * rank, rank, float(wald.pvalue), note]
    if not (chi2 := least_statistic(record, contrasts, np.zeros(rank))) < test[0]:
        return test
    doubt = "the error in the variances" if record.spec.random else "short follow-up"
    return [chi2, rank, special.chdtrc(rank, chi2), f"allows for {doubt}"]


def _n_variances(fit: MixtureCureResults) -> float:
    """With the correlations."""
    return fit.n_params - len(fit.params)


def _added_variances(smaller: MixtureCureResults, larger: MixtureCureResults) -> int:
    before, after = (
        len(f.record.spec.random.names) if f.record.spec.random else 0 for f in (smaller, larger)
    )
    return after - before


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
        and _has_effects_of(large, small)
    )
    if nested and small.centres and not (small.spec.random or large.centres):
        return "only the smaller model has errors by cluster"
    return None if nested else "not nested"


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
