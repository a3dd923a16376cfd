"""What every kind of incidence offers: the bridge from named columns to the solver's arrays."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from _modelkit.numerics.compiled import Floats
from _modelkit.survival.followup import FollowUp
from curetree.design.columns import Columns
from curetree.incidence.tree.rules import Tree
from curetree.likelihood.em import Estimate
from curetree.likelihood.parts import CureFit, Incidence, Latency
from curetree.likelihood.sparsity import Sparsity


class IncidenceMethod(ABC):
    """How one kind of incidence is fitted. `z` is always on the solver's scale."""

    settings: ClassVar[tuple[str, ...]] = ()  # the keywords that it takes in a formula
    # A regression has an intercept, contrasts, and the same coefficients in every resample. Any
    # other kind takes level codes, and learns its own structure.
    is_regression: ClassVar[bool] = False
    title: str  # its name in the summary
    sparsity: Sparsity | None = None

    def __init__(self, columns: Columns, **settings: Any) -> None:
        self.columns = columns

    @abstractmethod
    def fit(
        self, rows: FollowUp, z: Floats, latency: Latency, resampled: bool, seed: int = 0
    ) -> Estimate:
        """Make every choice that depends on the data, and run to convergence.

        `seed` is the source of any random numbers.
        """

    def distant_start(self, rows: FollowUp, z: Floats, latency: Latency) -> CureFit | None:
        """A start from which to look for a second maximum, if the model has one."""
        return None

    def tree(self, incidence: Incidence, rows: FollowUp, z: Floats) -> Tree | None:
        """The rules of a fitted incidence, if it has any."""
        return None
