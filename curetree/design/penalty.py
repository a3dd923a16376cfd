"""The `penalty=` setting of a part of the formula."""

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np

from _modelkit.arguments import check_choice
from _modelkit.design.collinearity import independent_columns
from _modelkit.numerics.compiled import Bools
from _modelkit.numerics.penalties import penalty_shape
from curetree.design.columns import Columns
from curetree.likelihood.sparsity import Sparsity

PENALTY_SETTINGS = ("penalty", "lam", "concavity", "unpenalized")


def read_penalty(
    columns: Columns,
    role: str,
    penalty: str | None = None,
    lam: float | None = None,
    concavity: float | None = None,
    unpenalized: str | Sequence[str] | None = None,
) -> tuple[Columns, Sparsity | None]:
    """The columns that a regression can use, and its penalty if it has one.

    A penalty copes with collinear columns, so under one only the constant columns are left out.
    """
    beside_constant = role == "latency"
    if penalty is None:
        if not (lam is None and concavity is None and unpenalized is None):
            raise ValueError(
                f"lam, concavity and unpenalized need a penalty: add penalty='mcp' to the {role}."
            )
        return columns.independent(role, beside_constant=beside_constant), None
    check_choice("penalty", penalty, ("lasso", "mcp", "scad"))
    if lam is not None and not (isinstance(lam, Real) and 0 <= lam < math.inf):
        raise ValueError(f"lam must be one number, 0 or more, not {lam!r}. Omit it to tune by BIC.")
    free = _named(columns, role, [unpenalized] if isinstance(unpenalized, str) else unpenalized)
    if not beside_constant:
        if not columns.has_intercept:
            raise ValueError("A penalized incidence needs its intercept: remove the 0 or the -1.")
        free[0] = True
    keep = np.ptp(columns.matrix, axis=0) > 0
    keep[free] = independent_columns(columns.matrix[:, free], beside_constant=beside_constant)
    if not (keep & ~free).any():
        raise ValueError(f"The {role} has no covariate to penalize. Add some, or remove penalty=.")
    usable = columns.only(keep, role)
    return usable, Sparsity(penalty_shape(penalty, concavity=concavity), ~free[keep], lam)


def _named(columns: Columns, role: str, wanted: Sequence[str] | None) -> Bools:
    """Which columns are in `wanted`, by their own name or by their term's."""
    names = [f"{role}:{name}" for name in columns.names]
    known = {name: [name] for name in names} | columns.term_columns(role)
    chosen = set()
    for name in () if wanted is None else wanted:
        if f"{role}:{name}" not in known:
            raise ValueError(
                f"unpenalized names {name!r}, which is not a term of the {role}. Give it among the "
                "terms too, spelled the same way."
            )
        chosen.update(known[f"{role}:{name}"])
    return np.array([name in chosen for name in names], dtype=bool)
