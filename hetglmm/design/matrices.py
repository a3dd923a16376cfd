"""A model's rows as arrays: where solvers, tuning and resampling start."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from _modelkit.design.matrix import INTERCEPT
from _modelkit.families import Dispersed, Family, ZeroInflated
from _modelkit.families.family import Extras
from _modelkit.mixed.cox.data import cox_data
from _modelkit.mixed.data import GroupedData, group_rows
from _modelkit.mixed.linear.subjects import Subjects
from _modelkit.mixed.linear.visits import Visits
from _modelkit.mixed.sparse.data import GroupingFactor, MixedData, mixed_data
from _modelkit.numerics.compiled import Floats, Ints
from _modelkit.survival.hazard import RiskSets
from hetglmm.design.pairs import Pair, PairTerm, pair_name
from hetglmm.design.response import POISSON, Response

ZERO_INFLATION, DISPERSION = -2, -3  # in place of a bar, as -1 is for the fixed effects


class Column(NamedTuple):
    """One column of X or Z: the design column `source`, times the indicator of `pair` if any."""

    name: str
    source: str
    term: str
    bar: int = -1  # which bar a column of Z belongs to
    independent: bool = False  # of the other columns of its bar
    awaits_pairs: bool = False
    pair: Pair | None = None
    factor: int = 0  # which grouping factor a column of Z varies by


def factor_slices(random: Sequence[Column]) -> list[slice]:
    """Each grouping factor's columns of Z."""
    sizes = collections.Counter(column.factor for column in random).values()
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def block_sizes(random: Sequence[Column]) -> list[int]:
    """Of the correlated blocks along the columns of Z."""
    keys = [(c.bar, j if c.independent else -1) for j, c in enumerate(random)]
    return [len(list(run)) for _, run in itertools.groupby(keys)]


def modified(family: Family, sides: Sequence[Column]) -> Family:
    """The family in which these columns give the dispersion and the extra zeros."""
    for kind, bar in (Dispersed, DISPERSION), (ZeroInflated, ZERO_INFLATION):
        if names := tuple(column.name for column in sides if column.bar == bar):
            family = kind(family.link, family, names)
    return family


class Columns(NamedTuple):
    """A matrix with a description of each column."""

    values: Floats
    about: tuple[Column, ...]

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.about]

    @property
    def ones(self) -> list[str]:
        """The columns that are 1 in every row."""
        return [self.about[j].name for j in np.flatnonzero((self.values == 1).all(axis=0))]

    def where(self, keep: np.ndarray) -> "Columns":
        if keep.all():
            return self
        return Columns(self.values[:, keep], tuple(itertools.compress(self.about, keep)))

    def with_pairs(self, term: PairTerm, pairs: list[Pair]) -> "Columns":
        """Each column that awaits pairs, once for each pair."""
        return self.with_values(term.code, term.indicators(pairs), pairs)

    def like(self, wanted: "Columns", term: PairTerm | None) -> Floats:
        """These unscreened rows in the `wanted` columns, whose pairs other rows chose."""
        pairs = list(dict.fromkeys(column.pair for column in wanted.about if column.pair))
        own = self.with_pairs(term, pairs) if term else self
        places = {name: j for j, name in enumerate(own.names)}
        return own.values[:, [places[name] for name in wanted.names]]

    def with_values(self, code: str, indicators: np.ndarray, pairs: Sequence[Pair]) -> "Columns":
        """The same, with the columns of `indicators` in the place of the term `code`."""
        values, about = [self.values[:, :0]], []
        for j, column in enumerate(self.about):
            if not column.awaits_pairs:
                values.append(self.values[:, [j]])
                about.append(column)
                continue
            values.append(self.values[:, [j]] * indicators)
            for pair in pairs:
                name = column.name.replace(code, pair_name(pair))
                about.append(column._replace(name=name, awaits_pairs=False, pair=pair))
        return Columns(np.hstack(values), tuple(about))


