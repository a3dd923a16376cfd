"""The covariates of one part of the model, and how to find them in new rows."""

import dataclasses
import warnings
from collections.abc import Hashable
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import CollinearityWarning

from _modelkit.design.arrays import named_matrix
from _modelkit.design.collinearity import (
    Aliases,
    find_aliases,
    independent_columns,
    left_out_note,
    warn_of_inestimable_rows,
)
from _modelkit.design.frame import Frame
from _modelkit.design.matrix import INTERCEPT, Design, learn_design
from _modelkit.design.strata import Strata
from _modelkit.formula.expression import Expression
from _modelkit.formula.syntax import Terms
from _modelkit.numerics.compiled import Bools, Floats, Ints, ints
from curetree.incidence.tree.covariates import SplitVariable


class Relations(NamedTuple):
    """What new rows must obey if their predictions are not to depend on the columns left out."""

    aliases: Aliases  # named as in `params`
    levels: Floats  # by stratum: the share of each left-out column that a baseline took up


@dataclasses.dataclass(frozen=True)
class Columns:
    """A part's matrix on the fitted rows. The part's columns are some of those `offered`."""

    matrix: Floats
    names: list[str]
    offered: list[str]
    design: Design | None = None  # None for a model built from arrays
    left_out: tuple[str, ...] = ()
    strata: Strata | None = None
    relations: Relations | None = None
    beside: "Columns | None" = None  # a tree's `always`, or a distribution's `shape`

    @classmethod
    def from_terms(cls, terms: Terms, frame: Frame, *, intercept: bool, level_codes: bool) -> Self:
        """Without `intercept` the part has a level of its own, and contrasts allow for that."""
        terms = terms if intercept else terms._replace(intercept=True)
        design, matrix = learn_design(terms, frame, level_codes=level_codes)
        first = 0 if intercept else 1
        return cls(matrix[:, first:], design.names[first:], design.names, design)

    @classmethod
    def from_array(cls, matrix: Floats, offered: list[str], *, intercept: bool) -> Self:
        """A leading column of ones is the intercept, which is added or removed as needed."""
        first = int(bool(offered) and bool((matrix[:, 0] == 1).all()))
        if not intercept:
            return cls(matrix[:, first:], offered[first:], offered)
        if first:
            return cls(matrix, offered, offered)
        if INTERCEPT in offered:
            raise ValueError(f"A column named {INTERCEPT!r} must come first and hold only ones.")
        return cls(np.column_stack((np.ones(len(matrix)), matrix)), [INTERCEPT, *offered], offered)

    def named(self, names: list[str]) -> Self:
        """Of a model built from arrays, these columns alone."""
        matrix = self.matrix[:, [self.names.index(name) for name in names]]
        return dataclasses.replace(self, matrix=matrix, names=names)

    @property
    def has_intercept(self) -> bool:
        return bool(self.names) and bool((self.matrix[:, 0] == 1).all())

    @property
    def levels(self) -> dict[str, tuple[Hashable, ...]]:
        return {} if self.design is None else self.design.levels

    @property
    def variables(self) -> list[SplitVariable]:
        """The columns as a tree knows them, with the levels that any codes stand for."""
        levels = {name: tuple(map(str, values)) for name, values in self.levels.items()}
        own = [SplitVariable(name, levels.get(name)) for name in self.names]
        return own + list(map(SplitVariable, self.beside_names))

    @property
    def beside_names(self) -> list[str]:
        return self.beside.names if self.beside else []

    @property
    def all_left_out(self) -> list[str]:
        return [*self.left_out, *(self.beside.left_out if self.beside else ())]

    @property
    def coded(self) -> Floats:
        """`matrix`, and then the columns `beside` it or the stratum's code."""
        if self.beside is not None:
            return np.column_stack((self.matrix, self.beside.matrix))
        if self.strata is None:
            return self.matrix
        return np.column_stack((self.matrix, self.strata.codes))

    @property
    def expressions(self) -> list[Expression]:
        """What a formula reads from new rows."""
        strata = [] if self.strata is None else [v.expression for v in self.strata.variables]
        beside = self.beside.expressions if self.beside else []
        return [*(self.design.expressions if self.design else []), *strata, *beside]

    def as_table(self) -> pd.DataFrame:
        """The fitted rows of a model built from arrays. A column that was left out is 0."""
        table = pd.DataFrame(self.coded, columns=[*self.names, *self.beside_names])
        return table.loc[:, ~table.columns.duplicated()].reindex(
            columns=self.offered, fill_value=0.0
        )

    def without_rows(self) -> Self:
        """The same columns of no patients, which read new rows as these do."""
        strata = self.strata and self.strata._replace(codes=np.empty(0, dtype=np.int64))
        matrix, beside = np.empty((0, len(self.names))), self.beside and self.beside.without_rows()
        return dataclasses.replace(self, matrix=matrix, strata=strata, beside=beside)

    def with_beside(self, beside: "Columns", role: str) -> Self:
        """With those columns of `beside` that add something."""
        beside = beside.independent(role, beside_constant=True)
        return dataclasses.replace(self, beside=beside) if beside.names else self

    def read_offered(self, offered: Floats) -> Floats:
        """`coded` for new rows of a model built from arrays."""
        return np.hstack([own.pick(offered) for own in (self, self.beside) if own])

    def read_frame(self, frame: Frame) -> Floats:
        """`coded` for new rows of a formula's data."""
        assert self.design is not None
        if self.beside is not None:
            return np.hstack((self.pick(self.design.matrix(frame)), self.beside.read_frame(frame)))
        if self.strata is None:
            return self.pick(self.design.matrix(frame))
        codes = self.strata.read(frame)
        return np.column_stack((self.pick(self.design.matrix(frame), ints(codes)), codes))

    def independent(self, role: str, *, beside_constant: bool) -> Self:
        """Without the columns that add nothing to those before them, which are named."""
        matrix, origins = self.matrix, self.matrix[:1] * beside_constant
        if self.strata is not None:  # Only differences within a stratum count.
            origins = matrix[np.unique(self.strata.codes, return_index=True)[1]]
            matrix = matrix - origins[self.strata.codes]
        keep = independent_columns(matrix, beside_constant=beside_constant)
        if keep.all():
            return self
        kept = self.only(keep, role)
        warnings.warn(left_out_note(list(kept.left_out)), CollinearityWarning, stacklevel=6)
        names = [f"{role}:{name}" for name in self.names]
        aliases = find_aliases(matrix - origins[:1] * (self.strata is None), keep, names)
        levels = origins[:, ~keep] - origins[:, np.isin(names, aliases.kept)] @ aliases.weights
        rounding = 1e-10 * np.abs(origins[:, ~keep]).max(axis=0)
        aliases = aliases._replace(slack=aliases.slack + rounding)
        return dataclasses.replace(kept, relations=Relations(aliases, levels))

    def only(self, keep: Bools, role: str) -> Self:
        """The columns in `keep`, with the others named in `left_out`."""
        names = np.array(self.names, dtype=object)
        left_out = tuple(f"{role}:{name}" for name in names[~keep])
        return dataclasses.replace(
            self, matrix=self.matrix[:, keep], names=list(names[keep]), left_out=left_out
        )

    def term_columns(self, role: str) -> dict[str, list[str]]:
        """The entries of `params` that each term owns, and those that it would but for aliasing."""
        aliased = self.relations.aliases.left_out if self.relations else []
        own = [*self.names, *(name.partition(":")[2] for name in aliased)]
        terms, used = self.design.term_columns if self.design else {n: [n] for n in own}, set(own)
        return {
            f"{role}:{term}": [f"{role}:{name}" for name in names if name in used]
            for term, names in terms.items()
            if used.intersection(names)
        }

    def pick(self, offered: Floats, stratum: Ints | int = 0) -> Floats:
        """The part's columns, from a matrix of all those offered. NaN in rows with no estimate."""
        positions = {name: j for j, name in enumerate(self.offered)}
        with_ones = np.column_stack((offered, np.ones(len(offered))))

        def named(names: list[str]) -> Floats:
            return with_ones[:, [positions.get(name, -1) for name in names]]

        matrix = named(self.names)
        if self.relations is not None:
            aliases, levels = self.relations
            rows = named([name.partition(":")[2] for name in aliases.kept + aliases.left_out])
            rows[:, len(aliases.kept) :] -= levels[stratum]
            estimable = aliases.estimable(rows)
            warn_of_inestimable_rows(estimable, aliases.left_out, stacklevel=6)
            matrix[~estimable] = np.nan
        return matrix

    def read_array(self, values: Any, argument: str) -> Floats:
        """The offered columns of new rows: by name from a table, else by position."""
        if isinstance(values, pd.DataFrame):
            named = values.rename(columns=str)
            absent = [name for name in self.offered if name not in named]
            if not absent:
                values = named[self.offered]
            elif any(isinstance(name, str) for name in values):
                raise ValueError(f"{argument} needs the columns {self.offered} but lacks {absent}.")
        matrix, _ = named_matrix(values, argument, "x")
        if matrix.shape[1] != len(self.offered):
            raise ValueError(
                f"{argument} needs a row for each patient with the columns {self.offered}, but "
                f"has the shape {matrix.shape}."
            )
        return matrix
