"""The summary of a cure model: its facts and its tables."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from _modelkit.results.summary import Report, Section, section
from _modelkit.survival.kaplan_meier import kaplan_meier
from curetree.fitting.problem import Problem
from curetree.results.notes import NO_ERRORS, notes

if TYPE_CHECKING:
    from curetree.results.cure import MixtureCureResults


def summarise(results: "MixtureCureResults", alpha: float) -> Report:
    problem, path = results._problem, results._path
    plateau = float(kaplan_meier(problem.rows).survival[-1])
    coefficients = _coefficients(results, alpha)
    if path is not None:
        coefficients = coefficients[~coefficients.index.isin(results.params.index[path.dropped])]
    sections = [
        _cure_fraction(results, plateau, alpha),
        *_incidence(results, problem, coefficients, alpha),
        *_latency(problem, coefficients),
    ]
    facts, said = _facts(results, problem), list(notes(results, plateau))
    return Report("Mixture cure model", results.model.formula, facts, sections, said)


def _facts(results: "MixtureCureResults", problem: Problem) -> dict[str, Any]:
    events = int(problem.rows.weight @ problem.rows.event)
    errors = results.cov_type
    if results.replicates is not None:
        errors += f" ({len(results.replicates)} resamples)"
    profiled = results._sensitivity is not None and results._sensitivity.is_profile
    intervals = {"Intervals": "profile likelihood"} if profiled else {}
    criteria = {
        "Log-likelihood": results.llf,
        "AIC": results.aic,
        "BIC": results.bic,
        "ICQ": results.icq,
    }
    return {
        "Incidence": problem.incidence.title,
        "Latency": problem.latency.title,
        "Tail": results.tail,
        "Method": _method(results, problem),
        "Errors": errors,
        **(intervals if results.cov_type != NO_ERRORS else {}),
        "Converged": "yes" if results.converged else "NO",
        "Patients": f"{results.nobs:,}",
        "Events": f"{events:,}",
        **{name: f"{value:.2f}" for name, value in criteria.items() if not np.isnan(value)},
    }


def _method(results: "MixtureCureResults", problem: Problem) -> str:
    if np.isnan(results.aic):
        return "EM, with a learner" if problem.latency.has_likelihood else "EM"
    is_penalized = results.tree is not None or results.selected is not None
    return f"{'penalized' if is_penalized else 'maximum'} likelihood, by EM"


def _cure_fraction(results: "MixtureCureResults", plateau: float, alpha: float) -> Section:
    fitted = [results.cure_fraction, results.cure_fraction_se]
    table = pd.DataFrame(
        [[*fitted, *results.cure_fraction_conf_int(alpha)], [plateau, np.nan, np.nan, np.nan]],
        ["Cure fraction", "Kaplan-Meier at the last event"],
        ["estimate", "std err", f"[{alpha / 2:g}", f"{1 - alpha / 2:g}]"],
    )
    return section("", table, dict.fromkeys(table.columns, ".3f"))


def _coefficients(results: "MixtureCureResults", alpha: float) -> pd.DataFrame:
    """Coefficients and tests, then ratios with their limits."""
    ratios = results.summary_frame(exponentiate=True, alpha=alpha).iloc[:, [0, 4, 5]].copy()
    ratios.loc[ratios.index.isin(results.unsettled)] = np.nan
    return results.summary_frame(alpha=alpha).iloc[:, :4].join(ratios)


def _part(coefficients: pd.DataFrame, prefix: str) -> pd.DataFrame:
    table = coefficients[[name.startswith(prefix) for name in coefficients.index]]
    return table.rename(index=lambda name: name.removeprefix(prefix))


def _incidence(
    results: "MixtureCureResults", problem: Problem, coefficients: pd.DataFrame, alpha: float
) -> Iterator[Section]:
    table, link = _part(coefficients, "incidence:"), problem.incidence.title
    has_intercept = problem.incidence.columns.has_intercept
    if results.tree is not None:
        yield _rules(results.tree.rules())
    elif link == "logistic" and has_intercept and len(table) > 1:  # Otherwise there are no ratios.
        table.iloc[0, 4:] = np.nan
        title = "Incidence: odds of being UNCURED (a ratio over 1 means less chance of cure)"
        yield _filled(title, table.rename(columns={"exp(coef)": "odds ratio"}))
    elif len(table):
        scale = "log-odds" if link == "logistic" else link
        title = f"Incidence: {scale} of being UNCURED (a positive coef means less chance of cure)"
        plain = _part(results.summary_frame(alpha=alpha), "incidence:")
        yield _filled(title, plain.loc[table.index])


def _latency(problem: Problem, coefficients: pd.DataFrame) -> Iterator[Section]:
    latency, table = problem.latency, _part(coefficients, "latency:")
    table.loc[table.index.isin(latency.not_ratios), table.columns[4:]] = np.nan
    if len(table):
        yield _filled(latency.heading, table.rename(columns={"exp(coef)": latency.ratio}))


def _filled(title: str, table: pd.DataFrame) -> Section:
    """Without the columns of errors, if there are none."""
    return section(title, table.dropna(axis=1, how="all"))


def _rules(rules: pd.DataFrame) -> Section:
    table = rules[["rule", "size", "cure_rate"]].astype({"rule": object})
    table.columns = ["rule", "patients", "cure rate"]
    title = "Incidence: the leaves of the tree, with the mean fitted probability of CURE"
    return section(title, table, {"patients": ",.0f", "cure rate": ".3f"})
