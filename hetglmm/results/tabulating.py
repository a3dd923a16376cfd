"""What a journal's table says of a mixed model."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from _modelkit.design.labels import DesignLabels, Label, Wording
from _modelkit.design.matrix import INTERCEPT
from _modelkit.results.base import NOT_CONVERGED
from _modelkit.results.journal import JournalTable
from _modelkit.results.tabulating import (
    COEFFICIENT,
    Measure,
    Sheet,
    counted,
    figure,
    without_syntax,
)
from hetglmm.design.grouping import Grouping
from hetglmm.design.matrices import Column
from hetglmm.design.model import MixedModel
from hetglmm.design.recipe import FormulaRecipe
from hetglmm.results import summary as report
from hetglmm.results.mixed import MixedResults

# By link, and whether the response is discrete. Any other has no ratio, and gives its coefficients.
_MEASURES = {
    ("logit", True): (Measure("Odds ratio", True, "odds"), "Ratios of the odds of {}"),
    ("logit", False): (Measure("Odds ratio", True, "odds"), "Ratios of the odds of the mean {}"),
    ("log", True): (Measure("Rate ratio", True, "rate"), "Ratios of the rate of {}"),
    ("log", False): (Measure("Ratio of means", True, "mean"), "Ratios of the mean of {}"),
    ("identity", False): (Measure("Difference", False, "mean"), "Differences in mean {}"),
}
_MOST_SLOPES, _MOST_CORRELATED = 8, 3


def tabulate(results: MixedResults, alpha: float, own: Any, digits: int) -> JournalTable:
    """`own` has the user's labels."""
    wording, sheet = Wording(own), Sheet(results, alpha, digits)
    model = results.model
    label = _Labels(model, wording)
    shown = set(results._shown)
    labels = {c.name: label(c) for c in model.matrices.fixed.about if c.name in shown}
    kinds = {kind for one in labels.values() for kind in one.kinds}
    measure, meaning = _meaning(model, wording, compares=kinds != {"baseline"})
    sheet.add(labels, measure, results._separating)

    left_out = [column for one in model.redundant for column in one.columns]
    words = {c.name: str(label(c)) for c in left_out} | {n: str(one) for n, one in labels.items()}
    doubts = [NOT_CONVERGED] * (not results.converged) + [results._failure() or ""]
    others = [*report._few_groups_notes(results) * sheet.has_intervals, *model.notes]
    others += [note for note in results._common_notes() if note != NOT_CONVERGED]
    notes = [*without_syntax(doubts, words), meaning, _sizes(results, wording)]
    notes += [_spreads(results, wording, label, sheet.digits)]
    closing = [*_inference(results, sheet), *without_syntax(others, words)]
    return sheet.table(measure.name, notes, closing)


class _Labels:
    """The label of any column of X or Z."""

    def __init__(self, model: MixedModel, wording: Wording) -> None:
        self.wording, self.designs = wording, {}
        self.constants = {INTERCEPT, "const", *model.random_intercepts}
        if isinstance(model.recipe, FormulaRecipe):
            designs = model.recipe.designs.items()
            self.designs = {bar: DesignLabels(one, wording, INTERCEPT) for bar, one in designs}
        elif model.exog is not None:
            self.constants |= set(itertools.compress(model.exog_names, (model.exog == 1).all(0)))

    def __call__(self, column: Column) -> Label:
        if self.designs:
            return self.designs[column.bar](column.source, column.pair)
        return self.wording.plain(column.name, column.name in self.constants)


def _meaning(model: MixedModel, wording: Wording, compares: bool) -> tuple[Measure, str]:
    family, response = model.family, model.matrices.response
    other = COEFFICIENT, f"Coefficients for {{}}, on the {family.link} scale"
    measure, sentence = _MEASURES.get((family.link, family.is_discrete), other)
    if measure.baseline and not compares:
        sentence = f"The {measure.baseline} of {{}}"
        measure = Measure(measure.baseline.capitalize(), measure.is_ratio)
    outcome = wording.code(response.success or response.name)
    if (response.success or "").startswith(prefix := f"{response.name} = "):
        name, level = wording.code(response.name), str(response.success).removeprefix(prefix)
        names = response.name, Wording(None).code(response.name)
        word = wording.level(names, True if level == "True" else level)
        is_condition = (level, word) == ("True", "Yes") and re.search("[<>=]", name)
        outcome = name if is_condition else f"{name} = {word}"
    sentence = sentence.format(outcome)
    if model.groupings and family.link != "identity":
        factors = " and ".join(_factor(model, grouping, wording) for grouping in model.groupings)
        sentence += f", within the same {factors} (conditional on the random effects)"
    return measure, sentence + "."


