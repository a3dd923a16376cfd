"""The hazard of dying from other causes, read from a column or from a life table."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from _modelkit.data.values import as_numbers, is_missing, listing, plain_values, read_text
from _modelkit.design.frame import Frame
from _modelkit.design.outcome import Outcome
from _modelkit.design.table import Table
from _modelkit.numerics.compiled import Bools, Floats
from curetree.design.life_table import OLDEST, UNITS, LifeTable, Population

# A hazard at exit, kept up for all of follow-up, overstates the deaths by less than this factor.
_OVERSTATED = 8.0
_BRIEF = 0.25  # years of follow-up, in which a life table makes no difference
_BEYOND_CHANCE = 4.0  # standard deviations of a count of deaths


class Background(NamedTuple):
    """Where a model's background mortality came from."""

    name: str
    population: Population | None = None


class BackgroundColumns(NamedTuple):
    """What `background=` reads of the caller's table, before any rows are dropped."""

    background: Background
    values: dict[str, Any]

    @classmethod
    def of(cls, table: Table, given: Any) -> "BackgroundColumns":
        if isinstance(given, LifeTable):
            return cls(Background("life table", given.population), given.population.values(table))
        if not isinstance(given, str) and np.shape(given) != (len(table.data),):
            raise TypeError(
                "background takes a column's name, a hazard for each row, or a life table, as in "
                "curetree.LifeTable(rates, age='age', year='year', by='sex')."
            )
        name = given if isinstance(given, str) else "background"
        return cls(Background(name), {name: read_text(table.vector(given, name))})

    @property
    def gaps(self) -> dict[str, Bools]:
        """A column of hazards drops no rows: only deaths need one, and the rest may lack it."""
        if self.background.population is None:
            return {}
        return {name: is_missing(values) for name, values in self.values.items()}

    def hazards(self, frame: Frame, outcome: Outcome) -> tuple[Floats, list[str]]:
        """Each row's at exit, with notes. The frame keeps the columns that a life table reads."""
        name, population = self.background
        if population is None:
            return _from_column(self.values[name][frame.kept], name, frame, outcome)
        values = {key: plain_values(own[frame.kept]) for key, own in self.values.items()}
        frame.columns |= values
        return _from_life_table(
            population, population.patients(values, frame.index), frame, outcome
        )


def _from_column(
    values: Any, name: str, frame: Frame, outcome: Outcome
) -> tuple[Floats, list[str]]:
    known, hazard = ~is_missing(values), np.zeros(len(frame))
    if (lacking := ~known & (outcome.event > 0)).any():
        raise ValueError(
            f"{name!r} is missing for the deaths in rows {listing(frame.index[lacking])}. Fill it "
            "in, or use subset= to leave out all patients like them, whether they died or not."
        )
    hazard[known] = as_numbers(plain_values(values[known]), name, frame.index[known])
    if (hazard < 0).any():
        rows = listing(frame.index[hazard < 0])
        raise ValueError(f"{name!r} is a hazard, but is negative in rows {rows}. Correct them.")
    followed = outcome.time - (0.0 if outcome.entry is None else outcome.entry)
    expected, deaths = frame.frequencies @ (hazard * followed), frame.frequencies @ outcome.event
    if expected > _OVERSTATED * deaths:
        raise ValueError(
            f"At the hazards in {name!r}, about {expected:,.0f} deaths would come from other "
            f"causes, but there are only {deaths:,.0f} in all. Give them per unit of "
            f"{outcome.time_name!r}: for times in days, divide yearly rates by 365.25."
        )
    note = (
        "Curves are of relative survival, as if nobody died of other causes. All-cause survival "
        "and life-years need background=LifeTable(...)."
    )
    return hazard, [note]


def _from_life_table(
    population: Population, patients: Floats, frame: Frame, outcome: Outcome
) -> tuple[Floats, list[str]]:
    mortality, counts, time = population.mortality, frame.frequencies, outcome.time[:, None]
    age, year = (patients[:, :2] + time * mortality.unit).T
    if (age > OLDEST).any():
        raise ValueError(
            f"With {outcome.time_name!r} in the life table's unit, rows "
            f"{listing(frame.index[age > OLDEST])} end at ages of up to {age.max():,.0f}. Give "
            "LifeTable the unit of the times, as in unit='days', and the ages at time 0."
        )
    cumhaz = mortality.cumhaz(patients, time)
    if outcome.entry is not None:
        cumhaz -= mortality.cumhaz(patients, outcome.entry[:, None])
    expected, deaths = float(counts @ cumhaz[:, 0]), counts @ outcome.event
    unit = next(name for name, length in UNITS.items() if length == mortality.unit)
    notes = [
        f"With times in {unit}, the life table expects {expected:,.1f} deaths from other causes. "
        f"There are {deaths:,.0f} in all."
    ]
    if deaths < expected - _BEYOND_CHANCE * np.sqrt(expected):
        notes[0] += (
            " So it does not describe these patients. Check its unit=, and that the event is death "
            "from any cause."
        )
        warnings.warn(notes[0], stacklevel=6)
    elif mortality.unit < 1 and time.max() * mortality.unit < _BRIEF:
        notes[0] += f" Follow-up lasts only {time.max():.3g} {unit}: check its unit=."
        warnings.warn(notes[0], stacklevel=6)
    for what, reached, edges in ("age", age, mortality.ages), ("year", year, mortality.years):
        if len(edges) > 1 and (late := counts @ (reached >= 2 * edges[-1] - edges[-2])):
            notes.append(
                f"The life table's last {what} is {edges[-1]:g}. Its rates go on for those "
                f"followed past it: {late:,.0f} of {counts.sum():,.0f}."
            )
    return mortality.hazard(patients, time)[:, 0], notes
