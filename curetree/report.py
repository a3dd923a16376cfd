"""The summary of a cure model: its tables, and what is doubtful in plain words."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from _modelkit.collinearity import left_out_note
from _modelkit.summary import Report, Section, section
from curetree.problem import Problem
from curetree.selection import selection_notes
from curetree.solver.kaplan_meier import kaplan_meier
from curetree.solver.parts import Fit
from curetree.solver.sparsity import Path
from curetree.solver.uncertainty import cure_fraction
from curetree.tail_notes import tail_notes

if TYPE_CHECKING:
    from curetree.results import MixtureCureResults

NO_ERRORS = "none: use bootstrap()"

_FEW_EVENTS_A_PARAMETER = 10
_FAR_FROM_PLATEAU = 0.05
_VISIBLE_GAIN = 0.01  # in the log-likelihood, as it is printed


def unsettled_note(names: list[str]) -> str:
    """What a warning and a summary say of parameters with no finite estimate."""
    return (
        f"The data give no finite estimate of {', '.join(names)}. Usually a subgroup has no "
        "events, or nobody in it was followed beyond the last event. Such a value only shows where "
        "the fit stopped: do not report it. Merge levels, drop terms, or get longer follow-up."
    )


def summarise(
    results: "MixtureCureResults",
    problem: Problem,
    fit: Fit,
    path: Path | None,
    common_notes: list[str],
    alpha: float,
) -> Report:
    """`common_notes` lead the notes, since they include a failure to converge."""
    plateau = float(kaplan_meier(problem.rows).survival[-1])
    coefficients = _coefficients(results, alpha)
    if path is not None:
        coefficients = coefficients[~coefficients.index.isin(results.params.index[path.dropped])]
    sections = [
        _cure_fraction(results, plateau, alpha),
        *_incidence(results, problem, coefficients, alpha),
        *_latency(problem, coefficients),
    ]
    notes = [
        *common_notes,
        *_summit_notes(results, problem),
        *tail_notes(problem, fit),
        *_plateau_notes(results, problem, plateau),
        *_estimate_notes(results, problem),
        *_tree_notes(results),
        *([] if path is None else selection_notes(problem, path, results.replicates is not None)),
        *_error_notes(results, problem),
        *problem.latency.notes,
        *problem.outcome.notes,
    ]
    facts = _facts(results, problem)
    return Report("Mixture cure model", results.model.formula, facts, sections, notes)


def _facts(results: "MixtureCureResults", problem: Problem) -> dict[str, Any]:
    events = int(problem.rows.weight @ problem.rows.event)
    errors = results.cov_type
    if results.replicates is not None:
        errors += f" ({len(results.replicates)} resamples)"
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


def _summit_notes(results: "MixtureCureResults", problem: Problem) -> Iterator[str]:
    rival = problem.with_tail(results.tail).rival() if results.converged else None
    if rival is not None and rival.fit.posterior.loglik > results.llf + _VISIBLE_GAIN:
        yield (
            "These estimates are a local maximum, reached from smcure's start. The log-likelihood "
            f"is higher ({rival.fit.posterior.loglik:.2f}) at a cure fraction of "
            f"{cure_fraction(problem.rows, rival.fit):.3f}, with other coefficients. So the data "
            "cannot tell cure from a low hazard, and the errors understate the doubt. The "
            "incidence may lack an interaction or a curve: add one, or try tree()."
        )


def _plateau_notes(
    results: "MixtureCureResults", problem: Problem, plateau: float
) -> Iterator[str]:
    rows, gap = problem.rows, abs(results.cure_fraction - plateau)
    if rows.time[rows.event > 0][-1] < rows.time[-1] and gap > _FAR_FROM_PLATEAU:
        yield (
            f"The cure fraction is {gap:.2f} away from the end of the Kaplan-Meier curve, so it "
            "leans on the model as well as on the plateau. Check plot_fit(), and whether "
            "follow-up is long enough for low-risk patients."
        )


def _estimate_notes(results: "MixtureCureResults", problem: Problem) -> Iterator[str]:
    if results.unsettled:
        yield unsettled_note(results.unsettled)
    if left_out := [*problem.incidence.columns.left_out, *problem.latency.columns.left_out]:
        yield left_out_note(left_out)
    events = int(problem.rows.weight @ problem.rows.event)
    if events < _FEW_EVENTS_A_PARAMETER * results.df_model:
        yield (
            f"There are only {events} events for {results.df_model} parameters, so the "
            "estimates may be exaggerated and the intervals inexact."
        )


def _error_notes(results: "MixtureCureResults", problem: Problem) -> Iterator[str]:
    if results.tree is None and not problem.incidence.is_regression:
        yield (
            "This incidence has no coefficients: read it through importance(), "
            "partial_dependence() and plot_cure(), and judge it by cross_validate()."
        )
    if results.cov_type == NO_ERRORS:
        yield (
            "No formula gives honest standard errors for this model, so none are shown. "
            "bootstrap() repeats the whole fit on resamples, and gives errors and intervals."
        )


def _tree_notes(results: "MixtureCureResults") -> Iterator[str]:
    if results.tree is None:
        return
    yield from results.tree.notes
    for leaf, within in results.tree.rules()["within"].items():
        if within:
            yield f"Within leaf {leaf}: {within}."
    if results.replicates is None and results.cov_type != NO_ERRORS:
        yield (
            "Errors, AIC, BIC and ICQ take the tree as given, though the same data chose it. "
            "bootstrap() regrows the tree, and gives errors that allow for that."
        )
