"""Leaving whole groups out, and the criterion that tunes a path by doing so."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import xlog1py, xlogy

from _modelkit.numerics.compiled import Bools, Floats, Ints, ints
from _modelkit.numerics.folds import by_value
from hetglmm.design.matrices import Matrices
from hetglmm.design.response import BINOMIAL
from hetglmm.inference.prediction import Effects, Rows, predict_rows
from hetglmm.selection.points import PathPoint, SelectionPath

_MOST_FOLDS = 10
_PRIME = 2**31 - 1
# A ridge under which a hundred standardised columns together hardly move a prediction.
_FLATTEST, _RUNGS = 81.0, 11


class Fold(NamedTuple):
    """Training and held-out rows, both with the pairs that the training rows chose."""

    training: Matrices
    held_out: Matrices

    def predict(self, point: PathPoint) -> Floats:
        """The mean of each held-out row, averaged over the effects of its unseen group."""
        rows, loadings = self.held_out, point.loadings
        effects = Effects(
            point.beta, loadings, np.empty((0, len(loadings))), point.extras(rows.response.family)
        )
        unseen = np.full((min(len(loadings), 1), len(rows.groups)), -1)
        new = Rows(rows.fixed.values, rows.random.values, unseen, rows.offset)
        return predict_rows(rows.response.family, effects, new, "marginal")


def split(matrices: Matrices, held: Bools) -> Fold:
    """Screen without the rows `held`."""
    unscreened, held_out = renumbered(matrices, ~held), matrices.take(np.flatnonzero(held))
    if not unscreened.response.varies:
        raise ValueError(
            f"{matrices.response.name!r} varies only within one group, so nothing can be learnt "
            "when that group is left out."
        )
    training, table = unscreened.screened(1)
    if table is not None and (term := held_out.pair_term):
        pairs = list(zip(table["first"], table["second"], strict=True))
        fixed, random = (part.with_pairs(term, pairs) for part in (held_out.fixed, held_out.random))
        held_out = dataclasses.replace(held_out, fixed=fixed, random=random, pair_term=None)
    return Fold(training, held_out)


def renumbered(matrices: Matrices, kept: Bools) -> Matrices:
    """The rows `kept`, with their groups numbered from 0."""
    rows = matrices.take(np.flatnonzero(kept))
    return dataclasses.replace(rows, groups=np.unique(rows.groups, return_inverse=True)[1])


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
        fold = split(matrices, folds == number)
        own = tune(fold.training)
        for i, point in enumerate(path.points):
            deviances[i] += _deviance(fold.held_out, fold.predict(_counterpart(point, own)))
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
    """The ridge under which screened pairs best predict rows they never saw.

    Their own rows would ask for less, since screening keeps the pairs that were lucky there.
    """
    dealt = deal(unscreened)
    held = [dealt == k for k in np.unique(dealt) if dealt.any()]
    folds = [split(unscreened, rows) for rows in held if unscreened.response.take(~rows).varies]
    best, lowest = _FLATTEST, np.inf
    for value in _FLATTEST / 3.0 ** np.arange(_RUNGS):
        total = sum(_deviance(f.held_out, f.predict(fit(f.training, value))) for f in folds)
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


def _deviance(rows: Matrices, mean: Floats) -> float:
    y, family = rows.response.y, rows.response.family
    if family.is_linear:
        each = (y - mean) ** 2
    elif family == BINOMIAL:
        mean = np.clip(mean, 1e-15, 1.0 - 1e-15)
        each = 2.0 * (xlogy(y, y / mean) + xlogy(1.0 - y, 1.0 - y) - xlog1py(1.0 - y, -mean))
    else:
        mean = np.clip(mean, 1e-100, 1e100)
        each = 2.0 * (xlogy(y, y / mean) - y + mean)
    return float((rows.frequencies * rows.response.trials) @ each)
