"""Mixture cure models, with a decision tree or a regression for who is cured."""

from curetree import datasets
from curetree.model import MixtureCure
from curetree.results import MixtureCureResults
from curetree.tree import Tree

mixture_cure = MixtureCure.from_formula

__all__ = ["MixtureCure", "MixtureCureResults", "Tree", "datasets", "mixture_cure"]
