"""Block-diagonal covariances of random effects, held as lower-triangular factors Γ."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from scipy.linalg import lapack

from _modelkit.mixed.data import Layout
from _modelkit.numerics.compiled import Floats, ints
from _modelkit.numerics.linalg import orthonormal


def block_slices(blocks: Sequence[int]) -> list[slice]:
    """The columns of Z that each block of correlated effects covers."""
    return [slice(end - size, end) for size, end in zip(blocks, accumulate(blocks), strict=True)]


def block_entries(blocks: Sequence[int]) -> list[tuple[int, int]]:
    """The row and column of each entry in the lower triangle of each block, row by row."""
    return [
        (row, col)
        for block in block_slices(blocks)
        for row in range(block.start, block.stop)
        for col in range(block.start, row + 1)
    ]


def block_layout(n_fixed: int, blocks: Sequence[int]) -> Layout:
    """Every fixed effect, then the `block_entries`."""
    entries = block_entries(blocks)
    rows, cols = ints([row for row, _ in entries]), ints([col for _, col in entries])
    return Layout(np.arange(n_fixed, dtype=np.int64), rows, cols, int(sum(blocks)))


def gamma_entries(layout: Layout) -> slice:
    """Where the entries of Γ lie in a parameter vector."""
    return slice(len(layout.fixed), len(layout.fixed) + len(layout.rows))


def unpack_gamma(layout: Layout, params: Floats) -> Floats:
    """The square Γ of a block layout."""
    gamma = np.zeros((layout.rank, layout.rank))
    gamma[layout.rows, layout.cols] = params[gamma_entries(layout)]
    return gamma


def triangulate(factor: Floats, changes: Floats) -> tuple[Floats, Floats]:
    """The lower-triangular L with LLᵀ = FFᵀ, and how it follows each of a stack of changes in F.

    The nonzero columns of F must be independent. L keeps as many, first, with a nonnegative
    diagonal; its other columns are exactly zero and do not move.
    """
    if len(factor) == 1:
        return np.abs(factor), np.sign(factor) * changes
    kept = factor.any(axis=0)
    rank = int(kept.sum())
    lower, slopes = np.zeros_like(factor), np.zeros_like(changes)
    if not rank:
        return lower, slopes
    rotation, diagonal = orthonormal(factor[:, kept].T)
    rotation *= np.where(diagonal < 0.0, -1.0, 1.0)
    lower[:, :rank] += np.tril(factor[:, kept] @ rotation)  # Adding clears negative zeros.
    if len(changes):
        moved = changes[:, :, kept] @ rotation
        # The rotation turns too, by just enough to keep the upper triangle at zero.
        norms = np.linalg.norm(lower[:rank], axis=1, keepdims=True).clip(min=np.finfo(float).tiny)
        square = lower[:rank, :rank] / norms
        is_regular = square.diagonal().prod() > 1e-6  # which spares the slow SVD
        inverse = lapack.dtrtri(square, lower=True)[0] if is_regular else np.linalg.pinv(square)
        turn = np.triu(inverse @ (moved[:, :rank] / norms), 1)
        slopes[:, :, :rank] = moved - lower[:, :rank] @ (turn - turn.transpose(0, 2, 1))
    return lower, slopes
