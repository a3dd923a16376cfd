"""The same patients, with some of their variables set to other values."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import expit

from _modelkit.data.values import Values
from _modelkit.design.matrix import Block, Design
from _modelkit.design.table import Table
from _modelkit.numerics.compiled import Floats, Ints
from curetree.design.incidences import LogitMethod
from curetree.fitting.problem import Problem
from curetree.likelihood.parts import Incidence

_CELLS_AT_ONCE = 2_000_000


def with_settings(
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


class RedrawnRegression:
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
            tables = with_settings(own, pd.DataFrame({name: values}), len(design.names))
            redrawn = np.concatenate([self._terms(design, table) for table in tables])
            change = redrawn.reshape(len(values), -1) - self._terms(design, own)
        return expit(-self._link(self._linear + change)[0])

    def _terms(self, design: Design, table: pd.DataFrame) -> Floats:
        """The share of the linear predictor that comes from `design`."""
        frame = Table(table).new_rows(design.expressions)
        slopes = [self._slopes.get(column, 0.0) for column in design.names]
        return frame.spread(design.matrix(frame) @ slopes, "terms").to_numpy()
