"""The rows that a model is fitted to, from a formula or from arrays."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from _modelkit.data.containers import all_as_pandas
from _modelkit.data.values import (
    Values,
    find_levels,
    is_missing,
    is_text,
    plain_values,
    read_text,
    refuse_lookalike_labels,
)
from _modelkit.design.arrays import named_matrix, shared_index
from _modelkit.design.frame import Frame
from _modelkit.design.outcome import Outcome, read_outcome
from _modelkit.design.strata import Strata
from _modelkit.design.table import Table
from _modelkit.formula.syntax import formula_error
from _modelkit.numerics.compiled import Floats
from curetree.design.centres import Centres, RandomTerms
from curetree.design.columns import Columns
from curetree.design.formula import CureFormula

_BEYOND_CHANCE = 5  # times as many coincidences


class Sample(NamedTuple):
    """The complete rows of positive weight, in the caller's order."""

    frame: Frame
    outcome: Outcome
    incidence: Columns
    latency: Columns
    centres: Centres | None = None


def from_table(
    table: Table, formula: CureFormula, is_regression: bool, choice: Mapping[str, Any], cluster: Any
) -> Sample:
    """`choice` holds the keywords by which `Table.frame` chooses and weights the rows."""
    used = formula.not_covariates(table, choice["freq_weights"], cluster)
    incidence = table.terms(formula.incidence.terms, used)
    strata = formula.latency.strata
    latency = table.terms(formula.latency.terms, [*used, *table.columns_of(strata)])
    bars = _random_terms(table, formula, used)
    if (
        bars
        and cluster is not None
        and not (isinstance(cluster, str) and (cluster,) == formula.centre)
    ):
        raise ValueError(
            f"The random effects of {':'.join(formula.centre)!r} already decide the errors, "
            "resamples and folds, so cluster= cannot name other groups. Leave out one of the two."
        )
    name = cluster if isinstance(cluster, str) else "cluster"
    labels = _labels(table, cluster)
    codes = [*formula.response, *incidence.codes, *latency.codes, *strata, *formula.centre]
    codes += [code for bar in bars for code in bar.terms.codes]
    gaps = {} if labels is None else {name: is_missing(labels)}
    frame = table.frame(codes, **choice, also_missing=gaps)
    outcome = _outcome(frame, formula.entry, formula.time, formula.event)
    x = Columns.from_terms(latency, frame, intercept=False, level_codes=False)
    if strata:
        x = dataclasses.replace(x, strata=Strata.learn(strata, frame))
    z = Columns.from_terms(incidence, frame, intercept=is_regression, level_codes=not is_regression)
    if bars:
        return _sample(frame, outcome, z, x, Centres.of_bars(formula.centre, bars, frame, x.strata))
    return _sample(frame, outcome, z, x, _clusters(name, labels, frame))


def _sample(
    frame: Frame, outcome: Outcome, z: Columns, x: Columns, centres: Centres | None
) -> Sample:
    if centres and outcome.entry is not None and _are_pieces(outcome.entry, outcome.time, centres):
        raise ValueError(
            f"Most late entries are the exit of another row of the same {centres.design.name!r}, "
            "so these are start-stop rows. A cure model takes one row for each patient, with "
            "delayed entry at most. Keep the time to the first event, or fit recurrent events and "
            "changing covariates with hetglmm.glmm."
        )
    return Sample(frame, outcome, z, x, centres)


def _are_pieces(entry: Floats, time: Floats, centres: Centres) -> bool:
    """Whether most late entries take over from one exit in their centre, far beyond chance.

    Rounded times coincide as often with a neighbouring time, or with the exits of another centre.
    """
    times, ranks = np.unique(np.append(entry, time), return_inverse=True)
    width, is_late = len(times) + 1, entry > entry.min()
    starts, stops = ranks.reshape(2, -1) + width * centres.codes
    starts, stops = (
        keys[counts == 1]
        for keys, counts in (np.unique(own, return_counts=True) for own in (starts[is_late], stops))
    )
    joined, *by_chance = (
        np.isin((starts + shift) % (width * centres.n_centres), stops).sum()
        for shift in (0, -1, 1, width)
    )
    return bool(joined > max(is_late.sum() / 2, _BEYOND_CHANCE * (max(by_chance) + 2)))


