"""How far Laplace's approximation, on which every path is fitted, has moved a chosen point."""

import math

import numpy as np

from _modelkit.mixed.covariance import block_layout
from _modelkit.mixed.data import GroupedData
from _modelkit.mixed.estimate import invert_information
from _modelkit.mixed.grouped.likelihood import log_likelihood
from _modelkit.mixed.grouped.next_order import grouped_error_slope
from _modelkit.mixed.workspace import workspace
from _modelkit.numerics.compiled import floats
from hetglmm.selection.points import PathPoint

# With the information of so many events in every group, the approximation needs no check.
_AMPLE = 5.0
_MOST_EFFECTS = 2


def laplace_error(data: GroupedData, point: PathPoint) -> float:
    """In standard errors of the intercept, the size of the fixed effects and the largest SDs.

    The check is cubic in the number of random effects, so the smaller are held at their modes.
    """
    U, sizes = point.loadings.T @ data.Zt, np.diff(data.starts)
    if data.family.is_linear or not U.any():
        return 0.0
    fixed, shares = point.beta @ data.Xt, U * point.modes.T.repeat(sizes, axis=1)
    mean = data.family.mean(data.offset + fixed + shares.sum(axis=0))
    information = data.weights * data.family.working_weights(mean, point.thresholds)
    if np.bincount(np.arange(len(sizes)).repeat(sizes), information).min() > _AMPLE:
        return 0.0
    largest = np.argsort(-(U**2).sum(axis=1))[: min(_MOST_EFFECTS, U.any(axis=1).sum())]
    columns = np.array([np.ones(len(fixed)), fixed - fixed.mean()])
    columns = columns[[not point.thresholds, bool(np.ptp(fixed))]]
    offset = data.offset + fixed + shares.sum(axis=0) - shares[largest].sum(axis=0)
    small = data._replace(Xt=floats(columns), Zt=floats(U[largest]), offset=offset)
    layout = block_layout(len(columns), [1] * len(largest))
    params = np.concatenate([np.zeros(len(columns)), np.ones(len(largest)), point.thresholds])
    work = workspace(small, layout, hessian=True)
    if not math.isfinite(log_likelihood(small, layout, params, work)):
        return math.inf
    slope = grouped_error_slope(small, layout, params, work)
    return math.sqrt(slope @ invert_information(-work.hessian, np.isfinite(params)) @ slope)
