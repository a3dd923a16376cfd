"""Incidences that are learned: cross-fitted inside EM, and judged on the observed likelihood."""
