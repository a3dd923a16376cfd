"""How a fitted model builds its columns from new rows."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from _modelkit.data.containers import all_as_pandas, as_dataframe
from _modelkit.data.values import Values, as_numbers, listing
from _modelkit.design.arrays import named_matrix, shared_index, vector_table
from _modelkit.design.frame import Frame, bare
from _modelkit.design.matrix import INTERCEPT, Design
from _modelkit.design.table import Table
from _modelkit.formula.expression import Expression
from _modelkit.numerics.compiled import Floats
from hetglmm.design.matrices import Column
from hetglmm.design.sides import BARS
from hetglmm.genes.platforms import refuse_absent_columns, signature_genes


class NewRows(NamedTuple):
    """The complete rows. `groups` has the parts of each grouping factor that was given."""

    frame: Frame
    columns: Floats
    offset: Floats
    groups: dict[str, list[Values]]


class FormulaRecipe(NamedTuple):
    """For a model built from a formula."""

    designs: dict[int, Design]  # by `Column.bar`
    offsets: tuple[Expression, ...]
    parts: dict[str, Expression]  # of the grouping factors, by their code
    factors: dict[str, tuple[str, ...]]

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
        factors = self._factors_in(table) if with_groups else {}
        group = {code: self.parts[code] for parts in factors.values() for code in parts}
        genes = signature_genes(table, {gene for column in wanted for gene in column.pair or ()})
        needed = [e for design in designs.values() for e in design.expressions]
        refuse_absent_columns(table, (name for e in needed for name in e.columns))
        frame = table.new_rows(
            [*needed, *self.offsets, *group.values()], genes.isna().to_numpy().any(axis=1)
        )
        if not len(frame):
            return NewRows(frame, np.empty((0, len(wanted))), np.empty(0), {})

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
        labels = {code: bare(frame.evaluate(expression)) for code, expression in group.items()}
        groups = {name: [labels[code] for code in parts] for name, parts in factors.items()}
        return NewRows(frame, columns, sum(offsets, np.zeros(len(frame))), groups)

    def _factors_in(self, table: Table) -> dict[str, tuple[str, ...]]:
        """The factors to read. Half of one is an error, unless that half is a factor itself."""
        # `Study` for `study` is a slip to report, not a wish to integrate over the groups.
        columns = {str(name).strip().casefold() for name in table.data.columns}
        present = {
            code
            for code, expression in self.parts.items()
            if any(name.strip().casefold() in columns for name in expression.columns)
        }
        strays = present.difference(*filter(present.issuperset, self.factors.values()))
        return {
            name: parts
            for name, parts in self.factors.items()
            if present.issuperset(parts) or strays.intersection(parts)
        }


class ArrayRecipe(NamedTuple):
    """For a model built from arrays."""

    fixed_names: list[str]
    factors: list[str]  # in the caller's order
    random_names: dict[str, list[str]]  # in the model's order
    exog_re_names: dict[str, list[str]]  # as the caller named them; absent for a random intercept
    has_offset: bool
    # Of the zero inflation and the dispersion: their columns as the caller named them, and sources.
    side_names: Mapping[str, tuple[list[str], list[str]]] = {}

    def new_rows(
        self, exog: Any, wanted: Sequence[Column], with_groups: bool, arrays: dict[str, Any]
    ) -> NewRows:
        """The `wanted` columns, from `exog` and the other arrays that the model was given."""
        exog, *given = all_as_pandas(exog, *arrays.values())
        arrays = dict(zip(arrays, given, strict=True))
        if np.shape(exog) == (len(self.fixed_names),) and len(self.fixed_names) > 1:
            exog = as_dataframe(exog) if isinstance(exog, pd.Series) else np.atleast_2d(exog)
        if self.has_offset and "offset" not in arrays:
            raise ValueError("This model was fitted with an offset, so give offset= for new rows.")
        labels = self._labels(arrays.get("groups")) if with_groups else {}
        keys = {name: "groups" + f"_{k + 1}" * (len(labels) > 1) for k, name in enumerate(labels)}
        vectors = {keys[name]: values for name, values in labels.items()}
        vectors |= {"offset": arrays["offset"]} if "offset" in arrays else {}
        effects = by_factor_name(arrays.get("exog_re"), self.factors)
        index = shared_index(
            exog=exog, **vectors, **{f"exog_re of {n}": effects[n] for n in effects}
        )
        sources = self._sources(exog, effects, len(index))
        for name in {*self.side_names, *(arrays.keys() & BARS.keys())}:
            sources[BARS[name]] = self._side_sources(name, arrays.get(name), exog, sources[-1])
        for bar in {column.bar for column in wanted if column.source not in sources[column.bar]}:
            name, kind = next(
                ((n, "of its") for n in BARS if BARS[n] == bar), ("exog_re", "random")
            )
            raise ValueError(f"Give {name}= for the new rows: exog lacks some {kind} columns.")
        columns = np.array([sources[column.bar][column.source] for column in wanted])
        columns = columns.reshape(len(wanted), len(index)).T

        table = vector_table(vectors, index)
        frame = table.new_rows(map(table.expression, vectors), np.isnan(columns).any(axis=1))
        offset = frame.columns.get("offset", np.zeros(len(frame)))
        groups = {name: [frame.columns[key]] for name, key in keys.items()}
        return NewRows(
            frame, columns[frame.kept], as_numbers(offset, "offset", frame.index), groups
        )

    def _side_sources(
        self, name: str, given: Any, exog: Any, fixed: dict[str, Floats]
    ) -> dict[str, Floats]:
        if given is None:
            return fixed
        if name not in self.side_names:
            raise ValueError(f"This model was fitted without {name}=, so leave it out.")
        shared_index(exog=exog, **{name: given})
        return _by_name(given, name, *self.side_names[name])

    def _labels(self, groups: Any) -> dict[str, Any]:
        """Each given factor's labels, matched by name, or by position if there are no names."""
        labels = group_columns(groups)
        if len(labels) == len(self.factors) and (
            len(labels) == 1 or list(labels) == _unnamed(len(labels))
        ):
            return dict(zip(self.factors, labels.values(), strict=True))
        if not set(labels) <= set(self.factors):
            raise ValueError(
                f"groups has {listing(labels)}, but the grouping factors are "
                f"{listing(self.factors) or 'none'}. Name them as in the fit."
            )
        return labels

    def _sources(
        self, exog: Any, effects: dict[str, Any], n_rows: int
    ) -> dict[int, dict[str, Floats]]:
        """The columns that are at hand for each `Column.bar`."""
        fixed = _by_name(exog, "exog", self.fixed_names, self.fixed_names)
        sources = {-1: {INTERCEPT: np.ones(n_rows)} | fixed}
        for bar, (factor, names) in enumerate(self.random_names.items()):
            if factor not in self.exog_re_names:
                sources[bar] = dict.fromkeys(names, np.ones(n_rows))
            elif factor in effects:
                sources[bar] = _by_name(
                    effects[factor], "exog_re", self.exog_re_names[factor], names
                )
            else:
                sources[bar] = fixed
        return sources


