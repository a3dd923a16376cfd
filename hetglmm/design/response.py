"""The response and its family, from what the user wrote."""

import re
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from _modelkit.data.values import (
    Values,
    as_numbers,
    find_levels,
    is_text,
    listing,
    refuse_lookalike_labels,
)
from _modelkit.families import Binomial, Cox, Family, Gaussian, Ordinal, Poisson
from _modelkit.families.family import FAMILIES
from _modelkit.numerics.compiled import Floats, floats
from _modelkit.survival.hazard import Times
from hetglmm.design.levels import is_ordered, ordered_levels

BINOMIAL, POISSON, GAUSSIAN = Binomial("logit"), Poisson("log"), Gaussian("identity")
COX = Cox("log")
_LINK_ALIASES = {"inversepower": "inverse"}  # statsmodels' name


class Success(NamedTuple):
    """What a binomial model gives the probability of: a column, or one level of it."""

    name: str
    level: str | None = None

    def __str__(self) -> str:
        return self.name if self.level is None else f"{self.name} = {self.level}"


class Response(NamedTuple):
    """`y` is on the scale of the mean: for the binomial, successes over `trials`.

    An ordinal `y` numbers the levels from 0. In a Cox model it is the event flag, and
    there are `times`.
    """

    name: str
    family: Family
    y: Floats
    trials: Floats
    success: Success | None = None
    times: Times | None = None

    def take(self, rows: np.ndarray) -> "Response":
        times = self.times and self.times.take(rows)
        return self._replace(y=self.y[rows], trials=self.trials[rows], times=times)

    def with_seen_levels(self) -> "Response":
        """An ordinal one without the levels that have no weight, whose rows join a neighbour."""
        if not isinstance(family := self.family, Ordinal):
            return self
        seen = np.unique(self.y[self.trials > 0]).astype(np.int64)
        levels = tuple(family.levels[k] for k in seen)
        y = floats(seen.searchsorted(self.y).clip(max=len(seen) - 1))
        return self._replace(family=Ordinal(family.link, levels), y=y)

    @property
    def varies(self) -> bool:
        """Whether there is anything to model."""
        seen = self.y[self.trials > 0]
        if not len(seen):
            return False
        if self.family.is_ordinal or not self.family.is_discrete:
            return bool(seen.min() < seen.max())
        return bool(seen.max() > 0 and (not self.family.is_binomial or seen.min() < 1))


def read_family(family: Any, link: Any = None) -> Family | None:
    """A name, or a statsmodels family, which serves as a specification only; likewise a link."""
    if family is None:
        if link is not None:
            raise ValueError("link= needs family= too, as in family='binomial', link='probit'.")
        return None
    if isinstance(family, Family):
        name, own = family.name, family.link
    elif isinstance(family, str | type):
        name, own = _name_of(family), None
    else:
        name, own = _name_of(family), _name_of(getattr(family, "link", None))
    kind = next((one for one in FAMILIES.values() if name in (one.name, *one.aliases)), None)
    if kind is None:
        raise ValueError(f"family must be one of {listing(FAMILIES, 20)}, not {name!r}.")
    chosen = _name_of(link) if link is not None else own or next(iter(kind.terms))
    chosen = _LINK_ALIASES.get(chosen, chosen)
    if chosen not in kind.terms:
        raise ValueError(
            f"The {name} family takes the {' or '.join(kind.terms)} link, not {chosen}. "
            f"{kind.refused_links.get(chosen, '')}".strip()
        )
    return kind(chosen)


def _name_of(spec: Any) -> str:
    name = spec if isinstance(spec, str) else getattr(spec, "__name__", type(spec).__name__)
    return re.sub(r"[\s_.-]", "", name).lower()


def read_response(
    values: Values, name: str, index: pd.Index, family: Family | None, weights: Floats | None = None
) -> Response:
    """One column. Without a family, two values mean binomial, and more Gaussian or ordinal.

    `weights` are prior weights: for the binomial, the trials behind each proportion.
    """
    if family == COX:
        raise ValueError(f"The Cox model needs the response Surv(time, event), not {name}.")
    if weights is None:
        return _read_column(values, name, index, family)
    bad = ~(np.isfinite(weights) & (weights >= 0))
    if bad.any():
        raise ValueError(
            f"weights must be finite and not negative, but rows {listing(index[bad])} have "
            f"{listing(weights[bad])}."
        )
    response = None
    if family is not None and family.is_binomial and not is_text(values):
        y = as_numbers(values, name, index)
        if y.min() >= 0 and y.max() <= 1 and np.any((y > 0) & (y < 1)):
            response = Response(name, family, y, weights, Success(name))
    response = (response or _read_column(values, name, index, family))._replace(trials=weights)
    if response.family.is_binomial:
        response = _with_whole_successes(response, index)
    response = response.with_seen_levels()
    if not response.varies:
        raise ValueError(f"The response {name!r} does not vary among the rows of positive weight.")
    return response


