"""Leaving whole groups out, and the criterion that tunes a path by doing so."""

import dataclasses
import functools
from collections.abc import Callable
from typing import cast

import numpy as np

from _modelkit.families import Ordinal
from _modelkit.mixed.covariance import block_layout
from _modelkit.mixed.data import group_rows, row_order
from _modelkit.numerics.compiled import Bools, Floats, Ints, ints
from _modelkit.numerics.folds import by_value
from _modelkit.survival.hazard import RiskSets, Times
from hetglmm.design.matrices import Matrices
from hetglmm.inference.prediction import DesignRows, Effects, predict_rows
from hetglmm.selection.points import PathPoint, SelectionPath
from hetglmm.selection.survival import evaluate_rows, partial_loglik

_MOST_FOLDS = 10
_PRIME = 2**31 - 1
# A ridge under which a hundred standardised columns together hardly move a prediction.
_FLATTEST, _RUNGS = 81.0, 11
_FIRMER_RUNGS = 5


class Fold:
    """The rows `held`, and the others to train on. Both are unscreened."""

    def __init__(self, matrices: Matrices, held: Bools) -> None:
        self.held, self.training = held, renumbered(matrices, ~held)
        self.held_out = matrices.take(np.flatnonzero(held))
        if not self.training.response.varies:
            raise ValueError(
                f"{matrices.response.name!r} varies only within one group, so nothing can be "
                "learnt when that group is left out."
            )

    @functools.cached_property
    def screened(self) -> Matrices:
        """The training rows, with the pairs that they choose."""
        return self.training.screened(1, described=False)[0]

    def new_rows(self, training: Matrices) -> DesignRows:
        """The held-out rows in the columns of `training`, as those of an unseen group."""
        rows = self.held_out
        X = rows.fixed.like(training.fixed, rows.pair_term)
        Z = rows.random.like(training.random, rows.pair_term)
        return DesignRows(X, Z, np.full((min(Z.shape[1], 1), len(X)), -1), rows.offset)

    def on_all_levels(self, probabilities: Floats, training: Matrices) -> Floats:
        """Those of a fit to ordinal `training` rows, with zeros for the levels that it lacks."""
        seen, levels = (
            cast(Ordinal, rows.response.family).levels for rows in (training, self.held_out)
        )
        return probabilities @ np.eye(len(levels))[[levels.index(level) for level in seen]]

    @functools.cached_property
    def is_foreseen(self) -> Bools:
        """For each held-out row: false if its level is ordinal, and no training row has it."""
        own, family = self.held_out.response, self.training.response.family
        if not isinstance(family, Ordinal):
            return np.ones(len(own.y), dtype=bool)
        return self.on_all_levels(np.ones(len(family.levels)), self.training)[ints(own.y)] > 0

    @functools.cached_property
    def _screened_rows(self) -> DesignRows:
        return self.new_rows(self.screened)

    def deviance(self, point: PathPoint) -> float:
        """Of the held-out rows, by a fit to the screened ones, averaged over a new group."""
        response, loadings = self.held_out.response, point.loadings
        if response.times is not None:
            return -2.0 * self._partial_loglik(point)
        family, no_groups = self.training.response.family, np.empty((0, len(loadings)))
        effects = Effects(point.beta, loadings, no_groups, point.extras(family))
        mean = predict_rows(family, effects, self._screened_rows, "marginal")
        if isinstance(family, Ordinal):
            # A level that no training row has is as far from every fit, and so is not judged.
            own = (self.on_all_levels(mean, self.training))[np.arange(len(mean)), ints(response.y)]
            counts = self.held_out.frequencies * self.is_foreseen
            return float(-2.0 * counts @ np.log(own.clip(min=1e-15)))
        mean = family.inside(mean, 1e-15 if family.is_binomial else 1e-100).clip(max=1e100)
        each = family.deviance(response.y, mean, family.neutral)
        return float((self.held_out.frequencies * response.trials) @ each)

    def ranking_deviance(self, point: PathPoint) -> float:
        """Of a Cox model's fixed effects alone, within each held-out group."""
        own, rows = self.held_out, self._screened_rows
        if not own.frequencies @ own.response.y:
            return 0.0
        times = own.risk_sets.times
        cells = np.unique(own.groups * len(self.held) + times.stratum, return_inverse=True)[1]
        risk_sets = RiskSets(times._replace(stratum=cells), own.response.y, own.frequencies)
        linear = rows.offset + rows.X @ point.beta
        return -2.0 * partial_loglik(risk_sets, linear, linear)

    def _partial_loglik(self, point: PathPoint) -> float:
        """Among the held-out rows alone, so that it needs no baseline from the others."""
        own, rows = self.held_out, self._screened_rows
        if not own.frequencies @ own.response.y:
            return 0.0
        loaded = rows.Z @ point.loadings
        data = group_rows(
            own.response.y,
            rows.X[:, :0],
            loaded,
            own.groups,
            own.response.family,
            frequencies=own.frequencies,
            offset=rows.offset + rows.X @ point.beta,
        )
        layout = block_layout(0, [1] * loaded.shape[1])
        return evaluate_rows(data, grouped_times(own), layout, np.ones(layout.rank))[0]


