"""Small simulated mixed models for the tests of the likelihood engine."""

import numpy as np

from _modelkit.families.densities import BINOMIAL, GAUSSIAN, POISSON
from _modelkit.families.responses import draw_responses

FAMILIES = [BINOMIAL, POISSON, GAUSSIAN]


def simulated(family, sds, n_groups=30, size=12, seed=0, intercept=0.3):
    """Arguments of `group_rows`: four fixed columns, the first of them random, rows unsorted."""
    rng = np.random.default_rng(seed)
    n, q = n_groups * size, len(sds)
    groups = rng.permutation(np.arange(n) % n_groups)
    X = np.column_stack([np.ones(n), rng.normal(size=(n, 3))])
    effects = rng.normal(size=(n_groups, q)) * sds
    eta = X @ [intercept, 0.5, -0.4, 0.0] + np.sum(X[:, :q] * effects[groups], axis=1)
    y = draw_responses(family, eta, np.ones(n), 1.0, rng)
    return {"y": y, "X": X, "Z": X[:, :q], "groups": groups, "family": family}


def central_differences(function, point, step=1e-4):
    """The derivatives of `function`, with one row for each entry of `point`."""
    moves = step * np.eye(len(point))
    return np.array([(function(point + h) - function(point - h)) / (2 * step) for h in moves])
