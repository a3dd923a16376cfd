"""A fit in which one column counts the votes of many pairs, as a fit of the pairs themselves."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from _modelkit.numerics.compiled import Floats
from hetglmm.selection.objective import evaluate
from hetglmm.selection.points import PathPoint, SelectionPath
from hetglmm.selection.problem import Problem, original_coefficients


@dataclasses.dataclass(frozen=True, kw_only=True)
class VotePath(SelectionPath):
    """The one point of a vote. Its likelihood, criteria and state are those of `tally`."""

    tally: SelectionPath
    shares: Floats  # takes the fixed effects of `tally` to those of this path

    @property
    def penalty(self) -> str:
        return "vote"

    def icq(self, points: Sequence[PathPoint]) -> Floats:
        return self.tally.icq(points)

    def covariance(self, size: int) -> Floats:
        """That of the fixed effects, which lead `size` parameters. The rest are held."""
        problem, (point,) = self.tally.problem, self.points
        fixed, k = point.state.fixed, point.state.fixed.size
        information = evaluate(problem, point.state, point.modes).information[:k, :k]
        kept = np.flatnonzero(point.beta)
        moves = self.shares[kept] @ original_coefficients(problem, fixed, np.eye(k)).T
        covariance = np.full((size, size), np.nan)
        covariance[np.ix_(kept, kept)] = moves @ np.linalg.pinv(information) @ moves.T
        return covariance


def spread_over_pairs(
    tally: SelectionPath, problem: Problem, fixed: Floats, random: Floats
) -> VotePath:
    """`fixed` and `random` take the columns of X and Z in `tally` to those in `problem`."""
    point = tally.best("ebic")
    beta, sds = fixed @ point.beta + 0.0, np.abs(random) @ point.sds
    point = point._replace(
        beta=beta,
        sds=sds,
        loadings=random @ point.loadings,
        n_fixed=int(np.count_nonzero(beta)),
        n_random=int(np.count_nonzero(sds)),
        separated=np.flatnonzero(fixed[:, point.separated].any(axis=1)),
    )
    return VotePath(problem, (point,), tuned=True, tally=tally, shares=fixed)
