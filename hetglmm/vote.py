"""Screened pairs that vote with equal weights, under one slope from rows they were not chosen on.

Each fold's rows are scored by the pairs that the other folds choose, so the scores are as good as a
new study's would be, and no better.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from scipy.special import chdtri

from _modelkit.compiled import Floats, Ints, ints
from hetglmm.folds import deal
from hetglmm.matrices import Columns, Matrices
from hetglmm.prediction import Effects, fitted_rows, predict_rows
from hetglmm.screening.association import Association
from hetglmm.screening.global_test import global_pvalue
from hetglmm.selection.criteria import LEVEL
from hetglmm.selection.descent import Descent
from hetglmm.selection.objective import evaluate
from hetglmm.selection.path import diagonal_path
from hetglmm.selection.points import PathPoint, SelectionPath, Verdict
from hetglmm.selection.problem import Problem, original_coefficients

# Any two folds meet twice, each as the other's teacher, which can double the variance of a held-out
# score on noise. A vote that points the wrong way counts for nothing, so the test has one side.
VOTE_BAR = 2.0 * float(chdtri(1, 2.0 * LEVEL))


def voting_columns(matrices: Matrices) -> Ints:
    """Where the screened pairs themselves are in X, apart from any interactions."""
    origin = matrices.origin
    if not (origin and origin.pair_term and origin.screens):
        return ints([])
    code = origin.pair_term.code
    return ints([j for j, c in enumerate(matrices.fixed.about) if c.pair and c.source == code])


@dataclasses.dataclass(frozen=True)
class VotePath(SelectionPath):
    """The one point of a vote. `tally` is the fit in which the held-out votes are one column."""

    tally: SelectionPath | None = None
    spread: Floats | None = None  # takes that fit's fixed effects to the columns of X

    @property
    def penalty(self) -> str:
        return "vote"

    def icq(self, points: Sequence[PathPoint]) -> Floats:
        assert self.tally
        return self.tally.icq(points)

    def covariance(self, size: int) -> Floats:
        """That of the fixed effects, which lead `size` parameters. The rest are held."""
        assert self.tally and self.spread is not None
        problem, (point,) = self.tally.problem, self.points
        fixed = point.state.fixed
        information = evaluate(problem, point.state, point.modes).information
        units = [original_coefficients(problem, fixed, unit) for unit in np.eye(fixed.size)]
        moves = self.spread @ np.reshape(units, (fixed.size, self.spread.shape[1])).T
        block = moves @ np.linalg.pinv(information[: fixed.size, : fixed.size]) @ moves.T
        covariance, kept = np.full((size, size), np.nan), np.flatnonzero(point.beta)
        covariance[np.ix_(kept, kept)] = block[np.ix_(kept, kept)]
        return covariance


class Ballot:
    """The held-out votes of the best pair, of the best two, and so on."""

    def __init__(self, matrices: Matrices, problem_of: Callable[[Matrices], Problem]) -> None:
        assert matrices.origin and matrices.origin.pair_term
        self._matrices, self._origin, self._problem_of = matrices, matrices.origin, problem_of
        self._code, self.columns = matrices.origin.pair_term.code, voting_columns(matrices)
        indicators = matrices.fixed.values[:, self.columns]
        self._signs = _signs(matrices, indicators, matrices.frequencies)
        weights = matrices.frequencies * matrices.response.trials
        votes = np.zeros(indicators.shape)
        for held, own in _held_out_pairs(self._origin):
            own = (own * _signs(matrices, own, matrices.frequencies * ~held))[:, : votes.shape[1]]
            votes[held, : own.shape[1]] = own[held] - np.average(own, 0, weights * ~held)
        # About the mean of the final pairs, so that the intercept suits them.
        self._votes = (votes + np.average(indicators * self._signs, 0, weights)).cumsum(axis=1)
        self.gains = self._gains()

    def decide(self, sparse: SelectionPath) -> SelectionPath:
        """The `sparse` path, or a vote that predicts better than as few pairs as that selects.

        All pairs vote, unless fewer do better by as much as a vote must do better than none.
        """
        selected = np.count_nonzero(sparse.best("ebic").beta[self.columns])
        gains = self.gains - VOTE_BAR
        gains[-1], gains[: selected + 1] = self.gains[-1], -np.inf
        length = int(gains.argmax())
        verdict = Verdict(float(gains[length] - self.gains[selected]), VOTE_BAR, sparse)
        return dataclasses.replace(
            self.path(length) if verdict.is_diffuse else sparse, verdict=verdict
        )

    def path(self, length: int | None = None) -> VotePath:
        """The fit in which the best `length` pairs vote. If they did not replicate, none do."""
        length = self.columns.size if length is None else length
        votes = self._votes[:, [length - 1]] * (self.gains[length] > 0.0)
        rows, (column,) = self._with_votes(votes)
        problem = self._problem_of(rows)
        problem.penalized[column] = False
        tally = diagonal_path(problem, None)
        point = tally.best("ebic")
        weights = self._signs * (np.arange(self.columns.size) < length)
        fixed, random = (
            _spread(part, weights) for part in (self._origin.fixed, self._origin.random)
        )
        beta, sds = fixed @ point.beta, np.abs(random) @ point.sds
        point = point._replace(
            beta=beta,
            sds=sds,
            loadings=random @ point.loadings,
            n_fixed=np.count_nonzero(beta),
            n_random=np.count_nonzero(sds),
            separated=np.flatnonzero(fixed[:, point.separated].any(axis=1)),
        )
        return VotePath(self._problem_of(self._matrices), (point,), True, tally=tally, spread=fixed)

    def _gains(self) -> Floats:
        """From no pair to all: the score test's χ² for their vote, or 0 if it points backwards."""
        rows, columns = self._with_votes(self._votes)
        is_plain = np.array([not column.name.count(_VOTES) for column in rows.random.about], bool)
        problem = self._problem_of(dataclasses.replace(rows, random=rows.random.where(is_plain)))
        descent = Descent(
            problem._replace(
                usable=problem.usable | np.isin(np.arange(len(problem.usable)), columns)
            )
        )
        profile = descent.profile(descent.null_fit())
        return np.append(0.0, (profile.curvature * profile.free.clip(min=0.0) ** 2)[columns])

    def _with_votes(self, votes: Floats) -> tuple[Matrices, Ints]:
        """The rows with `votes` in the place of the pairs, and where those are in X."""
        names = [(_VOTES, str(j)) for j in range(votes.shape[1])]
        parts = [
            part.with_values(self._code, votes, names)
            for part in (self._origin.fixed, self._origin.random)
        ]
        columns = [j for j, c in enumerate(parts[0].about) if c.pair and c.source == self._code]
        # Without a pair, a column is not charged for screening.
        fixed, random = (
            part._replace(about=tuple(c._replace(pair=None) for c in part.about)) for part in parts
        )
        return dataclasses.replace(self._origin, fixed=fixed, random=random, pair_term=None), ints(
            columns
        )


