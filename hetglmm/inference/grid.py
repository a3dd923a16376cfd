"""The reference grid of emmeans: each factor at its levels, and each covariate at its mean."""

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np
import pandas as pd

from _modelkit.data.values import Values, did_you_mean, find_levels, is_text, listing
from _modelkit.design.table import Table
from _modelkit.formula.lookups import FEW
from _modelkit.limits import refuse_over
from _modelkit.numerics.compiled import Bools, Floats
from hetglmm.design.matrices import DISPERSION, Column
from hetglmm.design.pairs import pair_name
from hetglmm.design.recipe import ArrayRecipe, FormulaRecipe
from hetglmm.design.specification import FittedRows, Specification

MAX_POINTS = 1_000_000
_AT_ONCE = 2_000  # points, up to which terms share one grid
_OFFSET = "offset"

Typical = dict[str, list[Any]]


def typical_values(spec: Specification, rows: FittedRows, in_model: Bools) -> Typical:
    """Of each variable that a mean reads, but for those whose levels the design already has.

    As in emmeans, a number with two values is a factor. Labels that may name patients stay out.
    """
    matrices, found = rows.matrices, dict[str, list[Any]]()
    weights = matrices.frequencies * (matrices.response.trials > 0)
    sides = [c for c in spec.sides if c.bar != DISPERSION]
    columns = [c for c, is_in in zip(spec.fixed, in_model, strict=True) if is_in] + sides
    values = [*matrices.fixed.values.T[in_model], *matrices.W.T[: len(sides)]]
    known = dict(rows.variables)
    for column, own in zip(columns, values, strict=True):
        if column.pair is None:
            known.setdefault(column.source, own)
        elif ":" not in column.term:
            found[pair_name(column.pair)] = [float(np.average(own, weights=weights))]
    if isinstance(spec.recipe, ArrayRecipe):
        if spec.recipe.has_offset:
            found[_OFFSET] = [float(np.average(matrices.offset, weights=weights))]
        names = [column.source for column in columns + left_out(spec) if column.source in known]
        return found | {name: _typical(known[name], weights, 0, True) for name in names}
    n_levels, declared = _counts_of_levels(spec.recipe), _declared_levels(spec.recipe)
    parts = spec.recipe.parts
    grouped = {name for part in parts.values() for name in part.columns}
    alone = {
        name for g in spec.groupings if len(g.parts) == 1 for name in parts[g.parts[0]].columns
    }
    for name in variables_of(spec, columns + left_out(spec)):
        if name in known and name not in declared and np.ndim(known[name]) == 1:
            may_list = name not in (grouped if is_text(known[name]) else alone)
            found[name] = _typical(known[name], weights, n_levels.get(name, 0), may_list)
    return {name: own for name, own in found.items() if own}


