"""Cure probabilities and survival curves for new patients."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from _modelkit.arguments import check_choice
from _modelkit.data.containers import all_as_pandas, as_dataframe
from _modelkit.design.arrays import shared_index
from _modelkit.design.frame import Frame
from _modelkit.design.model import needed
from _modelkit.design.outcome import default_times, on_event_times, read_times
from _modelkit.design.table import Table
from _modelkit.numerics.compiled import Bools, Floats, Ints, floats, ints
from curetree import limits
from curetree.centres.latency import Centred
from curetree.centres.laws import Shifts
from curetree.design.centres import CentreDesign
from curetree.design.columns import Columns
from curetree.design.specification import Specification
from curetree.fitting.problem import Problem
from curetree.likelihood import row
from curetree.likelihood.parts import CureFit, Parts

PROBABILITIES = ("cure", "uncured")
CURVES = ("survival", "latency", "cumhaz")


class Request(NamedTuple):
    """The arguments of `predict`."""

    exog: Any
    exog_incidence: Any
    which: str
    times: Any
    given: Any


class Ingredients(NamedTuple):
    """What a fit says of each row, of which every kind of prediction is made."""

    log_odds: Floats  # of being uncured at the start; one column
    survived: Floats  # the cumulative hazard of the uncured at `given`; one column
    reached: Floats  # the same at each of `times`
    shifts: Shifts | None = None  # what the rows' centres add to all three

    def settled(self) -> "Ingredients":
        """With the centres' effects applied, or averaged over."""
        if self.shifts is None:
            return self
        log_odds, survived, reached = self.shifts.averaged(
            self.log_odds, self.survived, self.reached
        )
        return Ingredients(log_odds, survived, reached)


class Query(NamedTuple):
    """A request that has been read, and can be put to any number of fits."""

    frame: Frame
    which: str
    z: Floats | None  # None for whatever the answer does not depend on
    x: Floats | None
    given: Floats | None  # one column
    times: Floats | None
    asked: Floats | None  # `times` as the caller gave them
    n_rows: int
    Z: Floats | None = None  # the columns of any random effects
    centre: Ints | None = None  # −1 for a new one

    def take(self, block: slice) -> "Query":
        """The same question about some of the rows, without their labels."""
        by_row = {name: getattr(self, name) for name in ("z", "x", "given", "Z", "centre")}
        some = {name: values[block] for name, values in by_row.items() if values is not None}
        return self._replace(**some, n_rows=len(range(self.n_rows)[block]))

    def known(self, fit: CureFit | Parts) -> Bools:
        """Which rows belong to a centre whose effects `fit` knows."""
        if self.centre is None or not isinstance(fit.latency, Centred):
            return np.zeros(self.n_rows, dtype=bool)
        return fit.latency.known(self.centre)

    def ingredients(self, fit: CureFit | Parts) -> Ingredients:
        cells = self.n_rows * (1 if self.times is None else len(self.times))
        remedy = "Ask for fewer times, or for some of the rows at a time."
        limits.refuse_over(limits.PREDICTED_CELLS, cells, "predictions", remedy)
        log_odds = survived = reached = np.zeros((self.n_rows, 1))
        if self.z is not None:
            log_odds = fit.incidence.predict(self.z)[:, None]
        if self.x is not None and self.given is not None:
            survived = fit.latency.predict(self.x, self.given)
        if self.x is not None and self.times is not None:
            reached = fit.latency.predict(self.x, self.times)
        if self.Z is None or self.centre is None or not isinstance(fit.latency, Centred):
            return Ingredients(log_odds, survived, reached)
        return Ingredients(log_odds, survived, reached, fit.latency.shifts(self.Z, self.centre))

    def conditioned(self, ingredients: Ingredients) -> tuple[Floats, Floats]:
        """The log-odds of being uncured at `given`, and the cumulative hazard since then if so."""
        log_odds, survived, cumhaz, _ = ingredients.settled()
        if self.given is not None and self.times is not None:
            # Past a zero tail both hazards are infinite, and nobody uncured lasts any longer.
            since = cumhaz - np.where(np.isfinite(survived), survived, 0.0)
            cumhaz = np.where(self.times > self.given, since.clip(min=0.0), 0.0)
        return row.log_odds_given(log_odds, survived), cumhaz

    def answer(self, ingredients: Ingredients) -> Floats:
        """Rows by times, or one column for a probability."""
        log_odds, cumhaz = self.conditioned(ingredients)
        if self.which in PROBABILITIES:
            return expit(log_odds if self.which == "uncured" else -log_odds)
        return curve(self.which, log_odds, cumhaz)

    def put_to(self, fit: CureFit | Parts) -> Floats:
        return self.answer(self.ingredients(fit))

    def label(self, values: Floats) -> pd.Series | pd.DataFrame:
        """An array shaped like `answer`, on the caller's rows."""
        if self.times is None:
            return self.frame.spread(values[:, 0], self.which)
        return self.frame.spread(values, pd.Index(self.asked, name="time"))


