"""The kinds of incidence, each as the bridge from named columns to the solver's arrays."""

import dataclasses
from typing import Any, ClassVar

from _modelkit.numerics.compiled import Floats
from _modelkit.survival.followup import FollowUp
from curetree.design import learners
from curetree.design.columns import Columns
from curetree.design.method import IncidenceMethod
from curetree.design.penalty import PENALTY_SETTINGS, read_penalty
from curetree.incidence.learned import Learned
from curetree.incidence.regression import cloglog, logit, nobody, probit, start_regression
from curetree.incidence.tree.imputation import fit_cart, typical_tree
from curetree.incidence.tree.incidence import SoftTree
from curetree.incidence.tree.rules import Tree, describe
from curetree.incidence.tree.search import TreeSettings, fit_tree
from curetree.likelihood.em import Estimate, maximize
from curetree.likelihood.parts import CureFit, Incidence, Latency


class LogitMethod(IncidenceMethod):
    """With no terms at all, not even the intercept, nobody is cured."""

    title, link = "logistic", staticmethod(logit)
    settings: ClassVar[tuple[str, ...]] = PENALTY_SETTINGS
    is_regression: ClassVar[bool] = True

    def __init__(self, columns: Columns, **penalty: Any) -> None:
        self.columns, self.sparsity = read_penalty(columns, "incidence", **penalty)
        if not self.columns.names:
            if columns.names:
                raise ValueError("The incidence has no terms. For a single cure rate, write 1.")
            self.title, self.link = "none: nobody is cured", nobody

    def fit(
        self, rows: FollowUp, z: Floats, latency: Latency, resampled: bool, seed: int = 0
    ) -> Estimate:
        return maximize(rows, start_regression(rows, z, latency, self.link))

    def distant_start(self, rows: FollowUp, z: Floats, latency: Latency) -> CureFit | None:
        return start_regression(rows, z, latency, self.link, few_cured=True) if z.size else None


class ProbitMethod(LogitMethod):
    title, link = "probit", staticmethod(probit)
    settings: ClassVar[tuple[str, ...]] = ()


class CloglogMethod(LogitMethod):
    title, link = "complementary log-log", staticmethod(cloglog)
    settings: ClassVar[tuple[str, ...]] = ()


class TreeMethod(IncidenceMethod):
    """A decision tree: soft, hard, or the average of CARTs on imputed labels."""

    settings: ClassVar[tuple[str, ...]] = (*TreeSettings.__dataclass_fields__, "always")

    def __init__(self, columns: Columns, always: Any = None, **settings: Any) -> None:
        """The terms of `always` are beside the `columns` already."""
        if not columns.names:
            raise ValueError(
                "A tree needs covariates to split on. For a single cure rate, write 1."
            )
        self.columns, self.tree_settings = columns, TreeSettings(**settings)
        splits = self.tree_settings.splits
        self.title = "CART on imputed labels" if splits == "cart" else f"{splits} tree"
        self.cart_leaves: int | None = settings.get("max_leaves")  # by default only pruning decides
        if splits != "soft" and settings.get("oblique"):
            raise ValueError(f"oblique=True needs soft splits: {splits!r} ones use one covariate.")
        if splits == "cart" and self.cart_leaves == 1:
            raise ValueError("max_leaves must be at least 2 for splits='cart'.")
        if splits == "cart" and columns.beside:
            raise ValueError(
                "splits='cart' takes no terms in always=. Use 'soft' or 'hard' splits."
            )
        self.variables = columns.variables[: len(columns.names)]

    def fit(
        self, rows: FollowUp, z: Floats, latency: Latency, resampled: bool, seed: int = 0
    ) -> Estimate:
        if self.tree_settings.splits == "cart":
            return fit_cart(rows, z, self.variables, latency, self.cart_leaves, seed)
        return fit_tree(rows, z, self.variables, latency, self.tree_settings, resampled)

    def structure(self, incidence: Incidence, rows: FollowUp, z: Floats) -> SoftTree:
        """The tree whose rules are shown."""
        shown = typical_tree(incidence, rows, z) if isinstance(incidence, Learned) else incidence
        assert isinstance(shown, SoftTree)
        return shown

    def tree(self, incidence: Incidence, rows: FollowUp, z: Floats) -> Tree:
        average = incidence if isinstance(incidence, Learned) else None
        tree = describe(self.structure(incidence, rows, z), rows, z, self.variables, average)
        names = *tree.param_names, *self.columns.beside_names
        return dataclasses.replace(tree, param_names=names, awaits_evidence=True)


# Bare terms in a formula mean the first.
INCIDENCES: dict[str, type[IncidenceMethod]] = {
    "logit": LogitMethod,
    "probit": ProbitMethod,
    "cloglog": CloglogMethod,
    "tree": TreeMethod,
    "spline": learners.SplineMethod,
    "forest": learners.ForestMethod,
    "boost": learners.BoostMethod,
    "nn": learners.NetworkMethod,
    "stack": learners.StackMethod,
    "learner": learners.ClassifierMethod,
}
