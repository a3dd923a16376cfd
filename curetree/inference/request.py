"""What a caller may ask to have predicted, and reading it into a query."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from _modelkit.arguments import check_choice
from _modelkit.data.containers import all_as_pandas, as_dataframe
from _modelkit.data.values import is_missing, plain_values
from _modelkit.design.arrays import shared_index
from _modelkit.design.frame import Frame
from _modelkit.design.model import needed
from _modelkit.design.outcome import default_times, on_event_times, read_times
from _modelkit.design.table import Table
from _modelkit.numerics.compiled import Floats, floats, ints
from curetree.design.centres import CentreDesign
from curetree.design.columns import Columns
from curetree.design.life_table import Population
from curetree.design.specification import Specification
from curetree.fitting.problem import Problem
from curetree.inference import grids
from curetree.inference.prediction import PROBABILITIES, Query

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
_MOST_KINKS = 200  # times in `given` at which an area's panels end


class Request(NamedTuple):
    """The arguments of `predict`."""

    exog: Any
    exog_incidence: Any
    which: str
    times: Any
    given: Any
    q: Any = None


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
    population = spec.population
    is_lifelong = query.name == "quantile" or np.isinf(asked).any()
    if query.mortality and is_lifelong and population and not population.spans_a_life:
        raise ValueError(
            f"The life table ends at age {query.mortality.ages[-1]:g}, at a rate too low to hold "
            "for the rest of a life. Extend it to 100, end it in an open group such as '85+', or "
            "use which='rmst' with times=."
        )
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
