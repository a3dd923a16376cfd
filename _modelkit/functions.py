"""The functions that every formula knows: patsy's, and the R spellings that users paste."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import patsy.builtins


class Factor(NamedTuple):
    """Values that the formula declared categorical."""

    values: Any
    contrast: Any
    levels: Sequence[Any] | None


def _factor(data: Any, contrast: Any = None, levels: Sequence[Any] | None = None) -> Factor:
    if isinstance(data, Factor):
        contrast = data.contrast if contrast is None else contrast
        return Factor(data.values, contrast, data.levels if levels is None else levels)
    return Factor(data, contrast, levels)


class _Polynomial:
    """R's `poly`: columns that are orthonormal on the fitted rows, by Forsythe's recurrence."""

    def memorize_chunk(self, x: Any, degree: int = 1, raw: bool = False) -> None:
        x = np.asarray(x, dtype=float)
        if not 1 <= degree < len(np.unique(x)):
            raise ValueError("The degree must be at least 1, and below the number of values.")
        self.steps: list[tuple[float, float, float]] = []
        self.constant, norm = len(x) ** -0.5, 0.0
        before, column = np.zeros(len(x)), np.full(len(x), self.constant)
        for _ in range(degree):
            centre, lag = x @ column**2, norm
            following = (x - centre) * column - lag * before
            norm = float(np.linalg.norm(following))
            self.steps.append((centre, lag, norm))
            before, column = column, following / norm

    def memorize_finish(self) -> None:
        """All rows come in one chunk."""

    def transform(self, x: Any, degree: int = 1, raw: bool = False) -> np.ndarray:
        x = np.asarray(x, dtype=float)
        if raw:
            return x[:, None] ** np.arange(1, degree + 1)
        columns = [np.zeros(len(x)), np.full(len(x), self.constant)]
        for centre, lag, norm in self.steps:
            columns.append(((x - centre) * columns[-1] - lag * columns[-2]) / norm)
        return np.column_stack(columns[2:])


# The caller's own `C` or `factor` never replaces these.
RESERVED: dict[str, Any] = {
    "C": _factor,
    "factor": _factor,
    "I": patsy.builtins.I,
    "offset": patsy.builtins.I,
}

_FROM_NUMPY = "abs exp log log2 log10 log1p sqrt sin cos tanh floor round mean median"

KNOWN: dict[str, Any] = {
    **{name: getattr(patsy.builtins, name) for name in patsy.builtins.__all__ if name != "Q"},
    **{name: getattr(np, name) for name in _FROM_NUMPY.split()},
    **RESERVED,
    "c": lambda *items: list(items),
    "ifelse": np.where,
    "poly": patsy.stateful_transform(_Polynomial),
    "relevel": lambda data, ref: _factor(data, patsy.Treatment(ref)),
    "sd": lambda values: np.std(values, ddof=1),
    "np": np,
    "TRUE": True,
    "FALSE": False,
}
