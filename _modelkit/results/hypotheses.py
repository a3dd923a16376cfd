"""Tests of linear hypotheses. Each test has one interval, which excludes just what it rejects."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from statsmodels.stats.contrast import ContrastResults, MultiCompResult, WaldTestResults
from statsmodels.stats.multitest import multipletests

from _modelkit.arguments import check_alpha
from _modelkit.data.values import listing
from _modelkit.design.collinearity import EstimabilityWarning
from _modelkit.numerics.compiled import Bools, Floats
from _modelkit.numerics.resampling import percentile_limits, percentile_pvalues
from _modelkit.results import coefficients
from _modelkit.results.estimability import (
    Hypotheses,
    estimable_part,
    estimable_rows,
    level_coding,
    read_hypotheses,
)
from _modelkit.results.records import Covariance, Fitted


class Contrasts(ContrastResults):
    """Single tests, whose intervals are those that the results give."""

    def __init__(self, limits: Callable[[float], Floats], pvalue: Floats, **test: Any) -> None:
        super().__init__(**test)
        self._limits, self.pvalue = limits, np.squeeze(pvalue)

    def conf_int(self, alpha: float = 0.05) -> Floats:
        """The lower and the upper limit of each contrast, in two columns."""
        check_alpha(alpha)
        return self._limits(alpha)


def covariance_in_use(fit: Fitted, cov_p: Any) -> Covariance:
    """The caller's `cov_p`, or else the fit's own."""
    return fit.estimates.covariance if cov_p is None else Covariance.from_square(np.asarray(cov_p))


def single_tests(
    fit: Fitted, asked: Hypotheses, cov_p: Any = None, use_t: bool | None = None
) -> Contrasts:
    """A test and an interval for each hypothesis."""
    (contrasts, values, estimable), estimates = asked, fit.estimates
    effect = np.where(estimable, contrasts @ estimates.values, np.nan)
    error = np.sqrt(np.diag(covariance_in_use(fit, cov_p).between(contrasts, contrasts)))
    error[~estimable] = np.nan
    usable = np.where(_testable(fit, asked) & (error > 0), error, np.nan)
    is_t, df_resid = fit.use_t if use_t is None else use_t, estimates.nobs - estimates.n_params
    df = np.array([fit.df(row) if is_t else np.inf for row in contrasts])
    df[np.isinf(df) & bool(use_t)] = df_resid
    statistic = (effect - values) / usable
    pvalue, draws = 2 * special.stdtr(df, -np.abs(statistic)), None
    is_own = cov_p is None and use_t is None
    if is_own and fit.by_percentiles:
        draws = np.nan_to_num(coefficients.draws(fit)) @ contrasts.T + 0.0 * error
        pvalue = np.where(np.isnan(statistic), np.nan, percentile_pvalues(draws - values))
    if cov_p is None and fit.rivals:
        pvalue = np.maximum(pvalue, coefficients.rival_pvalues(fit, contrasts, values))
    # A multiple of one parameter has that parameter's own limits, whatever their kind.
    alone = np.flatnonzero(is_own & estimable & (np.count_nonzero(contrasts, axis=1) == 1))

    def limits(alpha: float) -> Floats:
        ends = effect[:, None] + np.outer(special.stdtrit(df, alpha / 2) * usable, [1, -1])
        if draws is not None:
            ends = percentile_limits(draws, alpha).T
        elif estimates.replicates is not None:
            own = coefficients.conf_int(fit, alpha).to_numpy()[contrasts[alone].nonzero()[1]]
            ends[alone] = np.sort(contrasts[alone].sum(axis=1, keepdims=True) * own)
        if cov_p is None and fit.rivals:
            return coefficients.widened(ends, fit.rivals.contrast_limits(contrasts, alpha))
        return ends

    law = {"statistic": statistic, "distribution": "norm", "df_denom": df_resid}
    law = {"t": statistic, "df_denom": np.squeeze(df)[()]} if is_t else law
    return Contrasts(limits, pvalue, effect=effect, sd=error, **law)


def pairwise_tests(
    fit: Fitted, term: str, method: str | list[str], alpha: float, labels: Sequence[Any] | None
) -> MultiCompResult:
    """Each later level of a categorical less each earlier one."""
    levels, coding, names = level_coding(fit, term)
    if labels is not None and len(labels) != len(levels):
        raise ValueError(f"factor_labels needs a label for each of {listing(levels)}.")
    labels = levels if labels is None else labels
    pairs = list(itertools.combinations(range(len(levels)), 2))
    differences = pd.DataFrame([coding[b] - coding[a] for a, b in pairs], columns=names)
    asked = estimable_rows(fit, differences, np.zeros(len(pairs)))
    rows, test = [f"{labels[b]}-{labels[a]}" for a, b in pairs], single_tests(fit, asked)
    frame, pvalues = test.summary_frame(rows, alpha), np.atleast_1d(test.pvalue)
    tested = ~np.isnan(pvalues)
    for name in [method] if isinstance(method, str) else method:
        adjusted = np.full(len(pairs), np.nan)
        if tested.any():
            adjusted[tested] = multipletests(pvalues[tested], alpha, name)[1]
        frame[f"pvalue-{name}"], frame[f"reject-{name}"] = adjusted, adjusted <= alpha
    return MultiCompResult(
        result_frame=frame,
        contrasts=asked.contrasts,
        term=term,
        contrast_labels=rows,
        term_encoding_matrix=coding,
    )


def joint_test(
    fit: Fitted,
    r_matrix: Any,
    cov_p: Any = None,
    use_f: bool | None = None,
    scalar: bool = True,
    invcov: Any = None,
    df_constraints: int | None = None,
) -> ContrastResults:
    """The arguments are those of `wald_test`."""
    asked = read_hypotheses(fit, r_matrix, whole=invcov is not None or df_constraints is not None)
    if invcov is None:
        covariance = covariance_in_use(fit, cov_p).between(asked.contrasts, asked.contrasts)
    else:
        covariance = np.linalg.pinv(np.atleast_2d(invcov))
    statistic, rank = _chi_squared(fit, asked, covariance)
    rank = rank if df_constraints is None else df_constraints
    df = np.inf if use_f is False else fit.df(asked.contrasts)
    is_f, is_own = bool(use_f) or not np.isinf(df), cov_p is None and invcov is None
    df = fit.estimates.nobs - fit.estimates.n_params if np.isinf(df) else df
    if is_f and is_own:
        statistic *= fit.f_scale(asked.contrasts)

    def result(statistic: float) -> ContrastResults:
        shaped = statistic if scalar else np.array([[statistic]])
        if is_f:
            return ContrastResults(
                F=shaped / max(rank, 1), df_denom=df if rank else np.nan, df_num=rank
            )
        chi2 = {"statistic": shaped, "distribution": "chi2", "distargs": (rank,)}
        return ContrastResults(chi2=shaped, df_denom=rank, **chi2)

    test = result(statistic)
    if is_f and is_own and fit.by_percentiles and len(asked.values) == 1:
        test.pvalue = single_tests(fit, asked).pvalue
    if is_own and fit.rivals and not np.isnan(test.pvalue):
        least = least_statistic(fit, asked.contrasts, asked.values)
        if (pvalue := special.chdtrc(rank, least)) > test.pvalue:
            test = result(least)
            test.pvalue = np.float64(pvalue)
    return test


def least_statistic(fit: Fitted, contrasts: Floats, values: Floats) -> float:
    """The χ² of the rival that supports the hypotheses best."""
    assert fit.rivals
    if len(values) > 1:
        return fit.rivals.joint_statistic(contrasts, values)
    return float(special.chdtri(1, coefficients.rival_pvalues(fit, contrasts, values)[0]))


def term_tests(
    fit: Fitted,
    skip_single: bool,
    scalar: bool,
    extra_constraints: Iterable[tuple[str, Any]],
    combine_terms: Iterable[str],
) -> WaldTestResults:
    """The arguments are those of `wald_test_terms`."""
    terms, shown = fit.terms, set(fit.shown)
    wanted = [
        (term, names)
        for term, names in terms.items()
        if len(names) > skip_single and shown.intersection(names)
    ]
    for part in combine_terms:
        combined = [name for term in terms if part in term for name in terms[term]]
        if not combined:
            raise ValueError(f"No term holds {part!r}: use a part of {listing(terms)}.")
        wanted.append((part, combined))
    own, use_t = fit.estimates, fit.use_t
    dropped = set(own.params.index[(own.values == 0) & (own.untested | own.bse.isna())])

    def row(hypotheses: Any) -> tuple[Any, ...]:
        test = joint_test(fit, hypotheses, scalar=scalar)
        is_f = test.distribution == "F"
        rank, df = (test.df_num, test.df_denom) if is_f else (test.df_denom, np.inf)
        # On infinite degrees of freedom, F is chi-squared over its own.
        statistic = test.statistic / (max(rank, 1) if use_t and not is_f else 1)
        return statistic, test.pvalue[()], int(rank), df

    def term_row(term: str, names: Sequence[str]) -> tuple[Any, ...]:
        contrasts = pd.DataFrame(np.eye(len(names)), columns=names)
        return row(estimable_part(fit, contrasts, np.zeros(len(names)), term))

    found, rows = {}, []
    for term, names in wanted:
        # A penalty may drop thousands of terms. Their tests are NaN, so one serves each size.
        key = len(names) if dropped.issuperset(names) else tuple(names)
        if key not in found:
            found[key] = term_row(term, names)
        rows.append((term, *found[key]))
    rows += [(label, *row(hypotheses)) for label, hypotheses in extra_constraints]
    columns = ["term", "statistic", "pvalue", "df_constraint", "df_denom"]
    table = pd.DataFrame(rows, columns=columns).set_index("term").rename_axis(None)
    table = table if use_t else table.drop(columns="df_denom")
    return WaldTestResults(None, "F" if use_t else "chi2", None, table=table)


def _chi_squared(fit: Fitted, asked: Hypotheses, covariance: Floats) -> tuple[float, int]:
    """The statistic and its degrees of freedom."""
    if not asked.estimable.any():
        return np.nan, 0
    error = np.sqrt(np.diag(covariance))
    if not (_testable(fit, asked).all() and (error > 0).all()) or np.isnan(covariance).any():
        return np.nan, len(error)
    # On the correlation scale the rank does not depend on the predictors' units.
    z = (asked.contrasts @ fit.estimates.values - asked.values) / error
    solved, _, rank, _ = np.linalg.lstsq(covariance / np.outer(error, error), z, rcond=1e-13)
    return float(z @ solved), int(rank)


def _testable(fit: Fitted, asked: Hypotheses) -> Bools:
    """A dropped effect is zero in a contrast with others, but no hypothesis by itself."""
    used, untested = asked.contrasts != 0, fit.estimates.untested
    spreads, withheld = untested & fit.spreads, coefficients.withheld(fit)
    if used[:, spreads].any():
        warnings.warn(
            "A variance has no Wald test. Use compare() on the fits with and without it.",
            EstimabilityWarning,
            stacklevel=4,
        )
    if used[:, withheld].any():
        warnings.warn(coefficients.why_withheld(fit), EstimabilityWarning, stacklevel=4)
    spoilt = used[:, spreads | withheld].any(axis=1)
    return asked.estimable & ~spoilt & used[:, ~untested].any(axis=1)
