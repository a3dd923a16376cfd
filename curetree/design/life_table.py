"""A table of the general population's mortality, and where each patient stands in it."""

from collections.abc import Hashable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from _modelkit.arguments import check_choice
from _modelkit.data.containers import as_dataframe, unlabelled
from _modelkit.data.values import (
    Values,
    as_numbers,
    find_levels,
    is_missing,
    listing,
    match_levels,
    plain_values,
    read_text,
    refuse_lookalike_labels,
)
from _modelkit.design.table import Table, is_heading
from _modelkit.numerics.compiled import Bools, Floats, floats
from _modelkit.survival.expected import Mortality

UNITS = {"years": 1.0, "months": 1 / 12, "weeks": 7 / 365.25, "days": 1 / 365.25}
OLDEST = 125.0
_OLD_AGE = 80.0
_RATES = ("rate", "hazard", "mx", "qx")
_BANDS = {r"^(\d+) *(\+|[-–] *\d+)$": r"\1", r"^< *1$": "0"}  # "110+", "5-9" and "<1"
_ISO_DATE = r"\d{4}-\d\d-\d\d"
_OLD_RATES = 0.01, 5.0  # per person-year; every population's oldest have one between these


class Population(NamedTuple):
    """A life table, with the patients' columns that place them in it."""

    mortality: Mortality
    age: str
    year: str | float
    by: tuple[str, ...]
    levels: tuple[tuple[Hashable, ...], ...]  # of each of `by`

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.age, self.year, *self.by) if isinstance(name, str)]

    @property
    def spans_a_life(self) -> bool:
        """Whether the oldest age's rate can stand for all later ones, as that of "85+" does.

        It must leave no more years to live than the longest-lived have: 13 at 80, and 8 at 90.
        """
        oldest, rate = self.mortality.ages[-1], self.mortality.rates[:, -1, -1].min()
        return bool(oldest >= _OLD_AGE and rate * max((106 - oldest) / 2, 5) >= 1)

    def values(self, table: Table) -> dict[str, Any]:
        """The patients' own columns."""
        if absent := [name for name in self.columns if name not in table]:
            raise ValueError(
                f"The life table needs each patient's {listing(absent)}, which the data lacks. "
                "Add it; a fit's relative survival, which='relative', needs none."
            )
        return {name: read_text(table.vector(name, name)) for name in self.columns}

    def patients(self, values: dict[str, Values], index: pd.Index) -> Floats:
        """As `Mortality` takes them, from complete `values`."""
        ages, years, rates, _ = self.mortality
        age = _numbers(values[self.age], self.age, index)
        year = np.full(len(age), self.year)
        if isinstance(self.year, str):
            year = _calendar(values[self.year], self.year, index)
        _refuse(age < ages[0], age, self.age, index, f"the life table starts at age {ages[0]:g}")
        _refuse(age > OLDEST, age, self.age, index, "ages are in years")
        if len(years) > 1:
            cause = f"the life table starts in {years[0]:g}"
            _refuse(year < years[0], year, self.year, index, cause)
            _refuse(year > years[-1] + 100, year, self.year, index, "it must be a calendar year")
        group = np.zeros(len(age))
        for name, levels in zip(self.by, self.levels, strict=True):
            codes = match_levels(values[name], levels, name, any_case=True)
            _refuse(codes < 0, values[name], name, index, f"the life table has {listing(levels)}")
            group = group * len(levels) + codes
        assert group.max(initial=0) < len(rates)
        return np.column_stack((age, np.maximum(year, years[0]), group))


