"""Compiled kernels and the numerical tools that every solver uses."""