def grouped_times(matrices: Matrices) -> Times | None:
    """Those of a Cox model, in the order of `matrices.grouped()`."""
    times = matrices.response.times
    return times and times.take(row_order(matrices.groups[None], matrices.frequencies))


def renumbered(matrices: Matrices, kept: Bools) -> Matrices:
    """The rows `kept`, with their groups and any ordinal levels numbered from 0."""
    rows = matrices.take(np.flatnonzero(kept))
    groups = np.unique(rows.groups, return_inverse=True)[1]
    return dataclasses.replace(rows, response=rows.response.with_seen_levels(), groups=groups)


def cross_validated(
    path: SelectionPath, matrices: Matrices, tune: Callable[[Matrices], SelectionPath]
) -> SelectionPath:
    """`path` with the criterion "cv": the deviance of groups that were left out.

    `matrices` are unscreened. Each fold screens and traces a path of its own, and a point is
    judged by its counterpart there.
    """
    if np.unique(matrices.groups).size < 3:
        raise ValueError(
            "criterion='cv' leaves out whole groups, so it needs a grouping factor with at least "
            "three levels. Use criterion='ebic'."
        )
    folds, deviances = deal(matrices), np.zeros(len(path.points))
    for number in np.unique(folds):
        fold = Fold(matrices, folds == number)
        own = tune(fold.screened)
        deviances += [fold.deviance(_counterpart(point, own)) for point in path.points]
    return dataclasses.replace(path, scores={**path.scores, "cv": deviances})


def deal(matrices: Matrices) -> Ints:
    """Each row's fold. Folds take whole groups if there are three or more, and otherwise rows.

    They are dealt in an order that the values set, so labels and the order of the rows do not
    matter, and copies of one group's samples stay together.
    """
    units = matrices.groups if np.unique(matrices.groups).size >= 3 else None
    keys = [np.ones(len(matrices.groups)), matrices.response.y, matrices.fixed.values.sum(axis=1)]
    if term := matrices.pair_term:
        # A hash of each sample in whole numbers, which no order of the genes changes.
        totals = np.einsum("i,ij", ints(matrices.frequencies), term.ranks, dtype=np.int64)
        keys.insert(2, np.einsum("ij,j", term.ranks, totals, dtype=np.int64) % _PRIME)
    if units is not None:
        keys = [np.bincount(units, matrices.frequencies * key) for key in keys]
        # Without genes to tell them by, groups of a balanced design would pass for copies.
        keys += [np.arange(len(keys[0]))] * (term is None)
    folds = by_value(np.transpose(keys), _MOST_FOLDS)
    return folds if units is None else folds[units]


def held_out_lambda(unscreened: Matrices, fit: Callable[[Matrices, float], PathPoint]) -> float:
    """The ridge that best predicts rows which neither the fit nor any screening saw.

    Screened pairs' own rows would ask for less, since screening keeps those that were lucky there.
    """
    ladder = _FLATTEST / 3.0 ** np.arange(_RUNGS)
    return _first_minimum(_folds(unscreened), ladder, fit, Fold.deviance)


def firmer_lambda(
    matrices: Matrices, lam: float, fit: Callable[[Matrices, float], PathPoint]
) -> float:
    """`lam` times the power of 3 at which a Cox model best predicts held-out rows."""
    ladder = lam * 3.0 ** np.arange(_FIRMER_RUNGS)
    return _first_minimum(_folds(matrices), ladder, fit, Fold.ranking_deviance)


def _folds(unscreened: Matrices) -> list[Fold]:
    dealt = deal(unscreened)
    held = [dealt == k for k in np.unique(dealt) if dealt.any()]
    return [Fold(unscreened, rows) for rows in held if unscreened.response.take(~rows).varies]


def _first_minimum(
    folds: list[Fold],
    ladder: Floats,
    fit: Callable[[Matrices, float], PathPoint],
    deviance: Callable[[Fold, PathPoint], float],
) -> float:
    best, lowest = ladder[0], np.inf
    for value in ladder:
        total = sum(deviance(fold, fit(fold.screened, value)) for fold in folds)
        if total >= lowest:
            break
        best, lowest = value, total
    return float(best)


def _counterpart(point: PathPoint, path: SelectionPath) -> PathPoint:
    """The point of `path` nearest in λ, among those with as many factors."""
    alike = [p for p in path.points if p.factors == point.factors]
    if not alike:
        return path.best("ebic")
    alike = [p for p in alike if p.converged] or alike
    logs = np.log(np.maximum([p.lam for p in (point, *alike)], 1e-300))
    # The two λ move in separate ladders, so the row is found first.
    return alike[np.lexsort(np.abs(logs[1:] - logs[0]).T)[0]]
