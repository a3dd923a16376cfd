"""The selection problem on standardised columns, and the way back to the data's scale."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from _modelkit.mixed.data import GroupedData
from _modelkit.numerics.compiled import Bools, Floats, Ints, floats, ints
from _modelkit.numerics.penalties import PenaltyShape
from _modelkit.survival.hazard import RiskSets, Times
from hetglmm.selection.survival import at_risk, is_informative

# An effect this large on the link scale, over one standard deviation or between the two values of
# a binary column, suggests separation.
_LARGEST_EFFECT = 10.0


class Problem(NamedTuple):
    """Standardised data, and the role of each column.

    `design` holds the columns of X, then those of Z that are not among them. The arrays from
    `centres` to `bounds` have an entry for each of its rows.
    """

    data: GroupedData
    shape: PenaltyShape
    design: Floats
    random_columns: Ints  # where each column of Z is in `design`
    centres: Floats
    scales: Floats
    usable: Bools  # neither constant nor a copy of another column
    penalized: Bools
    bounds: Floats
    penalized_random: Bools
    screened_from: Floats  # for each column of X, how many it beat to be here; 0 if unscreened
    intercept: int  # its column in X, or -1
    random_intercept: int  # its column in Z, or -1
    unit: float  # what a Gaussian response was divided by
    curvature: float  # of −ℓ/N, as MCP and SCAD assume it
    risk_sets: RiskSets | None = None  # of a Cox model, whose baseline stands for the intercept

    @property
    def sample_size(self) -> float:
        """What the criteria take for N: in a Cox model, the events."""
        return self.data.nobs if self.risk_sets is None else float(self.risk_sets.events.sum())

    @property
    def absorbs_intercept(self) -> bool:
        """Whether a baseline or thresholds stand for it."""
        return self.risk_sets is not None or self.data.family.is_ordinal

    @property
    def n_candidates(self) -> int:
        """How many fixed effects there are to choose from."""
        return int(np.count_nonzero((self.usable & self.penalized)[: len(self.data.Xt)]))

    @property
    def groups(self) -> Ints:
        """Each row's group."""
        sizes = np.diff(self.data.starts)
        return np.repeat(np.arange(sizes.size), sizes)

    @property
    def n_groups(self) -> int:
        return int(np.count_nonzero(np.diff(self.data.starts)))


def standardise(
    data: GroupedData,
    shape: PenaltyShape,
    fixed_of_random: ArrayLike = (),
    unpenalized: ArrayLike = (),
    screened_from: ArrayLike = 0.0,
    times: Times | None = None,
) -> Problem:
    """Scale columns to unit root mean square about their means, and centre them if that is free.

    `fixed_of_random[t]` is the column of X that column t of Z equals, or -1. `unpenalized` lists
    columns of X. The first constant, nonzero column of X, and of Z, is an unpenalized intercept.
    With `times`, in the order of `data`, it is a Cox model, and X has no intercept. Nor has it
    beside the thresholds of an ordinal response.
    """
    p = len(data.Xt)
    random_columns = ints(fixed_of_random).copy()
    unmatched = np.flatnonzero(random_columns < 0)
    random_columns[unmatched] = p + np.arange(unmatched.size)
    design = np.vstack([data.Xt, data.Zt[unmatched]])

    shares = data.weights / data.weights.sum()
    if times is not None:
        shares = times.patients(data.y, data.weights)
        shares /= shares.sum()
    means, low, high = design @ shares, design.min(axis=1), design.max(axis=1)
    constant = high - low <= 1e-13 * np.maximum(-low, high)
    two_valued = ((design == low[:, None]) | (design == high[:, None])).all(axis=1) & ~constant
    level = constant & (means != 0.0)
    is_absorbed = times is not None or data.family.is_ordinal
    intercept = -1 if is_absorbed else _first(level[:p])
    random_intercept = _first(level[random_columns])
    intercepts = [intercept] if intercept >= 0 else []
    intercepts += [int(random_columns[random_intercept])] if random_intercept >= 0 else []

    scales = np.sqrt((design - means[:, None]) ** 2 @ shares)
    if times is not None:  # A column may vary only in rows that others continue.
        scales = np.where(scales > 1e-9 * (high - low), scales, design.std(axis=1))
    scales[constant] = np.where(level, high, 1.0)[constant]
    # A shift is free only if an intercept can absorb it in every part that holds the column.
    centred = ~constant
    centred[:p] &= intercept >= 0 or is_absorbed
    centred[random_columns] &= random_intercept >= 0
    centres = np.where(centred, means, 0.0)
    design -= centres[:, None]
    design /= scales[:, None]

    usable, penalized = ~constant, np.ones(len(design), dtype=bool)
    usable[intercepts], penalized[intercepts], penalized[ints(unpenalized)] = True, False, False
    penalized[p:] = False
    if shape.l1_ratio == 1.0:
        has_slope = np.isin(np.arange(p), random_columns)
        usable[_copies(design[:p], usable[:p], 2 * penalized[:p] - has_slope)] = False

    bounds = _LARGEST_EFFECT * np.divide(scales, high - low, np.ones(len(design)), where=two_valued)
    if data.family.is_linear:
        bounds[:] = np.inf
    elif data.family.link == "probit":  # It is as near certainty so much sooner.
        bounds *= special.ndtri(special.expit(_LARGEST_EFFECT)) / _LARGEST_EFFECT
    unit, curvature = _response_scale(data, shares)
    scaled = data._replace(
        y=data.y / unit,
        offset=data.offset / unit,
        Xt=design[:p],
        Zt=floats(design[random_columns]),
    )
    problem = Problem(
        data=scaled,
        shape=shape,
        design=design,
        random_columns=random_columns,
        centres=centres,
        scales=scales,
        usable=usable,
        penalized=penalized,
        bounds=bounds,
        penalized_random=np.arange(random_columns.size) != random_intercept,
        screened_from=np.broadcast_to(floats(screened_from), p),
        intercept=intercept,
        random_intercept=random_intercept,
        unit=unit,
        curvature=curvature,
    )
    return problem if times is None else _on_risk_sets(problem, times)


