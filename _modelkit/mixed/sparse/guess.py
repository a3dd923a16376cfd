"""A cheap stand-in for the Hessian of the sparse likelihood, to climb by."""

import math
from typing import NamedTuple

import numpy as np

from _modelkit.mixed.data import GroupedData, Layout
from _modelkit.mixed.sparse.elimination import Precision, scatter, solve
from _modelkit.mixed.sparse.laplace import State, regress
from _modelkit.mixed.sparse.point import SparseLaplace
from _modelkit.mixed.terms import add_normalizer
from _modelkit.numerics.compiled import Floats, lean_kernel
from _modelkit.numerics.lapack import Sizes, eigenvectors, row_products
from _modelkit.numerics.linalg import cholesky
from _modelkit.numerics.vectors import clear, dot, set_scaled

# Only steps shorter than this say something about the curvature at their end.
_LOCAL = 0.3


class Guess(NamedTuple):
    """What the steps so far have taught, and buffers."""

    params: Floats  # the last point, with its gradient and information
    gradient: Floats
    previous: Floats
    correction: Floats
    information: Floats
    gamma: Floats
    pull: Floats
    spare: Floats


def first_guess(size: int, rank: int) -> Guess:
    """Allocate, as if the last point were far away."""
    far, squares = np.full(size, np.inf), [*np.zeros((3, size, size)), *np.zeros((2, rank, rank))]
    return Guess._make([far, np.zeros(size), *squares, np.zeros(4 * rank)])


@lean_kernel
def average_information(
    data: GroupedData, layout: Layout, H: Precision, b: State, params: Floats, guess: Guess
) -> None:
    """Gilmour, Thompson and Cullis's stand-in for minus the Hessian, on the working model.

    It needs solves with H, but no entry of its inverse. The side extras are left at zero.
    """
    (n, q), p, index = b.U.shape, len(data.Xt), H.pattern.unknowns
    modes, scores, w, information = b.effects[0], b.effects[2], b.fixed, guess.information
    for i in range(n):
        w[i] = abs(b.w[i])
        for c in range(q):
            b.V[i, c] = data.Zt[c, i]
    scatter(b.V, index, b.s, scores)
    known, end = len(b.fixed_information), p + len(layout.rows)
    count = end + data.density.is_linear
    for j in range(known, count):
        row = b.stack[j - known]
        if j < p:
            set_scaled(row, 1.0, data.Xt[j], n)
        elif j < end:
            r, c = layout.rows[j - p], layout.cols[j - p]
            for i in range(n):
                row[i] = data.Zt[r, i] * modes[index[i, c]] + b.U[i, c] * scores[index[i, r]]
        else:
            for i in range(n):
                row[i] = 2.0 * b.s[i] / w[i]
        regress(H, b.U, w, row, b.move, b.effects[1])
    row_products(b.stack, count - known, b.products, H.sizes)
    for j in range(len(information)):
        for k in range(j + 1):
            entry = 0.0
            if j < p:
                entry = b.fixed_information[j, k] if known else b.products[j, k]
            elif k >= p and j < count:
                entry = 0.5 * b.products[j - known, k - known]
            information[j, k] = information[k, j] = entry
    if q:
        _pull_to_boundary(layout, b.slopes, params, guess, H.sizes)
    if data.density.is_scaled and not data.density.is_linear:
        information[-1, -1] = 2.0 * (data.nobs - dot(w, b.h, n))


