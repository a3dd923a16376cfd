"""A small stand-in for a fit, in which the tail is tested and the cure fraction is profiled.

An unpenalized regression stands for itself. Any other incidence is held and adjusted, and a
penalized latency keeps only the columns that it selected.
"""

from typing import Any, NamedTuple, Self, cast

import numpy as np

from _modelkit.numerics.compiled import Bools, Floats, floats
from _modelkit.survival.followup import FollowUp
from curetree.fitting.candidates import narrow_cox
from curetree.fitting.cure_profile import ITERATIONS, TOLERANCE, ProfilePoint
from curetree.incidence.adjusted import Adjusted
from curetree.incidence.learned import Average, Learned
from curetree.incidence.tree.incidence import SoftTree
from curetree.latency.aft import Aft
from curetree.latency.cox import Cox, start_cox
from curetree.latency.extrapolation import baseline_of, tail_of, with_tail
from curetree.latency.grouped import Grouped, step_starts
from curetree.latency.parametric import Parametric
from curetree.likelihood.em import Estimate, evaluate, maximize
from curetree.likelihood.parts import CureFit, Latency, like, plain
from curetree.likelihood.uncertainty import Spread
from curetree.limits import EFRON_EVENTS

_MOST_TRENDS = 50
FEW_STRATA = 5  # such as arms, each of which may have its own cure rate and its own follow-up


class Working(NamedTuple):
    """`estimate` is the stand-in's maximum, under the tail of the `whole` fit."""

    rows: FollowUp
    whole: CureFit
    estimate: Estimate
    kept: Bools | None  # the latency's columns, if it has others too

    @classmethod
    def of(cls, rows: FollowUp, z: Floats, estimate: Estimate, is_regression: bool) -> Self:
        """`z` is in the order of `rows`."""
        fit, path = estimate.fit, estimate.path
        if is_regression and path is None:
            return cls(rows, fit, estimate, None)
        latency: Any = fit.latency
        kept = None
        if path is not None and (dropped := path.dropped[len(fit.incidence.params) :]).any():
            kept = ~dropped
            latency = narrow_cox(latency, latency.data, kept, latency.params[kept])
        incidence = Adjusted.of(fit.incidence, rows, z, _trends(rows, fit))
        start = evaluate(rows, incidence, latency)
        return cls(rows, fit, maximize(rows, start, tolerance=1e-6, max_iterations=50), kept)

    def for_profile(self) -> CureFit:
        """With Efron's ties, many strata pooled, and a parametric law's tied events grouped.

        Each stratum's last event is followed by a gap, as if by a plateau, and the gaps of many
        strata add up to evidence of cure where there is none. The pooled data have one gap.
        """
        rows, fit = self.rows, self.estimate.fit
        is_plain = isinstance(fit.latency, Parametric) and fit.posterior.slopes is None
        if is_plain and (starts := step_starts(rows)) is not None:
            return evaluate(rows, fit.incidence, Grouped.of(cast(Parametric, fit.latency), starts))
        return with_efron_ties(rows, fit, pooled=_has_many_strata(fit.latency))

    def restored(self, point: ProfilePoint, spread: Spread) -> ProfilePoint:
        """A point of the profile, with the ties, strata and columns of the whole model.

        `spread` is that of `estimate`.
        """
        rows, fit, root, own = self.rows, point.fit, point.root, self.estimate.fit.latency
        split = len(fit.incidence.params)
        latency: Any = fit.latency.law if isinstance(fit.latency, Grouped) else fit.latency
        if _has_many_strata(own) or _has_breslow_ties(rows, own):
            latency = with_tail(own, tail_of(fit)).update(rows, fit.posterior.uncured)
            start = evaluate(rows, Learned(Average(()), fit.log_odds), latency)
            refit = maximize(rows, start, tolerance=TOLERANCE, max_iterations=ITERATIONS)
            latency = refit.fit.latency
        if _has_many_strata(own):
            # Strata cost the hazard ratios some precision, which the pooled point does not show.
            errors = [np.linalg.norm(one[split:], axis=1) for one in (spread.root, root)]
            root = root * np.append(np.ones(split), np.fmax(errors[0] / errors[1], 1.0))[:, None]
        if self.kept is not None:
            whole = cast(Cox, self.whole.latency).with_tail(tail_of(fit))
            kept = np.append(np.ones(split, bool), self.kept)
            params, widened = np.zeros(len(self.kept)), np.zeros((len(kept), root.shape[1]))
            params[self.kept], widened[kept] = latency.params, root
            latency, root = Cox.of(whole.data, params, latency.jumps), widened
        return point._replace(fit=evaluate(rows, fit.incidence, latency), root=root)


def with_efron_ties(rows: FollowUp, fit: CureFit, pooled: bool = False) -> CureFit:
    """`fit` itself, or its like under Efron's rule and, if `pooled`, without its strata.

    Under Breslow's rule, tied events leave so many of the uncured that there seems to be a tail.
    """
    if (baseline := baseline_of(fit.latency)) is None or not (
        pooled or _has_breslow_ties(rows, baseline)
    ):
        return fit
    data, steps = baseline.data, baseline.data.steps
    ties = "efron" if rows.patients @ rows.event <= EFRON_EVENTS else "breslow"
    latency: Latency
    if isinstance(fit.latency, Aft):
        clock = rows._replace(time=fit.latency.residuals)
        latency = fit.latency._replace(
            errors=start_cox(clock, data.x, data.tail, ties, logged=True)
        )
    elif pooled:
        latency = start_cox(rows, data.x, data.tail, ties)
    else:
        x = floats(np.column_stack((data.x, steps.stratum[steps.last])))
        latency = start_cox(rows, x, data.tail, ties, len(steps.end))
    latency = like(fit.latency, latency)
    start = evaluate(rows, fit.incidence, latency.update(rows, fit.posterior.uncured))
    return maximize(rows, start, tolerance=TOLERANCE, max_iterations=ITERATIONS).fit


def _has_breslow_ties(rows: FollowUp, latency: Latency) -> bool:
    if (baseline := baseline_of(latency)) is None:
        return False
    return bool(np.count_nonzero(baseline.data.steps.mass) < rows.patients @ rows.event)


def _has_many_strata(latency: Latency) -> bool:
    latency = plain(latency)
    return isinstance(latency, Cox) and len(latency.data.steps.end) > FEW_STRATA


def _trends(rows: FollowUp, fit: CureFit) -> Floats:
    """For a tree, the features that it may have been wrong to drop: those with the most pull.

    Its terms that always act come last, as they are.
    """
    if not isinstance(tree := fit.incidence, SoftTree):
        return np.empty((0, 4))
    coding, posterior = tree.coding, fit.posterior
    column = coding.column_of
    level = np.arange(len(column)) - coding.first[column]
    level = np.where(coding.n_levels[column] > 0, level, np.nan)
    pull = np.abs(tree.features @ (rows.weight * (posterior.uncured - posterior.prior)))
    strongest = 1 + np.sort(np.argsort(-pull[1:].round(6), kind="stable")[:_MOST_TRENDS])
    always = [[len(coding.n_levels) + j, np.nan, 0.0, 1.0] for j in range(len(tree.slopes))]
    return np.vstack(
        [np.column_stack((column, level, coding.centre, coding.scale))[strongest], *always]
    )
