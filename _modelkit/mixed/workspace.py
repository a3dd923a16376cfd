"""The arrays that an evaluation of the likelihood works in, and leaves its findings in."""

from typing import NamedTuple

import numpy as np

from _modelkit.mixed.data import GroupedData, Layout, count_params
from _modelkit.numerics.compiled import Floats, Ints, ints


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


class SideScratch(NamedTuple):
    """More of them, for a family with side predictors."""

    owners: Ints  # the side predictor of each column of W
    terms: Floats
    mixed: Floats  # for each column, the slope in it of the rows' share of the gradient
    reach: int  # how many columns apart two may be, and still meet in a row


class Workspace(NamedTuple):
    """What an evaluation leaves behind. It serves smaller layouts too, in its leading entries."""

    modes: Floats  # α, groups by rank: read as the warm start, then overwritten
    eta: Floats
    residual: Floats  # e, such that the gradient of any column x, free or not, is xᵀe
    gradient: Floats
    hessian: Floats  # empty unless asked for
    scratch: Scratch
    side_scratch: SideScratch | None  # None, so that what needs it is not compiled in vain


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
    side_scratch = None
    if owners := [extra.side for extra in data.family.side_extras]:
        terms, mixed = np.zeros((2, max(len(owners), 7), longest))
        reach = 1 if data.family.is_ordinal else len(owners)
        side_scratch = SideScratch(ints(owners), terms, mixed, reach)
    return Workspace(
        modes=np.zeros((len(data.starts) - 1, rank)),
        eta=np.zeros(len(data.y)),
        residual=np.zeros(len(data.y)),
        gradient=np.zeros(size),
        hessian=np.zeros((second, second)),
        scratch=scratch,
        side_scratch=side_scratch,
    )
