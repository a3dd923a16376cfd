"""Cure models side by side."""

import itertools
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd
from scipy import special

from _modelkit.results.comparison import boundary_pvalue, comparison_table
from _modelkit.results.hypotheses import least_statistic
from curetree.design.columns import Columns
from curetree.fitting.problem import Choice, Problem
from curetree.inference.fitted import CLEAR_EXCESS
from curetree.likelihood.uncertainty import cure_fraction_with_error
from curetree.results.cure import MixtureCureResults
from curetree.results.drawing import source_table
from curetree.results.nesting import (
    adds_cure,
    check_likelihood,
    check_rows,
    has_same_law,
    objection,
    restriction,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FEW_KINDS = 12  # of patient, by the incidence's covariates


def compare(*results: MixtureCureResults, horizon: float | None = None) -> pd.DataFrame:
    """Information criteria, what each fit says of cure, and a test against the fit before it.

    Where follow-up is short, the statistic is the least among the fits that it cannot tell apart.
    A test needs two nested regressions without penalties. Any other pair gets a `note` instead.
    A test of a variance, or of whether anyone is cured, allows for the boundary at zero. With
    `cluster` or `weights`, a test of coefficients is Wald's.

    Parameters
    ----------
    *results : MixtureCureResults
        Two or more fits to the same rows, whose likelihoods are of one kind: all Cox, with the same
        `tail`, `ties` and strata, or all parametric. If `tail="auto"` chose differently for them,
        all are compared under the power tail. To compare any others, use `cross_validate`.
    horizon : float, optional
        Also give the patients' mean survival time up to this time.

    Returns
    -------
    pandas.DataFrame
        By formula: `n_params`, `llf`, `aic`, `bic`, `icq`, `chi2`, `df`, `pvalue` and `note`. Then
        `cure_fraction`; `life_years`, with a life table; and `rmst`, with a `horizon`. Each of
        these has 95% limits, as in `life_years_lower` and `life_years_upper`.
    """
    _check_fits(results, "compare")
    for number, fit in enumerate(results, 1):
        if np.isnan(fit.aic):
            raise ValueError(
                f"Fit {number} maximises no likelihood, as its incidence is learned or its latency "
                "is aft(), so it has no criteria. Compare it by cross_validate()."
            )
        check_rows(results[0].record.problem, fit.record.problem)
    cured = [fit for fit in results if fit.record.spec.has_cure]
    if all(fit.record.spec.tail == "auto" for fit in cured) and len({f.tail for f in cured}) > 1:
        results = tuple(_under_power(fit) if fit.tail == "zero" else fit for fit in results)
    for fit in results:
        check_likelihood(next((one for one in results if one.tail != "flat"), results[0]), fit)
    table = comparison_table(results, objection, _on_boundary)
    for place, pair in enumerate(itertools.pairwise(results), 1):
        smaller, larger = sorted(pair, key=lambda fit: fit.n_params)
        test = table.iloc[place, -4:].tolist()
        if adds_cure(smaller, larger):
            table.iloc[place, -4:] = _cure_test(smaller, larger)
        elif not np.isnan(table.pvalue.iloc[place]) and not _added_variances(smaller, larger):
            table.iloc[place, -4:] = _allowing(smaller, larger, test)
    table.insert(4, "icq", [fit.icq for fit in results])
    findings = pd.DataFrame([_findings(fit, horizon) for fit in results], table.index)
    names = [
        name + " (non-mixture)" * (not f.record.spec.is_mixture)
        for name, f in zip(table.index, results, strict=True)
    ]
    return pd.concat((table, findings), axis=1).set_axis(pd.Index(names, name="model"))


def plot_comparison(
    *results: MixtureCureResults,
    by: Any = None,
    times: Any = None,
    labels: Sequence[str] | None = None,
    at_risk: bool = True,
    ax: "Axes | None" = None,
) -> "Figure":
    """Draw each fit's mean survival over the Kaplan–Meier curve, and on beyond it.

    Parameters
    ----------
    *results : MixtureCureResults
        Two or more fits to the same rows, of any kinds.
    by, at_risk
        As in `plot_fit`.
    times : float or array_like, optional
        Draw up to the latest of these; by default twice the follow-up, or with a life table a
        lifetime.
    labels : list of str, optional
        One for each fit; by default, what tells them apart.
    ax : matplotlib.axes.Axes, optional
    """
    from curetree.plots import fit as plots

    _check_fits(results, "plot_comparison")
    for fit in results:
        check_rows(results[0].record.problem, fit.record.problem)
    if labels is not None and (isinstance(labels, str) or len(labels) != len(results)):
        raise ValueError(f"labels needs a name for each of the {len(results)} fits.")
    groups = [plots.groups_of(fit.record, by, source_table(fit)) for fit in results]
    records = [fit.record for fit in results]
    return plots.plot_comparison(records, labels or _labels(results), groups, times, at_risk, ax)


def _check_fits(results: Sequence[Any], name: str) -> None:
    if len(results) < 2 or not all(isinstance(fit, MixtureCureResults) for fit in results):
        raise TypeError(f"{name} takes two or more fitted cure models: {name}(first, second).")


def _labels(results: Sequence[MixtureCureResults]) -> list[str]:
    """The shortest kind of name that differs between all of them."""
    specs = [fit.record.spec for fit in results]
    variants = [
        ", no cure" * (not s.has_cure) + ", non-mixture" * (not s.is_mixture) for s in specs
    ]
    titles = [spec.latency.title.partition(",")[0] for spec in specs]
    formulas = [(spec.formula or "").partition("~")[2].strip() for spec in specs]
    for names in titles, formulas:
        if len(set(found := [a + b for a, b in zip(names, variants, strict=True)])) == len(specs):
            return found
    return [f"Model {number}" for number in range(1, len(specs) + 1)]


def _findings(fit: MixtureCureResults, horizon: float | None) -> dict[str, float]:
    found = {"cure_fraction": (fit.cure_fraction, *fit.cure_fraction_conf_int())}
    population, wanted = fit.record.spec.population, dict[str, Any]()
    if population is not None and population.spans_a_life:
        wanted["life_years"] = None
    if horizon is not None:
        if np.ndim(horizon):
            raise ValueError("horizon must be one time.")
        wanted["rmst"] = horizon
    for which, times in wanted.items():
        means = fit.marginal_means(which=which, times=times).summary_frame()
        found[which] = tuple(means.iloc[0][["estimate", "ci_lower", "ci_upper"]])
    return {
        name + end: value
        for name, values in found.items()
        for end, value in zip(("", "_lower", "_upper"), values, strict=True)
    }


def _on_boundary(smaller: MixtureCureResults, larger: MixtureCureResults) -> int:
    return adds_cure(smaller, larger) or _added_variances(smaller, larger)


def _cure_test(smaller: MixtureCureResults, larger: MixtureCureResults) -> list[Any]:
    """Whether anyone is cured.

    Where nobody is, an incidence can still cure the few patients beyond some threshold, and the
    statistic has no known law. With few kinds of patient it is bounded by that of a rate for each.
    Otherwise the test is made with one rate. Clusters and weights bring their design effect.
    """
    problem, spec, notes = larger.record.problem, larger.record.spec, []
    kinds = len(np.unique(problem.z, axis=0))
    spare = kinds - problem.z.shape[1]
    is_plain = spec.incidence.is_regression and not spec.incidence.sparsity and kinds <= _FEW_KINDS
    if not is_plain and smaller.tail == "parametric" and not spec.random:
        everyone = Columns.from_array(np.empty((len(problem.frame), 0)), [], intercept=True)
        sample = problem.sample._replace(incidence=everyone)
        choices = Choice("logit", {}), problem.choices[1]
        one_rate = Problem.of(sample, choices, spec.tail, is_mixture=spec.is_mixture)
        with warnings.catch_warnings(action="ignore"):
            larger, spare = cast(Any, type(larger.model))(one_rate).fit(), 0
        notes.append("with one cure rate")
    test = comparison_table([smaller, larger], objection, _on_boundary).iloc[1, -4:].tolist()
    (chi2, df, pvalue, _), record = test, larger.record
    if np.isnan(pvalue):
        return test
    if smaller.record.has_faint_excess and chi2 < CLEAR_EXCESS:
        return [np.nan] * 3 + ["no test: too few deaths beyond those expected"]
    if spec.is_robust:
        rows, spread = record.problem.rows, record.estimates.spread
        plain = cure_fraction_with_error(rows, record.on_rows, spread)[1]
        chi2 /= np.fmax((larger.cure_fraction_se / plain) ** 2, 1.0)
        notes.append("over the design effect")
    pvalue, law = boundary_pvalue(chi2, df + spare, 1 if notes else kinds)
    return [chi2, df + spare, pvalue, ", ".join([law, *notes])]


def _allowing(
    smaller: MixtureCureResults, larger: MixtureCureResults, test: list[Any]
) -> list[Any]:
    """A test of coefficients, with what the plain likelihood ratio leaves out."""
    record = larger.record
    is_clustered = record.spec.is_robust
    if not (record.rivals or is_clustered) or _n_variances(smaller) < _n_variances(larger):
        return test
    if not has_same_law(smaller.record.problem, record.problem):
        return [np.nan] * 3 + ["no test: the errors are the sandwich's"] if is_clustered else test
    contrasts = restriction(smaller.record.problem, record.problem)
    rank = len(contrasts)
    if is_clustered:
        wald = larger.wald_test(contrasts, use_f=True)
        by = " by cluster" * bool(record.spec.centres)
        note = f"Wald's test{by}, as F({rank}, {wald.df_denom:.1f})"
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
