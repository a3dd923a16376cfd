"""The log-likelihood as a function of the coefficients, with the baseline at its best."""

from typing import NamedTuple

import numpy as np

from _modelkit.numerics.compiled import Floats
from _modelkit.survival.followup import FollowUp
from curetree.likelihood.em import evaluate, maximize
from curetree.likelihood.information import expand
from curetree.likelihood.parts import CureFit


class Profile(NamedTuple):
    """Without the incidence's penalty."""

    loglik: float
    score: Floats
    hessian: Floats


def profile_likelihood(rows: FollowUp, near: CureFit, params: Floats) -> Profile:
    """At `params`, starting from the baseline of `near`. NaN if no best baseline is found."""
    split = len(near.incidence.params)
    incidence = near.incidence.at(params[:split])
    start = evaluate(rows, incidence, near.latency.at(params[split:]))
    best = maximize(rows, start, baseline_only=True, tolerance=1e-14)
    _, gradient, curvature = incidence.derivatives(np.zeros(len(rows.time)))
    score, hessian = best.score, -best.information
    score[:split] += gradient
    hessian[:split, :split] += curvature
    if profiled := expand(rows, best.fit):
        hessian -= profiled.bend
    lost = 0.0 if best.converged else np.nan
    return Profile(best.fit.posterior.loglik + lost, score + lost, hessian + lost)
