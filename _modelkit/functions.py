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
    "sd": lambda values: np.std(values, ddof=1),
    "np": np,
    "TRUE": True,
    "FALSE": False,
}
