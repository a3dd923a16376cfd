"""The summary of a cure model: its tables, and what is doubtful in plain words."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from _modelkit.collinearity import left_out_note
from _modelkit.summary import Report, Section, section
from curetree.problem import Problem
from curetree.solver.kaplan_meier import kaplan_meier
from curetree.solver.uncertainty import cure_fraction

if TYPE_CHECKING:
    from curetree.results import MixtureCureResults

_FEW_ON_PLATEAU = 10
_FEW_EVENTS_A_PARAMETER = 10
_FAR_FROM_PLATEAU = 0.05
_VISIBLE_GAIN = 0.01  # in the log-likelihood, as it is printed

_TAIL_RULES = {
    "zero": "The zero tail counts them all as cured, as smcure does.",
    "soft": "The soft tail counts them as likely cured, less so if their hazard is low.",
}


def unsettled_note(names: list[str]) -> str:
    """What a warning and a summary say of parameters with no finite estimate."""
    return (
        f"The data give no finite estimate of {', '.join(names)}. Usually a subgroup has no "
        "events, or nobody in it was followed beyond the last event. Such a value only shows where "
        "the fit stopped: do not report it. Merge levels, drop terms, or get longer follow-up."
    )


def summarise(
    results: "MixtureCureResults", problem: Problem, common_notes: list[str], alpha: float
) -> Report:
    """`common_notes` lead the notes, since they include a failure to converge."""
    plateau = float(kaplan_meier(problem.rows).survival[-1])
    coefficients = _coefficients(results, alpha)
    sections = [_cure_fraction(results, plateau, alpha)]
    if results.tree is None:
        title = "Incidence: odds of being UNCURED (a ratio over 1 means less chance of cure)"
        sections.append(_part(title, coefficients, "incidence:", "odds ratio"))
    else:
        sections.append(_rules(results.tree.rules()))
    if len(results.latency_params):
        title = "Latency: hazard among the uncured (a ratio over 1 means earlier events)"
        sections.append(_part(title, coefficients, "latency:", "hazard ratio"))
    notes = [
        *common_notes,
        *_summit_notes(results, problem),
        *_follow_up_notes(results, problem, plateau),
        *_estimate_notes(results, problem),
        *_tree_notes(results),
        *problem.outcome.notes,
    ]
    facts = _facts(results, problem)
    return Report("Mixture cure model", results.model.formula, facts, sections, notes)


def _facts(results: "MixtureCureResults", problem: Problem) -> dict[str, Any]:
    events = int(problem.rows.weight @ problem.rows.event)
    errors = results.cov_type
    if results.replicates is not None:
        errors += f" ({len(results.replicates)} resamples)"
    return {
        "Incidence": problem.incidence.title,
        "Latency": problem.latency.title,
        "Tail": results.tail,
        "Method": f"{'maximum' if results.tree is None else 'penalized'} likelihood, by EM",
        "Errors": errors,
        "Converged": "yes" if results.converged else "NO",
        "Patients": f"{results.nobs:,}",
        "Events": f"{events:,}",
        "Log-likelihood": f"{results.llf:.2f}",
        "AIC": f"{results.aic:.2f}",
        "BIC": f"{results.bic:.2f}",
        "ICQ": f"{results.icq:.2f}",
    }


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


def _part(title: str, coefficients: pd.DataFrame, prefix: str, ratio: str) -> Section:
    table = coefficients[coefficients.index.str.startswith(prefix)]
    table = table.set_axis(table.index.str.removeprefix(prefix))
    return section(title, table.rename(columns={"exp(coef)": ratio}))


def _rules(rules: pd.DataFrame) -> Section:
    table = rules[["rule", "size", "cure_rate"]].astype({"rule": object})
    table.columns = ["rule", "patients", "cure rate"]
    title = "Incidence: the leaves of the tree, with the mean fitted probability of CURE"
    return section(title, table, {"patients": ",.0f", "cure rate": ".3f"})


def _summit_notes(results: "MixtureCureResults", problem: Problem) -> Iterator[str]:
    rival = problem.rival() if results.converged else None
    if rival is not None and rival.fit.posterior.loglik > results.llf + _VISIBLE_GAIN:
        yield (
            "These estimates are a local maximum, reached from smcure's start. The log-likelihood "
            f"is higher ({rival.fit.posterior.loglik:.2f}) at a cure fraction of "
            f"{cure_fraction(problem.rows, rival.fit):.3f}, with other coefficients. So the data "
            "cannot tell cure from a low hazard, and the errors understate the doubt. The "
            "incidence may lack an interaction or a curve: add one, or try tree()."
        )


def _follow_up_notes(
    results: "MixtureCureResults", problem: Problem, plateau: float
) -> Iterator[str]:
    rows = problem.rows
    last = rows.time[rows.event > 0][-1]
    late = rows.time > last
    count = int(rows.weight[late].sum())
    if not count:
        yield (
            f"The cure fraction is not identified: the longest follow-up ({last:g}) ends in an "
            "event, so the Kaplan-Meier curve has no plateau, and cure cannot be told from a late "
            "event. Do not report the cure fraction or the incidence without longer follow-up."
        )
        return
    were = "1 patient was" if count == 1 else f"{count:,} patients were"
    yield (
        f"{were} followed beyond the last event (at {last:g}), up to {rows.time[-1]:g}. "
        + ("So few make a thin plateau to rest a cure fraction on. " * (count < _FEW_ON_PLATEAU))
        + _TAIL_RULES[results.tail]
    )
    if results.tail == "zero":
        uncured = results.predict(which="uncured", given=last).to_numpy()[rows.source]
        if doubtful := int(rows.weight[late & (uncured > 0.5)].sum()):
            yield (
                f"The covariates make {doubtful:,} of those patients more likely uncured "
                "than cured at the last event, so the zero tail may bias the incidence. Compare "
                "with tail='soft'."
            )
    if abs(results.cure_fraction - plateau) > _FAR_FROM_PLATEAU:
        yield (
            f"The cure fraction is {abs(results.cure_fraction - plateau):.2f} away from the end of "
            "the Kaplan-Meier curve, so it leans on the model as well as on the plateau. Check "
            "plot_fit(), and whether follow-up is long enough for low-risk patients."
        )


def _estimate_notes(results: "MixtureCureResults", problem: Problem) -> Iterator[str]:
    if results.unsettled:
        yield unsettled_note(results.unsettled)
    if left_out := [*problem.incidence.columns.left_out, *problem.latency.columns.left_out]:
        yield left_out_note(left_out)
    if results.replicates is not None:
        yield (
            "Intervals are percentiles of the resamples, while z and P rest on their standard "
            "deviation. Where the two disagree the resamples are skewed: go by the interval."
        )
    events = int(problem.rows.weight @ problem.rows.event)
    if events < _FEW_EVENTS_A_PARAMETER * results.df_model:
        yield (
            f"There are only {events} events for {results.df_model} parameters, so the "
            "estimates may be exaggerated and the intervals inexact."
        )


def _tree_notes(results: "MixtureCureResults") -> Iterator[str]:
    if results.tree is None:
        return
    if results.tree.n_leaves == 1:
        yield (
            "The tree makes no split: no covariate improves the fit enough to pay for one, so all "
            "patients get the same probability of cure."
        )
    else:
        yield (
            "Numeric splits are soft: a patient near a threshold is shared between both sides, so "
            "predict() varies within a leaf. print(results.tree) shows how soft."
        )
    if results.replicates is None:
        yield (
            "Errors, AIC, BIC and ICQ take the tree as given, though the same data chose it. "
            "bootstrap() regrows the tree, and gives errors that allow for that."
        )
