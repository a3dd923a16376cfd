"""What a journal's table says of a mixed model."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import special

from _modelkit.design.grouping import Grouping
from _modelkit.design.labels import DesignLabels, Label, Wording
from _modelkit.design.matrix import INTERCEPT
from _modelkit.families import Ordinal
from _modelkit.results.journal import JournalTable
from _modelkit.results.notes import NOT_CONVERGED, loss_notes
from _modelkit.results.tabulating import (
    COEFFICIENT,
    Measure,
    Sheet,
    counted,
    figure,
    without_syntax,
)
from hetglmm.design.matrices import DISPERSION, ZERO_INFLATION, Column
from hetglmm.design.recipe import FormulaRecipe
from hetglmm.design.specification import Specification
from hetglmm.inference.fitted import MixedFit
from hetglmm.inference.repeated import RepeatedFit
from hetglmm.inference.unpenalized import UnpenalizedFit
from hetglmm.results.notes import failure, few_groups_notes
from hetglmm.results.repeated import residual_sentence
from hetglmm.tuning.fitted import PenalizedFit

# By link, and whether the response is discrete. Any other has no ratio, and gives its coefficients.
_MEASURES = {
    ("logit", True): (Measure("Odds ratio", True, "odds"), "Ratios of the odds of {}"),
    ("logit", False): (Measure("Odds ratio", True, "odds"), "Ratios of the odds of the mean {}"),
    ("log", True): (Measure("Rate ratio", True, "rate"), "Ratios of the rate of {}"),
    ("log", False): (Measure("Ratio of means", True, "mean"), "Ratios of the mean of {}"),
    ("identity", False): (Measure("Difference", False, "mean"), "Differences in mean {}"),
}
_SIDES = {
    ZERO_INFLATION: ("Extra zeros", Measure("Odds ratio", True, "odds")),
    DISPERSION: ("Dispersion", Measure("Ratio", True, "dispersion")),
}
_MOST_SLOPES, _MOST_CORRELATED = 8, 3


def tabulate(fit: MixedFit, alpha: float, own: Any, digits: int) -> JournalTable:
    """`own` has the user's labels."""
    wording, sheet = Wording(own), Sheet(fit, alpha, digits)
    spec = fit.spec
    label = _Labels(spec, wording)
    shown = set(fit.shown)
    labels = {c.name: label(c) for c in spec.fixed if c.name in shown}
    kinds = {kind for one in labels.values() for kind in one.kinds}
    measure, meaning = _meaning(spec, wording, compares=kinds != {"baseline"})
    sheet.add(labels, measure, fit.estimates.separating, "Mean" * bool(spec.sides))
    for bar, (part, own_measure) in _SIDES.items():
        if sides := {column.name: label(column) for column in spec.sides if column.bar == bar}:
            sheet.add(sides, own_measure, fit.estimates.unbounded, part)

    left_out = [column for one in spec.redundant for column in one.columns]
    words = {c.name: str(label(c)) for c in left_out} | {n: str(one) for n, one in labels.items()}
    doubts = [NOT_CONVERGED] * (not fit.estimates.converged) + [failure(fit) or ""]
    others = [*few_groups_notes(fit) * sheet.has_intervals, *spec.notes]
    others += loss_notes(fit)
    notes = [
        *without_syntax(doubts, words),
        meaning,
        *_side_notes(fit, sheet),
        _sizes(fit, wording),
    ]
    notes += [_spreads(fit, wording, label, sheet.digits)]
    closing = [*_inference(fit, sheet), *without_syntax(others, words)]
    return sheet.table("Estimate" if spec.sides else measure.name, notes, closing)


class _Labels:
    """The label of any column of X or Z."""

    def __init__(self, spec: Specification, wording: Wording) -> None:
        self.wording, self.designs = wording, {}
        self.constants = {INTERCEPT, "const", *spec.random_intercepts}
        if isinstance(spec.recipe, FormulaRecipe):
            designs = spec.recipe.designs.items()
            self.designs = {bar: DesignLabels(one, wording, INTERCEPT) for bar, one in designs}
        else:
            self.constants |= set(spec.fixed_intercepts)

    def __call__(self, column: Column) -> Label:
        if self.designs:
            return self.designs[column.bar](column.source, column.pair)
        if column.bar < -1:
            return self.wording.plain(column.name.partition(":")[2], column.source == INTERCEPT)
        return self.wording.plain(column.name, column.name in self.constants)


def _meaning(spec: Specification, wording: Wording, compares: bool) -> tuple[Measure, str]:
    family = spec.family
    other = COEFFICIENT, f"Coefficients for {{}}, on the {family.link} scale"
    measure, sentence = _MEASURES.get((family.link, family.is_discrete), other)
    if family.is_ordinal:
        sentence = sentence.replace("of {}", "of a higher level of {}")
    if spec.survival is not None:
        measure, sentence = Measure("Hazard ratio", True), "Ratios of the hazard of the event"
    if measure.baseline and not compares:
        sentence = f"The {measure.baseline} of {{}}"
        measure = Measure(measure.baseline.capitalize(), measure.is_ratio)
    code, level = spec.success or (spec.response, None)
    outcome = wording.code(code)
    if level is not None:
        word = wording.level((code, Wording(None).code(code)), True if level == "True" else level)
        is_condition = (level, word) == ("True", "Yes") and re.search("[<>=]", outcome)
        outcome = outcome if is_condition else f"{outcome} = {word}"
    sentence = sentence.format(outcome)
    if spec.groupings and family.link != "identity":
        factors = " and ".join(_factor(spec, grouping, wording) for grouping in spec.groupings)
        sentence += f", within the same {factors} (conditional on the random effects)"
    return measure, sentence + "."


