"""Mortality from a life table, along each patient's path through age and calendar year."""

import math
from typing import NamedTuple

import numpy as np

from _modelkit.numerics.compiled import Floats, floats, lean_kernel, sequential

_EXTINCT = 20.0  # a cumulative hazard that nobody outlives


class Mortality(NamedTuple):
    """A rate holds from its age and year until the next, and the last ones hold for ever.

    A patient is a row of three: the age and the year at time 0, and the group's position.
    """

    ages: Floats
    years: Floats
    rates: Floats  # per person-year: groups by ages by years
    unit: float  # of the patients' time, in years

    @property
    def span(self) -> float:
        """The time in which the youngest age reaches the oldest."""
        return float(self.ages[-1] - self.ages[0]) / self.unit

    @property
    def lifetime(self) -> float:
        """A time that nobody outlives."""
        return self.span + _EXTINCT / float(self.rates[:, -1].min()) / self.unit

    def hazard(self, patients: Floats, times: Floats) -> Floats:
        """`times` is one row for all, or a row for each."""
        age, year, group = patients.T[:, :, None]
        ages, years = (
            edges.searchsorted(start + times * self.unit, "right") - 1
            for edges, start in ((self.ages, age), (self.years, year))
        )
        return self.rates[group.astype(np.int64), ages, years] * self.unit

    def cumhaz(self, patients: Floats, times: Floats) -> Floats:
        """From time 0."""
        elapsed = floats(np.atleast_2d(times) * self.unit)
        order = np.argsort(elapsed[:1], axis=None)
        out = np.empty((len(patients), elapsed.shape[1]))
        ages, years = (np.append(own, np.inf) for own in (self.ages, self.years))
        _accumulate(
            ages, years, floats(self.rates), floats(patients), floats(elapsed[:, order]), out
        )
        return out if (np.diff(order) == 1).all() else out[:, np.argsort(order)]


@sequential
@lean_kernel
def _accumulate(
    ages: Floats, years: Floats, rates: Floats, patients: Floats, times: Floats, out: Floats
) -> None:
    """`ages` and `years` end in infinity. A row starts again wherever its times fall."""
    for i in range(len(patients)):
        age, year, group = patients[i, 0], patients[i, 1], int(patients[i, 2])
        now, total, a, y = math.inf, 0.0, 0, 0
        for k in range(times.shape[1]):
            time = times[i % len(times), k]
            if time < now:
                now, total, a, y = 0.0, 0.0, 0, 0
                while ages[a + 1] <= age:
                    a += 1
                while years[y + 1] <= year:
                    y += 1
            while min(ages[a + 1] - age, years[y + 1] - year) < time:
                birthday, new_year = ages[a + 1] - age, years[y + 1] - year
                total += rates[group, a, y] * (min(birthday, new_year) - now)
                now = min(birthday, new_year)
                a, y = a + (birthday <= new_year), y + (new_year <= birthday)
            out[i, k] = total + rates[group, a, y] * (time - now)