@dataclasses.dataclass(frozen=True)
class Matrices:
    """The rows in the caller's order. With a `pair_term`, `screened` gives the final columns.

    `random` has the grouping factors' columns side by side. `groups` is each row's level of the
    first factor, and `other_groups` of the rest.
    """

    response: Response
    fixed: Columns
    random: Columns
    groups: Ints
    offset: Floats
    frequencies: Floats
    pair_term: PairTerm | None = None
    other_groups: tuple[Ints, ...] = ()
    origin: "Matrices | None" = None  # the same rows before they were given their pairs
    sides: Columns | None = None  # of the zero inflation, then of the dispersion
    visits: Visits | None = None  # where the residuals are correlated

    @property
    def W(self) -> Floats:
        return np.empty((len(self.offset), 0)) if self.sides is None else self.sides.values

    def with_sides(self, sides: Columns) -> "Matrices":
        family = modified(self.response.family.plain, sides.about)
        response = self.response._replace(family=family)
        return dataclasses.replace(self, response=response, sides=sides)

    def row_values(self, extras: Extras) -> Extras:
        """What the family's methods take of these rows."""
        return self.response.family.row_values(extras, self.W, self.response.trials)

    def with_intercept(self) -> "Matrices":
        """With one in first place if thresholds stand for it, and otherwise unchanged."""
        return self._after_ones() if self.response.family.is_ordinal else self

    def _after_ones(self) -> "Matrices":
        fixed = Columns(
            np.column_stack([np.ones(len(self.offset)), self.fixed.values]),
            (Column(INTERCEPT, INTERCEPT, INTERCEPT), *self.fixed.about),
        )
        return dataclasses.replace(self, fixed=fixed)

    @property
    def unscreened(self) -> "Matrices":
        """Where a resample or a fold starts, so as to screen afresh."""
        return self.origin or self

    @functools.cached_property
    def nobs(self) -> int:
        """The rows with their frequencies, but for those that a prior weight of zero removes."""
        if self.response.family.is_binomial:
            return int(self.frequencies.sum())
        return int(self.frequencies @ (self.response.trials > 0))

    @property
    def codes(self) -> Ints:
        """Each row's levels, as factors by rows."""
        return np.array([self.groups, *self.other_groups])[: len(self.factor_columns)]

    @functools.cached_property
    def factor_columns(self) -> list[slice]:
        return factor_slices(self.random.about)

    def by_factor(self) -> list["Matrices"]:
        """For each grouping factor, the model that has its random effects alone."""
        values, about = self.random
        if not self.other_groups:
            return [self] * bool(about)
        return [
            dataclasses.replace(
                self, random=Columns(values[:, own], about[own]), groups=codes, other_groups=()
            )
            for own, codes in zip(
                self.factor_columns, (self.groups, *self.other_groups), strict=False
            )
        ]

    @property
    def factors(self) -> list[GroupingFactor]:
        return [GroupingFactor(f.groups, f.random.values, f.blocks) for f in self.by_factor()]

    def with_codes(self, codes: Sequence[Ints]) -> "Matrices":
        """The same rows in other groups, numbered from 0 without gaps."""
        first, *others = (np.unique(levels, return_inverse=True)[1] for levels in codes)
        return dataclasses.replace(self, groups=first, other_groups=tuple(others))

    @property
    def blocks(self) -> list[int]:
        return block_sizes(self.random.about)

    @property
    def fixed_of_random(self) -> list[int]:
        """For each column of Z, the column of X that it equals, or -1."""
        places = {name: j for j, name in enumerate(self.fixed.names)}
        return [places.get(name, -1) for name in self.random.names]

    @property
    def screens(self) -> bool:
        """Whether the response has a say in which pairs are used."""
        return self.pair_term is not None and self.pair_term.given is None

    @property
    def n_pairs_screened(self) -> int:
        """In both orders, which are different columns wherever two genes tie."""
        return math.perm(len(self.pair_term.genes), 2) if self.pair_term and self.screens else 0

    def with_quick_screen(self) -> "Matrices":
        """The same rows, to be screened by association unless `tsp` names a screen."""
        term = self.pair_term
        if term is None or term.screen:
            return self
        return dataclasses.replace(self, pair_term=term._replace(screen="association"))

    def take(self, rows: Ints) -> "Matrices":
        """These rows, which may repeat."""
        return Matrices(
            self.response.take(rows),
            self.fixed._replace(values=self.fixed.values[rows]),
            self.random._replace(values=self.random.values[rows]),
            self.groups[rows],
            self.offset[rows],
            self.frequencies[rows],
            self.pair_term and self.pair_term.take(rows),
            tuple(codes[rows] for codes in self.other_groups),
            sides=self.sides and self.sides._replace(values=self.sides.values[rows]),
            visits=self.visits and self.visits.take(rows),
        )

    def screened(
        self, n_jobs: int | None = None, progress: bool | None = False, described: bool = True
    ) -> tuple["Matrices", pd.DataFrame | None]:
        """The matrices with the pairs that these rows choose, and the table of those pairs.

        Unless they are `described`, it lacks their effects, which can take a fit for each.
        """
        term = self.pair_term
        if term is None:
            return self, None
        table = term.choose(
            self.response, self.frequencies, self.groups, n_jobs, progress, described
        )
        pairs = list(zip(table["first"], table["second"], strict=True))
        fixed, random = self.fixed.with_pairs(term, pairs), self.random.with_pairs(term, pairs)
        paired = dataclasses.replace(self, fixed=fixed, random=random, pair_term=None, origin=self)
        return paired, table

    @functools.cached_property
    def risk_sets(self) -> RiskSets:
        """Of a Cox model."""
        assert self.response.times is not None
        return RiskSets(self.response.times, self.response.y, self.frequencies)

    def as_counts(self, log_exposure: Floats) -> "Matrices":
        """A Cox model given its baseline: Poisson's, with an intercept first.

        That stands for the baseline's level. A row that is in no risk set gets no weight.
        """
        trials = self.risk_sets.is_exposed.astype(float)
        response = self.response._replace(family=POISSON, trials=trials, times=None)
        offset = self.offset + log_exposure
        return dataclasses.replace(self._after_ones(), response=response, offset=offset)

    def mixed(self) -> MixedData:
        """The same rows as the solver for any number of factors takes them."""
        if self.response.times is not None:
            return cox_data(self.risk_sets, self.fixed.values, self.factors, self.offset)
        return mixed_data(
            self.response.y,
            self.fixed.values,
            self.factors,
            self.response.family,
            trials=self.response.trials,
            frequencies=self.frequencies,
            offset=self.offset,
            W=self.sides and self.sides.values,
        )

    def subjects(self) -> Subjects:
        """The same rows as the solver for correlated residuals takes them."""
        assert self.visits is not None
        rows = self.response.y, self.fixed.values, self.factors, self.visits, self.response.family
        return Subjects(*rows, weights=self.response.trials * self.frequencies, offset=self.offset)

    def grouped(self) -> GroupedData:
        """The same rows as the engine for one factor takes them."""
        return group_rows(
            self.response.y,
            self.fixed.values,
            self.random.values,
            self.groups,
            self.response.family,
            trials=self.response.trials,
            frequencies=self.frequencies,
            offset=self.offset,
            W=self.sides and self.sides.values,
        )
