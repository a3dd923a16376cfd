"""Cure probabilities and survival curves for new patients."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from _modelkit.arrays import shared_index
from _modelkit.compiled import Floats, floats
from _modelkit.frame import Frame
from _modelkit.model import check_choice
from _modelkit.table import Table, as_dataframe
from _modelkit.values import as_numbers, listing, plain_values
from curetree.columns import Columns
from curetree.problem import Problem
from curetree.solver.parts import Fit

PROBABILITIES = ("cure", "uncured")
CURVES = ("survival", "latency", "cumhaz")
_DEFAULT_TIMES = 100


class Request(NamedTuple):
    """The arguments of `predict`."""

    exog: Any
    exog_incidence: Any
    which: str
    times: Any
    given: Any


def predict(problem: Problem, fit: Fit, request: Request) -> pd.Series | pd.DataFrame:
    """Only the covariates of the parts that the answer depends on are read."""
    which = request.which
    check_choice("which", which, PROBABILITIES + CURVES)
    if which in PROBABILITIES and request.times is not None:
        raise ValueError(
            f"which={which!r} takes no times. For a curve use which='survival'; for the chance of "
            "cure after some time without an event, use given=."
        )
    wanted = {}
    if which != "latency":
        wanted["exog_incidence"] = problem.incidence.columns
    if which in CURVES or request.given is not None:
        wanted["exog"] = problem.latency.columns
    frame, given, matrices = _read_rows(problem, request, wanted)

    log_odds, x = np.zeros(len(frame)), np.empty((len(frame), 0))
    if "exog_incidence" in wanted and len(frame):
        log_odds = fit.incidence.predict(problem.incidence.prepare(matrices["exog_incidence"]))
    if "exog" in wanted:
        x = problem.latency.prepare(matrices["exog"])
    survived = np.zeros((len(frame), 1))
    if given is not None:
        survived = fit.latency.predict(x, given[:, None])
    log_odds = log_odds - survived[:, 0]
    if which in PROBABILITIES:
        return frame.spread(expit(log_odds if which == "uncured" else -log_odds), which)

    times = _default_times(problem) if request.times is None else _times(request.times)
    cumhaz = fit.latency.predict(x, times)
    if given is not None:
        # Past a zero tail both hazards are infinite, and nobody uncured lasts any longer.
        since = cumhaz - np.where(np.isfinite(survived), survived, 0.0)
        cumhaz = np.where(times > given[:, None], since, 0.0)
    return frame.spread(curve(which, log_odds[:, None], cumhaz), pd.Index(times, name="time"))


def curve(which: str, log_odds: Floats, cumhaz: Floats) -> Floats:
    """One of `CURVES`, from the log-odds of being uncured and the cumulative hazard if so."""
    if which == "latency":
        return np.exp(-cumhaz)
    if which == "survival":
        return 1 + expit(log_odds) * np.expm1(-cumhaz)
    return np.logaddexp(0.0, log_odds) - np.logaddexp(0.0, log_odds - cumhaz)


def _read_rows(
    problem: Problem, request: Request, wanted: dict[str, Columns]
) -> tuple[Frame, Floats | None, dict[str, Floats]]:
    """The complete rows, with their `given` times and the matrix of each wanted part."""
    designs = {name: part.design for name, part in wanted.items() if part.design is not None}
    if designs and request.exog_incidence is not None:
        raise ValueError("A model built from a formula takes all covariates in one table, exog.")
    if request.exog is None and request.exog_incidence is None:
        table = Table(pd.DataFrame(problem.frame.columns, problem.frame.index))
        matrices = {name: part.matrix for name, part in wanted.items()}
    elif designs:
        table, matrices = Table(request.exog), {}
    else:
        table, matrices = _read_arrays(request, wanted)

    given = None if request.given is None else _given(request.given, table)
    incomplete = np.zeros(len(table.data), dtype=bool) if given is None else np.isnan(given)
    for matrix in matrices.values():
        incomplete |= np.isnan(matrix).any(axis=1)
    if matrices:
        frame = table.new_rows([], incomplete)
        matrices = {name: matrix[frame.kept] for name, matrix in matrices.items()}
    else:
        expressions = [item for design in designs.values() for item in design.expressions]
        frame = table.new_rows(expressions, incomplete)
        matrices = {name: wanted[name].pick(d.matrix(frame)) for name, d in designs.items()}
    return frame, None if given is None else given[frame.kept], matrices


def _read_arrays(request: Request, wanted: dict[str, Columns]) -> tuple[Table, dict[str, Floats]]:
    arrays = {"exog": _tabled(request.exog), "exog_incidence": _tabled(request.exog_incidence)}
    index = shared_index(**arrays)
    if request.exog_incidence is None and isinstance(arrays["exog"], pd.DataFrame):
        arrays["exog_incidence"] = arrays["exog"]  # one table may serve both parts, by its names
    matrices = {}
    for name, part in wanted.items():
        if not part.offered:
            matrices[name] = part.pick(np.empty((len(index), 0)))
        elif arrays[name] is None:
            raise ValueError(f"This prediction needs {name}, with the columns {part.offered}.")
        else:
            matrices[name] = part.pick(part.read_array(arrays[name], name))
    return Table(pd.DataFrame(index=index)), matrices


def _tabled(values: Any) -> Any:
    """Any kind of table as a DataFrame, so that its columns are matched by name."""
    is_table = isinstance(values, Mapping) or hasattr(values, "columns")
    return as_dataframe(values) if is_table else values


def _given(given: Any, table: Table) -> Floats:
    """One time for each row, with NaN where it is missing."""
    if isinstance(given, str):
        given = table.data.iloc[:, table.position(given)]
    if np.ndim(given) == 0:
        return _times(given, "given").repeat(len(table.data))
    values = pd.Series(table.aligned(given, "given"))
    known = values.notna().to_numpy()
    times = np.full(len(values), np.nan)
    times[known] = _times(values[known], "given")
    return times


def _times(values: Any, name: str = "times") -> Floats:
    if np.ndim(values) > 1:
        raise ValueError(f"{name} must be one time or a list of times.")
    series = pd.Series([values] if np.ndim(values) == 0 else values)
    times = as_numbers(plain_values(series.array), name, series.index)
    if (times < 0).any():
        raise ValueError(f"{name} cannot be negative, but holds {listing(times[times < 0])}.")
    return times


def _default_times(problem: Problem) -> Floats:
    times = np.unique(problem.rows.time[problem.rows.event > 0])
    positions = np.linspace(0, len(times) - 1, min(len(times), _DEFAULT_TIMES))
    return floats(times[positions.round().astype(int)])
