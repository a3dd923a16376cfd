"""Simulated and public data sets for cure models."""

from curetree.datasets._scenarios import simulate

__all__ = ["simulate"]
