"""The rows that a model is fitted to, from a formula or from arrays."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from _modelkit.data.containers import all_as_pandas
from _modelkit.data.values import find_levels, is_missing
from _modelkit.design.arrays import named_matrix, shared_index
from _modelkit.design.frame import Frame
from _modelkit.design.outcome import Outcome, read_outcome
from _modelkit.design.strata import Strata
from _modelkit.design.table import Table
from _modelkit.numerics.compiled import Floats
from curetree.design.columns import Columns
from curetree.design.formula import CureFormula


class Sample(NamedTuple):
    """The complete rows of positive weight, in the caller's order."""

    frame: Frame
    outcome: Outcome
    incidence: Columns
    latency: Columns


def from_table(
    table: Table, formula: CureFormula, is_regression: bool, choice: Mapping[str, Any]
) -> Sample:
    """`choice` holds the keywords by which `Table.frame` chooses and weights the rows."""
    used = formula.not_covariates(table, choice["freq_weights"])
    incidence = table.terms(formula.incidence.terms, used)
    strata = formula.latency.strata
    latency = table.terms(formula.latency.terms, [*used, *table.columns_of(strata)])
    frame = table.frame([*formula.response, *incidence.codes, *latency.codes, *strata], **choice)
    outcome = _outcome(frame, formula.entry, formula.time, formula.event)
    x = Columns.from_terms(latency, frame, intercept=False, level_codes=False)
    if strata:
        x = dataclasses.replace(x, strata=Strata.learn(strata, frame))
    z = Columns.from_terms(incidence, frame, intercept=is_regression, level_codes=not is_regression)
    return Sample(frame, outcome, z, x)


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
    frame = Table(response).frame(
        list(response),
        missing=missing,
        freq_weights=freq_weights,
        also_missing={"exog": is_missing(x), "exog_incidence": is_missing(z)},
    )
    outcome = _outcome(frame, "entry" if "entry" in response else None, "time", "status")
    incidence = Columns.from_array(z[frame.kept], z_names, intercept=is_regression)
    latency = Columns.from_array(x[frame.kept], x_names, intercept=False)
    return Sample(frame, outcome, incidence, latency)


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
