"""What every solver hands to the results: a path of estimates on the data's scale."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from _modelkit.arguments import check_choice
from _modelkit.families import Family
from _modelkit.numerics.compiled import Floats, Ints
from hetglmm.selection.criteria import CRITERIA, likelihood_criteria
from hetglmm.selection.loadings import Loaded, Loadings
from hetglmm.selection.objective import Submodel
from hetglmm.selection.problem import (
    Problem,
    original_coefficients,
    original_loadings,
    original_sds,
)


class PathPoint(NamedTuple):
    """The estimate at one pair of λ, on the data's scale. Effects left out are exactly zero."""

    lam: tuple[float, float]
    beta: Floats
    sds: Floats  # of each random effect; the intercept's is at the centre of the data
    loadings: Floats  # Γ, a row for each column of Z, with ΓΓᵀ the random effects' covariance
    modes: Floats  # α, groups by columns of Γ
    scale: float  # the residual variance, or 1
    loglik: float
    n_fixed: int  # nonzero fixed effects, unpenalized ones included
    n_random: int  # nonzero standard deviations, the intercept's included
    n_params: float
    ebic: float
    bic: float
    bich: float
    converged: bool
    separated: Ints  # columns of X whose coefficients would be infinite without their bound
    state: Submodel  # the estimate on the standardised scale
    factors: int = 0  # the limit on the rank of Γ, in a factor model
    thresholds: tuple[float, ...] = ()

    def extras(self, family: Family) -> list[float]:
        """σ or the thresholds, if the family has either."""
        return [self.scale**0.5] if family.is_scaled else list(self.thresholds)


def path_point(
    problem: Problem,
    lam: tuple[float, float],
    state: Submodel,
    modes: Floats,
    loglik: float,
    converged: bool,
    separated: Ints,
) -> PathPoint:
    """From an estimate and its log-likelihood on the standardised scale."""
    if isinstance(state, Loaded):
        rows = Loadings.of(state, modes)
        effects, sds = rows.effects, rows.sds
        loadings = original_loadings(problem, effects, np.ones(effects.size)) @ rows.gamma
    else:
        effects, sds = state.random, state.sds
        loadings = original_loadings(problem, effects, sds)
    loglik -= problem.data.nobs * math.log(problem.unit)
    ebic, bic, bich = likelihood_criteria(problem, state, loglik)
    linear = original_coefficients(problem, state.fixed, state.params[state.linear_places])
    return PathPoint(
        lam=lam,
        beta=linear[: len(problem.data.Xt)],
        thresholds=tuple(linear[len(problem.data.Xt) :].tolist()),
        sds=original_sds(problem, effects, sds),
        loadings=loadings,
        modes=modes,
        scale=state.dispersion * problem.unit**2,
        loglik=loglik,
        n_fixed=state.fixed.size,
        n_random=effects.size,
        n_params=state.params.size,
        ebic=ebic,
        bic=bic,
        bich=bich,
        converged=converged,
        separated=separated,
        state=state,
    )


def among_parameters(block: Floats, kept: Ints, n_thresholds: int, size: int) -> Floats:
    """From the covariance of β and any thresholds, that of all `size` parameters.

    It is NaN but for the thresholds and the entries `kept` of β.
    """
    own = np.append(kept, np.arange(-n_thresholds, 0))
    covariance = np.full((size, size), np.nan)
    covariance[np.ix_(own, own)] = block[np.ix_(own, own)]
    return covariance


class Verdict(NamedTuple):
    """Whether a signal was taken for diffuse, on what figures, and the sparse path beside it."""

    is_diffuse: bool
    evidence: dict[str, float]
    sparse: "SelectionPath"


@dataclass(frozen=True)
class SelectionPath:
    """Every point tried, in the order of fitting. Each solver says how ICQ is found."""

    problem: Problem
    points: tuple[PathPoint, ...]
    tuned: bool
    scores: Mapping[str, Floats] = field(default_factory=dict)  # further criteria, for each point
    # The rest are for penalty="auto".
    doubts: Floats | None = None  # what is added to each point's information criteria
    dispersion: float = 1.0
    verdict: "Verdict | None" = None

    @property
    def penalty(self) -> str:
        return self.problem.shape.name

    def best(self, criterion: str) -> PathPoint:
        """The converged point with the lowest criterion; among equals, the most penalized."""
        check_choice("criterion", criterion, dict.fromkeys([*CRITERIA, *self.scores]))
        usable = [i for i, p in enumerate(self.points) if p.converged] or range(len(self.points))
        points = [self.points[i] for i in usable]
        if len(points) == 1:
            return points[0]
        if self.verdict and criterion != "ebic":
            # The others say how much of a signal to keep. Whether there is one is EBIC's to say.
            first = self.best("ebic")
            if not self.problem.penalized[first.state.fixed].any():
                return first
        if criterion in self.scores:
            values = self.scores[criterion][usable]
        elif criterion == "icq":
            values = self.icq(points)
        else:
            values = np.array([getattr(point, criterion) for point in points])
        if self.doubts is not None and criterion not in self.scores:
            values = values + self.doubts[usable]
        return points[int(np.argmax(values <= values.min() + 1e-6))]

    def icq(self, points: Sequence[PathPoint]) -> Floats:
        """ICQ of each of `points`, computed on request: it takes a quadrature for each row."""
        distinct = {id(point.state): point for point in points}
        values = {key: self._icq(point) for key, point in distinct.items()}
        return np.array([values[id(point.state)] for point in points])

    def _icq(self, point: PathPoint) -> float:
        raise NotImplementedError
