"""Marginal means of a cure model: predictions for the same patients under each level, averaged."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import pandas as pd

from _modelkit.data.values import listing
from _modelkit.numerics.compiled import Bools, Floats, ints
from _modelkit.results.means import Means
from _modelkit.results.notes import NOT_CONVERGED
from curetree import limits
from curetree.design.specification import Specification
from curetree.inference.averages import Average
from curetree.inference.fitted import FittedCure
from curetree.inference.prediction import PROBABILITIES, Query, Request, read, title_of
from curetree.inference.stand_in import StandIn
from curetree.inference.standardising import Patients, read_levels, under_levels

_CURVE = 5  # times, from which a plot joins them up


def marginal_means(
    fitted: FittedCure,
    patients: Patients,
    names: Sequence[str],
    request: Request,
    at: Mapping[str, Any],
    is_fitted: bool,
) -> Means:
    """`request` says what to average. Unless `is_fitted`, the `patients` are not the fit's."""
    spec, which = fitted.spec, request.which
    if which == "quantile":
        raise ValueError(
            "A quantile has no mean where some patients never reach it. Use which='rmst', or "
            "get_prediction(rows, 'quantile')."
        )
    if which == "rmst" and request.times is None:
        raise ValueError("A restricted mean needs its horizon, as in times=5.")
    if which in PROBABILITIES and not spec.has_cure:
        raise ValueError("Nobody is cured in this model. Use which='survival' or 'rmst'.")
    levels, held = read_levels(spec, patients, names, at)
    table = _with_twins(spec, patients.table, levels, held)
    # Patients who are alike are predicted once.
    labels = table[0].drop(columns=[*table[1], *table[2]], errors="ignore").assign(_=patients.group)
    kind = ints(labels.groupby(list(labels), sort=False, dropna=False, observed=True).ngroup())
    first = np.unique(kind, return_index=True)[1]
    query = read(spec, None, request._replace(exog=under_levels(table[0].take(first), *table[1:])))
    complete = query.frame.kept.reshape(len(levels), -1).all(axis=0) & (patients.group[first] >= 0)
    if not complete.any():
        raise ValueError("No patient has all the values that these means need.")
    query = query.take(np.flatnonzero(np.tile(complete, len(levels))[query.frame.kept]))
    n_times = query.shape[1]
    remedy = "Ask for fewer levels, groups or times."
    limits.refuse_over(limits.MEANS, len(levels) * len(patients.groups) * n_times, "means", remedy)

    notes = [NOT_CONVERGED] * (not fitted.estimates.converged)
    if missing := int(patients.counts @ ~complete[kind]):
        notes.append(f"{missing:,} patients lack a value, and are left out of the means.")
    group, used = patients.group[first][complete], fitted
    compared = _compared(fitted, query, names, len(levels))
    is_always = bool(compared[len(spec.incidence.columns.names) :].any())
    is_kept = spec.incidence.is_regression or (is_always and not patients.groups.shape[1])
    if compared.any() and not is_kept:
        stand_in = _stand_in(fitted, patients, names, compared, is_fitted)
        z = stand_in.read(cast(Floats, query.z), np.tile(group, len(levels)))
        query, used = query._replace(z=z), stand_in.fitted
        notes.append(_refitted(spec, names, patients, is_always))
        notes += [NOT_CONVERGED] * (fitted.estimates.converged > used.estimates.converged)
    place = np.where(complete[kind], (complete.cumsum() - 1)[kind], -1)
    average = Average(used, query, patients, place, group)
    if not used.estimates.has_errors:
        notes.append("This model's errors come from bootstrap() alone.")
    blocks, over = patients.groups, None
    if (
        query.times is not None
        and which != "life_years"
        and (np.ndim(request.times) or request.times is None)
    ):
        blocks = blocks.merge(pd.DataFrame({"time": query.asked}), "cross", suffixes=("_", ""))
        over = "time" if n_times >= _CURVE else None
    title = title_of(spec, which)
    if query.asked is not None and "time" not in blocks and which != "life_years":
        title += f" {'to' if which == 'rmst' else 'at'} {query.asked[0]:g}"
    values, covariance, df, rivals, only_rivals = average.summary(is_fitted)
    about = title, used.estimates.cov_type, notes
    return Means(
        levels, blocks, values, covariance, average.scale, df, *about, rivals, only_rivals, over
    )


def _stand_in(
    fitted: FittedCure, patients: Patients, names: Sequence[str], compared: Bools, is_fitted: bool
) -> StandIn:
    if not is_fitted and (fitted.rows is None or patients.groups.shape[1]):
        raise ValueError(
            f"The {fitted.spec.incidence.kind} was free to drop {listing(names)} or its effect in "
            "a subgroup, so that must be refitted to the model's own patients. Leave data= out, "
            "or use always= and no groups."
        )
    group = patients.group if is_fitted else np.zeros(len(fitted.problem.frame), np.int64)
    return StandIn.of(fitted, compared, group, len(patients.groups))


def _with_twins(
    spec: Specification, table: pd.DataFrame, levels: pd.DataFrame, held: Mapping[str, Any]
) -> tuple[pd.DataFrame, pd.DataFrame, dict[str, Any]]:
    """From arrays, one variable may be a column of both parts under two names."""
    held = dict(held)
    for name in () if spec.formula else table.columns.intersection([*levels, *held]):
        for twin in [other for other in table if np.array_equal(table[other], table[name])]:
            if name in held:
                held[twin] = held[name]
            else:
                levels = levels.assign(**{twin: levels[name]})
    return table, levels, held


def _compared(fitted: FittedCure, query: Query, names: Sequence[str], n_levels: int) -> Bools:
    """Which of the incidence's columns differ between the levels. Refuses an assumed zero."""

    def differs(matrix: Floats | None) -> Bools:
        if matrix is None:
            return np.zeros(0, dtype=bool)
        by_level = matrix.reshape(n_levels, len(matrix) // n_levels, matrix.shape[1])
        return ((by_level != by_level[0]) & ~np.isnan(by_level + by_level[0])).any(axis=(0, 1))

    found = [differs(own) for own in (query.z, query.x, query.Z, query.patients)]
    if n_levels > 1 and not any(own.any() for own in found):
        part = "incidence" if query.x is None else "latency" if query.z is None else "model"
        raise ValueError(
            f"{listing(names)} does not act in the {part}, so the model assumes that these means "
            f"are equal. To compare them, add it to the {part}."
        )
    for design, own in zip(fitted.spec.parts.values(), found, strict=False):
        if design.sparsity and len(own) and design.sparsity.penalized @ own[: len(design.names)]:
            raise ValueError(
                f"The penalty was free to drop or shrink {listing(names)}, so its effect would be "
                "understated. Name it in unpenalized=, and fit again."
            )
    return found[0]


def _refitted(spec: Specification, names: Sequence[str], patients: Patients, always: bool) -> str:
    within = f" within each level of {listing(patients.groups)}" * bool(patients.groups.shape[1])
    kind = "tree" if spec.incidence.kind == "tree" else "learner"
    what = "its differences between groups" if always else "it"
    return (
        f"The effect of {listing(names)}{within} is refitted beside the {kind}, which was free to "
        f"drop {what}. So these means can differ from those of predict()."
    )
