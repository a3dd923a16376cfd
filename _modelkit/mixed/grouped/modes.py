"""The groups' modes and curvatures alone, for a model that sums over its own nodes."""

import math

import numpy as np

from _modelkit.families.density import bare_density
from _modelkit.mixed.data import GroupedData, Layout
from _modelkit.mixed.grouped.laplace import find_mode, load_group
from _modelkit.mixed.workspace import Workspace, workspace
from _modelkit.numerics.compiled import Floats, Ints, floats, ints, lean_kernel
from _modelkit.numerics.vectors import add_scaled, clear, set_scaled


def bare_rows(
    terms: int, y: Floats, weights: Floats, offset: Floats, Zt: Floats, sides: Floats, starts: Ints
) -> GroupedData:
    """Rows of no family, whose `Terms` the function at the address `terms` writes."""
    none, density = np.empty((0, len(y))), bare_density(terms)
    rest = starts, density, 0.0, 0.0, np.zeros((2, 0)), np.zeros(0)
    return GroupedData(y, weights, floats(offset), none, Zt, none, sides, *rest)


def find_modes(data: GroupedData, gamma: Floats, start: Floats) -> tuple[Floats, Floats] | None:
    """Each group's α and H, for any square Γ. None if some group has no mode."""
    rank = len(gamma)
    rows, cols = map(ints, np.indices(gamma.shape).reshape(2, -1))
    layout = Layout(ints([]), rows, cols, rank)
    work, factors = workspace(data, layout, hessian=False), np.zeros((len(start), rank, rank))
    work.modes[:] = start
    if not _search(data, layout, floats(gamma.ravel()), work, factors):
        return None
    return work.modes, factors @ factors.mT


@lean_kernel
def _search(
    data: GroupedData, layout: Layout, params: Floats, work: Workspace, factors: Floats
) -> bool:
    for k in range(len(data.starts) - 1):
        for _ in range(2):  # from the warm start, and from zero if that fails
            load_group(data, layout, params, work, k)
            if math.isfinite(find_mode(data, layout.rank, 1.0, work, k)):
                break
            clear(work.modes[k], layout.rank)
        else:
            return False
        add_scaled(work.modes[k], 1.0, work.scratch.step, layout.rank)
        for c in range(layout.rank):
            set_scaled(factors[k, c], 1.0, work.scratch.factor[c], c + 1)
    return True
