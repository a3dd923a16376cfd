"""The Hessian of a linear model in closed form, for many parameters and few crossed levels.

The factor with most levels is integrated out level by level, and all the rest is held dense.
docs/glmm-method.md gives the formulas, in the symbols used here.
"""

import itertools

import numpy as np
from scipy import linalg

from _modelkit.mixed.sparse.elimination import as_matrix
from _modelkit.mixed.sparse.pattern import Numbering
from _modelkit.mixed.sparse.point import SparseLaplace
from _modelkit.numerics.compiled import Floats

# The fixed cost of the calls here, and that of a kernel's multiplication, in those of BLAS.
_OVERHEAD, _SCALAR = 3e7, 10


def is_quicker(point: SparseLaplace, numbering: Numbering) -> bool:
    """Than differences of the gradient, and in no more than a few times their memory."""
    (starts, _, n_sparse, _, slots), q = point.H.pattern, point.layout.rank
    if not point.state.profile or len(point.layout.rows) <= 3:
        return False
    p, m, counts = len(point.data.Xt), numbering.size, np.diff(starts[: n_sparse + 1]) * 1.0
    rest, own = m - numbering.leading + p, len(numbering.tables()[0][0])
    passes = 3 * slots.size + (p + 1) * (4 * point.state.U.size + len(point.H.factor))
    sparse = 2 * min(_SCALAR * float(counts @ counts), n_sparse * (m - n_sparse) ** 2)
    evaluation = _SCALAR * passes + sparse + (m - n_sparse) ** 3 / 2
    closed = _OVERHEAD + rest**2 * (m * (own + 4) + own**4)
    is_small = m * rest + q**4 < 4 * (len(point.H.factor) + slots.size) + 2**20
    return is_small and closed < len(point.layout.rows) * evaluation


def linear_hessian(point: SparseLaplace, numbering: Numbering, gamma: Floats) -> Floats:
    """In the entries of Γ and in log σ, with β profiled out, at the point last evaluated.

    The curvature in log σ alone is left at zero.
    """
    (_, rows, cols, q), b, tables = point.layout, point.state, numbering.tables()
    Z = as_matrix(point.data.Zt.T, point.H.pattern.unknowns, numbering.size)
    first, (own, lead) = numbering.leading, tables[0]
    weighted, others = Z.T * b.w, numbering.size - first

    # N = [Z X]ᵀV⁻¹[Z X] if the first factor alone varied: its diagonal blocks, and other columns.
    shape, sigma = (*lead.shape, -1), gamma[own] @ gamma[own].T
    G = (weighted @ point.data.Zt[own].T)[:first].reshape(shape)
    by_X = weighted @ point.data.Xt.T
    N = np.block([
        [(weighted @ Z[:, first:]).toarray(), by_X],
        [by_X[first:].T, (point.data.Xt * b.w) @ point.data.Xt.T],
    ])  # fmt: skip
    shrink, K = np.linalg.inv(np.eye(len(own)) + G @ sigma), N[:first].reshape(shape)
    G, shrunk = shrink @ G, shrink @ K
    N[first:] -= N[:first].T @ (sigma @ shrunk).reshape(first, -1)
    K[:] = shrunk

    # With the other factors and X, ZᵀPZ = N − FFᵀ. The leading columns of F give ZᵀV⁻¹Z.
    scaling = [np.kron(np.eye(len(at)), gamma[np.ix_(c, c)]) for c, at in tables[1:]]
    scaling = linalg.block_diag(*scaling, np.eye(by_X.shape[1]))
    F = N @ scaling
    S = scaling.T @ F[first:] + np.diag(np.arange(len(scaling)) < others)
    F = linalg.solve_triangular(np.linalg.cholesky(S), F[: numbering.size].T, lower=True).T
    N, traced = N[: numbering.size, :others], F if b.reml else F[:, :others]

    D = np.zeros((len(rows), q, q))  # the slope of Σ in each entry
    D[np.arange(len(rows)), rows] = gamma.T[cols]
    D = D + D.transpose(0, 2, 1)
    f, v, twice_slope = Z.T @ b.s, np.zeros((numbering.size, len(rows))), np.zeros((q, q))
    traces, M = np.zeros((q,) * 4), N - traced @ traced[first:].T
    for (c, at), (d, to) in itertools.product(tables, tables[1:]):
        block = M[at[:, :, None, None], to - first]
        traces[np.ix_(c, c, d, d)] = _paired(block)
        traces[np.ix_(d, d, c, c)] = traces[np.ix_(c, c, d, d)].transpose(2, 3, 0, 1)
        if c is d:
            twice_slope[np.ix_(c, c)] -= np.einsum("uaub->ab", block)
    # The first factor's own block can be vast, but is of low rank beside its diagonal.
    low = np.ascontiguousarray(traced[:first]).reshape(shape)
    diagonal, flat = low @ low.transpose(0, 2, 1), low.reshape(len(low), -1)
    squares = np.zeros((len(own) ** 2,) * 2)
    for i in range(low.shape[2]):
        part = (low[:, :, i].T @ flat).reshape(len(squares), -1)
        squares += part @ part.T
    on_diagonal = _paired((G - diagonal)[:, :, None]) - _paired(diagonal[:, :, None])
    traces[np.ix_(own, own, own, own)] = squares.reshape(on_diagonal.shape) + on_diagonal
    twice_slope[np.ix_(own, own)] -= (G - diagonal).sum(axis=0)
    for c, at in tables:
        v[at] = np.einsum("jab,ub->uaj", D[:, c[:, None], c], f[at])
        twice_slope[np.ix_(c, c)] += f[at].T @ f[at]

    Nv, Fv, slopes = N @ v[first:], F.T @ v, D.reshape(len(rows), -1)
    Nv[:first] += (G @ v[lead]).reshape(first, -1)
    Nv[first:] += N[:first].T @ v[:first]
    hessian = np.zeros((len(rows) + 1,) * 2)
    inner = 0.5 * slopes @ traces.reshape(q * q, -1) @ slopes.T - v.T @ Nv + Fv.T @ Fv
    hessian[:-1, :-1] = inner = inner + twice_slope[np.ix_(rows, rows)] * (cols[:, None] == cols)
    # Scaling σ and Γ together changes only the sum of squares.
    with_sd = -(f @ v) - b.gradient[len(b.beta) : -1] - inner @ gamma[rows, cols]
    hessian[-1, :-1] = hessian[:-1, -1] = with_sd
    return 0.5 * (hessian + hessian.T)


def _paired(block: Floats) -> Floats:
    """At a, b, c, d: the sum of block[u, a, v, c] block[u, b, v, d] over the levels u and v."""
    _, high, _, wide = block.shape
    flat = block.transpose(0, 2, 1, 3).reshape(-1, high * wide)
    return (flat.T @ flat).reshape(high, wide, high, wide).transpose(0, 2, 1, 3)
