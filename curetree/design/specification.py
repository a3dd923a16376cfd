"""A cure model apart from its rows: what it is called, and how it reads new patients."""

from typing import NamedTuple, Self

import numpy as np

from _modelkit.numerics.compiled import Floats
from curetree.design.background import Background
from curetree.design.centres import CentreDesign
from curetree.design.columns import Columns
from curetree.design.latencies import LatencyMethod
from curetree.design.life_table import Population
from curetree.design.method import IncidenceMethod
from curetree.design.weights import Weighting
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
    beside: Scaling | None = None  # of `columns.beside`
    reporting: Floats | None = None  # these two as in `Distribution`
    knots: tuple[float, ...] = ()

    @classmethod
    def of_incidence(cls, kind: str, method: IncidenceMethod, weight: Floats) -> Self:
        columns, scaling = method.columns, None
        if method.is_regression:
            intercept = columns.has_intercept
            scaling = Scaling.learn(columns.matrix, intercept=intercept, centred=intercept)
        own = cls(kind, method.title, columns.without_rows(), scaling, method.sparsity)
        return own._replace(beside=_standardised(columns.beside, weight))

    @classmethod
    def of_latency(cls, kind: str, method: LatencyMethod, weight: Floats) -> Self:
        columns = method.columns
        return cls(
            kind,
            method.title,
            columns.without_rows(),
            Scaling.learn(columns.matrix, intercept=False, centred=True),
            method.sparsity,
            method.not_ratios,
            method.accelerated,
            _standardised(columns.beside, weight),
            method.reporting,
            method.knots,
        )

    @property
    def is_regression(self) -> bool:
        return self.scaling is not None

    @property
    def regression(self) -> Columns | None:
        """The columns that have coefficients of their own names."""
        return self.columns if self.is_regression else self.columns.beside

    @property
    def has_intercept(self) -> bool:
        """Whether the first of `columns` is one."""
        return self.scaling is not None and self.scaling.intercept

    @property
    def names(self) -> list[str]:
        """Of the coefficients. A tree's own parameters come before them."""
        if not self.is_regression:
            return self.beside_names
        return [*self.baseline[:1], *self.columns.names, *self.baseline[1:], *self.beside_names]

    @property
    def beside_names(self) -> list[str]:
        """A slope of the shape is named as flexsurv names it."""
        names = self.columns.beside_names
        return [f"{self.baseline[1]}({name})" for name in names] if self.baseline else names

    def prepare(self, coded: Floats) -> Floats:
        """The solver's version of rows of `columns.coded`."""
        if self.beside is not None:
            own, beside = np.hsplit(coded, [len(self.columns.names)])
            return np.hstack((self._replace(beside=None).prepare(own), self.beside.apply(beside)))
        if self.scaling is None:
            return np.ascontiguousarray(coded)
        if self.columns.strata is not None:
            return np.column_stack((self.scaling.apply(coded[:, :-1]), coded[:, -1]))
        scaled = self.scaling.apply(coded)
        return np.column_stack((np.ones(len(coded)), scaled)) if self.baseline else scaled


def _standardised(columns: Columns | None, weight: Floats) -> Scaling | None:
    """About the mean, which no choice of a reference level moves."""
    if columns is None:
        return None
    centre = np.average(columns.matrix, 0, weight)
    return Scaling(centre, np.sqrt(np.average((columns.matrix - centre) ** 2, 0, weight)), False)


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
    background: Background | None = None
    weighting: Weighting | None = None
    is_mixture: bool = True
    bandwidth: float = 0.2  # in log time, of the windows that give a step baseline's hazard
    frequencies: str | None = None  # the column of `freq_weights`

    @property
    def has_cure(self) -> bool:
        return bool(self.incidence.columns.names)

    @property
    def is_robust(self) -> bool:
        """Whether the errors are the sandwich's."""
        return self.weighting is not None or (self.centres is not None and not self.random)

    @property
    def population(self) -> Population | None:
        """The life table, if there is one."""
        return self.background and self.background.population

    @property
    def title(self) -> str:
        if not self.has_cure:
            return "Survival model without cure"
        return "Mixture cure model" if self.is_mixture else "Non-mixture cure model"

    @property
    def random(self) -> CentreDesign | None:
        """The centres, if they have random effects."""
        return self.centres if self.centres is not None and self.centres.names else None

    @property
    def parts(self) -> dict[str, PartDesign]:
        return {"incidence": self.incidence, "latency": self.latency}

    def units(self, n_incidence: int) -> Units:
        """For a fit whose incidence has so many parameters. A tree's are reported as they are."""
        incidence, latency = self.incidence, self.latency
        size, count = n_incidence + len(latency.names), len(latency.baseline)
        scale, shifts, mixed = np.ones(size), np.zeros((1 + count, size)), list[int]()
        if (scaling := incidence.scaling or incidence.beside) is not None:
            own = slice(n_incidence - len(scaling.spread), n_incidence)
            scale[own] = 1 / scaling.spread
            if incidence.has_intercept:
                shifts[0, own], mixed = -scaling.centre / scaling.spread, [0]
        assert latency.scaling is not None
        slopes = n_incidence + bool(count) + np.arange(len(latency.columns.names))
        scale[slopes] = 1 / latency.scaling.spread
        if count:
            first, shape = len(mixed), size - len(latency.beside_names)
            baseline = [n_incidence, *range(shape - count + 1, shape)]
            reporting = np.eye(count) if latency.reporting is None else latency.reporting
            scale[baseline], mixed = reporting.diagonal(), mixed + baseline
            shifts[first : first + count, baseline] = np.triu(reporting, 1)
            shifts[first, slopes] = -latency.scaling.centre * scale[slopes]
            if latency.beside is not None:
                scale[shape:] = reporting[1, 1] / latency.beside.spread
                shifts[first + 1, shape:] = -latency.beside.centre * scale[shape:]
        return Units(scale, np.array(mixed, dtype=np.int64), shifts[: len(mixed)])
