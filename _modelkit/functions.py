"""The functions that every formula knows: patsy's, and the R spellings that users paste."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import patsy.builtins

from _modelkit import limits


class Factor(NamedTuple):
    """Values that the formula declared categorical."""

    values: Any
    contrast: Any
    levels: Sequence[Any] | None


def _factor(data: Any, contrast: Any = None, levels: Sequence[Any] | None = None) -> Factor:
    n_listed = operator.length_hint(levels)
    limits.refuse_over(limits.COLUMNS, n_listed, "levels", "List only those that occur.")
    levels = None if levels is None else list(levels)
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


def check_basis(function: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> None:
    """Refuse a spline or polynomial with a vast number of columns, before it is computed."""
    if function is KNOWN["te"]:
        sizes = [math.prod(np.shape(basis)[1] for basis in args if np.ndim(basis) == 2)]
    elif any(function is KNOWN[name] for name in ("bs", "cr", "cc", "poly")):
        names = ("df", "knots", "degree")[: 2 + (function is KNOWN["bs"])]
        given = {**dict(zip(names, args[1:], strict=False)), **keywords}
        sizes = [given.get("df") or 0, given.get("degree", 0)]
        sizes.append(operator.length_hint(given.get("knots")))
    else:
        return
    remedy = "Lower df or the degree, or give fewer knots."
    limits.refuse_over(limits.BASIS_COLUMNS, max(sizes), "columns of a curve", remedy)


def power(base: Any, exponent: Any) -> Any:
    """In floats, since integer columns overflow silently; but a setting like 2**3 stays whole."""
    value = np.float_power(base, exponent)
    is_whole = type(base) is int and type(exponent) is int and exponent >= 0
    return base**exponent if is_whole and abs(value) < 2**53 else value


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
