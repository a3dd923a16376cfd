"""The response and its family, from what the user wrote."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from _modelkit.compiled import Floats
from _modelkit.values import (
    Values,
    as_numbers,
    find_levels,
    is_text,
    listing,
    refuse_lookalike_labels,
)
from hetglmm.engine import families


class Family(NamedTuple):
    """A response distribution and its link. `code` is what the kernels take."""

    name: str
    link: str
    code: int


BINOMIAL = Family("binomial", "logit", families.BINOMIAL)
POISSON = Family("poisson", "log", families.POISSON)
GAUSSIAN = Family("gaussian", "identity", families.GAUSSIAN)
_FAMILIES = {family.name: family for family in (BINOMIAL, POISSON, GAUSSIAN)}


class Response(NamedTuple):
    """`y` is on the scale of the mean: for the binomial, successes over `trials`."""

    name: str
    family: Family
    y: Floats
    trials: Floats
    success: str | None = None

    def take(self, rows: np.ndarray) -> "Response":
        return self._replace(y=self.y[rows], trials=self.trials[rows])

    @property
    def varies(self) -> bool:
        """Whether there is anything to model."""
        seen = self.y[self.trials > 0]
        if not len(seen):
            return False
        if self.family == GAUSSIAN:
            return bool(seen.min() < seen.max())
        return bool(seen.max() > 0 and (self.family == POISSON or seen.min() < 1))


def read_family(family: Any) -> Family | None:
    """A name, or a statsmodels family, which serves as a specification only."""
    if family is None:
        return None
    spec = family() if isinstance(family, type) else family
    name = (spec if isinstance(spec, str) else type(spec).__name__).strip().lower()
    if name not in _FAMILIES:
        raise ValueError(f"family must be one of {listing(_FAMILIES)}, not {name!r}.")
    known = _FAMILIES[name]
    link = known.link if isinstance(spec, str) else type(spec.link).__name__.lower()
    if link != known.link:
        raise ValueError(f"The {name} family takes the {known.link} link, not {link}.")
    return known


def read_response(values: Values, name: str, index: pd.Index, family: Family | None) -> Response:
    """One column. Without a family, two values mean binomial and more mean Gaussian."""
    if is_text(values):
        refuse_lookalike_labels(values, name)
    else:
        as_numbers(values, name, index)
    codes, levels = find_levels(values)
    if (codes < 0).any():
        raise ValueError(f"The response {name!r} is undefined in rows {listing(index[codes < 0])}.")
    if len(levels) == 1:
        raise ValueError(
            f"The response {name!r} is {levels[0]!r} in every row used, so there is nothing to "
            "model. It needs at least two different outcomes."
        )
    ones = np.ones(len(index))
    if family == BINOMIAL or (family is None and len(levels) == 2):
        _check_binary(levels, name)
        if _sorted_by_case(values, levels):
            codes, levels = 1 - codes, levels[::-1]
        return Response(name, BINOMIAL, codes.astype(float), ones, f"{name} = {levels[1]}")
    declared = isinstance(values, pd.Categorical)
    if family is None and is_text(values) and (declared or len(levels) <= 10):
        _check_binary(levels, name)
    y = as_numbers(values, name, index)
    if family == POISSON:
        _check_counts(y, name, index)
    return Response(name, family or GAUSSIAN, y, ones)


def read_counts(
    counts: dict[str, Floats], name: str, index: pd.Index, family: Family | None
) -> Response:
    """Successes and failures, each under its own name."""
    if family not in (None, BINOMIAL):
        raise ValueError(f"{name} gives successes and failures, so the family must be binomial.")
    for column, values in counts.items():
        _check_counts(values, column, index)
    (success, successes), (_, failures) = counts.items()
    trials = successes + failures
    response = Response(name, BINOMIAL, successes / np.maximum(trials, 1), trials, success)
    if not response.varies:
        raise ValueError(f"{name} has only one outcome class; it needs successes and failures.")
    return response


def _sorted_by_case(values: Values, levels: tuple[Any, ...]) -> bool:
    """Whether only a capital puts "Yes" before "no". R sorts by the alphabet."""
    is_plain_text = not isinstance(values, pd.Categorical) and isinstance(levels[0], str)
    return is_plain_text and levels[0].strip().casefold() > levels[1].strip().casefold()


def _check_binary(levels: tuple[Any, ...], name: str) -> None:
    numeric = not any(isinstance(level, str) for level in levels)
    if numeric and all(0 <= level <= 1 for level in levels) and set(levels) != {0, 1}:
        raise ValueError(
            f"The response {name!r} holds proportions such as {listing(levels, 3)}, which need "
            "their numbers of trials. Write cbind(successes, failures)."
        )
    if len(levels) > 2:
        raise ValueError(
            f"A binomial response has two values, but {name!r} has {listing(levels)}. Name the "
            f"success, as in I({name} == {levels[-1]!r}), or give counts as "
            "cbind(successes, failures)."
        )


def _check_counts(values: Floats, name: str, index: pd.Index) -> None:
    # A count recovered as proportion times trials is whole only up to rounding.
    bad = (values < -1e-8) | (np.abs(values - np.round(values)) > 1e-8)
    if bad.any():
        raise ValueError(
            f"{name!r} must hold counts (whole numbers from 0 up), but rows "
            f"{listing(index[bad])} have {listing(values[bad])}. For rates, model the count "
            "with offset(log(exposure)); for proportions, write cbind(successes, failures)."
        )
