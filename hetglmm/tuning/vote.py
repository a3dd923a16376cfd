"""Screened pairs that vote with equal weights, under one slope from rows they were not chosen on.

Each fold's rows are scored by the pairs that the other folds choose, so the scores are as good as a
new study's would be, and no better.
"""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np
from scipy.special import chdtri

from _modelkit.families import Ordinal
from _modelkit.numerics.compiled import Bools, Floats, Ints, ints
from hetglmm.design.matrices import Columns, Matrices
from hetglmm.design.pairs import PairTerm, whole_counts
from hetglmm.inference.prediction import Effects, fitted_rows, predict_rows
from hetglmm.pairs.association import group_means
from hetglmm.pairs.counts import expected_events
from hetglmm.pairs.global_test import global_pvalue, survival_pvalue
from hetglmm.pairs.levels import ridits
from hetglmm.selection.descent import Descent
from hetglmm.selection.luck import LEVEL
from hetglmm.selection.path import diagonal_path
from hetglmm.selection.points import PathPoint, SelectionPath, Verdict
from hetglmm.selection.problem import Problem
from hetglmm.selection.tally import VotePath, spread_over_pairs
from hetglmm.tuning.folds import deal

# A clear lead in held-out χ², by a one-sided test. Any two folds meet twice, each as the other's
# teacher, which can double the variance.
_CLEAR = 2.0 * float(chdtri(1, 2.0 * LEVEL))


def voting_columns(matrices: Matrices) -> Ints:
    """Where the screened pairs themselves are in X, apart from any interactions."""
    origin = matrices.origin
    if not (origin and origin.pair_term and origin.screens):
        return ints([])
    return _own_columns(matrices.fixed, origin.pair_term)


def decide_vote(
    matrices: Matrices, problem_of: Callable[[Matrices], Problem], sparse: SelectionPath
) -> SelectionPath:
    """The `sparse` path, or a vote, with the verdict between them.

    A vote must predict better than as few pairs as `sparse` selects. That lead must be clear, or
    else the genes must have a signal left. If no pair is selected, only that signal counts.
    """
    chosen = sparse.best("ebic")
    selected = np.count_nonzero(chosen.beta[voting_columns(matrices)])
    evidence = {"global_pvalue": _signal_left(matrices, chosen, sparse.dispersion)}
    is_left, path = evidence["global_pvalue"] < LEVEL, sparse
    if selected or is_left:
        ballot = Ballot(matrices, problem_of, widely=bool(selected))
        gains = ballot.gains / sparse.dispersion
        # All pairs vote, unless fewer are clearly better.
        net = np.append(gains[:-1] - _CLEAR, gains[-1])
        net[: selected + 1] = -np.inf
        lead = evidence["held_out_lead"] = float(net.max() - gains[: selected + 1].max())
        if lead > (0.0 if is_left else _CLEAR):
            path = ballot.path(int(net.argmax()))
    verdict = Verdict(path is not sparse, evidence, sparse)
    return dataclasses.replace(path, verdict=verdict, dispersion=sparse.dispersion)


def _signal_left(rows: Matrices, point: PathPoint, scale: float) -> float:
    """The p-value of all the genes' ranks together, given the fit `point`."""
    assert rows.origin and rows.origin.pair_term
    effects = Effects(point.beta, point.loadings, point.modes @ point.loadings.T, ())
    ranks, columns = rows.origin.pair_term.ranks, rows.fixed.values[:, point.beta != 0]
    family = rows.response.family
    linear = predict_rows(family, effects, fitted_rows(rows), "linear")
    if times := rows.response.times:
        residuals = _residuals(rows, rows.frequencies, linear)
        return survival_pvalue(ranks, residuals, rows.frequencies, rows.groups, columns, times)
    if isinstance(family, Ordinal):
        score = family.scores(rows.response.y, linear, point.thresholds)
        variance = family.working_weights(linear, point.thresholds)
    else:
        mean = family.mean(linear)
        score, variance = rows.response.y - mean, family.variance(mean, ())
    weights = rows.response.trials / (scale * variance.clip(min=1e-10))
    return global_pvalue(
        ranks,
        score * np.sqrt(weights),
        rows.response.trials * variance,
        rows.frequencies,
        rows.groups,
        columns,
    )


