"""Censored follow-up on arrays: risk sets, curves and scores."""
