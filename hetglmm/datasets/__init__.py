"""Multi-study data: the basal tumours, and simulations with their true values."""

from hetglmm.datasets.basal import load_basal
from hetglmm.datasets.expression import simulate_expression
from hetglmm.datasets.studies import simulate_studies
from hetglmm.datasets.survival import simulate_survival

__all__ = ["load_basal", "simulate_expression", "simulate_studies", "simulate_survival"]
