"""Hypotheses as users write them, and the part of them that the fitted rows can test."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from patsy import DesignInfo
from scipy.linalg import block_diag

from _modelkit.data.values import listing
from _modelkit.design.collinearity import (
    EstimabilityWarning,
    clean_product,
    estimable_combinations,
    estimable_contrasts,
)
from _modelkit.numerics.compiled import Bools, Floats
from _modelkit.results.records import Fitted

_REMEDY = "Merge levels, or drop the interaction or the redundant column."


class Hypotheses(NamedTuple):
    """That `contrasts @ params` equals `values`."""

    contrasts: Floats
    values: Floats
    estimable: Bools


def read_hypotheses(fit: Fitted, r_matrix: Any, whole: bool) -> Hypotheses:
    """Of those that name a column left out: the estimable part, or each `whole` one."""
    if isinstance(r_matrix, Hypotheses):
        return r_matrix
    contrasts, values = _parsed(fit, r_matrix)
    # The others are about the model as it was fitted, as the coefficient table is.
    as_fitted = ~contrasts.iloc[:, len(fit.estimates.params) :].any(axis=1).to_numpy()
    if as_fitted.all():
        return Hypotheses(_of_params(fit, contrasts), values, as_fitted)
    if whole:
        return estimable_rows(fit, contrasts, values, as_fitted)
    return estimable_part(fit, contrasts, values, "the hypothesis")


def estimable_rows(
    fit: Fitted, contrasts: pd.DataFrame, values: Floats, as_fitted: Bools | bool = False
) -> Hypotheses:
    """Separate hypotheses, from contrasts of the columns before any was left out."""
    estimable = estimable_contrasts(*against_directions(fit, contrasts)) | as_fitted
    if not estimable.all():
        warnings.warn(
            f"{(~estimable).sum()} of {len(estimable)} contrasts are NaN, since the fitted "
            f"rows cannot tell them from other effects. {_REMEDY}",
            EstimabilityWarning,
            stacklevel=4,
        )
    return Hypotheses(_of_params(fit, contrasts), values, estimable)


def estimable_part(fit: Fitted, contrasts: pd.DataFrame, values: Floats, label: str) -> Hypotheses:
    """All that a joint hypothesis implies whichever columns were left out."""
    own, aliased = _of_params(fit, contrasts), against_directions(fit, contrasts)
    if (estimable := estimable_contrasts(*aliased)).all():
        return Hypotheses(own, values, estimable)
    weights = estimable_combinations(*aliased)
    part = clean_product(weights, own)
    # Hypotheses that repeat each other combine to nothing.
    used = np.count_nonzero(part, axis=1) > 0
    warn_of_lost_part(label, bool(used.any()), stacklevel=6)
    if not used.any():
        return Hypotheses(own, values, np.zeros(len(own), dtype=bool))
    return Hypotheses(part[used], weights[used] @ values, used[used])


def warn_of_lost_part(label: str, has_rest: bool, stacklevel: int) -> None:
    warnings.warn(
        f"The fitted rows cannot tell {'part of ' * has_rest}{label} from other effects, so "
        f"{'only the rest is tested' if has_rest else 'its test is NaN'}. {_REMEDY}",
        EstimabilityWarning,
        stacklevel=stacklevel,
    )


def level_coding(fit: Fitted, term: str) -> tuple[Sequence[Any], Floats, list[str]]:
    """A categorical's levels, the row of its columns at each, and those columns' names."""
    found = {
        prefix + block.label: (levels, coding, [prefix + name for name in block.names])
        for prefix, design in fit.designs.items()
        for block in design.blocks
        if len(block.term) == 1
        and (coding := block.contrasts.get(block.label)) is not None
        and len(levels := design.levels[block.label]) > 1
    }
    if term not in found:
        others = f"one of {listing(found)}, or " if found else ""
        raise ValueError(f"{term!r} has no levels to compare here: use {others}t_test.")
    return found[term]


def _parsed(fit: Fitted, r_matrix: Any) -> tuple[pd.DataFrame, Floats]:
    """Contrasts and their values. Text may also name the columns that were left out."""
    names, given = list(fit.estimates.params.index), r_matrix
    given = given[0] if isinstance(given, list | tuple) and len(given) else given
    if isinstance(given, str | Mapping):
        names += [name for aliases in fit.aliases for name in aliases.left_out]
    parsed = DesignInfo(names).linear_constraint(r_matrix)
    return pd.DataFrame(parsed.coefs, columns=names), parsed.constants.ravel()


def against_directions(fit: Fitted, contrasts: pd.DataFrame) -> tuple[Floats, Floats]:
    """The contrasts of the aliased columns, and the moves of those that the rows cannot see."""
    columns, directions = [], [np.empty((0, 0))]
    for aliases in fit.aliases:
        columns += [*aliases.kept, *aliases.left_out]
        directions.append(aliases.directions(fit.estimates.bse.reindex(aliases.kept).to_numpy()))
    aliased = contrasts.reindex(columns=columns, fill_value=0.0)
    return aliased.to_numpy(dtype=float), block_diag(*directions)


def _of_params(fit: Fitted, contrasts: pd.DataFrame) -> Floats:
    """An estimable contrast has the same value if the effects left out are zero."""
    return contrasts.reindex(columns=fit.estimates.params.index, fill_value=0.0).to_numpy()
