"""The default incidence: a soft decision tree grown on the observed-data likelihood."""

from curetree.tree.covariates import Variable
from curetree.tree.incidence import SoftTree, TreeSettings, fit_tree
from curetree.tree.rules import Tree, describe

__all__ = ["SoftTree", "Tree", "TreeSettings", "Variable", "describe", "fit_tree"]
