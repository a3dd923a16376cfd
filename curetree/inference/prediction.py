"""Cure probabilities and survival curves for new patients."""

import math
from typing import NamedTuple, cast

import numpy as np
import pandas as pd
from scipy.special import expit

from _modelkit.design.frame import Frame
from _modelkit.numerics.compiled import Bools, Floats, Ints
from _modelkit.survival.expected import Mortality
from curetree import limits
from curetree.centres.latency import Centred
from curetree.centres.laws import Shifts
from curetree.design.specification import Specification
from curetree.likelihood import row
from curetree.likelihood.parts import CureFit, Parts, is_mixture
from curetree.likelihood.variants import as_mixture

PROBABILITIES = ("cure", "uncured")
_CELLS_AT_ONCE = 4_000_000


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
