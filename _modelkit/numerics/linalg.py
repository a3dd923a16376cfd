"""Factors of small matrices, mostly for kernels, where `np.linalg` takes seconds to compile.

Each kernel works in place on the leading `size` rows and columns: one buffer serves every size.
"""

import math

import numpy as np
from scipy.linalg import lapack

from _modelkit.numerics.compiled import Floats, inlined, lean_kernel


def triangle(matrix: Floats) -> Floats:
    """The R of a QR decomposition, without the overhead of `np.linalg`. Overwrites `matrix`."""
    if not matrix.size:
        return np.zeros((0, matrix.shape[1]))
    size = matrix.shape[1]
    upper = lapack.dgeqrf(matrix, lwork=64 * size, overwrite_a=True)[0][:size].copy()
    for row in range(1, len(upper)):
        upper[row, :row] = 0.0
    return upper


def orthonormal(matrix: Floats) -> tuple[Floats, Floats]:
    """Likewise the Q, with the diagonal of R."""
    size = min(matrix.shape)
    packed, turns, *_ = lapack.dgeqrf(matrix, lwork=64 * matrix.shape[1], overwrite_a=True)
    diagonal = packed.diagonal().copy()
    return lapack.dorgqr(packed[:, :size], turns, lwork=64 * size, overwrite_a=True)[0], diagonal


@inlined
@lean_kernel
def cholesky(matrix: Floats, size: int) -> bool:
    """Overwrite the lower triangle with L, where matrix = L Lᵀ. False if not positive definite."""
    for i in range(size):
        for j in range(i + 1):
            rest = matrix[i, j]
            for k in range(j):
                rest -= matrix[i, k] * matrix[j, k]
            if j < i:
                matrix[i, j] = rest / matrix[j, j]
            elif rest > 0.0:
                matrix[i, i] = math.sqrt(rest)
            else:
                return False
    return True


@inlined
@lean_kernel
def cholesky_solve(factor: Floats, vector: Floats, size: int) -> None:
    """Overwrite `vector` with (L Lᵀ)⁻¹ vector."""
    for i in range(size):
        rest = vector[i]
        for k in range(i):
            rest -= factor[i, k] * vector[k]
        vector[i] = rest / factor[i, i]
    for i in range(size - 1, -1, -1):
        solved = vector[i] / factor[i, i]
        vector[i] = solved
        for k in range(i):
            vector[k] -= factor[i, k] * solved


@inlined
@lean_kernel
def cholesky_inverse(factor: Floats, inverse: Floats, size: int) -> None:
    """Write (L Lᵀ)⁻¹ to `inverse`."""
    for i in range(size):
        for j in range(size):
            inverse[i, j] = 1.0 if i == j else 0.0
        cholesky_solve(factor, inverse[i], size)
