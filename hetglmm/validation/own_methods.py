"""The user's own functions as methods of `leave_one_study_out`."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from _modelkit.data.values import listing
from _modelkit.design.table import Table
from _modelkit.numerics.compiled import Floats
from hetglmm.design.formula import read_formula
from hetglmm.design.intake import Intake
from hetglmm.design.response import COX
from hetglmm.validation.comparators import Forecast, Trial
from hetglmm.validation.own_curves import survival_at
from hetglmm.validation.own_levels import level_probabilities
from hetglmm.validation.samples import Ranking

Predictor = Callable[[pd.DataFrame, pd.DataFrame], Any]


class Tables(NamedTuple):
    """The rows in use, and which of their columns a held-out table may show."""

    rows: pd.DataFrame
    shown: list[bool]

    @classmethod
    def of(cls, table: Table, intake: Intake, weights: Any, freq_weights: Any) -> "Tables":
        formula = read_formula(table, [w for w in (weights, freq_weights) if isinstance(w, str)])
        response = formula.outcome
        # The baseline of `I(after - before) ~ before` is a predictor too.
        hidden = set(table.columns_of(response))
        hidden -= set(table.columns_of(code for code in formula.codes if code not in response))
        if isinstance(freq_weights, str):
            hidden.add(freq_weights)  # in a table of counts, they tell how often each outcome came
        rows = table.data.copy(deep=False)
        for name, values in table.adopted.items():
            if np.ndim(values) == 1:
                rows[name] = values
        return cls(rows.loc[intake.kept], [str(name) not in hidden for name in rows.columns])


@dataclasses.dataclass(frozen=True)
class OwnMethod:
    """Calls `function` on copies of a fold's tables, and checks what it returns."""

    name: str
    function: Predictor
    tables: Tables

    def __call__(self, trial: Trial) -> Forecast:
        rows, shown = self.tables
        held_out = rows.loc[trial.held, shown]
        tables, family = (
            (rows.loc[~trial.held].copy(), held_out.copy()),
            trial.training.response.family,
        )
        for table in tables if trial.horizon >= 0.0 else ():
            table.attrs["horizon"] = trial.horizon
        given = self.function(*tables)
        if family.is_ordinal:
            given = self._aligned(given, held_out.index)
            return Forecast(level_probabilities(given, trial, self.name))
        survival = survival_at(trial.horizon, given, self.name) if family == COX else None
        given = given if survival is None else survival
        values = self._numbers(self._aligned(given, held_out.index), len(held_out), family == COX)
        if (bad := ~np.isfinite(values)).any():
            raise ValueError(
                f"The method {self.name!r} gave missing or infinite predictions for rows "
                f"{listing(held_out.index[bad])}. Every method must predict every row: fill in "
                "what it lacks, or leave those rows out with subset=."
            )
        if family == COX and survival is None:
            return Forecast(np.full(len(values), np.nan), ranking=Ranking.of(values))
        least, most = (0.0, 1.0) if family == COX else family.mean_range
        kind = "survival probability" if family == COX else f"{family.name} mean"
        if (bad := (values < least - 1e-12) | (values > most + 1e-12)).any():
            raise ValueError(
                f"The method {self.name!r} gave {listing(values[bad], 3)} for rows "
                f"{listing(held_out.index[bad], 3)}, but a {kind} lies between "
                f"{least:g} and {most:g}. Predict on the response's scale, not the linear one."
            )
        values = values.clip(least, most)
        if family == COX:
            return Forecast(1.0 - values, ranking=Ranking.of(-values))
        return Forecast(values)

    def _aligned(self, given: Any, index: pd.Index) -> Any:
        is_labelled = isinstance(given, pd.Series | pd.DataFrame) and len(given) == len(index)
        if not is_labelled or given.index.equals(index):
            return given
        # Row numbers could be a lost index, and matching them would then scramble the rows.
        is_numbered = given.index.equals(pd.RangeIndex(len(index)))
        if is_numbered or not (index.is_unique and index.isin(given.index).all()):
            raise ValueError(
                f"The method {self.name!r} gave predictions whose index is not that of the "
                "held-out table. Keep that index, or return an array in the order of its rows."
            )
        return given.reindex(index)

    def _numbers(self, given: Any, n_rows: int, is_survival: bool) -> Floats:
        values = np.asarray(given)
        if values.shape not in [(n_rows,), (n_rows, 1)]:
            found = f"the shape {values.shape}" if values.ndim else type(given).__name__
            hint = " From predict_proba, take [:, 1]." * (values.shape == (n_rows, 2))
            if is_survival:
                hint = " Survival curves must be functions, or a DataFrame of rows by times."
            raise ValueError(
                f"The method {self.name!r} must return one prediction for each of the {n_rows} "
                f"held-out rows, but it returned {found}.{hint}"
            )
        column = pd.Series(values.ravel())
        kind = pd.api.types.infer_dtype(column.dropna())
        if kind not in ("floating", "integer", "mixed-integer-float", "boolean", "empty"):
            raise ValueError(
                f"The method {self.name!r} must return numbers, not {listing(column.unique(), 3)}. "
                "Return the probability or the mean, not a class."
            )
        return column.to_numpy(dtype=float, na_value=np.nan)
