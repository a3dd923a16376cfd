"""Mixture cure models, with a decision tree or a regression for who is cured."""

import importlib
from types import ModuleType

from curetree import datasets
from curetree.crossval import CrossValidation, cross_validate
from curetree.design.life_table import LifeTable
from curetree.incidence.tree.rules import Tree
from curetree.model import MixtureCure
from curetree.results.comparison import compare, plot_comparison
from curetree.results.cure import MixtureCureResults, load
from curetree.results.notes import FollowUpWarning

mixture_cure = MixtureCure.from_formula

__all__ = [
    "CrossValidation",
    "FollowUpWarning",
    "LifeTable",
    "MixtureCure",
    "MixtureCureResults",
    "Tree",
    "compare",
    "cross_validate",
    "datasets",
    "load",
    "mixture_cure",
    "plot_comparison",
]


def __getattr__(name: str) -> ModuleType:
    if name == "sklearn":  # on first use, since scikit-learn is slow to import
        return importlib.import_module("curetree.sklearn")
    raise AttributeError(f"module 'curetree' has no attribute {name!r}")
