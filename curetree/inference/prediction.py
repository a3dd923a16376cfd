"""Cure probabilities and survival curves for new patients."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
from scipy.special import expit

from _modelkit.arguments import check_choice
from _modelkit.data.containers import all_as_pandas, as_dataframe
from _modelkit.data.values import is_missing, plain_values
from _modelkit.design.arrays import shared_index
from _modelkit.design.frame import Frame
from _modelkit.design.model import needed
from _modelkit.design.outcome import default_times, on_event_times, read_times
from _modelkit.design.table import Table
from _modelkit.numerics.compiled import Bools, Floats, Ints, floats, ints
from _modelkit.survival.expected import Mortality
from curetree import limits
from curetree.centres.latency import Centred
from curetree.centres.laws import Shifts
from curetree.design.centres import CentreDesign
from curetree.design.columns import Columns
from curetree.design.life_table import Population
from curetree.design.specification import Specification
from curetree.fitting.problem import Problem
from curetree.inference import grids
from curetree.likelihood import row
from curetree.likelihood.parts import CureFit, Parts, is_mixture
from curetree.likelihood.variants import as_mixture

PROBABILITIES = ("cure", "uncured")
# What each kind of prediction is, with a life table's mortality where there is one.
TITLES = {
    "cure": "Probability of cure",
    "uncured": "Probability of being uncured",
    "survival": "Probability of no event",
    "latency": "Probability of no event, if uncured",
    "cumhaz": "Cumulative hazard",
    "hazard": "Hazard",
    "rmst": "Restricted mean survival time",
    "quantile": "Quantile of the time to the event",
    "life_years": "Mean life-years",
    "relative": "Relative survival",
    "excess_hazard": "Excess hazard",
}
_NET = {"relative": "survival", "excess_hazard": "hazard"}  # without the other causes
_NET_TITLES = {
    "survival": TITLES["relative"],
    "hazard": TITLES["excess_hazard"],
    "latency": "Relative survival, if uncured",
    "cumhaz": "Cumulative excess hazard",
    "rmst": "Restricted mean relative survival time",
}
_CELLS_AT_ONCE = 4_000_000
_MOST_KINKS = 200  # times in `given` at which an area's panels end


class Request(NamedTuple):
    """The arguments of `predict`."""

    exog: Any
    exog_incidence: Any
    which: str
    times: Any
    given: Any
    q: Any = None


class Ingredients(NamedTuple):
    """What a fit says of each row, of which every kind of prediction is made."""

    log_odds: Floats  # of being uncured at the start; one column
    survived: Floats  # the cumulative hazard of the uncured at `given`; one column
    reached: Floats  # the same at each of `times`
    shifts: Shifts | None = None  # what the rows' centres add to all three
    expected: Floats | None = None  # the cumulative hazard of other causes, since `given`

    def settled(self) -> "Ingredients":
        """With the centres' effects applied, or averaged over."""
        if self.shifts is None:
            return self
        log_odds, survived, reached = self.shifts.averaged(
            self.log_odds, self.survived, self.reached
        )
        return Ingredients(log_odds, survived, reached)


