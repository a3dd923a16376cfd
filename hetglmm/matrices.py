"""A model's rows as arrays: where solvers, tuning and resampling start."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from _modelkit.compiled import Floats, Ints
from hetglmm.engine.data import GroupedData, group_rows
from hetglmm.pairs import Pair, PairTerm, pair_name
from hetglmm.response import Response


class Column(NamedTuple):
    """One column of X or Z: the design column `source`, times the indicator of `pair` if any."""

    name: str
    source: str
    term: str
    bar: int = -1  # which bar a column of Z belongs to
    independent: bool = False  # of the other columns of its bar
    awaits_pairs: bool = False
    pair: Pair | None = None


class Columns(NamedTuple):
    """A matrix with a description of each column."""

    values: Floats
    about: tuple[Column, ...]

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.about]

    def where(self, keep: np.ndarray) -> "Columns":
        if keep.all():
            return self
        return Columns(self.values[:, keep], tuple(itertools.compress(self.about, keep)))

    def with_pairs(self, term: PairTerm, pairs: list[Pair]) -> "Columns":
        """Each column that awaits pairs, once for each pair."""
        indicators = term.indicators(pairs)
        values, about = [self.values[:, :0]], []
        for j, column in enumerate(self.about):
            if not column.awaits_pairs:
                values.append(self.values[:, [j]])
                about.append(column)
                continue
            values.append(self.values[:, [j]] * indicators)
            for pair in pairs:
                name = column.name.replace(term.code, pair_name(pair))
                about.append(column._replace(name=name, awaits_pairs=False, pair=pair))
        return Columns(np.hstack(values), tuple(about))


@dataclasses.dataclass(frozen=True)
class Matrices:
    """The rows in the caller's order. With a `pair_term`, `screened` gives the final columns."""

    response: Response
    fixed: Columns
    random: Columns
    groups: Ints
    offset: Floats
    frequencies: Floats
    pair_term: PairTerm | None = None

    @property
    def nobs(self) -> int:
        return int(self.frequencies.sum())

    @property
    def blocks(self) -> list[int]:
        """The sizes of the correlated blocks along the columns of Z."""
        keys = [(c.bar, j if c.independent else -1) for j, c in enumerate(self.random.about)]
        return [len(list(run)) for _, run in itertools.groupby(keys)]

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
        return math.comb(len(self.pair_term.genes), 2) if self.pair_term and self.screens else 0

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
        )

    def screened(
        self, n_jobs: int | None = None, progress: bool | None = False
    ) -> tuple["Matrices", pd.DataFrame | None]:
        """The matrices with the pairs that these rows choose, and the table of those pairs."""
        term = self.pair_term
        if term is None:
            return self, None
        table = term.choose(self.response, self.frequencies, self.groups, n_jobs, progress)
        pairs = list(zip(table["first"], table["second"], strict=True))
        fixed, random = self.fixed.with_pairs(term, pairs), self.random.with_pairs(term, pairs)
        return dataclasses.replace(self, fixed=fixed, random=random, pair_term=None), table

    def grouped(self) -> GroupedData:
        """The same rows as the likelihood engine takes them."""
        return group_rows(
            self.response.y,
            self.fixed.values,
            self.random.values,
            self.groups,
            self.response.family.code,
            trials=self.response.trials,
            frequencies=self.frequencies,
            offset=self.offset,
        )
