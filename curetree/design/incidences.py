"""The kinds of incidence, each as the bridge from named columns to the solver's arrays."""

from typing import Any, ClassVar, Protocol

from _modelkit.numerics.compiled import Floats
from _modelkit.survival.followup import FollowUp
from curetree.design import learners as learned
from curetree.design.columns import Columns
from curetree.design.penalty import PENALTY_SETTINGS, read_penalty
from curetree.incidence.learned import Learned
from curetree.incidence.links import cloglog, probit, relink
from curetree.incidence.logit import start_logit
from curetree.incidence.tree import (
    SoftTree,
    Tree,
    TreeSettings,
    describe,
    fit_cart,
    fit_tree,
    typical_tree,
)
from curetree.likelihood.em import Estimate, maximize
from curetree.likelihood.parts import Fit, Incidence, Latency


class Method(Protocol):
    """How one kind of incidence is fitted. `z` is always on the solver's scale."""

    settings: ClassVar[tuple[str, ...]]  # the keywords that it takes in a formula
    # A regression has an intercept, contrasts, and the same coefficients in every resample. Any
    # other kind takes level codes, and learns its own structure.
    is_regression: ClassVar[bool]
    columns: Columns

    def __init__(self, columns: Columns, **settings: Any) -> None: ...

    @property
    def title(self) -> str:
        """Its name in the summary."""

    def fit(
        self, rows: FollowUp, z: Floats, latency: Latency, resampled: bool, seed: int = 0
    ) -> Estimate:
        """Make every choice that depends on the data, and run to convergence.

        `seed` is the source of any random numbers.
        """

    def distant_start(self, rows: FollowUp, z: Floats, latency: Latency) -> Fit | None:
        """A start from which to look for a second maximum, if the model has one."""

    def tree(self, incidence: Incidence, rows: FollowUp) -> Tree | None:
        """The rules of a fitted incidence, if it has any."""


class LogitMethod:
    """Logistic regression."""

    title: ClassVar[str] = "logistic"
    settings: ClassVar[tuple[str, ...]] = PENALTY_SETTINGS
    is_regression: ClassVar[bool] = True

    def __init__(self, columns: Columns, **penalty: Any) -> None:
        self.columns, self.sparsity = read_penalty(columns, "incidence", **penalty)
        if not self.columns.names:
            raise ValueError("The incidence has no terms. For a single cure rate, write 1.")

    def fit(
        self, rows: FollowUp, z: Floats, latency: Latency, resampled: bool, seed: int = 0
    ) -> Estimate:
        return maximize(rows, self._start(rows, z, latency, few_cured=False))

    def distant_start(self, rows: FollowUp, z: Floats, latency: Latency) -> Fit:
        return self._start(rows, z, latency, few_cured=True)

    def tree(self, incidence: Incidence, rows: FollowUp) -> None:
        return None

    def _start(self, rows: FollowUp, z: Floats, latency: Latency, few_cured: bool) -> Fit:
        return start_logit(rows, z, latency, few_cured=few_cured)


class ProbitMethod(LogitMethod):
    """Probit regression."""

    title: ClassVar[str] = "probit"
    settings: ClassVar[tuple[str, ...]] = ()

    def _start(self, rows: FollowUp, z: Floats, latency: Latency, few_cured: bool) -> Fit:
        return relink(rows, z, super()._start(rows, z, latency, few_cured), probit)


class CloglogMethod(LogitMethod):
    """Complementary log-log regression."""

    title: ClassVar[str] = "complementary log-log"
    settings: ClassVar[tuple[str, ...]] = ()

    def _start(self, rows: FollowUp, z: Floats, latency: Latency, few_cured: bool) -> Fit:
        return relink(rows, z, super()._start(rows, z, latency, few_cured), cloglog)


class TreeMethod:
    """A decision tree: soft, hard, or the average of CARTs on imputed labels."""

    settings: ClassVar[tuple[str, ...]] = tuple(TreeSettings.__dataclass_fields__)
    is_regression: ClassVar[bool] = False

    def __init__(self, columns: Columns, **settings: Any) -> None:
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
        self.variables = columns.variables

    def fit(
        self, rows: FollowUp, z: Floats, latency: Latency, resampled: bool, seed: int = 0
    ) -> Estimate:
        if self.tree_settings.splits == "cart":
            return fit_cart(rows, z, self.variables, latency, self.cart_leaves, seed)
        return fit_tree(rows, z, self.variables, latency, self.tree_settings, resampled)

    def distant_start(self, rows: FollowUp, z: Floats, latency: Latency) -> None:
        return None

    def tree(self, incidence: Incidence, rows: FollowUp) -> Tree:
        z = self.columns.matrix[rows.source]
        if isinstance(incidence, Learned):
            return describe(typical_tree(incidence, rows, z), rows, z, self.variables, incidence)
        assert isinstance(incidence, SoftTree)
        return describe(incidence, rows, z, self.variables)


# Bare terms in a formula mean the first.
INCIDENCES: dict[str, type[Method]] = {
    "logit": LogitMethod,
    "probit": ProbitMethod,
    "cloglog": CloglogMethod,
    "tree": TreeMethod,
    "spline": learned.SplineMethod,
    "forest": learned.ForestMethod,
    "boost": learned.BoostMethod,
    "nn": learned.NetworkMethod,
    "stack": learned.StackMethod,
    "learner": learned.ClassifierMethod,
}
