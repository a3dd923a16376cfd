"""A Cox model's predicted curves."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from _modelkit.arguments import check_choice
from _modelkit.curve_plots import MOST_CURVES, draw_curves, patient_labels, spread_of_risk
from _modelkit.plotting import axes, finished, literal
from hetglmm.design.recipe import FormulaRecipe
from hetglmm.design.specification import Specification
from hetglmm.inference.curves import Query
from hetglmm.inference.fitted import MixedFit

_CURVES = {
    "survival": "Probability of no event",
    "marginal": "Probability of no event, over all groups",
    "fixed": "Probability of no event, in a typical group",
    "cumhaz": "Cumulative hazard",
}
_MOST_STEPS = 500


def curves(
    fit: MixedFit, exog: Any, which: str, alpha: float, ax: Axes | None, arrays: dict[str, Any]
) -> Figure:
    """One curve and band for each patient."""
    if fit.spec.survival is None:
        raise ValueError("plot_survival() draws a Cox model, whose response is Surv(time, event).")
    check_choice("which", which, _CURVES)
    query = Query.of(fit, exog, which, 0.0, **{"strata": None, **arrays})
    if query.frame is None:
        chosen, labels = spread_of_risk(fit.hazards.linear, fit.matrices.frequencies)
        query = query.take(chosen)
    elif len(query.frame.kept) > MOST_CURVES:
        raise ValueError(f"Give up to {MOST_CURVES} patients, not {len(query.frame.kept):,}.")
    else:
        labels = patient_labels(exog, _columns(fit.spec), query.frame.full_index)
    assert query.strata is not None
    ends = fit.baseline.ends[query.strata]
    steps = np.unique(fit.baseline.time[np.isin(fit.baseline.stratum, query.strata)])
    times = np.unique([0.0, *steps[:: -1 - len(steps) // _MOST_STEPS], *ends])
    ax = axes(ax)
    prediction = query.at(times, ends_with_follow_up=True).prediction()
    draw_curves(ax, [prediction.predicted, *prediction.limits(alpha)], labels, alpha)
    ax.set(xlabel=f"Time ({literal(fit.spec.survival.time_name)})", ylabel=_CURVES[which])
    ax.set_ylim(0, None if which == "cumhaz" else 1.02)
    return finished(ax)


def _columns(spec: Specification) -> set[str]:
    """Those that the formula reads."""
    if not isinstance(recipe := spec.recipe, FormulaRecipe):
        return set()
    strata = spec.survival.strata.variables if spec.survival and spec.survival.strata else []
    terms = [e for design in recipe.designs.values() for e in design.expressions]
    terms += [*recipe.parts.values(), *(variable.expression for variable in strata)]
    return {name for term in terms for name in term.columns}