def add_side_information(point: SparseLaplace, params: Floats, information: Floats) -> None:
    """Fill in the rows of the side extras, on the scale of the search, after the others."""
    data, b, H = point.data, point.state, point.H
    (p, n), family, first = data.Xt.shape, data.family, len(params) - len(data.family.extras)
    own = slice(first, first + len(data.Wt))
    if expected := family.side_information(np.abs(b.w), b.h, data.weights):
        block = np.diag(expected)
    else:
        # The modes follow each extra, and so take over part of what the rows say of it.
        scores, hessian = point.side_slopes()
        pulls = np.zeros((2, len(scores), b.effects.shape[1]))
        for score, pull, moved in zip(scores, *pulls, strict=True):
            scatter(b.U, H.pattern.unknowns, score, pull)
            moved[:] = pull
            solve(H, moved)
        add_normalizer(data, family.from_searched(params).params, np.zeros(1), hessian)
        values, vectors = np.linalg.eigh(np.nan_to_num(-hessian - pulls[0] @ pulls[1].T))
        block = (vectors * np.abs(values)) @ vectors.T
        information[own, :p] = pulls[0] @ b.stack[:p, n:].T - scores @ data.Xt.T
    information[own, own] = block
    for place, extra in enumerate(family.side_extras, first):
        _, slope, bend = extra.searched.forward(params[place])
        information[place] *= slope
        information[:, place] *= slope
        information[place, place] += max(-bend * b.gradient[place], 0.0)
    information[:p, own] = information[own, :p].T


@lean_kernel
def _pull_to_boundary(
    layout: Layout, slopes: Floats, params: Floats, guess: Guess, sizes: Sizes
) -> None:
    """Add the curvature that Σ = ΓΓᵀ gives where the likelihood falls with Σ. At zero it is all."""
    p, q, gamma, pull = len(layout.fixed), layout.rank, guess.gamma, guess.pull
    rows, cols, values = layout.rows, layout.cols, guess.spare
    for j in range(len(rows)):
        gamma[rows[j], cols[j]] = params[p + j]
    for r in range(q):  # Twice the slope in Σ is slopes Γ⁻¹.
        for c in range(q - 1, -1, -1):
            rest = slopes[r, c]
            for d in range(c + 1, q):
                rest -= pull[r, d] * gamma[d, c]
            pull[r, c] = rest / gamma[c, c] if abs(gamma[c, c]) > 1e-14 else 0.0
    for r in range(q):
        for c in range(r + 1):
            pull[r, c] = pull[c, r] = -0.5 * (pull[r, c] + pull[c, r])
    eigenvectors(pull, values, guess.spare[q:], sizes)
    for j in range(len(rows)):
        for k in range(len(rows)):
            for axis in range(q if cols[j] == cols[k] else 0):
                falling = max(values[axis], 0.0) * pull[axis, rows[j]] * pull[axis, rows[k]]
                guess.information[p + j, p + k] += falling


@lean_kernel
def corrected_hessian(guess: Guess, params: Floats, gradient: Floats, hessian: Floats) -> None:
    """Minus `guess.information`, improved by symmetric rank-one updates from the steps so far."""
    size, information, correction = len(params), guess.information, guess.correction
    step, miss = guess.params, guess.gradient
    for j in range(size):
        step[j] = params[j] - step[j]
    length = math.sqrt(dot(step, step, size))
    if length < _LOCAL:
        for j in range(size):
            # The change in the gradient reflects the information halfway along the step.
            halfway = dot(information[j], step, size) + dot(guess.previous[j], step, size)
            miss[j] -= gradient[j] + 0.5 * halfway + dot(correction[j], step, size)
        along = dot(miss, step, size)
        if abs(along) > 0.02 * math.sqrt(dot(miss, miss, size)) * length:
            for j in range(size):
                for k in range(size):
                    correction[j, k] += miss[j] * miss[k] / along
    for j in range(size):
        for k in range(j + 1):
            hessian[j, k] = 0.8 * information[j, k] + correction[j, k]
    is_sound = length < _LOCAL and cholesky(hessian, size)
    for j in range(size):
        clear(correction[j], 0 if is_sound else size)
        guess.params[j], guess.gradient[j] = params[j], gradient[j]
        for k in range(size):
            hessian[j, k] = -information[j, k] - correction[j, k]
            guess.previous[j, k] = information[j, k]
