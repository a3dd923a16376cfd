"""What a journal's table says of a cure model."""

import itertools
import math
from collections.abc import Iterator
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
    with_interval,
    without_syntax,
)
from curetree.design.columns import Columns
from curetree.incidence.tree.conditions import Feature, Membership, Range
from curetree.incidence.tree.covariates import SplitVariable
from curetree.inference.fitted import FittedCure
from curetree.results import centres
from curetree.results.notes import summary_notes
from curetree.results.summary import among, ratio_name, without_ratios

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

    if weighting := fit.spec.weighting:
        size = f"{weighting.effective_size:,.0f}"
        sizes += f" Weighted by {wording.column(weighting.name)}, to an effective size of {size}."
    if not fit.spec.has_cure:
        all_ratios = True
    elif incidence.is_regression and any(
        "intercept" not in label.kinds for label in labels["incidence"].values()
    ):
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
        if labels["incidence"]:
            sheet.add(
                labels["incidence"], _ODDS, estimates.unsettled, "Odds ratio of being uncured"
            )
            meaning.append("An odds ratio over 1 means less chance of cure.")

    moving = set(without_ratios(latency))
    if ratios := {name: own for name, own in labels["latency"].items() if name not in moving}:
        name = "excess " * (fit.spec.background is not None) + ratio_name(latency)
        measure = Measure(name.capitalize(), True)
        sheet.add(ratios, measure, estimates.unsettled, measure.name + among(fit.spec))
        when = "later" if latency.accelerated else "earlier"
        meaning.append(f"A {ratio_name(latency)} over 1 means {when} events.")
    if others := {name: own for name, own in labels["latency"].items() if name in moving}:
        all_ratios = False
        sheet.add(others, COEFFICIENT, estimates.unsettled, "Coefficient in the latency")
    parts = f"incidence: {incidence.title}; " * fit.spec.has_cure + f"latency: {latency.title}"
    model = f"{fit.spec.title} ({parts})."
    model += " Survival is relative to the general population's." * bool(fit.spec.background)

    of_tree = fit.tree.general_notes if fit.tree else []
    doubts = [note for note in summary_notes(fit) if note not in (NOT_CONVERGED, *of_tree)]
    notes = [NOT_CONVERGED * (not estimates.converged), " ".join([model, *meaning]), sizes]
    notes.append(" ".join(_centres(fit, wording, sheet)))
    closing = [sheet.untested_note(_cause(fit)), sheet.method_note()]
    closing += without_syntax(doubts, words)
    return sheet.table("Ratio" if all_ratios else "Estimate", notes, closing)


def _centres(fit: FittedCure, wording: Wording, sheet: Sheet) -> Iterator[str]:
    if (design := fit.spec.centres) is None:
        return
    name, count = wording.column(design.name), fit.estimates.n_centres
    if not design.names:
        yield f"Intervals and P values allow for clustering by {name} ({count:,} clusters)."
        return
    labels = [DesignLabels(bar, wording, INTERCEPT)(n) for bar in design.designs for n in bar.names]
    table = centres.variance_components(fit, sheet.alpha).to_numpy()
    items = [
        f"{label} in the {full.partition(':')[0]} {with_interval(values, sheet.digits)}"
        for label, full, values in zip(labels, design.names, table, strict=False)
    ]
    factor = f"{name} ({count:,} groups)"
    yield f"SD ({sheet.coverage}) of random effects by {factor}: {'; '.join(items)}."
    if design.split and not math.isnan(sum(limits := centres.new_centre(fit, sheet.alpha)[1:])):
        interval = " to ".join(_percent(limit, sheet) for limit in limits)
        coverage = sheet.coverage.replace("CI", "prediction interval")
        yield f"Cure rate in a new one: {interval} ({coverage})."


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
        label = DesignLabels(
            part.regression.design if part.regression else None, wording, intercept
        )
        for full in [*params.index, *columns.all_left_out]:
            prefix, _, name = full.partition(":")
            if prefix == role:
                own = label(name)
                words[full] = f"{own} in the {role}"
                labels[role] |= {full: own} if full in shown else {}
    return labels, words


def _flexible(fit: FittedCure, wording: Wording, sheet: Sheet) -> list[str]:
    """Add a tree's leaves. A learner has only the cure fraction to show."""
    columns, tree = fit.spec.incidence.columns, fit.tree
    words = _RuleWords(columns, wording)
    covariates = ", ".join(words.names.values())
    if tree is None:
        return [f"The chance of cure is learned from {covariates}, and has no coefficients."]
    if tree.n_leaves == 1:
        return [f"The tree made no split on {covariates}."]
    for leaf, evidence in itertools.zip_longest(tree.leaves, tree.evidence):
        rule = " and ".join(map(words, leaf.conditions)) or leaf.rule
        rate, limits = _percent(leaf.cure, sheet), evidence and evidence.limits(sheet.alpha)
        if limits and not math.isnan(sum(limits)):
            rate += f" ({' to '.join(_percent(limit, sheet) for limit in limits)})"
            sheet.has_intervals = True
        sheet.rows.append(Row(_CURE, f"{rule} (n = {leaf.size:,.0f})", "", rate))
    doubt = "their intervals allow for that" if tree.evidence else "they have no interval or test"
    notes = [
        f"The tree chose the subgroups from {covariates} on these same data, so {doubt}. Each has "
        "its patients' mean fitted probability of cure."
    ]
    if any(branch.blend > 0 for branch in tree.branches):
        notes.append("Some splits are gradual: the probability does not jump at their thresholds.")
    if tree.is_typical:
        notes.append("The probabilities average many trees, and the subgroups are a typical one's.")
    return notes


class _RuleWords:
    """A tree's conditions in the reader's words."""

    def __init__(self, columns: Columns, wording: Wording) -> None:
        self.names = {} if columns.design else {n: wording.column(n) for n in columns.names}
        self.levels: dict[tuple[str, str], str] = {}
        self.flags: dict[Membership, str] = {}
        for code, variable in columns.design.variables.items() if columns.design else ():
            name, levels = SplitVariable(code).label, variable.levels or ()
            self.names[name] = title = wording.expression(variable.expression)
            words = wording.levels(variable.expression, levels)
            self.levels |= {(name, str(one)): word for one, word in zip(levels, words, strict=True)}
            if words == ["No", "Yes"] and levels == (False, True):
                self.flags[Membership(name, ("True",))] = title
                self.flags[Membership(name, ("False",))] = f"not {title}"

    def __call__(self, condition: Range | Feature) -> str:
        if isinstance(condition, str):
            return self.names.get(condition, condition)
        if isinstance(condition, Range):
            return condition.text(self, "≤")
        subject, values = condition
        words = tuple(self.levels.get((subject, value), value) for value in values)
        return self.flags.get(condition, str(Membership(self(subject), words)))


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