class LifeTable:
    """The general population's mortality, for `background=`.

    A rate holds from its age and year until the next in the table, so steps of five years work.
    The oldest age's and the latest year's rates hold from then on. A patient who is younger or
    earlier than the table, or whose group it lacks, is an error. Life-years and quantiles need a
    table that reaches about 100, or ends in an open group of 80 or more, such as "85+".

    Parameters
    ----------
    rates : DataFrame
        A row for each age, year and group. Its columns are named as the patients' are, or `age`
        and `year`. Deaths per person-year are in `rate`, `hazard` or `mx`; or, for single years of
        age, the probability of dying is in `qx`. A band such as "5-9" is read by its start.
    age : str
        The patients' column of ages at time 0, in years.
    year : str or float, optional
        Their column of calendar years or dates at time 0, or one year for all. Not needed for a
        table of one year.
    by : str or list of str, optional
        Columns that both tables have, such as sex. Letter case does not matter.
    unit : {"years", "months", "weeks", "days"}
        That of the times in `Surv`, and so of every prediction but life-years.

    Examples
    --------
    >>> import curetree
    >>> rates = {"age": [0, 50, 70, 85], "rate": [0.001, 0.01, 0.05, 0.18]}
    >>> curetree.LifeTable(rates, age="age")
    <LifeTable: ages 0 to 85>
    """

    def __init__(
        self,
        rates: Any,
        age: str = "age",
        year: str | float | None = None,
        by: str | Sequence[str] | None = None,
        *,
        unit: str = "years",
    ) -> None:
        check_choice("unit", unit, UNITS)
        by = () if by is None else (by,) if isinstance(by, str) else tuple(by)
        is_named = all(isinstance(name, str) for name in (age, *by))
        if not (is_named and isinstance(year, str | Real | None)):
            raise TypeError("age, year and by take the names of the patients' columns.")
        table = _Columns(rates)
        ages, years = table.numbers(age, "age"), np.zeros(len(table.index))
        if table.find(year, "year", "period"):
            years = table.numbers(year, "year", "period")
        if year is None and np.ptp(years):
            raise ValueError(
                "The life table has several years. Name the patients' column of years at time 0 "
                "in year=, or give one year for all."
            )
        labels = [table.values(name) for name in by]
        for name, values in zip(by, labels, strict=True):
            if values.dtype.kind == "O":
                refuse_lookalike_labels(values, name)
        codes, levels = zip(*map(find_levels, (*labels, ages, years)), strict=True)
        grid = _grid(table.rates(), codes, levels, [*by, "age", "year"])
        mortality = Mortality(floats(levels[-2]), floats(levels[-1]), grid, UNITS[unit])
        _check_rates(mortality, table.find(*_RATES) == "qx")
        year = year if isinstance(year, str) else float(years[0] if year is None else year)
        self.population = Population(mortality, age, year, by, levels[:-2])

    def __repr__(self) -> str:
        ages, years, *_ = self.population.mortality
        facts = [f"ages {ages[0]:g} to {ages[-1]:g}"]
        facts += [f"years {years[0]:g} to {years[-1]:g}"] * (len(years) > 1)
        facts += [f"by {name}" for name in self.population.by]
        return f"<LifeTable: {', '.join(facts)}>"


class _Columns:
    """A life table's columns, whatever their letter case, without its empty rows."""

    def __init__(self, rates: Any) -> None:
        table = rates.to_frame(rates.name or "rate") if isinstance(rates, pd.Series) else rates
        table = as_dataframe(table)
        table = table.reset_index(
            [name for name in table.index.names if name not in (None, *table)]
        )
        self._all = {
            str(name).strip().casefold(): read_text(unlabelled(column))
            for name, column in table.items()
            if is_heading(str(name))
        }
        self._kept: Bools = ~np.all([is_missing(v) for v in self._all.values()], axis=0)
        if not self._kept.any():
            raise ValueError("The life table is empty.")
        self.index = table.index[self._kept]

    def find(self, *names: Any) -> str | None:
        folded = (name.strip().casefold() for name in names if isinstance(name, str))
        return next((name for name in folded if name in self._all), None)

    def values(self, *names: Any) -> Values:
        if (found := self.find(*names)) is None:
            raise ValueError(
                f"The life table needs a column {' or '.join(map(repr, dict.fromkeys(names)))}, "
                f"but has {listing(self._all, 12)}. It takes a row for each age, year and group."
            )
        values = self._all[found][self._kept]
        if (gaps := is_missing(values)).any():
            raise ValueError(
                f"The life table lacks {found!r} in rows {listing(self.index[gaps])}. Fill it in."
            )
        return plain_values(values)

    def numbers(self, *names: Any) -> Floats:
        values = self.values(*names)
        if values.dtype.kind == "O":
            starts = pd.Series(values).astype(str).replace(_BANDS, regex=True)
            numbers = pd.to_numeric(starts, "coerce")
            values = values if numbers.hasnans else numbers.to_numpy()
        return as_numbers(values, f"{self.find(*names)} in the life table", self.index)

    def rates(self) -> Floats:
        name, values = self.find(*_RATES), self.numbers(*_RATES)
        if (bad := (values < 0) | (values > (1 if name == "qx" else _OLD_RATES[1]))).any():
            raise ValueError(
                f"The life table's {name!r} is {listing(values[bad])} in rows "
                f"{listing(self.index[bad])}. Give deaths per person-year, and not per 1,000."
            )
        # A table closes with a probability of 1, which is a mean of half a year left to live.
        return -np.log1p(-np.where(values < 1, values, 1 - np.exp(-2))) if name == "qx" else values


