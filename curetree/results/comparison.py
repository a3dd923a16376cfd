"""Cure models side by side."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd
from scipy import linalg, special

from _modelkit.numerics.compiled import Floats
from _modelkit.results.comparison import boundary_pvalue, check_same_rows, comparison_table, spans
from _modelkit.results.hypotheses import least_statistic
from curetree.design.life_table import OLD_AGE
from curetree.fitting.problem import Problem
from curetree.likelihood.uncertainty import cure_fraction_with_error
from curetree.results.cure import MixtureCureResults
from curetree.results.drawing import source_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The distributions of which each is a special case.
_WITHIN = {
    "exponential": ("weibull", "gompertz", "gamma", "gengamma", "flexible"),
    "weibull": ("gengamma", "flexible"),
    "gamma": ("gengamma",),
    "lognormal": ("gengamma",),
}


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
        _check_rows(results[0].record.problem, fit.record.problem)
    cured = [fit for fit in results if fit.record.spec.has_cure]
    if all(fit.record.spec.tail == "auto" for fit in cured) and len({f.tail for f in cured}) > 1:
        results = tuple(_under_power(fit) if fit.tail == "zero" else fit for fit in results)
    for fit in results:
        _check_likelihood(next((one for one in results if one.tail != "flat"), results[0]), fit)
    table = comparison_table(results, _objection, _on_boundary)
    for place, pair in enumerate(itertools.pairwise(results), 1):
        smaller, larger = sorted(pair, key=lambda fit: fit.n_params)
        test = table.iloc[place, -4:].tolist()
        if _adds_cure(smaller, larger):
            table.iloc[place, -4:] = _cure_test(smaller, larger, test)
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
        _check_rows(results[0].record.problem, fit.record.problem)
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
    if population is not None and population.mortality.ages[-1] >= OLD_AGE:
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


def _adds_cure(smaller: MixtureCureResults, larger: MixtureCureResults) -> bool:
    return larger.record.spec.has_cure and not smaller.record.spec.has_cure


def _on_boundary(smaller: MixtureCureResults, larger: MixtureCureResults) -> int:
    return _adds_cure(smaller, larger) or _added_variances(smaller, larger)


def _cure_test(
    smaller: MixtureCureResults, larger: MixtureCureResults, test: list[Any]
) -> list[Any]:
    """With clusters or weights, the statistic is divided by the cure fraction's design effect."""
    record, (chi2, df, pvalue, note) = larger.record, test
    if np.isnan(pvalue) or not record.spec.is_robust:
        return test
    own = record.estimates
    plain = cure_fraction_with_error(record.problem.rows, record.on_rows, own.spread)[1]
    chi2 /= np.fmax((own.cure_fraction_se / plain) ** 2, 1.0)
    return [chi2, df, boundary_pvalue(chi2, df, 1)[0], f"{note}, over the design effect"]


def _allowing(
    smaller: MixtureCureResults, larger: MixtureCureResults, test: list[Any]
) -> list[Any]:
    """A test of coefficients, with what the plain likelihood ratio leaves out."""
    record = larger.record
    is_clustered = record.spec.is_robust
    if not (record.rivals or is_clustered) or _n_variances(smaller) < _n_variances(larger):
        return test
    if not _has_same_law(smaller.record.problem, record.problem):
        return [np.nan] * 3 + ["no test: the errors are the sandwich's"] if is_clustered else test
    contrasts = _restriction(smaller.record.problem, record.problem)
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


def _follow_up(problem: Problem) -> pd.DataFrame:
    """Each row's response and weight, in an order that does not depend on the caller's."""
    rows = problem.rows
    entry = 0.0 if rows.entry is None else rows.entry
    columns = {"time": rows.time, "event": rows.event, "weight": rows.weight, "entry": entry}
    columns["background"] = -1.0 if rows.background is None else rows.background
    labels = pd.util.hash_pandas_object(problem.frame.index[rows.source]).to_numpy()
    table = pd.DataFrame({**columns, "label": labels}, rows.source)
    return table.sort_values(["time", "event", "label", "weight", "entry", "background"])


def _check_rows(one: Problem, other: Problem) -> None:
    first, second = _follow_up(one), _follow_up(other)
    check_same_rows(first["label"], second["label"])
    if not np.allclose(first, second, rtol=1e-10, atol=0):
        raise ValueError(
            "The fits have different times, events, weights or background mortality, so they "
            "cannot be compared. Give them the same Surv(...), options and rows."
        )


def _check_likelihood(one: MixtureCureResults, other: MixtureCureResults) -> None:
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


def _objection(smaller: MixtureCureResults, larger: MixtureCureResults) -> str | None:
    small, large = smaller.record.problem, larger.record.problem
    if adds_cure := _adds_cure(smaller, larger):
        if smaller.tail == "flat":
            return "a Cox baseline levels off without cure too; use a parametric latency"
    elif _adds_cure(larger, smaller):
        return "not nested"
    has_one_leaf = adds_cure and larger.tree is not None and larger.n_params == smaller.n_params + 1
    if not (small.incidence.is_regression and (large.incidence.is_regression or has_one_leaf)):
        return "the data chose the incidence's form"
    if smaller.path is not None or larger.path is not None:
        return "a fit is penalized"
    if any(
        not (adds_cure and n.startswith("incidence:")) for n in smaller.unsettled + larger.unsettled
    ):
        return "a coefficient is infinite"
    one_rate = small.incidence.columns.has_intercept and len(small.incidence.columns.names) == 1
    pairs = list(zip(_matrices(large), _matrices(small), strict=True))
    nested = (
        (
            one_rate
            or not small.spec.has_cure
            or small.spec.incidence.kind == large.spec.incidence.kind
        )
        and (_has_same_law(small, large) or _is_special_case(small, large))
        and all(spans(*pair) for pair in pairs[adds_cure:])
        and _has_effects_of(large, small)
    )
    if (small.spec.has_cure and small.spec.is_mixture != large.spec.is_mixture) or (
        adds_cure and not large.spec.is_mixture
    ):
        return "not nested"
    if adds_cure and large.spec.random:
        return "only the cure model has random effects"
    if nested and small.centres and not (small.spec.random or large.centres):
        return "only the smaller model has errors by cluster"
    return None if nested else "not nested"


def _has_same_law(small: Problem, large: Problem) -> bool:
    first, second = small.spec.latency, large.spec.latency
    return first.kind == second.kind and np.array_equal(first.knots, second.knots)


def _is_special_case(small: Problem, large: Problem) -> bool:
    """Whether the smaller model's distribution is the larger's at some of its shapes."""
    inner, outer = small.spec.latency, large.spec.latency
    if small.spec.random or large.spec.random or (inner.beside and inner.kind != "lognormal"):
        return False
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


def _restriction(small: Problem, large: Problem) -> Floats:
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
