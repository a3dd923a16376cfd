"""What a journal's table says of a cure model."""

import math
import re
from typing import Any

from _modelkit.design.labels import DesignLabels, Label, Wording
from _modelkit.design.matrix import INTERCEPT
from _modelkit.results.journal import JournalTable
from _modelkit.results.notes import NOT_CONVERGED
from _modelkit.results.tabulating import (
    COEFFICIENT,
    Measure,
    Row,
    Sheet,
    counted,
    reworded,
    without_syntax,
)
from curetree.design.columns import Columns
from curetree.incidence.tree.covariates import SplitVariable
from curetree.inference.fitted import FittedCure
from curetree.results.notes import summary_notes
from curetree.results.summary import ratio_name

_ODDS = Measure("Odds ratio", True, "odds")
_CURE = "Probability of cure"


def tabulate(fit: FittedCure, alpha: float, own: Any, digits: int) -> JournalTable:
    """`own` has the user's labels."""
    wording, sheet = Wording(own), Sheet(fit, alpha, digits)
    incidence, latency, estimates = fit.spec.incidence, fit.spec.latency, fit.estimates
    labels, words = _labels(fit, wording)
    meaning, all_ratios = [], incidence.kind == "logit"
    sizes = f"{counted(estimates.nobs, 'patient')}; {fit.observed.n_events:,} events."
    limits = fit.cure_limits(sheet.alpha)
    fraction, has_limits = _percent(estimates.cure_fraction, sheet), not math.isnan(sum(limits))
    interval = " to ".join(_percent(limit, sheet) for limit in limits)

    if any("intercept" not in label.kinds for label in labels["incidence"].values()):
        sizes += f" Cure fraction {fraction}{f' ({sheet.coverage} {interval})' * has_limits}."
        if all_ratios:
            sheet.add(
                labels["incidence"], _ODDS, estimates.unsettled, "Odds ratio of being uncured"
            )
            meaning.append("An odds ratio over 1 means less chance of cure.")
        else:
            part = "Coefficient for being uncured"
            sheet.add(labels["incidence"], COEFFICIENT, estimates.unsettled, part)
            meaning.append(f"A positive coefficient ({incidence.title}) means less chance of cure.")
    else:
        all_ratios, sheet.has_intervals = False, has_limits
        sheet.n_untested += not has_limits
        sheet.rows.append(Row(_CURE, "All patients", "", fraction + f" ({interval})" * has_limits))
    if not incidence.is_regression:
        meaning += _flexible(fit, wording, sheet)

    if labels["latency"]:
        measure = Measure(ratio_name(latency).capitalize(), True)
        sheet.add(
            labels["latency"], measure, estimates.unsettled, f"{measure.name} among the uncured"
        )
        when = "later" if latency.accelerated else "earlier"
        meaning.append(f"A {ratio_name(latency)} over 1 means {when} events.")
    model = f"Mixture cure model (incidence: {incidence.title}; latency: {latency.title})."

    of_tree = estimates.tree.notes if estimates.tree else []
    doubts = [note for note in summary_notes(fit) if note not in (NOT_CONVERGED, *of_tree)]
    notes = [NOT_CONVERGED * (not estimates.converged), " ".join([model, *meaning]), sizes]
    closing = [sheet.untested_note(_cause(fit)), sheet.method_note()]
    closing += without_syntax(doubts, words)
    return sheet.table("Ratio" if all_ratios else "Estimate", notes, closing)


def _labels(
    fit: FittedCure, wording: Wording
) -> tuple[dict[str, dict[str, Label]], dict[str, str]]:
    """Each part's rows by their names in `params`, and words for any name in a note."""
    params, path = fit.estimates.params, fit.estimates.path
    shown = set(fit.shown) - set(() if path is None else params.index[path.dropped])
    shown -= {f"latency:{name}" for name in fit.spec.latency.baseline}
    labels, words = dict[str, dict[str, Label]](), {}
    for role, part in fit.spec.parts.items():
        columns, labels[role] = part.columns, {}
        intercept = columns.names[0] if part.has_intercept and columns.design is None else INTERCEPT
        label = DesignLabels(columns.design if part.is_regression else None, wording, intercept)
        for full in [*params.index, *columns.left_out]:
            prefix, _, name = full.partition(":")
            if prefix == role:
                own = label(name)
                words[full] = f"{own} in the {role}"
                labels[role] |= {full: own} if full in shown else {}
    return labels, words


def _flexible(fit: FittedCure, wording: Wording, sheet: Sheet) -> list[str]:
    """Add a tree's leaves. A learner has only the cure fraction to show."""
    columns, tree = fit.spec.incidence.columns, fit.estimates.tree
    words = _variables(columns, wording)
    covariates = ", ".join(words.values())
    if tree is None:
        return [f"The chance of cure is learned from {covariates}, and has no coefficients."]
    if tree.n_leaves == 1:
        return [f"The tree made no split on {covariates}."]
    for leaf in tree.rules().itertuples():
        rule = reworded(leaf.rule, words | _choices(leaf.rule, columns, wording) | {"<=": "≤"})
        rule += f" (n = {leaf.size:,.0f})"
        sheet.rows.append(Row(_CURE, rule, "", _percent(leaf.cure_rate, sheet)))
    notes = [
        f"The tree chose the subgroups from {covariates} on these same data, so they have no "
        "interval or test. Each has its patients' mean fitted probability of cure."
    ]
    if any(branch.blend > 0 for branch in tree.branches):
        notes.append("Some splits are gradual: the probability does not jump at their thresholds.")
    if tree.is_typical:
        notes.append("The probabilities average many trees, and the subgroups are a typical one's.")
    return notes


def _variables(columns: Columns, wording: Wording) -> dict[str, str]:
    """Words for each covariate, by its name in a rule."""
    if columns.design is None:
        return {name: wording.column(name) for name in columns.names}
    variables = columns.design.variables.items()
    return {SplitVariable(code).label: wording.expression(v.expression) for code, v in variables}


def _choices(rule: str, columns: Columns, wording: Wording) -> dict[str, str]:
    """Words for the conditions that `rule` may put on a categorical."""
    words: dict[str, str] = {}
    for term, variable in columns.design.variables.items() if columns.design else ():
        code = SplitVariable(term).label
        name, levels = wording.expression(variable.expression), variable.levels or ()
        own = dict(zip(map(str, levels), wording.levels(variable.expression, levels), strict=True))
        words |= {f"{code} = {level}": f"{name} = {word}" for level, word in own.items()}
        if list(own.values()) == ["No", "Yes"] and levels == (False, True):
            words |= {f"{code} = True": name, f"{code} = False": f"not {name}"}
        for match in re.finditer(rf"{re.escape(code)} in \{{(.*?)\}}(?= and |$)", rule):
            words[match[0]] = f"{name} in {{{reworded(match[1], own)}}}"
    return words


def _percent(share: float, sheet: Sheet) -> str:
    return f"{share:.{max(sheet.digits - 1, 0)}%}"


def _cause(fit: FittedCure) -> str:
    if fit.estimates.replicates is not None:
        return "the resamples give no valid test of them."
    if fit.estimates.path is not None:
        return (
            "these same data chose the terms, so the usual ones would overstate the evidence. "
            "bootstrap() repeats the selection."
        )
    if fit.estimates.bse.isna().all():
        return "this model's errors come from bootstrap() alone."
    return "the likelihood's curvature does not determine their errors."
