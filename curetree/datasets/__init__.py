"""Simulated and public data sets for cure models."""

from curetree.datasets._scenarios import simulate
from curetree.datasets._trials import load_bmt, load_colon, load_nwtco

__all__ = ["load_bmt", "load_colon", "load_nwtco", "simulate"]
