"""The patients over whom marginal means are taken, under each level of what is compared."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from _modelkit.data.containers import unlabelled
from _modelkit.data.values import (
    did_you_mean,
    find_levels,
    is_missing,
    listing,
    plain_values,
    read_text,
)
from _modelkit.design.table import Table
from _modelkit.numerics.compiled import Floats, Ints, ints
from curetree import limits
from curetree.design.specification import Specification
from curetree.design.weights import read_weights
from curetree.fitting.problem import Problem
from curetree.inference.fitted import FittedCure
from curetree.inference.leaves import leaf_groups

_FEW_VALUES = 10


class Patients(NamedTuple):
    """Those who are averaged over."""

    table: pd.DataFrame  # every column that the model reads
    weight: Floats
    counts: Floats
    cluster: Ints | None
    group: Ints  # −1 where `by` is missing
    groups: pd.DataFrame
    are_fitted: bool = True  # and so a sample; any others are taken as given
    by_name: tuple[str, ...] = ()  # the columns that `by` names, and does not bring itself
    notes: tuple[str, ...] = ()

    @classmethod
    def fitted(cls, fit: FittedCure, by: Any, source: pd.DataFrame | None) -> Self:
        """`source` is the caller's whole table, if it is still at hand."""
        if (problem := fit.rows) is None:
            raise ValueError(
                "These results no longer hold the fitted rows. Give the patients to average over "
                "in data=, or save the fit with save(path, rows=True)."
            )
        rows, frame = problem.rows, problem.frame
        table = fitted_table(problem)
        groups = group_codes(fit, by, source)
        cluster = problem.centres and problem.centres.codes
        return cls(
            table,
            rows.by_caller(rows.weight),
            frame.frequencies,
            cluster,
            *groups,
            True,
            _names(by),
        )

    @classmethod
    def given(cls, spec: Specification, data: Any, by: Any) -> Self:
        whole = Table(data)
        table = whole.data.rename(columns=str)
        table = table[[name for name in model_columns(spec) if name in table]]
        labels = {name: whole.vector(own, name) for name, own in _named(by).items()}
        weight, notes = np.ones(len(table)), []
        for name in filter(None, (spec.frequencies, spec.weighting and spec.weighting.name)):
            if name in whole:
                weight = weight * np.nan_to_num(read_weights(whole, name, weight > -1)[1])
                notes.append(f"The rows of data are weighted by {name!r}, as the fit's were.")
            else:
                notes.append(
                    f"data has no {name!r}, so its rows are not weighted as the fit's were."
                )
        kept = weight > 0
        groups = _codes({name: own[kept] for name, own in labels.items()}, int(kept.sum()))
        rows = table[kept].reset_index(drop=True), weight[kept], np.ones(kept.sum())
        return cls(*rows, None, *groups, False, _names(by), tuple(notes))


def model_columns(spec: Specification, with_latency: bool = True) -> list[str]:
    """Those that a prediction for a new centre reads."""
    parts = [part.columns for part in spec.parts.values()][: 1 + with_latency]
    names = [name for own in parts if own.design is None for name in own.offered]
    read = [item for own in parts for item in own.expressions]
    bars = spec.random.wanted(with_latency) if spec.random else []
    read += [item for bar in bars for item in bar.expressions]
    names += [name for item in read for name in item.columns]
    names += spec.population.columns if spec.population and with_latency else []
    return list(dict.fromkeys(names))


def fitted_table(problem: Problem) -> pd.DataFrame:
    """From which the fitted rows can be predicted as new ones."""
    incidence, latency = problem.incidence.columns, problem.latency.columns
    if incidence.design is not None:
        columns = {name: problem.frame.columns[name] for name in model_columns(problem.spec)}
        return pd.DataFrame(columns, range(len(problem.frame)))
    first, second = incidence.as_table(), latency.as_table()
    shared = first.columns.intersection(second.columns)
    dropped = {name.partition(":")[2] for own in (incidence, latency) for name in own.left_out}
    if unlike := [n for n in shared if n not in dropped and not first[n].equals(second[n])]:
        raise ValueError(f"exog and exog_incidence have unlike columns named {listing(unlike)}.")
    return first.join(second.drop(columns=shared))


def group_codes(fit: FittedCure, by: Any, source: pd.DataFrame | None) -> tuple[Ints, pd.DataFrame]:
    """Each fitted row's group, and the groups' labels. `by` has names, or a label for each row."""
    problem, labels = fit.problem, dict[str, Any]()
    frame = problem.frame
    for name, own in _named(by).items():
        if own is name and is_leaf(fit, name):
            leaves = [group.meets for group in leaf_groups(problem, fit.on_rows) if group.is_leaf]
            labels[name] = ints(problem.rows.by_caller(np.argmax(leaves, axis=0) + 1))
            continue
        if isinstance(own, str) and own in frame.columns and problem.spec.formula:
            labels[name] = frame.columns[own]
            continue
        if isinstance(own, str):
            known = fitted_table(problem) if source is None else source.rename(columns=str)
            if own not in known:
                raise ValueError(
                    f"The fit holds no column {own!r}. {did_you_mean(own, known.columns)} For one "
                    f"that it lacks, pass the labels: by=data[{own!r}]."
                )
            own = Table(known).vector(own, name)
        is_whole = len(own) == len(frame.kept)  # labels for the rows before any were dropped
        table = Table(pd.DataFrame(index=frame.full_index if is_whole else frame.index))
        values = unlabelled(pd.Series(table.aligned(own, "by")))
        labels[name] = values[frame.kept] if is_whole else values
    return _codes(labels, len(frame))


