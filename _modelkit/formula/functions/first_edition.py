"""What names meant before they followed R. Terms in files of that time keep these meanings."""

from typing import Any

import numpy as np
import patsy.builtins

from _modelkit.formula.functions.contrasts import with_contrast
from _modelkit.formula.functions.curves import orthonormal


class _Polynomial:
    """Never learns: `constant` and `steps` come from the file."""

    constant: float
    steps: list[tuple[float, float, float]]

    def transform(self, x: Any, degree: int = 1, raw: bool = False) -> np.ndarray:
        x = np.asarray(x, dtype=float)
        if raw:
            return x[:, None] ** np.arange(1, degree + 1)
        return orthonormal(x, self.constant, self.steps)


_FROM_NUMPY = "abs exp log log2 log10 log1p sqrt sin cos tanh floor round mean median"

KNOWN: dict[str, Any] = {
    **{name: getattr(patsy.builtins, name) for name in patsy.builtins.__all__ if name != "Q"},
    **{name: getattr(np, name) for name in _FROM_NUMPY.split()},
    **dict.fromkeys(["C", "factor", "as_factor"], with_contrast),
    "offset": patsy.builtins.I,
    "c": lambda *items: list(items),
    "ifelse": np.where,
    "poly": patsy.stateful_transform(_Polynomial),
    "relevel": lambda data, ref: with_contrast(data, patsy.Treatment(ref)),
    "sd": lambda values: np.std(values, ddof=1),
    "np": np,
    "TRUE": True,
    "FALSE": False,
}
