"""Top-scoring pairs of genes, from arrays."""

from hetglmm.pairs.counts import rank_samples, sort_into_cells
from hetglmm.pairs.effects import PairEffects, pair_effects
from hetglmm.pairs.ordering import order_genes
from hetglmm.pairs.search import ScoredPairs, best_pairs, score_pairs

__all__ = [
    "PairEffects",
    "ScoredPairs",
    "best_pairs",
    "order_genes",
    "pair_effects",
    "rank_samples",
    "score_pairs",
    "sort_into_cells",
]
