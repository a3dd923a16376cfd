"""What results say about a penalized fit."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from curetree.fitting.path import Sparsities
from curetree.likelihood.sparsity import PenaltyPath, Sparsity

_ROLES = ("incidence", "latency")


def path_table(path: PenaltyPath) -> pd.DataFrame:
    """One row for each fit on the path."""
    table: dict[str, Any] = {}
    for part, role in enumerate(_ROLES):
        if not np.isnan(path.lams[0, part]):
            table |= {f"lam_{role}": path.lams[:, part], f"n_{role}": path.sizes[:, part]}
    chosen = np.arange(len(path.bic)) == path.best
    fits = {"llf": path.loglik, "ebic": path.bic, "converged": path.converged, "chosen": chosen}
    return pd.DataFrame(table | fits).rename_axis("step")


def selection_notes(sparsities: Sparsities, path: PenaltyPath, resampled: bool) -> Iterator[str]:
    """What the penalties did, and how far the estimates can be trusted."""
    for part, (role, sparsity) in enumerate(zip(_ROLES, sparsities, strict=True)):
        if sparsity is not None:
            size = len(sparsity.penalized)
            dropped = path.dropped[-size:] if part else path.dropped[:size]
            yield _account(role, sparsity, dropped.sum(), path.lams[path.best, part])
    if path.cut_short:
        yield (
            "The path ended at the largest model that these events can support, while BIC was "
            "still falling. More covariates may matter than were selected."
        )
    if resampled:
        yield (
            "Each resample selected afresh, and counts a dropped coefficient as 0. The intervals "
            "show how stable the selection is; they are not exact tests of the chosen covariates."
        )


def _account(role: str, sparsity: Sparsity, dropped: int, lam: float) -> str:
    name, candidates, tuned = sparsity.shape.name, sparsity.penalized.sum(), sparsity.lam is None
    refitted = tuned and name != "lasso"
    return (
        f"The {name if name == 'lasso' else name.upper()} penalty keeps {candidates - dropped:,} "
        f"of {candidates:,} candidates in the {role}, at lam = {lam:.3g} "
        f"({'tuned by extended BIC' if tuned else 'as given'}). "
        + ("The others are exactly 0 and are not shown. " if dropped else "")
        + "Those kept are "
        + ("refitted without the penalty." if refitted else "shrunk towards 0 by the penalty.")
    )
