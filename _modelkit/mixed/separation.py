"""Which fixed columns predict some responses perfectly, so that their estimates are infinite."""

import numpy as np
from scipy import linalg, optimize, sparse

from _modelkit.families import Binomial
from _modelkit.families.family import EXTREME
from _modelkit.mixed.data import GroupedData
from _modelkit.numerics.compiled import Bools, Floats

# The rows nearest the dividing plane decide whether it exists.
_MOST_ROWS = 1000


def separating_columns(data: GroupedData, beta: Floats, eta: Floats) -> tuple[int, ...]:
    """A smallest set of columns that separates all that can be, given a maximised fit.

    The intercept is named only if it does so alone.
    """
    if (runaway := data.family.runaway(data.y, data.weights, eta)) is None:
        return ()
    return _separating(data.Xt, beta, *runaway)


def ordering_columns(
    data: GroupedData, beta: Floats, eta: Floats, thresholds: Floats
) -> tuple[int, ...]:
    """Likewise for ordered levels, where a row is a binary outcome at each of its thresholds."""
    level = data.y.astype(np.int64)
    above, below = np.flatnonzero(level > 0), np.flatnonzero(level < len(thresholds))
    rows, edges = np.append(above, below), np.append(level[above] - 1, level[below])
    passed = np.repeat([1.0, 0.0], [len(above), len(below)])
    side, margins = Binomial(data.family.link).runaway(
        passed, passed, eta[rows] - thresholds[edges]
    )
    if not (side * margins > EXTREME).any():
        return ()
    # The first threshold is an intercept, and the others are measured from it.
    steps = np.vstack([np.ones(len(rows)), edges == np.c_[1 : len(thresholds)]])
    sizes = np.append(beta, np.full(len(thresholds), np.inf))
    found = _separating(np.vstack([data.Xt[:, rows], steps]), sizes, side, margins)
    return tuple(column for column in found if column < len(beta))


def _separating(Xt: Floats, beta: Floats, side: Floats, eta: Floats) -> tuple[int, ...]:
    extreme = side * eta > EXTREME
    if not extreme.any() or not len(beta):
        return ()
    if extreme.mean() > 0.9:
        # Across a narrow gap, the fit stops before the nearest rows have become extreme.
        extreme = side * eta > 0.0
    X = Xt.T / np.abs(Xt).max(axis=1)
    varies = np.ptp(X, axis=0) > 0.0
    if not varies.all():
        X[:, varies] -= X[:, varies].mean(axis=0)
        X /= np.abs(X).max(axis=0)
    ordinary = np.asarray(np.linalg.qr(X[~extreme], mode="r"))
    nearest = np.argsort((side * eta)[extreme], kind="stable")
    signed = (side[:, None] * X)[extreme][nearest]

    used = np.ones(len(beta), dtype=bool)
    separated = _count_separable(ordinary, signed, used)
    if separated == 0:
        return ()
    for column in np.argsort(np.abs(beta) * Xt.std(axis=1).clip(min=1e-300)):
        if varies[column]:
            used[column] = False
            used[column] = _count_separable(ordinary, signed, used) < separated
    return tuple(np.flatnonzero(used & varies if (used & varies).any() else used).tolist())


def _count_separable(ordinary: Floats, signed: Floats, used: Bools) -> int:
    """How many signed rows one direction can raise, lowering none and moving no ordinary row."""
    if not used.any():
        return 0
    free = linalg.null_space(ordinary[:, used], rcond=1e-9) if len(ordinary) else np.eye(used.sum())
    if free.shape[1] == 0:
        return 0
    spread = max(1, len(signed) // _MOST_ROWS)
    rows = np.vstack([signed[:_MOST_ROWS], signed[_MOST_ROWS::spread]])
    margins = rows[:, used] @ free
    margins[np.abs(margins) < 1e-9] = 0.0
    n, size = margins.shape
    solution = optimize.linprog(
        np.r_[np.zeros(size), -np.ones(n)],
        A_ub=sparse.hstack([sparse.csr_array(-margins), sparse.identity(n)]),
        b_ub=np.zeros(n),
        bounds=[(None, None)] * size + [(0.0, 1.0)] * n,
    )
    return round(-solution.fun) if solution.success else 0