def _on_risk_sets(problem: Problem, times: Times) -> Problem:
    """Without the rows and columns that no comparison within a risk set learns from."""
    data, risk_sets = at_risk(problem.data, times)
    assert risk_sets is not None
    own = data.Zt[problem.random_columns >= len(data.Xt)]
    design, is_left = np.vstack([data.Xt, own]), np.abs(own).max(axis=1) > 1e-8
    # Screened pairs are all lucky, so others enter while a true one is still shrunk, and its gain
    # cannot pay its charge. MCP is made as concave for them as it is for a binary response.
    concavity = 4.0 if problem.screened_from.any() else 1.0
    return problem._replace(
        data=data._replace(Xt=design[: len(data.Xt)]),
        design=design,
        usable=problem.usable & np.append(is_informative(data, risk_sets), is_left),
        curvature=concavity * float(risk_sets.events.sum()) / data.nobs,
        risk_sets=risk_sets,
    )


def _first(mask: Bools) -> int:
    return int(mask.argmax()) if mask.any() else -1


def _copies(columns: Floats, usable: Bools, rank: Ints) -> list[int]:
    """Columns equal, up to sign, to one of lower rank or of equal rank and earlier."""
    # Equal columns project equally, so only neighbours in that order need comparing.
    n = columns.shape[1]
    projection = np.abs(columns @ np.sin(np.arange(1.0, n + 1.0) ** 1.5)) / np.sqrt(n)
    order = np.flatnonzero(usable)
    order = order[np.argsort(projection[order])]
    run = np.cumsum(np.diff(projection[order], prepend=-1.0) > 1e-9)
    copies = []
    for tied in np.flatnonzero(np.bincount(run) > 1):
        kept, *others = sorted(order[run == tied], key=lambda j: (rank[j], j))
        for j in others:
            if any(np.allclose(columns[j], sign * columns[kept], 0.0, 1e-9) for sign in (1, -1)):
                copies.append(j)
    return copies


def _response_scale(data: GroupedData, shares: Floats) -> tuple[float, float]:
    """The unit of the response, and the null model's curvature where that exceeds 1."""
    if data.family.is_linear:
        response = data.y - data.offset
        return float(np.sqrt((response - response @ shares) ** 2 @ shares)) or 1.0, 1.0
    if data.family.is_ordinal:
        return 1.0, 1.0
    variance = float(data.family.variance(data.y @ shares, data.family.neutral))
    return 1.0, max(1.0, variance * float(data.weights.sum()) / data.nobs)


def null_intercept(data: GroupedData) -> float:
    """A start for the intercept."""
    mean, offset = (float(np.average(v, weights=data.weights)) for v in (data.y, data.offset))
    return float(data.family.linear(data.family.inside(mean, 1e-10))) - offset


def original_coefficients(problem: Problem, fixed: Ints, values: Floats) -> Floats:
    """β on the data's scale, from the standardised `values` of the columns `fixed`, row by row.

    Thresholds may follow the values, and then follow β.
    """
    p = len(problem.data.Xt)
    beta = np.zeros((*values.shape[:-1], p + values.shape[-1] - fixed.size))
    beta[..., fixed] = problem.unit * values[..., : fixed.size] / problem.scales[fixed]
    shift = beta[..., fixed] @ problem.centres[fixed]
    beta[..., p:] = values[..., fixed.size :] + shift[..., None]
    if problem.intercept >= 0:
        beta[..., problem.intercept] -= shift / problem.scales[problem.intercept]
    return beta


def original_sds(problem: Problem, random: Ints, values: Floats) -> Floats:
    """Every random effect's SD on the data's scale, from the standardised `values` of `random`."""
    sds = np.zeros(problem.random_columns.size)
    sds[random] = values / np.abs(problem.scales[problem.random_columns[random]])
    return problem.unit * sds


def original_loadings(problem: Problem, random: Ints, sds: Floats) -> Floats:
    """Γ on the data's scale, with a column for each effect in `random`.

    Effects are independent at the centre of the data, so each slope also moves the intercept.
    """
    columns = problem.random_columns[random]
    slopes = problem.unit * sds / problem.scales[columns]
    loadings = np.zeros((problem.random_columns.size, random.size))
    loadings[random, np.arange(random.size)] = slopes
    if problem.random_intercept >= 0:
        level = problem.scales[problem.random_columns[problem.random_intercept]]
        loadings[problem.random_intercept] -= slopes * problem.centres[columns] / level
    return loadings
