"""Simulated and public data sets for cure models."""

from curetree.datasets.centres import simulate_centres
from curetree.datasets.scenarios import simulate
from curetree.datasets.trials import load_bmt, load_colon, load_life_table, load_nwtco

__all__ = [
    "load_bmt",
    "load_colon",
    "load_life_table",
    "load_nwtco",
    "simulate",
    "simulate_centres",
]