def _factor(model: MixedModel, grouping: Grouping, wording: Wording) -> str:
    if not isinstance(model.recipe, FormulaRecipe) or grouping.name in wording.own:
        return wording.column(grouping.name)
    return " × ".join(wording.expression(model.recipe.parts[code]) for code in grouping.parts)


def _sizes(results: MixedResults, wording: Wording) -> str:
    model, sizes = results.model, [counted(results.nobs, "observation")]
    if model._event_counts is not None:
        events, trials = model._event_counts
        of_trials = f" in {counted(trials, 'trial')}" * (trials != results.nobs)
        sizes.append(counted(events, "event") + of_trials)
    for grouping, own in zip(model.groupings, results._effects.by_factor(), strict=True):
        sizes.append(f"{counted(len(own.modes), 'group')} ({_factor(model, grouping, wording)})")
    return "; ".join(sizes) + "."


def _spreads(results: MixedResults, wording: Wording, label: _Labels, digits: int) -> str:
    """The standard deviations of the summary. A penalized fit lists only the slopes it kept."""
    model, sentences = results.model, []
    is_penalized = hasattr(results, "selected_random")
    for k, covariance in enumerate(results.cov_re.values()):
        columns = model.matrices.random.about[model.matrices.factor_columns[k]]
        roots, items, slopes = np.sqrt(np.diag(covariance)), [], []
        names = ["intercept" if "intercept" in label(c).kinds else str(label(c)) for c in columns]
        for column, name, root in zip(columns, names, roots, strict=True):
            sd = results.params.get(model._label("sd", column.name, factor=k), root)
            if name == "intercept":
                centred = " (at the predictors' means)" * (not np.isclose(sd, root))
                items.append(f"{name}{centred} {figure(sd, digits)}")
            elif sd or not is_penalized:
                slopes.append((sd, name))
        if len(slopes) > _MOST_SLOPES:
            ends = dict.fromkeys(figure(end(slopes)[0], digits) for end in (min, max))
            items.append(f"each of {len(slopes)} slopes {' to '.join(ends)}")
        else:
            items += [f"{name} {figure(sd, digits)}" for sd, name in slopes]
        if len(columns) <= _MOST_CORRELATED and not is_penalized:
            items += [
                f"correlation of {names[i]} and {names[j]} {value / (roots[i] * roots[j]):.2f}"
                for i, j in itertools.combinations(range(len(columns)), 2)
                if (value := covariance.iloc[i, j])
            ]
        factor = _factor(model, model.groupings[k], wording)
        scale = {"identity": "", "logit": ", in log-odds"}
        units = scale.get(model.family.link, f", on the {model.family.link} scale")
        sentences.append(f"SD of random effects by {factor}{units}: {'; '.join(items) or 'none'}.")
    if results.is_singular and results.converged:
        sentences.append("The fit is singular: a variance is 0 or a correlation is ±1.")
    if model.family.name == "gaussian":
        sentences.append(f"Residual SD {figure(np.sqrt(results.scale), digits)}.")
    return " ".join(sentences)


def _inference(results: Any, sheet: Sheet) -> Iterator[str]:
    """How the terms were chosen, and what that means for their intervals."""
    model, is_resampled = results.model, results.replicates is not None
    if hasattr(results, "selected"):
        penalty = results.penalty
        kept, offered = len(results.selected), len(results.fe_params) - model.k_constant
        name = penalty.upper() if penalty in ("mcp", "scad") else penalty
        accounts = {
            "ridge": "A ridge penalty shrinks all estimates, which are to be read as one score.",
            "vote": "The selected pairs vote with equal weight, so they share one estimate.",
        }
        selection = f"The {name} penalty selected {kept:,} of {counted(offered, 'candidate')}."
        yield accounts.get(penalty, selection) if kept else "No predictor was selected."
    if not results._selects:
        yield sheet.untested_note("the likelihood's curvature does not determine their errors.")
    elif is_resampled or results._is_diffuse:
        yield sheet.untested_note("no test is valid for terms chosen this way, even by resampling.")
    else:
        yield sheet.untested_note(
            "these same data chose the terms or their shrinkage, so the usual ones would overstate "
            "the evidence. bootstrap() repeats every step."
        )
        if sheet.n_tested:  # as a fit from an older file may have
            yield (
                "Intervals and P values ignore that these same data chose the terms or their "
                "shrinkage, so they overstate the evidence."
            )
    yield sheet.method_note()