def read(spec: Specification, problem: Problem | None, request: Request) -> Query:
    """Only the covariates of the parts that the answer depends on are read."""
    which = request.which
    check_choice("which", which, PROBABILITIES + CURVES)
    if which in PROBABILITIES and request.times is not None:
        raise ValueError(
            f"which={which!r} takes no times. For a curve use which='survival'; for the chance of "
            "cure after some time without an event, use given=."
        )
    wanted, random = {}, spec.random
    # Over centres, the uncured come more from some than from others.
    if which != "latency" or (random and random.split):
        wanted["exog_incidence"] = spec.incidence.columns
    if which in CURVES or request.given is not None:
        wanted["exog"] = spec.latency.columns
    frame, given, matrices = _read_rows(problem, request, wanted, random)
    z = x = times = asked = None
    if "exog_incidence" in wanted and len(frame):
        z = spec.incidence.prepare(matrices["exog_incidence"])
    if "exog" in wanted:
        x = spec.latency.prepare(matrices["exog"])
    if which in CURVES:
        asked = (
            default_times(spec.event_times) if request.times is None else read_times(request.times)
        )
        times = on_event_times(asked, spec.event_times)
    given = None if given is None else on_event_times(given, spec.event_times)[:, None]
    centre = ints(matrices["centre"][:, 0]) if random else None
    return Query(frame, which, z, x, given, times, asked, len(frame), matrices.get("Z"), centre)


def baseline_survival(spec: Specification, fit: CureFit | Parts) -> pd.Series | pd.DataFrame:
    """Of the uncured with every covariate at 0, at each event time; a column for each stratum."""
    times, columns = spec.event_times, spec.latency.columns
    index, origin = pd.Index(times, name="time"), np.zeros((1, len(columns.names)))
    if strata := columns.strata:
        codes = np.arange(len(strata.labels))
        cells, remedy = len(codes) * len(times), "Use predict(which='latency', times=...)."
        limits.refuse_over(limits.PREDICTED_CELLS, cells, "strata by event times", remedy)
        origin = np.column_stack((origin.repeat(len(codes), axis=0), codes))
    survival = np.exp(-fit.latency.predict(spec.latency.prepare(origin), times))
    if strata:
        return pd.DataFrame(survival.T, index, pd.Index(strata.labels, name=strata.name))
    return pd.Series(survival[0], index, name="baseline_survival")


def curve(which: str, log_odds: Floats, cumhaz: Floats) -> Floats:
    """One of `CURVES`, from the log-odds of being uncured and the cumulative hazard if so."""
    if which == "latency":
        return np.exp(-cumhaz)
    if which == "survival":
        return row.survival(log_odds, cumhaz)
    return 0.0 - row.log_survival(log_odds, cumhaz)


def _read_rows(
    problem: Problem | None,
    request: Request,
    wanted: dict[str, Columns],
    random: CentreDesign | None,
) -> tuple[Frame, Floats | None, dict[str, Floats]]:
    """The complete rows, with their `given` times and the matrix of each wanted part.

    With `random` effects, the matrices also have their columns and each row's centre.
    """
    from_formula = any(part.design is not None for part in wanted.values())
    if from_formula and request.exog_incidence is not None:
        raise ValueError("A model built from a formula takes all covariates in one table, exog.")
    if request.exog is None and request.exog_incidence is None:
        problem = needed(problem)
        table = Table(pd.DataFrame(problem.frame.columns, problem.frame.index))
        fitted = {"exog_incidence": problem.incidence.columns, "exog": problem.latency.columns}
        matrices = {name: fitted[name].coded for name in wanted}
        if random and problem.centres:
            matrices |= {
                "Z": problem.centres.matrix,
                "centre": floats(problem.centres.codes[:, None]),
            }
    elif from_formula:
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
        expressions = [item for part in wanted.values() for item in part.expressions]
        bars = random.wanted("exog" in wanted) if random else []
        frame = table.new_rows(
            [*expressions, *(e for bar in bars for e in bar.expressions)], incomplete
        )
        matrices = {name: part.read_frame(frame) for name, part in wanted.items()}
        if random:
            matrices["Z"] = random.columns(frame, matrices.get("exog"))
            matrices["centre"] = floats(random.codes(table)[frame.kept, None])
    return frame, None if given is None else given[frame.kept], matrices


def _read_arrays(request: Request, wanted: dict[str, Columns]) -> tuple[Table, dict[str, Floats]]:
    exog, exog_incidence = all_as_pandas(request.exog, request.exog_incidence)
    arrays = {"exog": _tabled(exog), "exog_incidence": _tabled(exog_incidence)}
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
            matrices[name] = part.read_offered(part.read_array(arrays[name], name))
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
        return read_times(given, "given").repeat(len(table.data))
    values = pd.Series(table.aligned(given, "given"))
    known = values.notna().to_numpy()
    times = np.full(len(values), np.nan)
    times[known] = read_times(values[known], "given")
    return times
