"""An order of the genes that owes nothing to their names, with which to break ties."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from _modelkit.numerics.compiled import Ints, ints, kernel
from hetglmm.pairs.counts import Narrow

Hashes = NDArray[np.uint64]


def order_genes(ranks: Narrow, weights: ArrayLike = 1) -> Ints:
    """The columns, sorted by a hash of their ranks. A row counts as `weights` copies of itself.

    The order of the rows has no say. That of the columns decides only between genes that the
    ranks cannot tell apart.
    """
    copies = ints(np.broadcast_to(weights, len(ranks))).view(np.uint64)
    hashes, distinct = np.zeros(ranks.shape[1], np.uint64), 1
    # Colour refinement: genes with the same ranks in different samples part in a later round.
    while distinct < len(hashes):
        hashes = _rehash(np.ascontiguousarray(ranks), copies, hashes)
        distinct, before = len(np.unique(hashes)), distinct
        if distinct <= before:
            break
    return np.argsort(hashes, kind="stable")


@kernel
def _rehash(ranks: Narrow, copies: Hashes, genes: Hashes) -> Hashes:
    """Hash each sample by its genes, then each gene by its samples. Sums have no order."""
    updated = genes.copy()
    for i in range(len(ranks)):
        sample = np.uint64(0)
        for j in range(len(genes)):
            sample += _mix(genes[j] + np.uint64(ranks[i, j]))
        for j in range(len(genes)):
            updated[j] += copies[i] * _mix(sample + np.uint64(ranks[i, j]))
    return updated


@kernel
def _mix(x: np.uint64) -> np.uint64:
    """The last step of the SplitMix64 generator."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
