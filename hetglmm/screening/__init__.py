"""Top-scoring pairs of genes, from arrays."""

from hetglmm.screening.counts import rank_samples
from hetglmm.screening.ordering import order_genes
from hetglmm.screening.search import ScoredPairs, best_pairs, score_pairs

__all__ = ["ScoredPairs", "best_pairs", "order_genes", "rank_samples", "score_pairs"]
