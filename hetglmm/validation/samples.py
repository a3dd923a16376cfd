"""One held-out study, with what each method predicts of it."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from _modelkit.numerics.compiled import Floats, Ints, floats
from _modelkit.survival.followup import FollowUp, sort_rows
from _modelkit.survival.scoring import Censoring, mid_ranks
from hetglmm.design.response import BINOMIAL, Response

MOST_RISK_GROUPS = 6
_SHARES = 60  # which 2 to 6 groups all divide


class Ranking(NamedTuple):
    """Risk scores of held-out rows, and the quantiles of those of the training rows, if known."""

    scores: Floats
    cuts: Floats | None = None

    @classmethod
    def of(cls, scores: Floats, training: tuple[Floats, Floats] | None = None) -> "Ranking":
        """`training` has scores and their weights."""
        return cls(_rounded(scores), training and _quantiles(_rounded(training[0]), training[1]))

    def groups(self, count: int, own_weights: Floats | None = None) -> Ints:
        """From 0, the lowest risk. With `own_weights`, the cuts are these rows' own quantiles."""
        cuts = self.cuts if own_weights is None else _quantiles(self.scores, own_weights)
        assert cuts is not None
        return cuts[_SHARES // count : _SHARES : _SHARES // count].searchsorted(self.scores)


def _rounded(scores: Floats) -> Floats:
    """Equal rows can differ by rounding, which must not break their tie."""
    digits, exponents = np.frexp(scores)
    return np.ldexp(digits.round(12), exponents)


def _quantiles(scores: Floats, weights: Floats) -> Floats:
    """By mid-ranks, so that a cut parts a score of few values as evenly as it can."""
    scores, weights = scores[weights > 0], weights[weights > 0]
    if not len(scores):
        return np.zeros(_SHARES + 1)
    values, first = np.unique(scores, return_index=True)
    return np.interp(np.linspace(0, 1, _SHARES + 1), mid_ranks(scores, weights)[first], values)


class Followed(NamedTuple):
    """What a study of survival has besides its event flags, in order of time."""

    time: Floats
    entry: Floats | None
    stratum: Ints
    horizon: float
    reaches_horizon: bool  # whether the follow-up shows what share had the event by then
    rankings: dict[str, Ranking]


@dataclasses.dataclass(frozen=True, eq=False)
class HeldOut:
    """One held-out study. A binomial row comes twice: as its failures, and as its successes.

    A row of survival comes thrice: as an event before all others, as it is, and as one that
    outlasts all. Only the second has `counts`. Its prediction is the risk by the horizon.
    So does an ordinal row: at the lowest level, as it is, and at the highest. Its prediction is
    the mean of the levels' numbers.
    """

    y: Floats
    counts: Floats
    predicted: dict[str, Floats]  # by method
    padded: Floats  # the counts from which errors are found
    followed: Followed | None = None
    chances: dict[str, Floats] = dataclasses.field(default_factory=dict)  # of ordinal levels
    is_foreseen: bool = True  # whether the other studies have each of its outcomes
    measured: dict[tuple, tuple[float, Floats]] = dataclasses.field(default_factory=dict)  # a cache

    @classmethod
    def of(cls, response: Response, frequencies: Floats, predicted: dict[str, Floats]) -> "HeldOut":
        y, sizes = response.y, response.trials * frequencies
        if not response.family.is_binomial:
            return cls(y, sizes, predicted, sizes)
        counts = np.rint(np.concatenate([(1.0 - y) * sizes, y * sizes]))
        twice = {method: np.tile(values, 2) for method, values in predicted.items()}
        return cls(np.repeat([0.0, 1.0], len(y)), counts, twice, counts + np.tile(_half(sizes), 2))

    @classmethod
    def of_levels(
        cls, y: Floats, sizes: Floats, chances: Mapping[str, Floats], is_foreseen: bool
    ) -> "HeldOut":
        """Each method's `chances` are rows by levels."""
        thrice = {method: np.tile(own, (3, 1)) for method, own in chances.items()}
        numbers, none = np.arange(next(iter(thrice.values())).shape[1]), 0.0 * sizes
        return cls(
            np.concatenate([none, y, none + numbers[-1]]),
            np.concatenate([none, sizes, none]),
            {method: own @ numbers for method, own in thrice.items()},
            np.concatenate([_half(sizes), sizes, _half(sizes)]),
            chances=thrice,
            is_foreseen=is_foreseen,
        )

    def at_least(self, level: int, is_foreseen: bool) -> "HeldOut":
        """An ordinal study as a binary one, of whether this level or a higher one came."""
        own = slice(len(self.y) // 3, 2 * len(self.y) // 3)
        y = floats(self.y[own] >= level)
        above = {name: chance_from(level, p[own]) for name, p in self.chances.items()}
        binary = self.of(Response("", BINOMIAL, y, np.ones(len(y))), self.counts[own], above)
        return dataclasses.replace(binary, is_foreseen=is_foreseen)

    @classmethod
    def of_survival(
        cls,
        response: Response,
        frequencies: Floats,
        predicted: Mapping[str, Floats],
        rankings: Mapping[str, Ranking],
        horizon: float,
    ) -> "HeldOut":
        times = response.times
        assert times is not None
        rows = sort_rows(times.stop, response.y, frequencies, times.start)
        thrice, half, none = np.tile(rows.source, 3), _half(rows.weight), 0.0 * rows.weight
        known = rows.weight @ sum(Censoring(rows).status(horizon)) if horizon >= 0.0 else 0.0
        followed = Followed(
            np.concatenate([none - 1.0, rows.time, none + np.inf]),
            None if rows.entry is None else np.concatenate([none, rows.entry, none]),
            times.stratum[thrice],
            horizon,
            bool(known > 1.0 - 1e-9),
            {name: own._replace(scores=own.scores[thrice]) for name, own in rankings.items()},
        )
        return cls(
            np.concatenate([none + 1.0, rows.event, none]),
            np.concatenate([none, rows.weight, none]),
            {name: values[thrice] for name, values in predicted.items()},
            np.concatenate([half, rows.weight, half]),
            followed,
        )

    @property
    def size(self) -> float:
        return float(self.counts.sum())

    @property
    def events(self) -> float:
        return float(self.counts @ self.y)

    @property
    def survival(self) -> Followed:
        assert self.followed is not None
        return self.followed

    def rows(self, counts: Floats) -> FollowUp:
        """Of survival, under these counts. Rows that count for nothing stay, without events."""
        event, own = floats(self.y * (counts > 0)), self.survival
        return FollowUp(own.time, event, floats(counts), np.arange(len(event)), own.entry)

    def has_risks(self, method: str) -> bool:
        """Whether the method's risks by the horizon can be judged."""
        return self.survival.reaches_horizon and bool(np.isfinite(self.predicted[method]).all())

    def at_horizon(self, counts: Floats, method: str) -> tuple[Floats, Floats, Floats]:
        """As a binary outcome: who had the event, how many each row stands for, and its rank.

        A patient whose status is known also stands for some of those who were lost before then.
        """
        case, control = Censoring(self.rows(counts)).status(self.survival.horizon)
        ranked = self.predicted[method]
        if not self.has_risks(method):
            ranked = mid_ranks(self.survival.rankings[method].scores, self.padded)
        return floats(case > 0), counts * (case + control) * counts.sum(), ranked

    def allowing_for_censoring(self, counts: Floats, totals: Floats) -> Floats:
        """One patient's influence on a statistic to which the rows, `at_horizon`, add `totals`."""
        terms = totals / np.where(counts > 0, counts, np.inf)
        return Censoring(self.rows(counts)).influence(self.survival.horizon, terms)


def chance_from(level: int, chances: Floats) -> Floats:
    """Of this level or a higher one."""
    return chances[:, level:].sum(axis=1).clip(max=1.0)


def _half(sizes: Floats) -> Floats:
    """Half a patient, to add to each outcome as in Jeffreys' interval.

    A small study in which no prediction went wrong would otherwise show no uncertainty.
    """
    return 0.5 * sizes / max(sizes.sum(), 1.0)
