"""The whole log-likelihood of any family, by Laplace's approximation."""

import math

from _modelkit.mixed.data import GroupedData, Layout
from _modelkit.mixed.grouped.laplace import laplace
from _modelkit.mixed.terms import add_normalizer
from _modelkit.mixed.workspace import Workspace
from _modelkit.numerics.compiled import Floats
from _modelkit.numerics.interrupts import interruptibly


def log_likelihood(data: GroupedData, layout: Layout, params: Floats, work: Workspace) -> float:
    """With the extras on the kernels' scale. Derivatives, modes and η are left in `work`.

    Returns −inf, and leaves nothing of use, where the likelihood overflows.
    """
    cost = len(data.y) * (100 + len(work.hessian) * (len(params) + layout.rank**2))
    value = interruptibly(cost, laplace, data.at(params), layout, params, work, work.side_scratch)
    if math.isfinite(value):
        value += add_normalizer(data, params, work.gradient, work.hessian)
    return value if math.isfinite(value) else -math.inf
