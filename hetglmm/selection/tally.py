"""A fit in which one column counts the votes of many pairs, as a fit of the pairs themselves."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import linalg

from _modelkit.numerics.compiled import Floats
from hetglmm.selection.objective import evaluate
from hetglmm.selection.points import PathPoint, SelectionPath, among_parameters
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
        """That of the fixed effects and any thresholds, among `size`. The rest are held."""
        problem, (point,) = self.tally.problem, self.points
        state, own, count = point.state, point.state.linear_places, len(point.thresholds)
        information = evaluate(problem, state, point.modes).information[np.ix_(own, own)]
        moves = original_coefficients(problem, state.fixed, np.eye(own.size)).T
        moves = linalg.block_diag(self.shares, np.eye(count)) @ moves
        block = moves @ np.linalg.pinv(information) @ moves.T
        return among_parameters(block, np.flatnonzero(point.beta), count, size)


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
