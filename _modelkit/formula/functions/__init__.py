"""The names that every formula knows: R's, and patsy's where R has none."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import patsy.builtins

from _modelkit.formula.functions import arithmetic, contrasts, curves, factors, first_edition, logic
from _modelkit.formula.functions.calling import Factor, Function, python_name

__all__ = ["Factor", "Function", "python_name"]

# The caller's own `C` or `factor` never replaces these.
RESERVED: dict[str, Any] = {
    "C": contrasts.either_c,
    "factor": factors.FUNCTIONS["factor"],
    "I": patsy.builtins.I,
    "offset": patsy.builtins.I,
}

KNOWN: dict[str, Any] = {
    **{name: getattr(patsy.builtins, name) for name in patsy.builtins.__all__ if name != "Q"},
    **arithmetic.FUNCTIONS,
    **curves.FUNCTIONS,
    **factors.FUNCTIONS,
    **logic.FUNCTIONS,
    **contrasts.CONTRASTS,
    **RESERVED,
    "np": np,
    "pi": math.pi,
    "Inf": math.inf,
    "NULL": None,
    **dict.fromkeys(["TRUE", "T"], True),
    **dict.fromkeys(["FALSE", "F"], False),
    **dict.fromkeys(["NA", "NA_real_", "NA_integer_", "NA_character_", "NaN"], math.nan),
}

# A saved term names its edition. Names may be added to one, but a change of meaning needs another.
EDITIONS = {1: first_edition.KNOWN, 2: KNOWN}
EDITION = max(EDITIONS)

# What operators are rewritten as.
OPERATORS: dict[str, Any] = {
    "_np": np,
    "_counted": arithmetic.counted,
    "_power": arithmetic.power,
    "_element": arithmetic.element,
    "_whole_columns": arithmetic.whole_columns,
    "_compare": logic.compare,
    "_and": logic.both,
    "_or": logic.either,
    "_not": logic.negation,
}

_BAR = "Write (x | g) for any covariance, or diag(x | g) for independent effects."
_SMOOTH = "is a penalized spline, which is not fitted here. Use ns(x, df=4)."
# R's terms that ask for a model that neither package fits. Each text follows the name.
NOT_FITTED = {
    **dict.fromkeys(["ar1", "cs"], f"is a covariance structure that is not fitted here. {_BAR}"),
    **dict.fromkeys(["diag", "us"], "stands by itself among a mixed model's terms, with a bar."),
    **dict.fromkeys(["pspline", "s"], _SMOOTH),
    "frailty": "is written as a bar here: (1 | group), whose effects are normal.",
    "cluster": "is no term here. Write (1 | group), or give a cure model cluster='group'.",
    "ridge": "penalizes single terms, which is not done here. Use the model's penalty setting.",
    "tt": "is an effect that changes with time, which is not fitted here. Use strata().",
    "tcut": "is a category that changes with time, which is not fitted here. Use cut().",
}


def check_basis(function: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> None:
    """Refuse one of patsy's splines with a vast number of columns, before it is computed."""
    if function is patsy.te:
        curves.check_columns(math.prod(np.shape(basis)[1] for basis in args if np.ndim(basis) == 2))
    elif any(function is spline for spline in (patsy.bs, patsy.cr, patsy.cc)):
        names = ("df", "knots", "degree")[: 2 + (function is patsy.bs)]
        given = {**dict(zip(names, args[1:], strict=False)), **keywords}
        sizes = [given.get("df") or 0, given.get("degree", 0)]
        curves.check_columns(max(*sizes, operator.length_hint(given.get("knots"))))
