"""Penalized selection of fixed and random effects, on arrays alone."""
