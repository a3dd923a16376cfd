"""The settings of a `PenalizedGLMM`, and the path that they trace on any rows."""

import dataclasses
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from _modelkit.mixed.data import GroupedData
from _modelkit.numerics.compiled import Floats, Ints, floats
from _modelkit.numerics.interrupts import plain_interrupts
from _modelkit.numerics.penalties import PenaltyShape, penalty_shape
from hetglmm.design.matrices import Column, Matrices
from hetglmm.design.specification import Specification
from hetglmm.selection.cholesky import Entries
from hetglmm.selection.correlated import correlated_path
from hetglmm.selection.diffuse import decide
from hetglmm.selection.doubts import with_doubts
from hetglmm.selection.mcecm import mcecm_path
from hetglmm.selection.path import diagonal_path
from hetglmm.selection.points import PathPoint, SelectionPath, Verdict
from hetglmm.selection.problem import Problem, original_loadings, standardise
from hetglmm.selection.ridge import RidgePath, ridge_path
from hetglmm.selection.shared import SharedDescent
from hetglmm.tuning.folds import cross_validated, firmer_lambda, grouped_times, held_out_lambda
from hetglmm.tuning.vote import Ballot, decide_vote, voting_columns


@dataclasses.dataclass(frozen=True)
class Selector:
    """`penalty`, `cov` and `unpenalized` are as the caller gave them."""

    penalty: str
    shape: PenaltyShape
    cov: str
    unpenalized: tuple[str, ...]
    is_correlated: bool
    n_pairs_screened: int
    screened_elsewhere: int = 0  # how many pairs the columns were chosen from, in a pipeline
    # A whole Cholesky factor of 500 effects has 125,000 entries, so a fit keeps the nonzero ones.
    entries: Entries | None = None

    @property
    def keywords(self) -> dict[str, Any]:
        """Those of `PenalizedGLMM` that give these settings."""
        _, l1_ratio, concavity = self.shape
        given = {"penalty": self.penalty, "cov": self.cov, "unpenalized": self.unpenalized}
        return given | {
            "l1_ratio": l1_ratio,
            "concavity": concavity if np.isfinite(concavity) else None,
        }

    def covariance_names(self, spec: Specification, random: Sequence[Column]) -> list[str]:
        if self.entries is None:
            return [spec.label("sd", column) for column in random]
        return entry_names(spec, random, self.entries)

    def is_unpenalized(self, fixed: Sequence[Column]) -> list[bool]:
        wanted = set(map(squeezed, self.unpenalized))
        return [bool(wanted and wanted & {squeezed(c.name), squeezed(c.term)}) for c in fixed]

    @plain_interrupts()
    def path(
        self, matrices: Matrices, lam: tuple[float, float] | None, seed: int | None = None
    ) -> SelectionPath:
        if self.penalty == "vote":
            return Ballot(matrices, self.problem).path()
        problem = self.problem(matrices)
        if (
            lam is None
            and self.shape.l1_ratio == 0.0
            and matrices.origin
            and problem.screened_from.any()
        ):
            strength = held_out_lambda(matrices.origin, self._ridge_at)
            return dataclasses.replace(self._solve(problem, (strength, strength)), tuned=True)
        path = self._trace(problem, lam, seed)
        chooses = self.penalty == "auto" and lam is None and seed is None
        path = self._decided(matrices, path) if chooses else path
        is_cox_ridge = isinstance(path, RidgePath) and path.tuned and path.problem.risk_sets
        return self._firmer(cast(RidgePath, path), matrices) if is_cox_ridge else path

    def scored(
        self, path: SelectionPath, criterion: str, unscreened: Matrices, seed: int | None
    ) -> SelectionPath:
        """`path`, cross-validated on its rows `unscreened` if `criterion` needs that."""
        if criterion != "cv" or "cv" in path.scores:
            return path
        if len(path.points) == 1:
            return dataclasses.replace(path, scores={"cv": np.full(1, np.nan)})
        lam = None if path.tuned else path.points[0].lam
        return cross_validated(
            path, unscreened, lambda rows: self._trace(self.problem(rows), lam, seed)
        )

    def problem(self, matrices: Matrices, shape: PenaltyShape | None = None) -> Problem:
        return standardise(
            matrices.grouped(),
            shape or self.shape,
            fixed_of_random=matrices.fixed_of_random,
            unpenalized=np.flatnonzero(self.is_unpenalized(matrices.fixed.about)),
            screened_from=[
                self.n_pairs_screened if c.pair else self.screened_elsewhere
                for c in matrices.fixed.about
            ],
            times=grouped_times(matrices),
        )

    def can_vote(self, matrices: Matrices) -> bool:
        columns = voting_columns(matrices)
        return (
            columns.size > 0
            and not np.array(self.is_unpenalized(matrices.fixed.about))[columns].any()
        )

    def _trace(
        self, problem: Problem, lam: tuple[float, float] | None, seed: int | None
    ) -> SelectionPath:
        path = self._solve(problem, lam)
        return path if seed is None else mcecm_path(path, seed)

    def _decided(self, matrices: Matrices, sparse: SelectionPath) -> SelectionPath:
        """The `sparse` path, or the diffuse fit if the data ask for that."""
        problem, sparse = sparse.problem, with_doubts(sparse)
        if problem.screened_from.any():
            if not self.is_correlated and self.can_vote(matrices):
                return decide_vote(matrices, self.problem, sparse)
        elif problem.n_candidates and not self.is_correlated:
            return decide(sparse, lambda: self.problem(matrices, penalty_shape("ridge")))
        return dataclasses.replace(sparse, verdict=Verdict(False, {}, sparse))

    def _firmer(self, path: RidgePath, matrices: Matrices) -> RidgePath:
        """A Cox ridge, shrunk further for as long as held-out rows gain by it.

        The marginal likelihood asks for too little, above all where the effects differ between
        studies or the columns were chosen beforehand.
        """
        shared, (point,) = self.cov == "shared" or bool(path.verdict), path.points

        def at(rows: Matrices, lam: float) -> PathPoint:
            problem = self.problem(rows, path.problem.shape)
            return ridge_path(problem, (lam, point.lam[1]), shared, like=point.state).points[0]

        lam = firmer_lambda(matrices, point.lam[0], at) if point.converged else point.lam[0]
        if lam == point.lam[0]:
            return path
        found = ridge_path(path.problem, (lam, point.lam[1]), shared)
        return dataclasses.replace(found, tuned=True, verdict=path.verdict)

    def _ridge_at(self, matrices: Matrices, lam: float) -> PathPoint:
        return self._solve(self.problem(matrices), (lam, lam)).best("ebic")

    def _solve(self, problem: Problem, lam: tuple[float, float] | None) -> SelectionPath:
        if self.is_correlated:
            return correlated_path(problem, lam, self.cov)
        if problem.shape.l1_ratio == 0.0:
            return ridge_path(problem, lam, shared=self.cov == "shared")
        if self.cov == "shared":
            return diagonal_path(problem, lam, SharedDescent)
        return diagonal_path(problem, lam)


def entry_names(spec: Specification, random: Sequence[Column], entries: Entries) -> list[str]:
    """Of these entries of the Cholesky factor."""
    return [spec.label("chol", random[i], random[j]) for i, j in zip(*entries, strict=True)]


def centred(matrices: Matrices, problem: Problem, random: Ints) -> GroupedData:
    """With only the `random` columns of Z, shifted to where their effects are independent."""
    data = matrices.grouped()
    unit_sds: Floats = problem.scales[problem.random_columns[random]] / problem.unit
    return data._replace(Zt=floats(original_loadings(problem, random, unit_sds).T @ data.Zt))


def squeezed(name: str) -> str:
    """A term's name, whatever its blanks."""
    return "".join(str(name).split())
