"""The rows of a Cox model as the solvers take them, and its likelihood on any scale."""

import math

import numpy as np

from _modelkit.mixed import likelihood
from _modelkit.mixed.cox.data import absorbed_means
from _modelkit.mixed.data import GroupedData, Layout
from _modelkit.mixed.workspace import workspace
from _modelkit.numerics.compiled import Bools, Floats, floats
from _modelkit.survival.hazard import RiskSets, Times
from hetglmm.selection.baseline import Baseline, WorkingModel, profile_likelihood

# A column is the baseline's own if that leaves it this share of its information.
_ABSORBED = 1e-10
# For differences of the gradient, in standard errors with the baseline held.
_STEP = 1e-2


def at_risk(data: GroupedData, times: Times | None) -> tuple[GroupedData, RiskSets | None]:
    """The rows that are in some risk set, with those sets. `times` are in the order of `data`.

    Where a stratum lies within one group, its baseline takes over the columns' means. Those are
    removed, or a random slope would pay for information that it does not have.
    """
    if times is None:
        return data, None
    rows = np.flatnonzero(RiskSets(times, data.y, data.weights).is_exposed)
    data, times = data.take(rows, rows.searchsorted(data.starts)), times.take(rows)
    stratum = np.unique(times.stratum, return_inverse=True)[1]
    risk_sets = RiskSets(times._replace(stratum=stratum), data.y, data.weights)
    groups = data.starts.searchsorted(np.arange(rows.size), "right")
    weights = Baseline.of(risk_sets, 0.0 * data.y).expected(0.0 * data.y)
    Xt, Zt = (
        floats(own - absorbed_means((groups, own.T), stratum, weights)[stratum].T)
        for own in (data.Xt, data.Zt)
    )
    return data._replace(Xt=Xt, Zt=Zt), risk_sets


def is_informative(data: GroupedData, risk_sets: RiskSets) -> Bools:
    """Which standardised columns of X vary within some risk set."""
    baseline = Baseline.of(risk_sets, 0.0 * data.y)
    weights = baseline.expected(0.0 * data.y)
    lost = WorkingModel(data, data.Zt[:0], weights, baseline).absorbed(data.Xt * weights)
    return data.Xt**2 @ weights - np.einsum("jk,jk->j", lost, lost) > _ABSORBED * weights.sum()


def evaluate_rows(
    data: GroupedData, times: Times | None, layout: Layout, params: Floats, hessian: bool = False
) -> tuple[float, Floats, Floats]:
    """As `likelihood.evaluate`, and with `times` at the best baseline."""
    if times is None:
        return likelihood.evaluate(data, layout, params, hessian=hessian)
    data, risk_sets = at_risk(data, times)
    data = data._replace(Xt=floats(data.Xt[layout.fixed] - data.Xt[layout.fixed, :1]))
    layout = layout._replace(fixed=np.arange(len(data.Xt)))
    work = workspace(data, layout, hessian=hessian)
    value = profile_likelihood(data, risk_sets, layout, params, work)[0]
    if not math.isfinite(value):
        return value, params * np.nan, work.hessian * np.nan
    if not (hessian and params[len(data.Xt) :].any()):
        return value, work.gradient, work.hessian

    def gradient(moved: Floats) -> Floats:
        own = workspace(data, layout, hessian=False)._replace(modes=work.modes.copy())
        is_finite = math.isfinite(profile_likelihood(data, risk_sets, layout, moved, own)[0])
        return own.gradient if is_finite else moved * np.nan

    # Laplace's determinant moves with the baseline too, which the solver's Hessian leaves out.
    columns = np.vstack([data.Xt, data.Zt[layout.rows]])
    sizes = np.sqrt(columns**2 @ (data.weights * np.exp(work.eta)))
    steps = np.diag(_STEP / np.where(sizes > 0.0, sizes, 1.0))
    rows = np.array([(gradient(params + h) - gradient(params - h)) / h.sum() for h in steps])
    return value, work.gradient, 0.25 * (rows + rows.T)


def partial_loglik(risk_sets: RiskSets, linear: Floats, log_risk: Floats) -> float:
    """With `linear` for each event, and exp(`log_risk`) for each row of a risk set."""
    centre, steps = 0.5 * (log_risk.max() + log_risk.min()), risk_sets.is_step
    sums = risk_sets.sums(risk_sets.weight * np.exp(log_risk - centre))[steps, 0]
    return float(risk_sets.events @ (linear - centre) - risk_sets.steps.mass[steps] @ np.log(sums))