class Query(NamedTuple):
    """A request that has been read, and can be put to any number of fits.

    `which` is a probability, `"survival"`, `"latency"`, `"cumhaz"`, `"hazard"` or `"rmst"`. A
    hazard reads the curves at two `times` for each that was asked, and an area at many.
    """

    frame: Frame
    which: str
    z: Floats | None  # None for whatever the answer does not depend on
    x: Floats | None
    given: Floats | None  # one column
    times: Floats | None
    asked: Floats | None  # `times` as the caller gave them, or the shares of quantiles
    n_rows: int
    Z: Floats | None = None  # the columns of any random effects
    centre: Ints | None = None  # −1 for a new one
    mortality: Mortality | None = None  # for all causes
    patients: Floats | None = None  # their places in it
    rule: Floats | None = None  # of an area: the weight of each of `times` for each `asked`
    name: str = ""  # `which` as the caller gave it

    def take(self, block: slice | Ints) -> "Query":
        """The same question about some of the rows, without their labels."""
        names = "z", "x", "given", "Z", "centre", "patients"
        by_row = {name: getattr(self, name) for name in names}
        some = {name: values[block] for name, values in by_row.items() if values is not None}
        return self._replace(**some, n_rows=len(np.arange(self.n_rows)[block]))

    def blocks(self, copies: int = 1) -> list["Query"]:
        """Of so few rows that this many answers to each can be held."""
        width = 1 if self.times is None else max(self.times.shape[-1], 1)
        size = max(_CELLS_AT_ONCE // (width * copies), 1)
        return [self.take(slice(i, i + size)) for i in range(0, max(self.n_rows, 1), size)]

    @property
    def shape(self) -> tuple[int, int]:
        """Of the answer."""
        if self.times is None:
            return self.n_rows, 1
        count = self.times.shape[-1] if self.rule is None else self.rule.shape[1]
        return self.n_rows, count // (2 if self.which == "hazard" else 1)

    def known(self, fit: CureFit | Parts) -> Bools:
        """Which rows belong to a centre whose effects `fit` knows."""
        if self.centre is None or not isinstance(fit.latency, Centred):
            return np.zeros(self.n_rows, dtype=bool)
        return fit.latency.known(self.centre)

    def ingredients(self, fit: CureFit | Parts) -> Ingredients:
        _refuse_cells(self.n_rows * (1 if self.times is None else self.times.shape[-1]))
        log_odds = survived = reached = np.zeros((self.n_rows, 1))
        if self.z is not None:
            log_odds = fit.incidence.predict(self.z)[:, None]
        if self.x is not None and self.given is not None:
            survived = fit.latency.predict(self.x, self.given)
        if self.x is not None and self.times is not None:
            reached = fit.latency.predict(self.x, self.times)
        if not is_mixture(fit.latency):
            survived, reached = (as_mixture(log_odds, own) for own in (survived, reached))
        if self.Z is None or self.centre is None or not isinstance(fit.latency, Centred):
            return Ingredients(log_odds, survived, reached, expected=self._expected())
        return Ingredients(log_odds, survived, reached, fit.latency.shifts(self.Z, self.centre))

    def _expected(self) -> Floats | None:
        if self.mortality is None or self.patients is None or self.times is None:
            return None
        total = self.mortality.cumhaz(self.patients, self.times)
        if self.given is None:
            return total
        return (total - self.mortality.cumhaz(self.patients, self.given)).clip(min=0.0)

    def conditioned(self, ingredients: Ingredients) -> tuple[Floats, Floats]:
        """The log-odds of being uncured at `given`, and the cumulative hazard since then if so."""
        log_odds, survived, cumhaz, *_ = ingredients.settled()
        if self.given is not None and self.times is not None:
            # Past a zero tail both hazards are infinite, and nobody uncured lasts any longer.
            since = cumhaz - np.where(np.isfinite(survived), survived, 0.0)
            cumhaz = np.where(self.times > self.given, since.clip(min=0.0), 0.0)
        return row.log_odds_given(log_odds, survived), cumhaz

    def answer(self, ingredients: Ingredients) -> Floats:
        """Rows by times, or one column for a probability."""
        (log_odds, cumhaz), expected = self.conditioned(ingredients), ingredients.expected
        if self.which in PROBABILITIES:
            return expit(log_odds if self.which == "uncured" else -log_odds)
        if self.which == "hazard":
            return self._hazard(log_odds, cumhaz)
        values = curve("survival" if self.which == "rmst" else self.which, log_odds, cumhaz)
        if expected is not None:
            values = values + expected if self.which == "cumhaz" else values * np.exp(-expected)
        return self.area(values)

    def area(self, values: Floats) -> Floats:
        """Under curves at `times`, if that was asked."""
        if self.rule is None:
            return values
        unit = self.mortality.unit if self.mortality and self.name == "life_years" else 1.0
        return np.minimum(values @ self.rule * unit, cast(Floats, self.asked))

    def _hazard(self, log_odds: Floats, cumhaz: Floats) -> Floats:
        """The mean over each window, among those who are event-free as it starts."""
        assert self.times is not None and self.asked is not None
        before, after, start = cumhaz[:, ::2], cumhaz[:, 1::2], self.times[::2]
        since = (after - np.where(np.isfinite(before), before, 0.0)).clip(min=0.0)
        start = start if self.given is None else np.maximum(start, self.given)
        width = np.where(self.times[1::2] > start, self.times[1::2] - start, np.inf)
        hazard = curve("cumhaz", row.log_odds_given(log_odds, before), since) / width
        if self.mortality is not None and self.patients is not None:
            hazard = hazard + self.mortality.hazard(self.patients, self.asked)
        return hazard if self.given is None else hazard * (self.asked >= self.given)

    def touching(self, flags: Bools) -> Bools:
        """Which answers read some of the `times` that are flagged."""
        if self.which == "hazard":
            return flags[:, ::2] | flags[:, 1::2]
        return flags if self.rule is None else flags @ self.rule > 0

    def put_to(self, fit: CureFit | Parts) -> Floats:
        if self.rule is None:
            return self.answer(self.ingredients(fit))
        _refuse_cells(math.prod(self.shape))
        return np.vstack([block.answer(block.ingredients(fit)) for block in self.blocks()])

    def label(self, values: Floats) -> pd.Series | pd.DataFrame:
        """An array shaped like `answer`, on the caller's rows."""
        if self.times is None or self.name == "life_years":
            return self.frame.spread(values[:, 0], self.name)
        columns = pd.Index(self.asked, name="q" if self.name == "quantile" else "time")
        return self.frame.spread(values, columns)


def _refuse_cells(cells: int) -> None:
    remedy = "Ask for fewer times, or for some of the rows at a time."
    limits.refuse_over(limits.PREDICTED_CELLS, cells, "predictions", remedy)


def title_of(spec: Specification, which: str) -> str:
    if spec.background is not None and (spec.population is None or which == "latency"):
        return _NET_TITLES.get(which, TITLES[which])
    return "All-cause survival" if spec.population and which == "survival" else TITLES[which]


def require_all_causes(spec: Specification, what: str) -> None:
    if spec.background is not None and spec.population is None:
        raise ValueError(
            f"{what} needs each patient's mortality from other causes at all times, and "
            f"{spec.background.name!r} has it only at exit. Give background=LifeTable(...)."
        )


def read(spec: Specification, problem: Problem | None, request: Request) -> Query:
    """Only the covariates of the parts that the answer depends on are read."""
    name = request.which
    _check(spec, request)
    which = {**_NET, "life_years": "rmst", "quantile": "survival"}.get(name, name)
    wanted, random = {}, spec.random
    # Over centres, the uncured come more from some than from others.
    if which != "latency" or (random and random.split) or not spec.is_mixture:
        wanted["exog_incidence"] = spec.incidence.columns
    if which not in PROBABILITIES or request.given is not None:
        wanted["exog"] = spec.latency.columns
    population = None if name in (*PROBABILITIES, *_NET, "latency") else spec.population
    frame, given, matrices = _read_rows(problem, request, wanted, random, population)
    z = x = None
    if "exog_incidence" in wanted and len(frame):
        z = spec.incidence.prepare(matrices["exog_incidence"])
    if "exog" in wanted:
        x = spec.latency.prepare(matrices["exog"])
    given = None if given is None else on_event_times(given, spec.event_times)[:, None]
    centre = ints(matrices["centre"][:, 0]) if random else None
    more = matrices.get("Z"), centre, population and population.mortality, matrices.get("patients")
    query = Query(frame, which, z, x, given, None, None, len(frame), *more, name=name)
    return query if which in PROBABILITIES else at_times(spec, query, _asked(spec, request))


def at_times(spec: Specification, query: Query, asked: Floats, rough: bool = False) -> Query:
    """A `rough` area has few enough times for its errors to be quick."""
    times, rule = on_event_times(asked, spec.event_times), None
    if query.name == "quantile":
        times = grids.dense_times(spec)
    elif query.which == "hazard":
        times = grids.windows(spec, asked)
    elif query.which == "rmst":
        given = np.unique(np.empty(0) if query.given is None else query.given)
        ends = np.append(asked, given[given < asked.max(initial=0.0)][:_MOST_KINKS])
        times, rule = grids.quadrature(spec, ends, rough)
        rule = rule[:, : len(asked)]
    return query._replace(times=times, asked=asked, rule=rule)


def _check(spec: Specification, request: Request) -> None:
    which = request.which
    check_choice("which", which, TITLES)
    if which in PROBABILITIES and request.times is not None:
        raise ValueError(
            f"which={which!r} takes no times. For a curve use which='survival'; for the chance of "
            "cure after some time without an event, use given=."
        )
    if which in ("quantile", "life_years") and request.times is not None:
        remedy = "Give shares in q=." if which == "quantile" else "For a horizon, use which='rmst'."
        raise ValueError(f"which={which!r} takes no times. {remedy}")
    if which != "quantile" and request.q is not None:
        raise ValueError("q= is for which='quantile'.")
    if which in _NET and spec.background is None:
        raise ValueError(
            f"which={which!r} needs a model with background=. Without one, use {_NET[which]!r}."
        )


def _asked(spec: Specification, request: Request) -> Floats:
    if request.which == "quantile":
        shares = read_times(0.5 if request.q is None else request.q, "q")
        if not ((shares > 0) & (shares < 1)).all():
            raise ValueError("q is the share that has had the event, between 0 and 1, such as 0.5.")
        return shares
    if request.which == "life_years":
        return np.array([np.inf])
    if request.times is None:
        return default_times(spec.event_times)
    if request.which != "rmst" or np.ndim(request.times) > 1:
        return read_times(request.times)
    times = pd.Series([request.times] if np.ndim(request.times) == 0 else request.times)
    asked, is_finite = np.full(len(times), np.inf), ~times.isin([np.inf]).to_numpy()
    asked[is_finite] = read_times(times[is_finite])
    return asked


def baseline_survival(spec: Specification, fit: CureFit | Parts) -> pd.Series | pd.DataFrame:
    """Of the uncured with every covariate at 0, at each event time; a column for each stratum."""
    times, columns = spec.event_times, spec.latency.columns
    index, origin = (
        pd.Index(times, name="time"),
        np.zeros((1, len(columns.names + columns.beside_names))),
    )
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
    """Survival, the latency or the cumulative hazard, from the uncured's log-odds and hazard."""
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
    population: Population | None,
) -> tuple[Frame, Floats | None, dict[str, Floats]]:
    """The complete rows, with their `given` times and the matrix of each wanted part.

    With `random` effects, the matrices also have their columns and each row's centre; and with a
    `population`, each patient's place in its life table.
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
    placing = population.values(table) if population else {}
    for values in placing.values():
        incomplete |= is_missing(values)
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
    if population is not None:
        placing = {name: plain_values(values[frame.kept]) for name, values in placing.items()}
        matrices["patients"] = population.patients(placing, frame.index)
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