def _random_terms(table: Table, formula: CureFormula, used: list[str]) -> list[RandomTerms]:
    found = []
    for role, part in ("incidence", formula.incidence), ("latency", formula.latency):
        for bar in part.bars:
            terms = table.terms(bar.effects, used)
            if not (terms.intercept or terms.terms):
                problem = "This bar has no effects; write (1 | centre)."
                raise formula_error(problem, table.formula, bar.effects)
            found.append(RandomTerms(role, terms, bar.independent))
    return found


def _labels(table: Table, cluster: Any) -> Values | None:
    if cluster is None:
        return None
    if not isinstance(cluster, str) and np.shape(cluster) != (len(table.data),):
        raise ValueError("cluster must be the name of one column, or one label for each row.")
    return read_text(table.vector(cluster, "cluster"))


def _clusters(name: str, labels: Values | None, frame: Frame) -> Centres | None:
    if labels is None:
        return None
    labels = plain_values(labels[frame.kept])
    if is_text(labels):
        refuse_lookalike_labels(labels, name)
    return Centres.of_clusters(name, labels)


def from_arrays(
    arrays: Mapping[str, Any], is_regression: bool, missing: str, freq_weights: Any
) -> Sample:
    """`arrays` holds the constructor's arguments of one value or row for each patient."""
    arrays, freq_weights = all_as_pandas(arrays, freq_weights)
    index = shared_index(**arrays, freq_weights=freq_weights)
    x, x_names = _covariates(arrays["exog"], "exog", "x", len(index))
    z, z_names = _covariates(arrays["exog_incidence"], "exog_incidence", "z", len(index))
    response = _response(arrays["endog"], arrays["status"]).set_axis(index)
    if arrays["entry"] is not None:
        if np.ndim(arrays["entry"]) != 1:
            raise ValueError("entry must be one column, with a time for each patient.")
        response["entry"] = pd.Series(arrays["entry"]).array
    table = Table(response)
    labels = _labels(table, arrays["cluster"])
    gaps = {"exog": is_missing(x), "exog_incidence": is_missing(z)}
    frame = table.frame(
        list(response),
        missing=missing,
        freq_weights=freq_weights,
        also_missing=gaps if labels is None else {**gaps, "cluster": is_missing(labels)},
    )
    outcome = _outcome(frame, "entry" if "entry" in response else None, "time", "status")
    incidence = Columns.from_array(z[frame.kept], z_names, intercept=is_regression)
    latency = Columns.from_array(x[frame.kept], x_names, intercept=False)
    return _sample(frame, outcome, incidence, latency, _clusters("cluster", labels, frame))


def _outcome(frame: Frame, entry: str | None, time: str, event: str) -> Outcome:
    """Refuse follow-up from which no cure model can be fitted."""
    outcome = read_outcome(frame, entry, time, event)
    if outcome.event.all():
        raise ValueError(
            f"No row is censored: {event!r} is {find_levels(frame.values(event))[1][0]!r} in every "
            "row, so nobody can be cured. Check its coding, or fit an ordinary survival model."
        )
    if outcome.entry is None or not outcome.entry.min() > 0:
        return outcome
    note = (
        f"Nobody was observed before {outcome.entry.min():g}: cox() takes it that no event came "
        "earlier, and a parametric latency extrapolates. The cure fraction is that at time 0."
    )
    return outcome._replace(notes=[*outcome.notes, note])


def _response(endog: Any, status: Any) -> pd.DataFrame:
    if status is None and np.shape(endog)[1:] == (2,):
        return pd.DataFrame(endog).set_axis(["time", "status"], axis=1)
    if status is None or np.ndim(endog) != 1 or np.ndim(status) != 1:
        raise ValueError(
            "Give the times as endog and the events as status, or both as two columns of endog."
        )
    return pd.DataFrame({"time": pd.Series(endog).array, "status": pd.Series(status).array})


def _covariates(values: Any, argument: str, prefix: str, n_rows: int) -> tuple[Floats, list[str]]:
    return (np.empty((n_rows, 0)), []) if values is None else named_matrix(values, argument, prefix)
