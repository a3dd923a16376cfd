"""The score and observed information of a cure model, with its baseline profiled out."""

import numpy as np

from _modelkit.numerics.compiled import Floats
from _modelkit.survival.followup import FollowUp
from curetree.likelihood.parts import CureFit, Integrated, Latency, Profiled
from curetree.likelihood.row import Exposure

# Shares of the missing information to count. The first is Newton's method; the last has the
# complete-data information, as EM does, which is concave in the baseline.
_MISSING_SHARES = (1.0, 0.9, 0.5, 0.0)

# Information below this, on covariates of unit spread, is none: the standard error is over 1,000.
FLAT = 1e-6


def expand(rows: FollowUp, fit: CureFit) -> Profiled | None:
    """Expand the penalized log-likelihood about `fit`. None if its derivatives overflow."""
    residual = rows.weight * fit.posterior.residual
    jacobian, penalty_gradient, curvature = fit.incidence.derivatives(residual)
    profiled = expand_latency(rows, fit, jacobian)
    if profiled is None:
        return None
    split = jacobian.shape[1]
    profiled.score[:split] += residual @ jacobian - penalty_gradient
    profiled.information[:split, :split] += curvature
    if (slopes := fit.posterior.slopes) is not None:
        profiled.information[:split, :split] += (jacobian.T * slopes.curvature) @ jacobian
    # Without a hazard at entry, the latency leaves that term out.
    elif rows.entry is None and not isinstance(fit.latency, Integrated):
        variance = Exposure.of(rows.weight, fit.posterior.entered).variance
        profiled.information[:split, :split] += (jacobian.T * variance) @ jacobian
    return profiled if np.isfinite(profiled.information).all() else None


def expand_latency(rows: FollowUp, fit: CureFit, jacobian: Floats) -> Profiled | None:
    """The latency's share, where the log-odds have this `jacobian`."""
    if isinstance(fit.latency, Integrated):
        return fit.latency.expanded(jacobian)
    return profile_concave(fit.latency, jacobian, *exposures(rows, fit))


def exposures(rows: FollowUp, fit: CureFit) -> tuple[Exposure, Exposure | None]:
    """At exit, and at entry if that is delayed."""
    if (slopes := fit.posterior.slopes) is not None:
        return slopes.at_exit, slopes.at_entry
    at_entry = None if rows.entry is None else Exposure.of(rows.weight, fit.posterior.entered)
    return Exposure.of(rows.weight, fit.posterior.uncured), at_entry


def profile_concave(
    latency: Latency, jacobian: Floats, at_exit: Exposure, at_entry: Exposure | None
) -> Profiled | None:
    """With as much of the missing information as leaves the baseline's definite."""
    for share in _MISSING_SHARES:
        counted = at_exit._replace(variance=share * at_exit.variance)
        profiled = latency.profile(jacobian, counted, at_entry)
        if profiled is not None:
            return profiled if share == 1.0 else profiled._replace(exact=False)
    return None