_VOTES = "(votes)"


def signal_left(matrices: Matrices, point: PathPoint) -> float:
    """The p-value of all the genes' ranks together, given the fit `point`."""
    assert matrices.origin and matrices.origin.pair_term
    response, modes = matrices.response, point.modes @ point.loadings.T
    effects = Effects(point.beta, point.loadings, modes, point.scale)
    return global_pvalue(
        matrices.origin.pair_term.ranks,
        response.y,
        response.trials * matrices.frequencies,
        matrices.groups,
        predict_rows(response.family, effects, fitted_rows(matrices), "mean"),
        matrices.fixed.values[:, point.beta != 0],
    )


def _held_out_pairs(unscreened: Matrices) -> Iterator[tuple[np.ndarray, Floats]]:
    """For each fold: its rows, and for all rows the indicators of the pairs chosen without it."""
    term, response, folds = unscreened.pair_term, unscreened.response, deal(unscreened)
    assert term
    if term.screen != "association":
        for fold in np.unique(folds):
            others = unscreened.frequencies * (folds != fold)
            if (others * response.trials).any():
                table = term.choose(response, others, unscreened.groups, 1, False)
                yield (
                    folds == fold,
                    term.indicators(list(zip(table["first"], table["second"], strict=True))),
                )
        return
    trials, size = response.trials * unscreened.frequencies, folds.max() + 1
    strata = unscreened.groups * size + folds
    association = Association.of(
        term.ranks, np.round(response.y * trials), np.round(trials), strata
    )
    for fold in np.unique(folds):
        first, second = association.best_pairs(
            term.size, term.disjoint, association.strata % size != fold
        )
        yield folds == fold, term.ranks[:, first] > term.ranks[:, second]


def _signs(matrices: Matrices, indicators: Floats, frequencies: Floats) -> Floats:
    """Which way each pair points within the groups. With ties, a pair may be best backwards."""
    weights, y, groups = (
        frequencies * matrices.response.trials,
        matrices.response.y,
        matrices.groups,
    )
    means = np.bincount(groups, weights * y) / np.bincount(groups, weights).clip(min=1e-300)
    return np.where((weights * (y - means[groups])) @ indicators < 0.0, -1.0, 1.0)


def _spread(columns: Columns, weights: Floats) -> Floats:
    """Takes the effects of `columns` to those with pairs, which share their column's by `weights`."""
    blocks = [weights if column.awaits_pairs else np.ones(1) for column in columns.about]
    owners = np.repeat(np.arange(len(blocks)), [len(block) for block in blocks])
    return np.concatenate([[], *blocks])[:, None] * (owners[:, None] == np.arange(len(blocks)))
