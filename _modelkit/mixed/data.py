"""What the likelihood kernels read and write: the rows, the parameter layout and the workspace."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from _modelkit.families.densities import DISPERSED, GAMMAS, NEGATIVE_BINOMIAL, log_constants
from _modelkit.numerics.compiled import Floats, Ints, floats, ints


class GroupedData(NamedTuple):
    """Rows sorted by group. X and Z are transposed, so that loops over rows are contiguous."""

    y: Floats  # on the scale of the mean: a proportion for the binomial
    weights: Floats  # trials or prior weights, times frequency weights
    offset: Floats
    Xt: Floats  # fixed columns by rows
    Zt: Floats  # random columns by rows
    starts: Ints  # group k holds rows starts[k] to starts[k + 1] - 1, and may be empty
    family: int
    constant: float  # the part of the log-likelihood that no parameter enters
    nobs: float  # the sum of the frequency weights
    tally: Floats  # distinct gamma weights or negative binomial counts, over how often each occurs
    repeats: Floats  # of each group, or empty; not for quadrature or families with a dispersion


def group_rows(
    y: ArrayLike,
    X: ArrayLike,
    Z: ArrayLike,
    groups: ArrayLike,
    family: int,
    *,
    trials: ArrayLike = 1.0,
    frequencies: ArrayLike = 1.0,
    offset: ArrayLike = 0.0,
    order: Ints | None = None,
) -> GroupedData:
    """Sort rows stably by their group codes 0, 1, ..., and leave out those of zero weight.

    X and Z are rows by columns. `trials` are prior weights outside the binomial family. `order`
    is a `row_order` that also sorts within the groups.
    """
    groups = ints(groups)
    per_row = [np.asarray(v, dtype=float) for v in (y, trials, frequencies, offset)]
    if order is None:
        order = row_order(groups[None], per_row[1] * per_row[2])
    y, trials, frequencies, offset = (
        values.take(order) if values.ndim else np.full(len(order), values) for values in per_row
    )
    return GroupedData(
        y=y,
        weights=trials * frequencies,
        offset=offset,
        Xt=floats(np.asarray(X).take(order, axis=0).T),
        Zt=floats(np.asarray(Z).take(order, axis=0).T),
        starts=groups.take(order).searchsorted(np.arange(groups.max() + 2)),
        family=int(family),
        constant=float(frequencies @ log_constants(family, y, trials)),
        nobs=float(frequencies.sum()),
        tally=_tally(family, y, trials, frequencies),
        repeats=np.zeros(0),
    )


def row_order(keys: Ints, weights: Floats) -> Ints:
    """The rows that have weight, sorted by the last row of `keys`, then by those before it."""
    # NumPy sorts narrow integers by radix, in linear time.
    order = np.lexsort(keys.astype(np.min_scalar_type(keys.max())))
    return (
        order if weights.min() > 0.0 else order[np.broadcast_to(weights, order.shape)[order] > 0.0]
    )


def _tally(family: int, y: Floats, trials: Floats, frequencies: Floats) -> Floats:
    if family not in (*GAMMAS, NEGATIVE_BINOMIAL):
        return np.zeros((2, 0))
    values, counts = (trials, frequencies) if family in GAMMAS else (y, trials * frequencies)
    distinct, codes = np.unique(values, return_inverse=True)
    return np.array([distinct, np.bincount(codes, counts)])


class Layout(NamedTuple):
    """Which coefficients are free. All others are zero.

    A parameter vector holds β[fixed], then Γ[rows, cols], then the family's log σ or alpha, if any.
    Γ has a row for each column of Z, and `rank` columns.
    """

    fixed: Ints
    rows: Ints
    cols: Ints
    rank: int


def count_params(data: GroupedData, layout: Layout) -> int:
    """The length of a parameter vector."""
    return len(layout.fixed) + len(layout.rows) + (data.family in DISPERSED)


class Scratch(NamedTuple):
    """Buffers for one group, in the symbols of docs/glmm-method.md."""

    s: Floats
    w: Floats
    w1: Floats
    w2: Floats
    h: Floats  # uᵀH⁻¹u for each row
    m: Floats  # U a
    spare: Floats
    scaled: Floats
    U: Floats
    V: Floats  # U H⁻¹
    factor: Floats  # of H
    inverse: Floats
    step: Floats
    a: Floats
    D: Floats  # dη/dθ, the movement of the mode included
    mode_slopes: Floats  # dα/dθ
    H_slopes: Floats  # H⁻¹ dH/dθ
    joint_gradient: Floats  # of the log-likelihood without its log determinants
    products: Floats


class Workspace(NamedTuple):
    """What an evaluation leaves behind. It serves smaller layouts too, in its leading entries."""

    modes: Floats  # α, groups by rank: read as the warm start, then overwritten
    eta: Floats
    residual: Floats  # e, such that the gradient of any column x, free or not, is xᵀe
    gradient: Floats
    hessian: Floats  # empty unless asked for
    scratch: Scratch


def workspace(data: GroupedData, layout: Layout, *, hessian: bool) -> Workspace:
    """Allocate for evaluations with or without second derivatives, with all modes at zero."""
    size, rank = count_params(data, layout), layout.rank
    second = size if hessian else 0
    longest = int((data.starts[1:] - data.starts[:-1]).max())
    scratch = Scratch(
        *np.zeros((8, longest)),
        *np.zeros((2, rank, longest)),
        *np.zeros((2, rank, rank)),
        *np.zeros((2, rank)),
        *(np.zeros((second, *shape)) for shape in [[longest], [rank], [rank, rank]]),
        *np.zeros((2, size)),
    )
    return Workspace(
        modes=np.zeros((len(data.starts) - 1, rank)),
        eta=np.zeros(len(data.y)),
        residual=np.zeros(len(data.y)),
        gradient=np.zeros(size),
        hessian=np.zeros((second, second)),
        scratch=scratch,
    )
