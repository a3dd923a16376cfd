"""Top-scoring pairs of genes, from arrays."""

from hetglmm.pairs.counts import rank_samples

__all__ = ["rank_samples"]