def _typical(values: Values, weights: Floats, n_levels: int, may_list: bool) -> list[Any]:
    count, most = len(pd.unique(values)), min(FEW, len(values) // 2) if is_text(values) else 2
    if count == n_levels or (may_list and count <= most):
        return list(find_levels(values)[1])
    if is_text(values):
        return []
    if values.dtype.kind in "mM":
        times = pd.Series(values)
        return [times.iloc[0] + ((times - times.iloc[0]) * (weights / weights.sum())).sum()]
    seen = ~np.isnan(numbers := np.asarray(values, dtype=float))
    return [float(np.average(numbers[seen], weights=weights[seen]))]


def _counts_of_levels(recipe: FormulaRecipe) -> dict[str, int]:
    """Of the categorical terms that read one column, such as `C(dose)`."""
    variables = (v for design in recipe.designs.values() for v in design.variables.values())
    return {
        own.expression.columns[0]: len(own.levels)
        for own in variables
        if own.levels and len(own.expression.columns) == 1
    }


def _declared_levels(recipe: FormulaRecipe) -> Typical:
    """Of the columns that are categorical terms as they stand."""
    return {
        own.expression.columns[0]: list(own.levels)
        for design in recipe.designs.values()
        for own in design.variables.values()
        if own.levels and own.expression.python is None
    }


def left_out(spec: Specification) -> list[Column]:
    """The redundant columns of the mean."""
    lost = (c for own in spec.redundant for c in own.columns[len(own.aliases.kept) :])
    return [column for column in lost if DISPERSION < column.bar < 0]


def variables_of(spec: Specification, columns: Sequence[Column], offset: bool = True) -> list[str]:
    """The caller's columns that these are made from."""
    if isinstance(recipe := spec.recipe, ArrayRecipe):
        return list(dict.fromkeys(column.source for column in columns))
    designs = [
        recipe.designs[bar].narrowed({column.source for column in columns if column.bar == bar})
        for bar in dict.fromkeys(column.bar for column in columns)
    ]
    expressions = [e for design in designs for e in design.expressions]
    expressions += recipe.offsets * offset
    return list(dict.fromkeys(name for own in expressions for name in own.columns))


class Grid:
    """Every combination of the variables' values. Those of `targets` are not averaged over.

    Attributes
    ----------
    values : dict
        Of each variable.
    """

    def __init__(
        self,
        spec: Specification,
        typical: Typical,
        columns: Sequence[Column],
        targets: Sequence[str],
        at: Mapping[str, Any],
    ) -> None:
        self._spec, self._targets, self._typical = spec, list(targets), typical
        every = variables_of(spec, [*spec.fixed, *left_out(spec), *columns])
        every += [_OFFSET] * (isinstance(spec.recipe, ArrayRecipe) and spec.recipe.has_offset)
        for name in {*targets, *at}.difference(every):
            raise ValueError(
                f"The fixed effects do not read {name!r}. "
                + (did_you_mean(name, every) or f"They read {listing(every, 12) or 'nothing'}.")
            )
        if len(set(targets)) < len(targets):
            raise ValueError("Name each variable once, either to compare or in by=.")
        known = _declared_levels(spec.recipe) if isinstance(spec.recipe, FormulaRecipe) else {}
        known |= typical
        known |= {name: _listed(name, own, known.get(name)) for name, own in at.items()}
        names = dict.fromkeys([*targets, *variables_of(spec, columns), *{_OFFSET} & {*every}])
        if lacking := [name for name in names if name not in known]:
            raise ValueError(
                f"These results hold no typical value of {listing(lacking)}. Give one, or a "
                f"list, as in at={{{lacking[0]!r}: ...}}."
            )
        self.values = {name: known[name] for name in names}
        self._controls: dict[str, Any] = {}
        for name in targets:
            self._take_coding(name, keeps_order=name in at)

    def _take_coding(self, name: str, keeps_order: bool) -> None:
        """The order of a target's levels, and its reference, are those of its term in the model."""
        if not isinstance(recipe := self._spec.recipe, FormulaRecipe):
            return
        design, values = recipe.designs[-1], self.values[name]
        for code, own in design.variables.items():
            if not (own.levels and own.expression.columns == (name,)):
                continue
            frame = Table(pd.DataFrame({name: values})).new_rows([own.expression])
            if not frame.kept.all() or len(set(codes := own.data(frame))) < len(values):
                continue
            if not keeps_order:
                self.values[name] = [values[k] for k in np.argsort(codes)]
            for block in design.blocks:
                # Polynomial contrasts may have a row of zeros too.
                if (coding := block.contrasts.get(code)) is not None and coding.min() >= 0:
                    for k in np.flatnonzero(~coding[codes].any(axis=1)):
                        self._controls[name] = values[k]
            return

    def reference(self, names: Sequence[str]) -> int:
        """The row of their `table` at which each is at its reference, or else its first value."""
        sizes = [len(self.values[name]) for name in names]
        places = [self.values[n].index(self._controls.get(n, self.values[n][0])) for n in names]
        return int(np.ravel_multi_index(places, sizes, order="F")) if names else 0

    def table(self, names: Sequence[str]) -> pd.DataFrame:
        """Their combinations, with the first changing fastest."""
        sizes = [len(self.values[name]) for name in names]
        remedy = "Hold some variables at one value with at=, or use which='linear'."
        refuse_over(MAX_POINTS, math.prod(sizes), "combinations of the variables", remedy)
        rows, columns, run = np.arange(math.prod(sizes)), {}, 1
        for name, size in zip(names, sizes, strict=True):
            columns[name], run = pd.Series(self.values[name]).array[rows // run % size], run * size
        return pd.DataFrame(columns, rows)

    def points(self, columns: Sequence[Column]) -> tuple[Floats, Floats]:
        """The columns and the offset: by the averaged variables, then by the targets."""
        read = {*variables_of(self._spec, columns), _OFFSET}
        others = [name for name in self.values if name in read and name not in self._targets]
        table = self.table([*self._targets, *others])
        if isinstance(recipe := self._spec.recipe, ArrayRecipe):
            values = table[[column.source for column in columns]].to_numpy(dtype=float)
            offsets = table[_OFFSET].to_numpy(float) if recipe.has_offset else np.zeros(len(table))
        else:
            new = recipe.new_rows(table, [c._replace(pair=None) for c in columns], False, {})
            if not new.frame.kept.all():
                raise ValueError("Some terms have no value at these points. Check at=.")
            values, offsets = new.columns * [self._share(c) for c in columns], new.offset
        shape = -1, math.prod(len(self.values[name]) for name in self._targets)
        offsets = offsets.reshape(shape)
        return values.reshape(*offsets.shape, len(columns)), offsets

    def averages(self, columns: Sequence[Column]) -> tuple[Floats, Floats]:
        """Of `points` for each target. A term is averaged over its own variables alone."""
        terms: dict[str, list[int]] = {}
        for j, column in enumerate(columns):
            terms.setdefault(column.term, []).append(j)
        batches: list[list[int]] = [[]]
        crossed: set[str] = set()
        is_small = self._size(self.values) <= _AT_ONCE
        for places in terms.values():
            own = () if is_small else variables_of(self._spec, [columns[j] for j in places], False)
            if batches[-1] and self._size(crossed.union(own)) > max(_AT_ONCE, self._size(crossed)):
                batches.append([])
                crossed = set()
            batches[-1] += places
            crossed.update(name for name in own if len(self.values[name]) > 1)
        parts = [self.points([columns[j] for j in batch]) for batch in batches]
        values = np.hstack([own.mean(axis=0) for own, _ in parts])
        return values[:, np.argsort([j for batch in batches for j in batch])], parts[0][1].mean(0)

    def _size(self, names: Iterable[str]) -> int:
        return math.prod(len(self.values[name]) for name in {*names, *self._targets})

    def _share(self, column: Column) -> float:
        """A pair of genes is held at the share of the rows that have it."""
        if column.pair is None:
            return 1.0
        if (name := pair_name(column.pair)) not in self._typical:
            raise ValueError(f"These results hold no typical value of the pair {name}.")
        return self._typical[name][0]


def _listed(name: str, given: Any, usual: list[Any] | None) -> list[Any]:
    given = sorted(given) if isinstance(given, Set) else given if np.ndim(given) else [given]
    given = pd.to_datetime(given) if usual and isinstance(usual[0], pd.Timestamp) else given
    values = list(dict.fromkeys(pd.Series(given).tolist()))
    if not values or pd.isna(values).any():
        raise ValueError(f"at= needs a value of {name!r}, or a list of them, and none missing.")
    return values
