"""The default incidence: a soft decision tree grown on the observed-data likelihood."""

from curetree.incidence.tree.covariates import Variable
from curetree.incidence.tree.imputation import fit_cart, typical_tree
from curetree.incidence.tree.incidence import SoftTree
from curetree.incidence.tree.rules import Tree, describe
from curetree.incidence.tree.search import TreeSettings, fit_tree

__all__ = [
    "SoftTree",
    "Tree",
    "TreeSettings",
    "Variable",
    "describe",
    "fit_cart",
    "fit_tree",
    "typical_tree",
]
