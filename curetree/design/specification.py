"""A cure model apart from its rows: what it is called, and how it reads new patients."""

from typing import NamedTuple, Self

import numpy as np

from _modelkit.numerics.compiled import Floats
from curetree.design.centres import CentreDesign
from curetree.design.columns import Columns
from curetree.design.latencies import LatencyMethod
from curetree.design.method import IncidenceMethod
from curetree.likelihood.scaling import Scaling, Units
from curetree.likelihood.sparsity import Sparsity


class PartDesign(NamedTuple):
    """The incidence or the latency."""

    kind: str  # as a formula names it
    title: str
    columns: Columns  # on no rows
    scaling: Scaling | None  # None for an incidence that learns its own structure
    sparsity: Sparsity | None
    baseline: tuple[str, ...] = ()  # a parametric latency's intercept, then its other parameters
    accelerated: bool = False  # whether a latency's effects are on times, and not on hazards

    @classmethod
    def of_incidence(cls, kind: str, method: IncidenceMethod) -> Self:
        columns, scaling = method.columns, None
        if method.is_regression:
            intercept = columns.has_intercept
            scaling = Scaling.learn(columns.matrix, intercept=intercept, centred=intercept)
        return cls(kind, method.title, columns.without_rows(), scaling, method.sparsity)

    @classmethod
    def of_latency(cls, kind: str, method: LatencyMethod) -> Self:
        scaling = Scaling.learn(method.columns.matrix, intercept=False, centred=True)
        columns, sparsity = method.columns.without_rows(), method.sparsity
        return cls(
            kind, method.title, columns, scaling, sparsity, method.not_ratios, method.accelerated
        )

    @property
    def is_regression(self) -> bool:
        return self.scaling is not None

    @property
    def has_intercept(self) -> bool:
        """Whether the first of `columns` is one."""
        return self.scaling is not None and self.scaling.intercept

    @property
    def names(self) -> list[str]:
        """Of a regression's parameters."""
        return [*self.baseline[:1], *self.columns.names, *self.baseline[1:]]

    def prepare(self, coded: Floats) -> Floats:
        """The solver's version of rows of `columns.coded`."""
        if self.scaling is None:
            return np.ascontiguousarray(coded)
        if self.columns.strata is not None:
            return np.column_stack((self.scaling.apply(coded[:, :-1]), coded[:, -1]))
        scaled = self.scaling.apply(coded)
        return np.column_stack((np.ones(len(coded)), scaled)) if self.baseline else scaled


class Specification(NamedTuple):
    """All that a fit needs of its model, once the rows are gone."""

    formula: str | None
    response: list[str]  # the names of the time and of the event
    incidence: PartDesign
    latency: PartDesign
    tail: str  # as it was asked for
    event_times: Floats  # distinct and in order
    n_incomplete: int
    notes: list[str]  # on how the rows were read
    centres: CentreDesign | None = None

    @property
    def random(self) -> CentreDesign | None:
        """The centres, if they have random effects."""
        return self.centres if self.centres is not None and self.centres.names else None

    @property
    def parts(self) -> dict[str, PartDesign]:
        return {"incidence": self.incidence, "latency": self.latency}

    def units(self, n_incidence: int) -> Units:
        """For a fit whose incidence has so many parameters. A tree's are reported as they are."""
        size = n_incidence + len(self.latency.names)
        scale, shifts, intercepts = np.ones(size), np.zeros((2, size)), list[int]()
        for part, first in (self.incidence, 0), (self.latency, n_incidence):
            if part.scaling is not None:
                own = first + bool(part.baseline) + np.arange(len(part.columns.names))
                scale[own] = 1 / part.scaling.spread
                if part.has_intercept or part.baseline:
                    shifts[len(intercepts), own] = -part.scaling.centre / part.scaling.spread
                    intercepts.append(first)
        return Units(scale, np.array(intercepts, dtype=np.int64), shifts[: len(intercepts)])
