"""Kenward and Roger's (1997) covariance of the fixed effects, and their scaled F test.

This is the form without second derivatives of the responses' covariance. It is the whole of it for
variances and covariances, and does not depend on how they are parametrized.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from _modelkit.mixed.conditioning import condition
from _modelkit.mixed.estimate import invert_information
from _modelkit.mixed.linear.projection import (
    Batch,
    Forms,
    Projection,
    batches_of,
    check_size,
    outer_columns,
)
from _modelkit.mixed.satterthwaite import Satterthwaite
from _modelkit.mixed.sparse.data import MixedData
from _modelkit.numerics.compiled import Floats, floats

MAX_OUTER_EFFECTS = 4_000


class KenwardRoger(NamedTuple):
    """All that the tests need, on the axes of `plain`."""

    plain: Satterthwaite  # the unadjusted covariance, and how well it is known
    spread: Floats  # what the errors of the variances add to it, and also its bias

    @property
    def covariance(self) -> Floats:
        basis = self.plain.basis
        return basis @ (self.plain.cov_fixed + 2.0 * self.spread) @ basis.T

    def each_df(self, contrasts: Floats) -> Floats:
        """For one contrast the rule is Satterthwaite's."""
        return self.plain.each_df(contrasts)

    def df(self, contrast: ArrayLike) -> float:
        return self.f_law(contrast)[0]

    def f_law(self, contrast: ArrayLike) -> tuple[float, float]:
        """The denominator's degrees of freedom, and what F is multiplied by.

        Both are NaN where the variances are so poorly known that no F has the moments asked for.
        """
        basis, fixed, W, slopes = self.plain
        rows = np.atleast_2d(np.asarray(contrast, dtype=float)) @ basis
        rows = rows[rows.any(axis=1)]
        if not len(rows):
            return np.nan, 1.0
        rows = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        q, root = int(np.linalg.matrix_rank(rows)), np.linalg.cholesky(fixed)
        white = np.linalg.solve(root.T, np.linalg.svd(rows @ root, full_matrices=False)[2][:q].T)
        changes = white.T @ slopes @ white
        traces, flat = changes.trace(axis1=1, axis2=2), changes.reshape(len(changes), -1)
        a1, a2 = float(traces @ W @ traces), float(np.vdot(W @ flat, flat))
        if a1 >= (1.0 - 1e-9) * q * a2:  # One variance scales them all, and the F law is exact.
            return 2.0 * q / a2, 1.0
        b, g = (a1 + 6.0 * a2) / (2.0 * q), ((q + 1) * a1 - (q + 4) * a2) / ((q + 2) * a2)
        c1, c2, c3 = b * np.array([g, q - g, q + 2 - g]) / (3 * q + 2 - 2 * g)
        with np.errstate(divide="ignore", invalid="ignore"):
            ratio = ((1.0 - a2 / q) / (1.0 - c2)) ** 2 * (1.0 + c1) / (1.0 - c3)
            df = 4.0 + (q + 2) / (ratio - 1.0)
            scale = (1.0 - a2 / q) * df / (df - 2.0)
        return (float(df), float(scale)) if df > 0.0 and scale > 0.0 else (np.nan, np.nan)


def of_random_effects(data: MixedData, gamma: Floats, sigma: float) -> KenwardRoger:
    """With independent residuals, by the expected information of every variance, as pbkrtest."""
    frame, levels = condition(data.rows, data.blocks), data.levels
    rows, layout, p = frame.data, frame.layout, len(data.rows.Xt)
    weights, q = (
        rows.weights * (frame.extra_map[-1, -1] / sigma) ** 2,
        int((levels.owners == 0).sum()),
    )
    X, Z, k = rows.Xt.T, rows.Zt.T, len(layout.rows)
    scale = np.array([[0.5 * (rows.nobs - p)]])
    if not q:
        fixed = floats(np.linalg.inv(X.T @ (weights[:, None] * X)))
        plain = Satterthwaite(frame.fixed_map, fixed, 1.0 / scale, fixed[None])
        return KenwardRoger(plain, np.zeros((p, p)))
    root = floats(np.linalg.solve(frame.random_map, gamma))
    outer, shared = outer_columns(levels.codes, levels.owners[q:], Z[:, q:], q, p)
    check_size(p, shared.shape[1], MAX_OUTER_EFFECTS, k, "Use the default df='satterthwaite'.")
    own = outer_columns(levels.codes, levels.owners[:q], Z[:, :q], 0, 0)[1]
    N, batches = _without_largest(own, Z[:, :q], X, shared, weights, root[:q, :q] @ root[:q, :q].T)
    directions = np.zeros((k, layout.rank, layout.rank))
    directions[np.arange(k), layout.rows, layout.cols] = 1.0
    directions[np.arange(k), layout.cols, layout.rows] = 1.0
    forms = Forms(Projection(N, p, outer, root), batches, directions, reml=True)
    (first, second), (fixed, slopes) = forms.traces(), forms.fixed_covariance()
    # In place of the residual variance stands a factor on the whole of V, whose terms are known.
    beside = 0.5 * np.tensordot(directions, first, 2)[:, None]
    information = np.block([[0.5 * second, beside], [beside.T, scale]])
    W = invert_information(information, np.ones(k + 1, dtype=bool))
    plain = Satterthwaite(frame.fixed_map, fixed, W, np.concatenate([slopes, fixed[None]]))
    return KenwardRoger(plain, forms.fixed_spread(W[:k, :k]))


def _without_largest(
    own: sparse.csr_array,
    Z: Floats,
    X: Floats,
    shared: sparse.csr_array,
    weights: Floats,
    G: Floats,
) -> tuple[Floats, list[Batch]]:
    """CᵀKC, and the levels of the factor of covariance G. `own` has its Z level by level."""
    q, p, weighted = len(G), X.shape[1], sparse.csr_array(own.T * weights)
    squares = (weighted @ Z).reshape(-1, q, q)
    fixed, crossed = (weighted @ X).reshape(len(squares), q, p), weighted @ shared
    side, mixed = shared.T * weights, X.T * weights
    N = np.block([[mixed @ X, (side @ X).T], [side @ X, (side @ shared).toarray()]])
    touched = sparse.csr_array(sum(abs(crossed[j::q]) for j in range(q)))
    touched.sort_indices()
    order = np.argsort(np.append(touched.indices, 0)[touched.indptr[:-1]], kind="stable")
    batches = []
    for units, columns in batches_of(order, touched, p + q, q):
        part = crossed[(q * units[:, None] + np.arange(q)).ravel()][:, columns].toarray()
        right = np.concatenate([fixed[units], part.reshape(len(units), q, len(columns))], axis=2)
        shrinking = np.linalg.inv(np.eye(q) + squares[units] @ G)
        F, columns = shrinking @ right, np.append(np.arange(p), p + columns)
        N[np.ix_(columns, columns)] -= np.tensordot(right, G @ F, ([0, 1], [0, 1]))
        each = np.arange(len(units))
        batches.append(Batch(columns, each, np.ones(len(units)), shrinking @ squares[units], F))
    return N, batches