class Ballot:
    """The held-out votes of the best pair, of the best two, and so on."""

    def __init__(
        self, matrices: Matrices, problem_of: Callable[[Matrices], Problem], widely: bool = True
    ) -> None:
        """`widely`, each fold looks among all genes for pairs that stand out."""
        assert matrices.origin and matrices.origin.pair_term
        self._matrices, self._problem_of = matrices, problem_of
        self._origin, self._term = matrices.origin, matrices.origin.pair_term
        self._columns = voting_columns(matrices)
        weights = matrices.frequencies * matrices.response.trials
        final = matrices.fixed.values[:, self._columns]
        self._signs, votes = _signs(matrices, final, weights), np.zeros(final.shape)
        for held, indicators in _held_out_pairs(self._origin, self._term, widely):
            own = (indicators * _signs(matrices, indicators, weights * ~held))[:, : final.shape[1]]
            votes[held, : own.shape[1]] = own[held] - np.average(own, 0, weights * ~held)
        # About the mean of the final pairs, so that the intercept suits them.
        self._votes = (votes + np.average(final * self._signs, 0, weights)).cumsum(axis=1)
        self.gains = self._score_tests()

    def path(self, length: int | None = None) -> VotePath:
        """The fit in which the best `length` pairs vote. If they did not replicate, none do."""
        length = self._columns.size if length is None else length
        rows, (column,) = self._with_votes(self._votes[:, [length - 1]] * (self.gains[length] > 0))
        problem = self._problem_of(rows)
        problem.penalized[column] = False
        weights = self._signs * (np.arange(self._columns.size) < length)
        fixed, random = (
            _shares(part, weights) for part in (self._origin.fixed, self._origin.random)
        )
        tally = diagonal_path(problem, None)
        return spread_over_pairs(tally, self._problem_of(self._matrices), fixed, random)

    def _score_tests(self) -> Floats:
        """From no pair to all: the χ² of their held-out vote, or 0 if it points backwards."""
        rows, columns = self._with_votes(self._votes)
        plain = np.array([not column.awaits_pairs for column in self._origin.random.about], bool)
        rows = dataclasses.replace(rows, random=self._origin.random.where(plain))
        problem = self._problem_of(rows)
        problem.usable[columns] = np.ptp(self._votes, axis=0) > 1e-9  # copies of another too
        descent = Descent(problem)
        found = descent.profile(descent.null_fit()).fixed
        return np.append(0.0, (found.curvature * found.free.clip(min=0.0) ** 2)[columns])

    def _with_votes(self, votes: Floats) -> tuple[Matrices, Ints]:
        """The rows with `votes` in the place of the pairs, and where those are in X."""
        origin, names = self._origin, [("votes", str(j)) for j in range(votes.shape[1])]
        parts = [
            own.with_values(self._term.code, votes, names) for own in (origin.fixed, origin.random)
        ]
        # Held-out votes owe nothing for screening, which is charged to columns that have a pair.
        fixed, random = (
            own._replace(about=tuple(c._replace(pair=None) for c in own.about)) for own in parts
        )
        rows = dataclasses.replace(origin, fixed=fixed, random=random, pair_term=None)
        return rows, _own_columns(parts[0], self._term)


def _own_columns(columns: Columns, term: PairTerm) -> Ints:
    return ints([j for j, c in enumerate(columns.about) if c.pair and c.source == term.code])


def _held_out_pairs(
    unscreened: Matrices, term: PairTerm, widely: bool
) -> Iterator[tuple[Bools, Bools]]:
    """For each fold: its rows, and for all rows the indicators of the pairs chosen without it."""
    successes, trials = whole_counts(unscreened.response, unscreened.frequencies)
    folds, groups = deal(unscreened), unscreened.groups
    size, times = folds.max() + 1, unscreened.response.times
    # Its sums over each fold serve all the others.
    genes = term.association(unscreened.response, unscreened.frequencies, groups * size + folds)
    for fold in np.unique(folds):
        held = folds == fold
        if not (successes if times else trials)[~held].any():
            continue
        if genes:
            used = genes.strata % size != fold
            first, second = genes.best_pairs(term.size, term.disjoint, used, widely)
        else:
            first, second = term.best(successes * ~held, trials * ~held, groups, times, 1, False)
        yield held, term.ranks[:, first] > term.ranks[:, second]


def _signs(matrices: Matrices, indicators: np.ndarray, weights: Floats) -> Floats:
    """Which way each pair points within the groups. With ties, a pair may be best backwards."""
    return np.where((weights * _residuals(matrices, weights)) @ indicators < 0.0, -1.0, 1.0)


def _residuals(rows: Matrices, weights: Floats, linear: Floats | float = 0.0) -> Floats:
    """From each group's own rate or levels, or from its own baseline given the log hazards."""
    y, times = rows.response.y, rows.response.times
    if times:
        return y - expected_events(y * weights, weights, rows.groups, times, linear)
    if rows.response.family.is_ordinal:
        return ridits(y, weights, rows.groups) - 0.5
    return y - group_means(y, weights, rows.groups)


def _shares(columns: Columns, weights: Floats) -> Floats:
    """Takes the effects of `columns` to the pairs that they await, in the ratios `weights`."""
    blocks = [weights if column.awaits_pairs else np.ones(1) for column in columns.about]
    owners = np.repeat(np.arange(len(blocks)), [len(block) for block in blocks])
    return np.concatenate([[], *blocks])[:, None] * (owners[:, None] == np.arange(len(blocks)))