def group_columns(groups: Any) -> dict[str, Any]:
    """The argument `groups` as each factor's labels under its name."""
    if groups is None:
        return {}
    if isinstance(groups, Mapping) or hasattr(groups, "columns"):
        named = groups if isinstance(groups, Mapping) else as_dataframe(groups)
        columns = list(named.items())
    elif isinstance(groups, list | tuple) and groups and getattr(groups[0], "ndim", 0) == 1:
        columns = [(getattr(values, "name", None), values) for values in groups]
    elif np.ndim(groups) == 2:
        columns = [(None, values) for values in np.asarray(groups).T]
    else:
        columns = [(getattr(groups, "name", None), groups)]
    labels = {
        name if isinstance(name, str) and name else default: values
        for (name, values), default in zip(columns, _unnamed(len(columns)), strict=True)
    }
    if len(labels) < len(columns):
        raise ValueError("groups has more than one factor of the same name. Rename them.")
    return labels


def by_factor_name(exog_re: Any, factors: list[str]) -> dict[str, Any]:
    """The argument `exog_re` as the random-effect columns of each factor that has any given."""
    if exog_re is None:
        return {}
    if not isinstance(exog_re, Mapping) and len(factors) == 1:
        return {factors[0]: exog_re}
    if not isinstance(exog_re, Mapping) or not set(exog_re) <= set(factors):
        raise ValueError(
            "exog_re must be a dict from the names of grouping factors "
            f"({listing(factors) or 'none'}) to their columns. A factor that it leaves out has a "
            "random intercept."
        )
    return {name: values for name, values in exog_re.items() if values is not None}


def _unnamed(n_factors: int) -> list[str]:
    return ["group"] if n_factors == 1 else [f"group{k + 1}" for k in range(n_factors)]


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
