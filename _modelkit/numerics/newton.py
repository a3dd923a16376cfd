"""The two halves of a damped Newton step: a direction that leads uphill, and how far to go."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np
from scipy.linalg.lapack import dposv

from _modelkit.numerics.compiled import Floats

Trial = TypeVar("Trial")

HALVINGS = tuple(0.5**k for k in range(20))


def backtrack(
    move: Callable[[float], Trial | None],
    objective: Callable[[Trial], float],
    floor: float,
    fractions: Iterable[float] = HALVINGS,
) -> Trial | None:
    """The first move, by `fractions` of a step, whose objective is finite and reaches `floor`.

    `move` may refuse a fraction by returning None. A wild step may overflow, and is rejected.
    """
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        for fraction in fractions:
            trial = move(fraction)
            if trial is not None and floor <= objective(trial) < np.inf:
                return trial
    return None


def less_rounding(objective: float) -> float:
    """A floor that allows for the rounding in a long sum."""
    return objective - 1e-13 * abs(objective)


def ascent_direction(
    information: Floats, score: Floats, root: Floats | None = None
) -> tuple[Floats, bool]:
    """Newton's step, and whether the information is positive definite.

    If it is not, its eigenvalues count by their size, so that the step still leads uphill. They
    are taken on the scale of `root`, the root of a covariance, which makes the step the same under
    any coding of the covariates; by default, on that of the diagonal.
    """
    if not len(score):
        return score, True
    _, step, failed = dposv(information, score)
    if not failed:
        return step, True
    if root is None:
        root = np.diag(1 / np.sqrt(np.maximum(np.abs(information.diagonal()), 1e-100)))
    values, vectors = np.linalg.eigh(root.T @ information @ root)
    return root @ (vectors @ (score @ root @ vectors / np.maximum(np.abs(values), 1e-8))), False