def _grid(rates: Floats, codes: Sequence[Any], levels: Sequence[tuple], names: list[str]) -> Floats:
    """Groups by ages by years, with each cell given once."""
    shape = tuple(map(len, levels))
    counts = np.bincount(cells := np.ravel_multi_index(codes, shape), minlength=np.prod(shape))
    if (counts != 1).any():
        worst = int(counts.argmax() if counts.max() > 1 else counts.argmin())
        place = zip(names, levels, np.unravel_index(worst, shape), strict=True)
        cell = ", ".join(f"{name} = {own[k]}" for name, own, k in place if len(own) > 1)
        remedy = "Name what tells them apart, such as sex, in by=." if counts[worst] else "Add it."
        raise ValueError(f"The life table has {counts[worst] or 'no'} rates for {cell}. {remedy}")
    return floats(rates[np.argsort(cells)].reshape(-1, *shape[-2:]))


def _check_rates(mortality: Mortality, is_qx: bool) -> None:
    ages, _, rates, _ = mortality
    if is_qx and (np.diff(ages) > 1).any():
        raise ValueError(
            "The life table's ages are over a year apart, so 'qx' may be the chance of dying in a "
            "year or in the whole band. Give deaths per person-year, in 'mx' or 'rate'."
        )
    if ages[-1] > OLDEST:
        raise ValueError(f"The life table's ages reach {ages[-1]:g}. Give them in years.")
    old = max(int(ages.searchsorted(100, "right")) - 1, 0)
    # Populations have three to ten times this bound, so rates per month fall below it.
    bound = _OLD_RATES[0] * 2 ** ((ages[old] - _OLD_AGE) / 8)
    if ages[old] >= _OLD_AGE and (typical := np.median(rates[:, old])) < bound:
        raise ValueError(
            f"The life table's rate at age {ages[old]:g} is only {typical:.3g}. Give deaths per "
            "person-year, and not per month, or per day as in R's rate tables."
        )
    if ages[-1] >= _OLD_AGE and (least := rates[:, -1].min()) < _OLD_RATES[0]:
        raise ValueError(
            f"The life table's rate at its oldest age, {ages[-1]:g}, is as low as {least:.3g}. "
            "Drop the ages with no deaths."
        )


def _numbers(values: Values, name: str, index: pd.Index) -> Floats:
    numbers = as_numbers(values, name, index)
    return numbers * UNITS["days"] if values.dtype.kind == "m" else numbers


def _calendar(values: Values, name: str, index: pd.Index) -> Floats:
    """Years with their fractions, from numbers or dates."""
    if values.dtype.kind == "O" and pd.Series(values).astype(str).str.match(_ISO_DATE).all():
        values = pd.to_datetime(pd.Series(values).astype(str), format="ISO8601").to_numpy()
    if values.dtype.kind != "M":
        return as_numbers(values, name, index)
    dates = pd.DatetimeIndex(values)
    return floats(dates.year + (dates.day_of_year - 1) / (365 + dates.is_leap_year))


def _refuse(bad: Bools, values: Any, name: Any, index: pd.Index, cause: str) -> None:
    if bad.any():
        raise ValueError(
            f"{name if isinstance(name, str) else 'year'!r} is {listing(pd.unique(values[bad]))} "
            f"in rows {listing(index[bad])}, but {cause}. Correct those rows, or the life table."
        )
