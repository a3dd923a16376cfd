"""Distributions of a response, with their links."""
