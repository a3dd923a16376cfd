"""Top-scoring pairs of genes, from arrays."""

from hetglmm.screening.counts import rank_samples, sort_into_cells
from hetglmm.screening.effects import PairEffects, pair_effects
from hetglmm.screening.ordering import order_genes
from hetglmm.screening.search import ScoredPairs, best_pairs, score_pairs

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
