"""How the probability of cure depends on the caller's own variables, whatever the incidence."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from _modelkit.data.containers import unlabelled
from _modelkit.data.values import Values, find_levels, is_missing, listing
from _modelkit.design.matrix import Block, Design
from _modelkit.design.table import Table
from _modelkit.numerics.compiled import Floats, Ints, floats
from curetree import limits
from curetree.design.incidences import LogitMethod
from curetree.fitting.problem import Problem
from curetree.incidence.tree.incidence import SoftTree
from curetree.inference.fitted import FittedCure
from curetree.inference.request import Request
from curetree.inference.sampling import spread_evenly
from curetree.likelihood.parts import Incidence

_CELLS_AT_ONCE = 2_000_000
_MOST_PATIENTS = 1000  # averages over more patients use an evenly spread sample of this size
_QUANTILES = 20
_FEW_VALUES = 10
_RANGE = (0.01, 0.99)


class Variables:
    """The columns that the incidence reads, on the fitted rows."""

    def __init__(self, fitted: FittedCure) -> None:
        problem, fit = fitted.problem, fitted.on_rows
        columns, frame = problem.incidence.columns, problem.frame
        self._fitted, self._design = fitted, columns.design
        self.weight = problem.rows.by_caller(problem.rows.weight)
        active = set(columns.names)
        if problem.incidence.is_regression:
            active = {columns.names[j] for j in np.flatnonzero(fit.incidence.params)}
        elif isinstance(fit.incidence, SoftTree):
            active = {columns.names[j] for j in fit.incidence.used_columns}
        if columns.design is None:
            self.table = columns.as_table()
            self._active, self._factors = {*active, *columns.beside_names}, set()
        else:
            design = columns.design
            bars = fitted.spec.random.wanted(with_latency=False) if fitted.spec.random else []
            bars += [columns.beside.design] if columns.beside and columns.beside.design else []
            varying = [name for bar in bars for item in bar.expressions for name in item.columns]
            names = [name for item in design.expressions for name in item.columns] + varying
            self.table = pd.DataFrame(
                {name: frame.columns[name] for name in names}, range(len(frame))
            )
            self._active = {n for item in design.narrowed(active).expressions for n in item.columns}
            self._active.update(varying)
            self._factors = {
                name
                for own in (design, *bars)
                for code, variable in own.variables.items()
                for name in variable.expression.columns
                if variable.levels is not None
                and len(own.levels[code]) == self.table[name].nunique()
            }
        # Sorted, so that the sample does not depend on the order of the rows.
        order = np.lexsort(problem.z.T[::-1]) if problem.z.size else np.arange(len(frame))
        self._sample, self._shares = spread_evenly(order, self.weight, _MOST_PATIENTS)

    def request(self, table: pd.DataFrame, which: str = "cure") -> Request:
        """For a probability of the patients in `table`."""
        exog, exog_incidence = (None, table) if self._design is None else (table, None)
        return Request(exog, exog_incidence, which, None, None)

    def is_discrete(self, name: str) -> bool:
        """Whether the variable has levels, or so few values that each can be shown."""
        values = self._values(name)
        few = len(pd.unique(values)) <= _FEW_VALUES
        return few or name in self._factors or values.dtype.kind in "Ob"

    def grid(self, name: str, points: int) -> Values:
        """Every level; or `points` values from the 1st to the 99th percentile."""
        values = self._values(name)
        if self.is_discrete(name):
            return pd.Series(values).drop_duplicates().sort_values().array
        low, high = self.quantiles(name, _RANGE)
        return low + (high - low) * np.linspace(0, 1, points)

    def quantiles(self, name: str, shares: Any) -> Values:
        """Observed values, with each row counted as often as its weight says."""
        values = self._values(name)
        order = np.argsort(find_levels(values)[0], kind="stable")
        reached = self._weight_of(name)[order].cumsum()
        return values[order[reached.searchsorted(np.asarray(shares) * reached[-1])]]

    def typical(self, name: str) -> Any:
        """The commonest level, or the median."""
        values = self._values(name)
        if name in self._factors or values.dtype.kind in "Ob":
            codes = find_levels(values)[0]
            return values[np.argmax(codes == np.bincount(codes, self._weight_of(name)).argmax())]
        return self.quantiles(name, [0.5])[0]

    def importance(self) -> pd.Series:
        """The root mean variance of the cure probability as one variable alone is redrawn."""
        spreads = pd.Series(0.0, pd.Index(self.table.columns, name="variable"), name="importance")
        redrawn = self._redrawn()
        for name in self._active.intersection(self.table.columns):
            values = self._values(name)
            if self.is_discrete(name):
                grid = self.grid(name, 0)
                shares = floats(np.bincount(find_levels(values)[0], self._weight_of(name)))
            else:
                grid = self.quantiles(name, (np.arange(_QUANTILES) + 0.5) / _QUANTILES)
                shares = np.ones(_QUANTILES)
            cure, shares = redrawn(name, grid), shares / shares.sum()
            cure = cure - cure[0]  # so that no effect is exactly 0
            spreads[name] = np.sqrt(shares @ (cure - shares @ cure) ** 2 @ self._shares)
        return spreads.sort_values(ascending=False, kind="stable")

    def partial_dependence(self, names: Sequence[str], grid: Mapping[str, Any]) -> pd.Series:
        """The mean cure probability with `names` set to each combination of their values."""
        settings = self.settings(names, grid)
        index = pd.MultiIndex.from_frame(settings) if len(names) > 1 else settings[names[0]]
        return pd.Series(self._cure(settings) @ self._shares, index, name="cure")

    def settings(self, names: Sequence[str], grid: Mapping[str, Any], points: int = 0) -> Any:
        """A table of every combination, with the last variable changing fastest."""
        if not names or len(set(names)) < len(names) or not set(grid) <= set(names):
            raise ValueError(
                f"Name one or more of {listing(self.table.columns, 12)}, each once, and give a "
                "grid for those only."
            )
        points = points or (50 if len(names) == 1 else 20)
        own = {name: self.grid(name, points) for name in names}
        axes = [np.atleast_1d(grid[name]) if name in grid else own[name] for name in names]
        remedy = "Name fewer variables, or give a grid with fewer values."
        limits.refuse_over(limits.GRID_POINTS, math.prod(map(len, axes)), "combinations", remedy)
        return pd.MultiIndex.from_product(axes, names=names).to_frame(index=False)

    def _values(self, name: str) -> Values:
        """Those that are present. A term such as `is.na(x)` keeps rows that lack one."""
        if name not in self.table:
            raise ValueError(
                f"{name!r} is not a variable of the incidence, which has "
                f"{listing(self.table.columns, 12) or 'none'}. Give a column's name, not a term."
            )
        column = self.table[name][~is_missing(unlabelled(self.table[name]))]
        return column.to_numpy() if column.dtype.kind in "bif" else column.array

    def _weight_of(self, name: str) -> Floats:
        """The weight of each of `_values`."""
        return self.weight[~is_missing(unlabelled(self.table[name]))]

    def _cure(self, settings: pd.DataFrame) -> Floats:
        """Settings by sampled patients."""
        tables = _with_settings(self.table.take(self._sample), settings, self.table.shape[1])
        cure = [self._fitted.predict(self.request(table)).to_numpy() for table in tables]
        return np.concatenate(cure).reshape(len(settings), len(self._sample))

    def _redrawn(self) -> Callable[[str, Values], Floats]:
        """`_cure` for the values of one variable."""
        problem, incidence = self._fitted.problem, self._fitted.on_rows.incidence
        if problem.incidence.is_regression and not problem.spec.random:
            return _RedrawnRegression(problem, incidence, self.table, self._sample).cure
        return lambda name, values: self._cure(pd.DataFrame({name: values}))


def _with_settings(
    patients: pd.DataFrame, settings: pd.DataFrame, width: int
) -> Iterator[pd.DataFrame]:
    """All `patients` under each row of `settings`, in tables small enough for `width` columns."""
    size = len(patients)
    step = max(1, _CELLS_AT_ONCE // (size * width))
    for first in range(0, len(settings), step):
        some = settings.iloc[first : first + step]
        table = patients.take(np.tile(np.arange(size), len(some))).reset_index(drop=True)
        for name, values in some.items():
            table[name] = values.array.repeat(size)
        yield table


class _RedrawnRegression:
    """A regression's predictions for `rows` of `table` as one variable changes.

    Only the terms that hold the variable are built again, so the cost for all variables is linear
    in their number.
    """

    def __init__(
        self, problem: Problem, incidence: Incidence, table: pd.DataFrame, rows: Ints
    ) -> None:
        method, scaling = problem.incidence, problem.spec.incidence.scaling
        assert isinstance(method, LogitMethod) and scaling is not None
        columns = method.columns
        self._link, self._design, self._table = method.link, columns.design, table.take(rows)
        self._linear = problem.z[rows] @ incidence.params
        slopes = incidence.params / scaling.spread
        self._slopes = dict(zip(columns.names, slopes, strict=True))
        self._blocks: dict[str, list[Block]] = defaultdict(list)
        if design := columns.design:
            for block in design.blocks:
                read = (design.variables[code].expression.columns for code in block.contrasts)
                for name in set().union(*read):
                    self._blocks[name].append(block)

    def cure(self, name: str, values: Values) -> Floats:
        """The probability of cure with `name` set to each of `values`: values by patients."""
        if self._design is None:
            change = self._slopes[name] * (np.asarray(values)[:, None] - self._table[name].values)
        else:
            blocks, variables = self._blocks[name], self._design.variables
            design = Design({code: variables[code] for b in blocks for code in b.contrasts}, blocks)
            own = self._table[list({c for item in design.expressions for c in item.columns})]
            tables = _with_settings(own, pd.DataFrame({name: values}), len(design.names))
            redrawn = np.concatenate([self._terms(design, table) for table in tables])
            change = redrawn.reshape(len(values), -1) - self._terms(design, own)
        return expit(-self._link(self._linear + change)[0])

    def _terms(self, design: Design, table: pd.DataFrame) -> Floats:
        """The share of the linear predictor that comes from `design`."""
        frame = Table(table).new_rows(design.expressions)
        slopes = [self._slopes.get(column, 0.0) for column in design.names]
        return frame.spread(design.matrix(frame) @ slopes, "terms").to_numpy()
