"""Marginal means of a cure model: predictions for the same patients under each level, averaged."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from _modelkit.data.values import listing
from _modelkit.numerics.compiled import Bools, Floats, Ints, ints
from _modelkit.results.means import Means
from _modelkit.results.notes import NOT_CONVERGED
from curetree import limits
from curetree.design.specification import Specification
from curetree.inference.averages import Average
from curetree.inference.fitted import FAINT_EXCESS, FittedCure
from curetree.inference.prediction import PROBABILITIES, Query
from curetree.inference.request import Request, read, title_of
from curetree.inference.stand_in import Effects, Pooling, StandIn, has_small_strata
from curetree.inference.standardising import (
    Patients,
    is_leaf,
    model_columns,
    read_levels,
    under_levels,
)

_CURVE = 5  # times, from which a plot joins them up
_SHORT = (
    "Follow-up does not settle how many are cured. The limits and P values allow for that, and the "
    "standard errors do not."
)
_UNSETTLED = (
    "A mean without an error rests on a stretch of time with no events, or on a coefficient with "
    "no finite estimate, as where a group has no events, no survivors or no patients."
)


def marginal_means(
    fitted: FittedCure,
    patients: Patients,
    names: Sequence[str],
    request: Request,
    at: Mapping[str, Any],
) -> Means:
    """`request` says what to average."""
    spec, which = fitted.spec, request.which
    _check(spec, request)
    levels, held = read_levels(spec, patients, names, at)
    query, place, group = _distinct(spec, patients, levels, held, request)
    count, remedy = len(levels) * len(patients.groups), "Ask for fewer levels, groups or times."
    limits.refuse_over(limits.MEANS, count * query.shape[1], "means", remedy)
    stand_in, notes = _stand_in(
        fitted, patients, names, _compared(fitted, query, names, len(levels))
    )
    used = fitted if stand_in is None else stand_in.fitted
    if patients.groups.shape[1]:
        is_refitted = stand_in is not None and stand_in.effects is not None
        notes += _of_subgroups(fitted, patients, names, query, is_refitted)
    if stand_in is not None:
        query = stand_in.read(query, np.tile(group, len(levels)))
    if not (fitted.estimates.converged and used.estimates.converged):
        notes.insert(0, NOT_CONVERGED)
    if not used.estimates.has_errors:
        notes.append("This model's errors come from bootstrap() alone.")
    if (others := used.estimates.sensitivity) and others.is_profile and used.estimates.has_errors:
        notes.append(_SHORT)
    notes += patients.notes
    if missing := int(patients.counts @ (place < 0)):
        notes.append(f"{missing:,} patients lack a value, and are left out of the means.")

    blocks, title, over = patients.groups, title_of(spec, which), None
    if query.asked is not None and which != "life_years":
        if request.times is None or np.ndim(request.times):
            name = "follow-up time" if "time" in (*levels, *blocks) else "time"
            blocks = blocks.merge(pd.DataFrame({name: query.asked}), "cross")
            over = name if len(query.asked) >= _CURVE else None
        else:
            title += f" {'to' if which == 'rmst' else 'at'} {query.asked[0]:g}"
    average = Average(used, query, patients, place, group)
    values, covariance, df, rivals, only_rivals = average.summary()
    if fitted.has_faint_excess:
        notes.append(FAINT_EXCESS)
    elif used.estimates.spread.has_errors and np.isnan(covariance.diagonal()).any():
        notes.append(_UNSETTLED)
    about = title, used.estimates.cov_type, notes, rivals, only_rivals, over
    return Means(levels, blocks, values, covariance, average.scale, df, *about)


def _check(spec: Specification, request: Request) -> None:
    if request.which == "quantile":
        raise ValueError(
            "A quantile has no mean where some patients never reach it. Use which='rmst', or "
            "get_prediction(rows, 'quantile')."
        )
    if request.which == "rmst" and request.times is None:
        raise ValueError("A restricted mean needs its horizon, as in times=5.")
    if request.which in PROBABILITIES and not spec.has_cure:
        raise ValueError("Nobody is cured in this model. Use which='survival' or 'rmst'.")


def _distinct(
    spec: Specification,
    patients: Patients,
    levels: pd.DataFrame,
    held: Mapping[str, Any],
    request: Request,
) -> tuple[Query, Ints, Ints]:
    """Patients who are alike are predicted once. The three results are as `Average` takes them."""
    table, settings = patients.table, levels.assign(**held)
    for name in () if spec.formula else table.columns.intersection(settings.columns):
        # From arrays, one variable may be a column of both parts under two names.
        twins = [other for other in table if np.array_equal(table[other], table[name])]
        settings = settings.assign(**dict.fromkeys(twins, settings[name]))
    keys = table.drop(columns=settings.columns, errors="ignore")
    keys = keys.set_axis(range(keys.shape[1]), axis=1).assign(group=patients.group)
    kind = ints(keys.groupby(list(keys), sort=False, dropna=False, observed=True).ngroup())
    first = np.unique(kind, return_index=True)[1]
    query = read(spec, None, request._replace(exog=under_levels(table.take(first), settings)))
    kept, group = query.frame.kept, patients.group[first]
    complete = kept.reshape(len(levels), -1).all(axis=0) & (group >= 0)
    if not complete.any():
        raise ValueError("No patient has all the values that these means need.")
    query = query.take(np.flatnonzero(np.tile(complete, len(levels))[kept]))
    return query, np.where(complete, complete.cumsum() - 1, -1)[kind], group[complete]


def _compared(fitted: FittedCure, query: Query, names: Sequence[str], n_levels: int) -> list[Bools]:
    """Which columns of each part differ between the levels. Refuses an assumed zero."""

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
            f"are equal. To compare them, add it to the {part}, without any term that repeats it."
        )
    for design, own in zip(fitted.spec.parts.values(), found, strict=False):
        if design.sparsity and len(own) and design.sparsity.penalized @ own[: len(design.names)]:
            raise ValueError(
                f"The penalty was free to drop or shrink {listing(names)}, so its effect would be "
                "understated. Name it in unpenalized=, and fit again."
            )
    return found[:2]


def _of_subgroups(
    fitted: FittedCure, patients: Patients, names: Sequence[str], query: Query, is_refitted: bool
) -> list[str]:
    """Refuse those that the model assumes to be alike, and say what it assumes of others."""
    part = "incidence" if query.x is None else "model"
    known = model_columns(fitted.spec, query.x is not None)
    for name in patients.by_name:
        if is_leaf(fitted, name) and not names:
            raise ValueError("The leaves' cure rates, with their limits, are in tree.rules().")
        if name not in known and not is_refitted:
            remedy = f"Add it, as in {' * '.join([*names[:1], name])}."
            if fitted.spec.random and fitted.spec.random.name == name:
                remedy = "Use cure_by_centre()."
            raise ValueError(
                f"The {part} has no term in {name!r}, so it assumes that this makes no difference "
                f"of its own. {remedy}"
            )
    if is_refitted and query.x is None:
        return []
    return [
        f"The subgroups differ only as the {'latency' if is_refitted else 'formula'} allows. An "
        "effect that differs between them needs an interaction."
    ]


def _stand_in(
    fitted: FittedCure, patients: Patients, names: Sequence[str], compared: list[Bools]
) -> tuple[StandIn | None, list[str]]:
    """If the fit's own means would mislead; with notes that say so."""
    incidence, (in_z, in_x), notes = fitted.spec.incidence, compared, []
    has_groups, effects, pooling = bool(patients.groups.shape[1]), None, None
    can_refit = fitted.rows is not None and (patients.are_fitted or not has_groups)
    is_always = in_z[len(incidence.columns.names) :].any()
    is_free = len(in_z) and (has_groups or (in_z.any() and not is_always))
    if is_free and not incidence.is_regression:
        kind = "tree" if incidence.kind == "tree" else "learner"
        what = f"the effect of {listing(names if in_z.any() else patients.groups)}"
        what += f" within each level of {listing(patients.groups)}" * bool(
            has_groups and in_z.any()
        )
        if not can_refit:
            raise ValueError(
                f"The {kind} was free to drop {what}, so that must "
                "be refitted to the model's own patients. Leave data= out and keep the rows, or "
                "use always= and no groups."
            )
        effects = Effects.of(fitted, in_z)
        notes.append(
            f"The {kind} was free to drop {what}, so that is "
            "refitted beside it. These means can therefore differ from those of predict()."
        )
    if len(in_x) and has_small_strata(fitted, len(patients.groups)):
        notes.append("Many small strata put a mean of survival too high.")
        if can_refit and not in_x[-1]:
            pooling = Pooling.of(fitted.problem, in_x)
            notes[-1] += " So they share a baseline here, and these means are not predict()'s."
    if effects is None and pooling is None:
        return None, notes
    group = patients.group if patients.are_fitted else np.zeros(len(fitted.problem.frame), np.int64)
    return StandIn.of(fitted, effects, pooling, group), notes
