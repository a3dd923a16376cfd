"""The default incidence: a soft decision tree grown on the observed-data likelihood."""

from curetree.tree.covariates import Variable
from curetree.tree.imputation import fit_cart, typical_tree
from curetree.tree.incidence import SoftTree
from curetree.tree.rules import Tree, describe
from curetree.tree.search import TreeSettings, fit_tree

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