def _with_whole_successes(response: Response, index: pd.Index) -> Response:
    """Undo the rounding of printed proportions, and refuse what cannot be counts."""
    trials = np.round(response.trials)
    successes = np.round(response.y * trials)
    slack = np.minimum(0.005 * trials + 1e-8, 0.25)
    bad = (np.abs(response.trials - trials) > 1e-8) | (
        np.abs(response.y * trials - successes) > slack
    )
    if bad.any():
        raise ValueError(
            f"Binomial weights are numbers of trials, so they and {response.name!r} times them "
            f"must be whole, but in rows {listing(index[bad])} they are not. Give the counts as "
            "cbind(successes, failures)."
        )
    y = np.where(trials > 0, successes / np.maximum(trials, 1), response.y)
    return response._replace(y=y, trials=trials)


def _read_column(values: Values, name: str, index: pd.Index, family: Family | None) -> Response:
    if family is None and is_ordered(values):
        family = Ordinal("logit")
    if is_text(values):
        refuse_lookalike_labels(values, name)
    elif not (family and family.is_ordinal):
        y = as_numbers(values, name, index)
        if not (family and family.is_binomial) and ((y > y.min()) & (y < y.max())).any():
            return _measured(y, name, index, family or GAUSSIAN)
    codes, levels = find_levels(values)
    if (codes < 0).any():
        raise ValueError(f"The response {name!r} is undefined in rows {listing(index[codes < 0])}.")
    if len(levels) == 1:
        raise ValueError(
            f"The response {name!r} is {levels[0]!r} in every row used, so there is nothing to "
            "model. It needs at least two different outcomes."
        )
    if family and family.is_ordinal:
        family = Ordinal(family.link, ordered_levels(values, levels, name))
        return Response(name, family, floats(codes), np.ones(len(codes)))
    if family.is_binomial if family else len(levels) == 2:
        _check_binary(levels, name)
        if _sorted_by_case(values, levels):
            codes, levels = 1 - codes, levels[::-1]
        success = Success(name, str(levels[1]))
        return Response(name, family or BINOMIAL, floats(codes), np.ones(len(codes)), success)
    declared = isinstance(values, pd.Categorical)
    if family is None and is_text(values) and (declared or len(levels) <= 10):
        _check_binary(levels, name)
    return _measured(as_numbers(values, name, index), name, index, family or GAUSSIAN)


def _measured(y: Floats, name: str, index: pd.Index, family: Family) -> Response:
    """A response of counts or measurements."""
    _check_values(y, name, index, family)
    return Response(name, family, y, np.ones(len(y)))


def read_counts(
    counts: dict[str, Floats],
    name: str,
    index: pd.Index,
    family: Family | None,
    weights: Floats | None = None,
) -> Response:
    """Successes and failures, each under its own name."""
    if weights is not None:
        raise ValueError(
            f"{name} already gives the trials, so leave out weights=. To repeat rows, use "
            "freq_weights=."
        )
    family = family or BINOMIAL
    if not family.is_binomial:
        raise ValueError(
            f"{name} gives successes and failures, so the family must be binomial or betabinomial."
        )
    for column, values in counts.items():
        _check_values(values, column, index, POISSON)
    (success, successes), (_, failures) = counts.items()
    trials = successes + failures
    response = Response(name, family, successes / np.maximum(trials, 1), trials, Success(success))
    if not response.varies:
        raise ValueError(f"{name} has only one outcome class; it needs successes and failures.")
    return response


def _sorted_by_case(values: Values, levels: tuple[Any, ...]) -> bool:
    """Whether only a capital puts "Yes" before "no". R sorts by the alphabet."""
    is_plain_text = not isinstance(values, pd.Categorical) and isinstance(levels[0], str)
    return is_plain_text and levels[0].strip().casefold() > levels[1].strip().casefold()


def _check_binary(levels: tuple[Any, ...], name: str) -> None:
    numeric = all(isinstance(level, Number) for level in levels)
    if numeric and all(0 <= level <= 1 for level in levels) and set(levels) != {0, 1}:
        raise ValueError(
            f"The response {name!r} holds proportions such as {listing(levels, 3)}, which need "
            "their numbers of trials. Write cbind(successes, failures), or give the trials as "
            "weights= with family='binomial'."
        )
    if len(levels) > 2:
        raise ValueError(
            f"A binomial response has two values, but {name!r} has {listing(levels)}. Name the "
            f"success, as in I({name} == {levels[-1]!r}), or give counts as "
            "cbind(successes, failures). If the levels have an order, use family='ordinal'."
        )


def _check_values(y: Floats, name: str, index: pd.Index, family: Family) -> None:
    if (bad := family.impossible(y)).any():
        found = {"name": repr(name), "rows": listing(index[bad]), "values": listing(y[bad])}
        raise ValueError(family.refusal.format(**found))
