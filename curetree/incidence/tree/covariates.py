"""Covariates as the tree uses them: standardised features for gates, and bins for the search."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from _modelkit.numerics.compiled import Bools, Floats, Ints, floats

N_BINS = 64
_NORMAL_DECILE_RANGE = 2.563  # from the first decile to the last, in standard deviations


class SplitVariable(NamedTuple):
    """A covariate. If it has `levels`, its column holds their positions, from 0."""

    name: str
    levels: tuple[str, ...] | None = None

    @property
    def label(self) -> str:
        """The name in a rule: without the `C(...)` or `Q("...")` around a column's name."""
        name = re.sub(r"""^C\(([\w.]+|Q\((["']).*?\2\))\s*(,.*)?\)$""", r"\1", self.name)
        return re.sub(r"""^Q\((["'])([^"']*)\1\)$""", r"\2", name)


class Coding(NamedTuple):
    """How columns become features.

    Feature 0 is the constant. A numeric column gives one feature, and a categorical column one
    for each level. Levels and two-valued columns are coded ±1, so that their labels do not matter.
    """

    n_levels: Ints  # by column; 0 for a numeric one
    discrete: Bools  # by column: categorical or two-valued, and so split by yes/no rules
    first: Ints  # column j owns the features from first[j] up to first[j + 1]
    centre: Floats  # by feature
    scale: Floats
    numeric: Bools  # by feature: does it take more than two values?

    @property
    def column_of(self) -> Ints:
        """By feature; −1 for the constant."""
        return np.searchsorted(self.first, np.arange(len(self.centre)), side="right") - 1

    def features(self, exog: Floats) -> Floats:
        """Features by rows."""
        features = np.ones((len(self.centre), len(exog)))
        for j, count in enumerate(self.n_levels):
            values = exog[:, j] == np.arange(count)[:, None] if count else exog[:, j]
            features[self.first[j] : self.first[j + 1]] = values
        features -= self.centre[:, None]
        features /= self.scale[:, None]
        return features


class Covariates(NamedTuple):
    coding: Coding
    features: Floats
    bins: Ints  # columns by rows; a categorical column's bins are its levels
    cuts: Floats  # [j, b] parts bin b of a numeric column from the next, on the feature's scale


def prepare_covariates(
    exog: Floats, variables: Sequence[SplitVariable], weight: Floats
) -> Covariates:
    """Learn the coding and the bins from rows of positive weight."""
    levels = np.array([len(variable.levels or ()) for variable in variables], np.int64)
    first = np.cumsum(np.append(1, np.maximum(levels, 1)))
    centre, scale = np.full(first[-1], 0.5), np.full(first[-1], 0.5)
    centre[0], scale[0] = 0.0, 1.0
    discrete = levels > 0
    bins = np.empty(exog.shape[::-1], np.int64)
    cuts = np.zeros((len(levels), max(N_BINS, levels.max(initial=0))))
    for j, column in enumerate(exog.T):
        if levels[j]:
            bins[j] = column
            continue
        values, position = np.unique(column, return_inverse=True)
        mass = floats(np.bincount(position, weight))
        discrete[j] = len(values) <= 2
        centre[first[j]], scale[first[j]] = _centre_and_scale(values, mass)
        last = _last_of_bins(mass)
        bins[j] = np.searchsorted(last, np.arange(len(values)))[position]
        between = (values[last] + values[last + 1]) / 2
        cuts[j, : len(last)] = (between - centre[first[j]]) / scale[first[j]]
    numeric = np.append(False, np.repeat(~discrete, np.diff(first)))
    coding = Coding(levels, discrete, first, centre, scale, numeric)
    return Covariates(coding, coding.features(exog), bins, cuts)


def quantile_positions(mass: Floats, shares: Floats) -> Ints:
    """Where the running total of `mass` first reaches each share of its sum."""
    cumulative = np.cumsum(mass)
    return np.searchsorted(cumulative, shares * cumulative[-1] * (1 - 1e-12))


def _centre_and_scale(values: Floats, mass: Floats) -> tuple[float, float]:
    """From quantiles: one outlier would inflate a standard deviation, and flatten every gate."""
    if len(values) <= 2:
        return values.mean(), (values[-1] - values[0]) / 2 or 1.0
    low, median, high = values[quantile_positions(mass, np.array([0.1, 0.5, 0.9]))]
    if high > low:
        return median, (high - low) / _NORMAL_DECILE_RANGE
    return median, np.average(np.abs(values - median), weights=mass * (values != median)) / 2


def _last_of_bins(mass: Floats) -> Ints:
    """The position, among the distinct values, at which each bin but the highest ends."""
    if len(mass) <= N_BINS:
        return np.arange(len(mass) - 1)
    last = quantile_positions(mass, np.arange(1, N_BINS) / N_BINS)
    return np.unique(np.minimum(last, len(mass) - 2))