def is_leaf(fit: FittedCure, name: str) -> bool:
    """Whether `name` stands for a tree's leaves."""
    return name == "leaf" and fit.estimates.tree is not None and name not in model_columns(fit.spec)


def _names(by: Any) -> tuple[str, ...]:
    return tuple(own for own in _named(by).values() if isinstance(own, str))


def _named(by: Any) -> dict[str, Any]:
    if by is None or isinstance(by, str):
        return {} if by is None else {by: by}
    if isinstance(by, list | tuple) and len(by) <= 5 and all(isinstance(own, str) for own in by):
        return {name: name for name in by}
    if np.ndim(by) != 1:
        raise ValueError("by must be the name of one column or a few, or one label for each row.")
    return {str(getattr(by, "name", None) or "subgroup"): by}


def _codes(labels: Mapping[str, Any], size: int) -> tuple[Ints, pd.DataFrame]:
    known = ~np.any([np.zeros(size, bool), *map(is_missing, labels.values())], axis=0)
    found = {name: find_levels(plain_values(read_text(own)[known])) for name, own in labels.items()}
    keys = np.column_stack([np.zeros(known.sum(), int), *(codes for codes, _ in found.values())])
    distinct, place = np.unique(keys, axis=0, return_inverse=True)
    group = np.full(size, -1)
    group[known] = place.ravel()
    columns = {
        name: [levels[code] for code in codes]
        for (name, (_, levels)), codes in zip(found.items(), distinct.T[1:], strict=True)
    }
    return ints(group), pd.DataFrame(columns, range(len(distinct)))


def read_levels(
    spec: Specification, patients: Patients, names: Sequence[str], at: Mapping[str, Any]
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Every combination of the levels of `names`, and the values at which `at` holds others."""
    known = model_columns(spec)
    for name in (*names, *at):
        if name not in known:
            hint = did_you_mean(str(name), known) or "Give the name of a column, and not a term."
            raise ValueError(
                f"{name!r} is not a variable of the model: {listing(known, 12) or 'none'}. {hint}"
            )
        if name in patients.groups:
            raise ValueError(f"{name!r} is set for everyone, so it cannot also make the groups.")
    axes = [pd.unique(pd.Series(at[n])) if n in at else _levels(spec, patients, n) for n in names]
    remedy = "Ask for fewer levels, groups or times."
    limits.refuse_over(limits.MEANS, math.prod(map(len, axes)), "means", remedy)
    held = {name: value for name, value in at.items() if name not in names}
    if several := [name for name, value in held.items() if np.size(value) != 1]:
        raise ValueError(
            f"at= gives several values of {listing(several)}. Name it among the variables to "
            "compare, or give one value."
        )
    levels = pd.DataFrame(index=range(1))
    if names:
        levels = pd.MultiIndex.from_product(axes, names=names).to_frame(index=False)
    return levels, {name: pd.Series(value).iloc[0] for name, value in held.items()}


def _levels(spec: Specification, patients: Patients, name: str) -> list[Any]:
    """In the model's order if it has them as a factor, which puts the reference first."""
    parts = [own for part in spec.parts.values() for own in (part.columns, part.columns.beside)]
    factors = [
        variable.levels
        for own in parts
        if own and own.design
        for variable in own.design.variables.values()
        if variable.levels is not None and list(variable.expression.columns) == [name]
    ]
    present = set[Any]()
    if name in patients.table:
        values = unlabelled(patients.table[name])
        own = find_levels(plain_values(values[~is_missing(values)]))[1]
        present = set(own)
    if alike := [levels for levels in factors if present <= set(levels)]:
        return list(alike[0])
    if not present or (len(present) > _FEW_VALUES and not isinstance(own[0], str)):
        raise ValueError(f"Say which values of {name!r} to compare, as in at={{{name!r}: [0, 1]}}.")
    return list(own)


def under_levels(table: pd.DataFrame, settings: pd.DataFrame) -> pd.DataFrame:
    """All of `table` under each row of `settings` in turn."""
    stacked = table.take(np.tile(np.arange(len(table)), len(settings))).reset_index(drop=True)
    for name, values in settings.items():
        values = values.repeat(len(table)).reset_index(drop=True)
        own = table.dtypes.get(name)
        if isinstance(own, pd.CategoricalDtype) and values.isin(own.categories).all():
            values = values.astype(own)
        stacked[name] = values
    return stacked
