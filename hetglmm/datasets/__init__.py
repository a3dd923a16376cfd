"""Simulated multi-study data, with the true values."""

from hetglmm.datasets.expression import simulate_expression
from hetglmm.datasets.studies import simulate_studies

__all__ = ["simulate_expression", "simulate_studies"]
