"""Penalized fits: the bridge to the solver's path, and what results say about it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from _modelkit.numerics.compiled import Floats
from _modelkit.numerics.resampling import ResampleFailed
from _modelkit.survival.followup import FollowUp
from curetree.design.incidences import Method
from curetree.design.specification import Specification
from curetree.fitting.path import Saturated, follow_path
from curetree.likelihood.em import Estimate
from curetree.likelihood.parts import Latency
from curetree.likelihood.sparsity import Path, Sparsity

_ROLES = ("incidence", "latency")


def select(
    rows: FollowUp,
    z: Floats,
    start: Latency,
    spec: Specification,
    incidence: Method,
    resampled: bool,
    seed: int,
) -> Estimate:
    """Follow the path on `rows`, and return the fit that BIC prefers."""
    try:
        return follow_path(
            rows,
            z,
            start,
            spec.sparsities,
            lambda columns, latency: incidence.fit(rows, columns, latency, resampled, seed),
            regrow=not incidence.is_regression,
            resampled=resampled,
        )
    except Saturated:
        if resampled:
            raise ResampleFailed("selected more covariates than it had events") from None
        raise ValueError(
            "lam is too small: it selects more covariates than there are events. Raise it, or "
            "omit it to tune by BIC."
        ) from None


def path_table(path: Path) -> pd.DataFrame:
    """One row for each fit on the path."""
    table: dict[str, Any] = {}
    for part, role in enumerate(_ROLES):
        if not np.isnan(path.lams[0, part]):
            table |= {f"lam_{role}": path.lams[:, part], f"n_{role}": path.sizes[:, part]}
    chosen = np.arange(len(path.bic)) == path.best
    fits = {"llf": path.loglik, "ebic": path.bic, "converged": path.converged, "chosen": chosen}
    return pd.DataFrame(table | fits).rename_axis("step")


def selection_notes(spec: Specification, path: Path, resampled: bool) -> Iterator[str]:
    """What the penalties did, and how far the estimates can be trusted."""
    for part, (role, sparsity) in enumerate(zip(_ROLES, spec.sparsities, strict=True)):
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
