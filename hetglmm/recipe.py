"""How a fitted model builds its columns from new rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from _modelkit.arrays import named_matrix, shared_index, vector_table
from _modelkit.compiled import Floats
from _modelkit.design import Design
from _modelkit.expression import Expression
from _modelkit.frame import Frame, bare
from _modelkit.table import Table, as_dataframe
from _modelkit.values import Values, as_numbers, listing
from hetglmm.genes import read_genes
from hetglmm.matrices import Column


class NewRows(NamedTuple):
    """The complete rows. `groups` has the grouping factor's parts, if they were given."""

    frame: Frame
    columns: Floats
    offset: Floats
    groups: list[Values] | None


class FormulaRecipe(NamedTuple):
    """For a model built from a formula."""

    designs: dict[int, Design]  # by `Column.bar`
    offsets: tuple[Expression, ...]
    group: tuple[Expression, ...]

    def new_rows(
        self, exog: Any, wanted: Sequence[Column], with_groups: bool, arrays: dict[str, Any]
    ) -> NewRows:
        """The `wanted` columns. Variables that they do not use may be absent or incomplete."""
        if arrays:
            raise TypeError(f"This model reads {listing(arrays)} from the table, by its formula.")
        table = Table(exog)
        designs = {
            bar: design.narrowed({column.source for column in wanted if column.bar == bar})
            for bar, design in self.designs.items()
        }
        group = self.group if with_groups and self._has_group_columns(table) else ()
        genes = read_genes(table, {gene for column in wanted for gene in column.pair or ()})
        needed = [e for design in designs.values() for e in design.expressions]
        frame = table.new_rows(
            [*needed, *self.offsets, *group], genes.isna().to_numpy().any(axis=1)
        )
        if not len(frame):
            return NewRows(frame, np.empty((0, len(wanted))), np.empty(0), None)

        sources = {
            (bar, name): values
            for bar, design in designs.items()
            for name, values in zip(design.names, design.matrix(frame).T, strict=True)
        }
        columns = np.empty((len(frame), len(wanted)), order="F")
        for j, column in enumerate(wanted):
            columns[:, j] = sources[column.bar, column.source]
            if column.pair:
                first, second = (genes[gene].to_numpy()[frame.kept] for gene in column.pair)
                columns[:, j] *= first > second
        offsets = (as_numbers(frame.evaluate(e), e.code, frame.index) for e in self.offsets)
        groups = [bare(frame.evaluate(expression)) for expression in group]
        return NewRows(frame, columns, sum(offsets, np.zeros(len(frame))), groups or None)

    def _has_group_columns(self, table: Table) -> bool:
        names = [name for expression in self.group for name in expression.columns]
        # `Study` for `study` is a slip to report, not a wish to integrate over the groups.
        present = {str(name).strip().casefold() for name in table.data.columns}
        return any(name.strip().casefold() in present for name in names)


class ArrayRecipe(NamedTuple):
    """For a model built from arrays."""

    fixed_names: list[str]
    random_names: list[str]
    exog_re_names: list[str] | None  # as the caller named them; None for a random intercept
    has_offset: bool

    def new_rows(
        self, exog: Any, wanted: Sequence[Column], with_groups: bool, arrays: dict[str, Any]
    ) -> NewRows:
        """The `wanted` columns, from `exog` and any of `groups`, `exog_re` and `offset`."""
        if np.shape(exog) == (len(self.fixed_names),) and len(self.fixed_names) > 1:
            exog = as_dataframe(exog) if isinstance(exog, pd.Series) else np.atleast_2d(exog)
        index = shared_index(exog=exog, **arrays)
        if self.has_offset and "offset" not in arrays:
            raise ValueError("This model was fitted with an offset, so give offset= for new rows.")
        sources = _by_name(exog, "exog", self.fixed_names, self.fixed_names)
        if self.exog_re_names is None:
            sources |= dict.fromkeys(self.random_names, np.ones(len(index)))
        elif "exog_re" in arrays:
            sources |= _by_name(arrays["exog_re"], "exog_re", self.exog_re_names, self.random_names)
        if any(column.source not in sources for column in wanted):
            raise ValueError("Give exog_re= for the new rows: exog lacks some random columns.")
        columns = np.array([sources[c.source] for c in wanted]).reshape(len(wanted), len(index)).T

        used = {"offset", "groups"} if with_groups else {"offset"}
        vectors = {name: values for name, values in arrays.items() if name in used}
        table = vector_table(vectors, index)
        frame = table.new_rows(map(table.expression, vectors), np.isnan(columns).any(axis=1))
        offset = frame.columns.get("offset", np.zeros(len(frame)))
        groups = [frame.columns["groups"]] if "groups" in vectors else None
        return NewRows(
            frame, columns[frame.kept], as_numbers(offset, "offset", frame.index), groups
        )


def _by_name(
    values: Any, argument: str, expected: list[str], names: list[str]
) -> dict[str, Floats]:
    if hasattr(values, "columns"):
        values = as_dataframe(values).rename(columns=str)
        absent = [name for name in expected if name not in values]
        if not absent:
            values = values[expected]
        elif not values.columns.str.isdigit().all():
            raise ValueError(
                f"{argument} lacks the columns {listing(absent)}. Name them as in the fit, or give "
                "a plain array in the fit's order."
            )
    matrix, _ = named_matrix(values, argument, "x")
    if matrix.shape[1] != len(expected):
        raise ValueError(
            f"{argument} needs {len(expected)} columns ({listing(expected)}), not "
            f"{matrix.shape[1]}."
        )
    return dict(zip(names, matrix.T, strict=True))
