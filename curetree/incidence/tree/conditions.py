"""Gates as conditions in the data's own units, rounded so that a reader can apply them by hand."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from _modelkit.numerics.compiled import Bools, Floats
from curetree.incidence.tree.covariates import Coding, SplitVariable

_DECISIVE = 0.8  # a soft gate is a trend unless each side keeps this share of its own patients


class Membership(NamedTuple):
    """The subject takes one of these values."""

    subject: str
    values: tuple[str, ...]

    def narrow(self, other: "Membership") -> "Membership":
        return Membership(self.subject, tuple(v for v in self.values if v in other.values))

    def __str__(self) -> str:
        if len(self.values) == 1:
            return f"{self.subject} = {self.values[0]}"
        return f"{self.subject} in {{{', '.join(self.values)}}}"


Feature = str | Membership  # a numeric covariate, or the indicator of one level


class Range(NamedTuple):
    """low < subject <= high, where the subject is a weighted sum whose first weight is 1."""

    subject: tuple[tuple[float, Feature], ...]
    low: float
    high: float

    def narrow(self, other: "Range") -> "Range":
        return Range(self.subject, max(self.low, other.low), min(self.high, other.high))

    def text(self, say: Callable[[Feature], str] = str, at_most: str = "<=") -> str:
        """With each feature as `say` words it."""
        total = ""
        for weight, feature in self.subject:
            total += f" {'+-'[int(weight < 0)]} {_number(abs(weight))} * " if total else ""
            total += say(feature) if isinstance(feature, str) else f"[{say(feature)}]"
        if self.high == math.inf:
            return f"{total} > {_number(self.low)}"
        start = f"{_number(self.low)} < " if self.low > -math.inf else ""
        return f"{start}{total} {at_most} {_number(self.high)}"

    def __str__(self) -> str:
        return self.text()


def features_of(variable: SplitVariable) -> list[Feature]:
    """In the order of `Coding`."""
    name = variable.label
    return [Membership(name, (level,)) for level in variable.levels or ()] or [name]


class Split(NamedTuple):
    """A gate's two sides, in the order in which they are shown."""

    sides: Sequence[Range | Membership]
    second: Bools  # the rows that meet the second condition
    flipped: bool  # the first side shown is the gate's "yes"
    blend: float  # the distance at which a soft gate sends nine tenths one way; inf for a trend


def read_gate(
    coef: Floats,
    soft: bool,
    coding: Coding,
    variables: Sequence[SplitVariable],
    z: Floats,
    weight: Floats,
) -> Split:
    """The conditions under which a gate sends most of a row one way or the other.

    Rows that do not meet the rule so far have no `weight`.
    """
    used = np.flatnonzero(coef[1:]) + 1
    owners = coding.column_of[used]
    if coding.discrete[owners].all():
        return _read_step(coef, coding, variables[owners[0]], owners[0], z[:, owners[0]])
    # The numeric covariate that matters most leads the sum, with a coefficient of 1.
    used = used[np.lexsort((-np.abs(coef[used]), coding.discrete[owners]))]
    slopes = coef[used] / coding.scale[used]
    weights = np.array([float(f"{slope / slopes[0]:.3g}") for slope in slopes])
    threshold = weights @ coding.centre[used] - coef[0] / slopes[0]
    terms, total = [], np.zeros(len(z))
    for feature, times in zip(used, weights, strict=True):
        j = coding.column_of[feature]
        level = feature - coding.first[j]
        total += times * (z[:, j] == level if coding.n_levels[j] else z[:, j])
        terms.append((float(times), features_of(variables[j])[level]))
    here, steepness = weight > 0, abs(slopes[0])
    blend = math.log(9) / steepness if soft else math.nan
    if soft and here.any():
        shares = expit(steepness * (total[here] - threshold))
        if (cut := _cut_of_trend(shares, weight[here])) is not None:
            threshold, blend = threshold + logit(cut) / steepness, math.inf
    digits = 2 - math.floor(math.log10(coding.scale[used[0]]) + 0.5)
    while not soft and ((total > threshold) != (total > round(threshold, digits)))[here].any():
        digits += 1  # a yes/no rule must part the patients exactly as the fit does
    threshold = math.floor(threshold) if (total % 1 == 0).all() else round(threshold, digits)
    sides = Range(tuple(terms), -math.inf, threshold), Range(tuple(terms), threshold, math.inf)
    return Split(sides, total > threshold, bool(slopes[0] < 0), blend)


def _cut_of_trend(shares: Floats, weight: Floats) -> float | None:
    """Where to part the patients of a gate too gentle for its 50:50 point to mean much.

    That point may lie beyond nearly all of them. The cut is instead the one that leaves their
    `shares` most alike within each side. None for a decisive gate.
    """
    values, position = np.unique(shares, return_inverse=True)
    mass = np.bincount(position, weight)
    below, total = mass.cumsum()[:-1], (mass * values).cumsum()[:-1]
    above = mass.sum() - below
    low, high = total / below, (mass @ values - total) / above
    half = np.searchsorted(values, 0.5) - 1
    if len(values) < 2 or (0 <= half < len(low) and min(1 - low[half], high[half]) >= _DECISIVE):
        return None
    best = (below * above * (high - low) ** 2).argmax()
    return float(np.clip(values[best : best + 2].mean(), 1e-15, 1 - 1e-15))


def _read_step(
    coef: Floats, coding: Coding, variable: SplitVariable, j: int, values: Floats
) -> Split:
    if coding.n_levels[j]:
        yes = coef[coding.first[j] : coding.first[j + 1]] > 0
        codes, labels = np.arange(len(yes)), list(variable.levels or ())
    else:
        yes = np.array([False, True])
        codes = np.unique(values)
        labels = [_number(code) for code in codes.tolist()]
    second = yes != yes[0]
    first_side, second_side = (
        Membership(variable.label, tuple(labels[k] for k in np.flatnonzero(side)))
        for side in (~second, second)
    )
    return Split((first_side, second_side), np.isin(values, codes[second]), bool(yes[0]), math.nan)


def _number(value: float) -> str:
    return f"{value + 0.0:.12g}"