def _side_notes(fit: MixedFit, sheet: Sheet) -> Iterator[str]:
    """What the other parts mean, and what a table of ratios leaves out of them."""
    spec, family, bars = fit.spec, fit.spec.family, {column.bar for column in fit.spec.sides}
    if isinstance(family, Ordinal):
        thresholds = ", ".join(figure(value, sheet.digits) for value in fit.effects.extras)
        yield f"Levels {' < '.join(map(str, family.levels))}, with thresholds {thresholds}."
    if ZERO_INFLATION in bars:
        yield "Mean: of the counts that are not extra zeros. Extra zeros: ratios of their odds."
        if sum(column.bar == ZERO_INFLATION for column in spec.sides) == 1:
            share = special.expit(fit.effects.extras[0])
            is_constant = spec.sides[0].source == INTERCEPT
            yield f"The probability of an extra zero is {share:.{sheet.digits}f}." * is_constant
    if DISPERSION in bars and (form := family.plain.dispersion):
        more = "more" if form.name == "sigma" else "less"
        yield f"Dispersion: ratios of {form.name}, where a ratio over 1 means {more} variation."


def _factor(spec: Specification, grouping: Grouping, wording: Wording) -> str:
    if not isinstance(spec.recipe, FormulaRecipe) or grouping.name in wording.own:
        return wording.column(grouping.name)
    return " × ".join(wording.expression(spec.recipe.parts[code]) for code in grouping.parts)


def _sizes(fit: MixedFit, wording: Wording) -> str:
    spec, sizes = fit.spec, [counted(fit.estimates.nobs, "observation")]
    if spec.event_counts is not None:
        events, trials = spec.event_counts
        of_trials = f" in {counted(trials, 'trial')}" * (trials != fit.estimates.nobs)
        sizes.append(counted(events, "event") + of_trials)
    if spec.survival is not None:
        sizes.append(counted(spec.survival.n_events, "event"))
        if strata := spec.survival.strata:
            names = " × ".join(wording.expression(own.expression) for own in strata.variables)
            sizes.append(f"{len(strata.labels):,} strata ({names})")
    for grouping, own in zip(spec.groupings, fit.effects.by_factor(), strict=True):
        sizes.append(f"{counted(len(own.modes), 'group')} ({_factor(spec, grouping, wording)})")
    return "; ".join(sizes) + "."


def _spreads(fit: MixedFit, wording: Wording, label: _Labels, digits: int) -> str:
    """The standard deviations of the summary. A penalized fit lists only the slopes it kept."""
    spec, sentences = fit.spec, []
    is_penalized = isinstance(fit, PenalizedFit)
    for k, own in enumerate(fit.effects.by_factor()):
        columns, roots, items, slopes = spec.random[own.columns], fit.sds[own.columns], [], []
        names = ["intercept" if "intercept" in label(c).kinds else str(label(c)) for c in columns]
        for column, name, root in zip(columns, names, roots, strict=True):
            sd = fit.estimates.params.get(spec.label("sd", column), root)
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
                if (value := own.loadings[i] @ own.loadings[j])
            ]
        factor = _factor(spec, spec.groupings[k], wording)
        scale = {"identity": "", "logit": ", in log-odds"}
        units = scale.get(spec.family.link, f", on the {spec.family.link} scale")
        units = units if spec.survival is None else ", in log hazard"
        sentences.append(f"SD of random effects by {factor}{units}: {'; '.join(items) or 'none'}.")
    if fit.estimates.is_singular and fit.estimates.converged:
        sentences.append("The fit is singular: a variance is 0 or a correlation is ±1.")
    if isinstance(fit, RepeatedFit):
        sentences.append(residual_sentence(fit, wording, digits))
    elif spec.family.name == "gaussian" and spec.family.is_scaled:
        sentences.append(f"Residual SD {figure(np.sqrt(fit.estimates.scale), digits)}.")
    return " ".join(sentences)


def _inference(fit: MixedFit, sheet: Sheet) -> Iterator[str]:
    """How the terms were chosen, and what that means for their intervals."""
    is_resampled = fit.estimates.replicates is not None
    if isinstance(fit, PenalizedFit):
        penalty = fit.estimates.penalty
        kept, offered = len(fit.estimates.selected), len(fit.spec.fixed) - fit.spec.has_intercept
        name = penalty.upper() if penalty in ("mcp", "scad") else penalty
        accounts = {
            "ridge": "A ridge penalty shrinks all estimates, which are to be read as one score.",
            "vote": "The selected pairs vote with equal weight, so they share one estimate.",
        }
        selection = f"The {name} penalty selected {kept:,} of {counted(offered, 'candidate')}."
        yield accounts.get(penalty, selection) if kept else "No predictor was selected."
    if not fit.selects:
        yield sheet.untested_note("the likelihood's curvature does not determine their errors.")
    elif is_resampled or fit.is_diffuse:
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
    if isinstance(fit, UnpenalizedFit) and fit.kenward_roger and sheet.has_intervals:
        yield "Intervals and P values are by the method of Kenward and Roger."
    yield sheet.method_note()
