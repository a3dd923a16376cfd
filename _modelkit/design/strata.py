"""The groups of patients that each have a baseline hazard of their own."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from _modelkit.data.values import find_levels, listing
from _modelkit.design.frame import Frame
from _modelkit.design.variable import Variable, learn_variable
from _modelkit.numerics.compiled import Floats, Ints, floats, ints


class Strata(NamedTuple):
    """The combinations of some variables' levels that occur in the fitted rows."""

    variables: list[Variable]
    combinations: pd.MultiIndex  # of the variables' level codes
    codes: Ints  # each fitted row's place in `combinations`

    @classmethod
    def learn(cls, expressions: Sequence[str], frame: Frame) -> Self:
        """Every distinct value is a level, numbers too."""
        variables = []
        for code in expressions:
            variable, _, _ = learn_variable(code, frame)
            if variable.levels is None:
                variable = variable._replace(levels=find_levels(frame.values(code))[1])
            variables.append(variable)
        levels = pd.MultiIndex.from_arrays([_codes(variable, frame) for variable in variables])
        combinations = levels.unique().sort_values()
        strata = cls(variables, combinations, ints(combinations.get_indexer(levels)))
        if len(combinations) > max(20, len(frame) / 2):
            raise ValueError(
                f"strata({strata.name}) makes {len(combinations):,} strata of {len(frame):,} rows. "
                "Group the values first, or give the variable as a term."
            )
        return strata

    @property
    def name(self) -> str:
        return ", ".join(variable.expression.code for variable in self.variables)

    @property
    def labels(self) -> list[Hashable]:
        return [self._label(codes) for codes in self.combinations]

    def read(self, frame: Frame) -> Floats:
        """The stratum of each new row."""
        if not len(frame):
            return np.empty(0)
        levels = pd.MultiIndex.from_arrays([variable.data(frame) for variable in self.variables])
        codes = self.combinations.get_indexer(levels)
        if (codes < 0).any():
            unseen = listing(map(self._label, levels[codes < 0].unique()))
            raise ValueError(
                f"No fitted row has {self.name} = {unseen}, so that stratum has no baseline "
                "hazard. Recode or remove those rows."
            )
        return floats(codes)

    def notes(self, event: Floats, consequence: str) -> list[str]:
        """What a summary says of strata without events."""
        events = np.bincount(self.codes, event)
        empty = [label for label, count in zip(self.labels, events, strict=True) if not count]
        note = f"There are no events where {self.name} = {listing(empty)}. {consequence}"
        return [note] if empty else []

    def _label(self, codes: tuple[int, ...]) -> Hashable:
        levels = [(v.levels or ())[code] for v, code in zip(self.variables, codes, strict=True)]
        return levels[0] if len(levels) == 1 else ", ".join(map(str, levels))


def _codes(variable: Variable, frame: Frame) -> np.ndarray:
    """On the fitted rows, where even an expression that depends on other rows has a meaning."""
    return variable._replace(row_by_row=True).data(frame)
