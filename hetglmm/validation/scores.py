"""Each family's scores of predictions, with their sampling errors within one held-out study."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, ndtri

from _modelkit.families import Ordinal
from _modelkit.numerics.compiled import Floats, floats, ints
from _modelkit.survival.scoring import pairs_by_row
from hetglmm.design.response import BINOMIAL, COX, GAUSSIAN, POISSON
from hetglmm.validation.estimates import Estimate, student
from hetglmm.validation.samples import HeldOut

_TINY = 1e-15


# From a study, counts for its rows and a method, to a score and each row's influence on it, scaled
# so that the variance is the sum of the counts times its squares.
Statistic = Callable[[HeldOut, Floats, str], tuple[float, Floats]]
# The same from responses, counts and predictions.
Plain = Callable[[Floats, Floats, Floats], tuple[float, Floats]]


class Score(NamedTuple):
    """A measure of predictions. Its interval is symmetric on a scale that removes its `bounds`."""

    label: str
    statistic: Statistic
    bounds: tuple[float, float] = (0.0, math.inf)
    weight: Callable[[HeldOut], float] | None = None  # of a study in the mean, unless all are equal

    def value(self, sample: HeldOut, method: str) -> float:
        if not sample.counts.any():
            return math.nan
        return self._measure(sample, method, padded=False)[0]

    def estimate(self, sample: HeldOut, method: str, alpha: float) -> Estimate:
        """The score that this fit would have in all patients like the study's."""
        value, n = self.value(sample, method), sample.counts.sum()
        if n < 2 or math.isnan(value):
            return Estimate(value)
        centre, influence = self._measure(sample, method, padded=True)
        plain = student(0.0, float(sample.padded @ influence**2), _df(sample, influence), alpha)
        if self.statistic is _median_error:
            errors = np.abs(sample.y - sample.predicted[method])
            lower, upper = _median_limits(errors, sample.counts, alpha)
        else:
            lower, upper = _bounded(centre, plain.upper, *self.bounds)
        return Estimate(value, np.minimum(lower, value), np.maximum(upper, value), plain.variance)

    def difference(self, sample: HeldOut, method: str, reference: str, alpha: float) -> Estimate:
        """The score of `method` less that of `reference`, paired by patient."""
        own, other = (self.estimate(sample, name, alpha) for name in (method, reference))
        value = own.value - other.value
        if math.isnan(own.variance + other.variance):
            return Estimate(value)
        is_known = any(math.isclose(each.lower, each.upper) for each in (own, other))
        if is_known or self.statistic is _median_error:
            # Against a known score, such as the base rate's AUC, the other's own interval is the
            # answer. A median can jump between tied errors, so pairing would understate its error.
            limits = own.lower - other.upper, own.upper - other.lower
            return Estimate(value, *limits, own.variance + other.variance)
        first, second = (
            self._measure(sample, name, padded=True)[1] for name in (method, reference)
        )
        influence = first - second
        return student(value, float(sample.padded @ influence**2), _df(sample, influence), alpha)

    def _measure(self, sample: HeldOut, method: str, padded: bool) -> tuple[float, Floats]:
        """Worked out once, as every table and plot asks again."""
        if (key := (self.label, method, padded)) not in sample.measured:
            value, influence = self.statistic(
                sample, sample.padded if padded else sample.counts, method
            )
            sample.measured[key] = value, influence if padded else np.empty(0)
        return sample.measured[key]


def _df(sample: HeldOut, influence: Floats) -> float:
    """Satterthwaite's degrees of freedom, which are few if a few rows make most of the variance."""
    n, squares = sample.counts.sum(), influence**2
    total = sample.counts @ squares
    if total == 0.0:
        return n - 1.0
    excess = sample.counts @ (squares / total - 1.0 / n) ** 2
    return 2.0 / max(excess, 2.0 / (n - 1.0))


def _bounded(centre: float, reach: float, least: float, most: float) -> Floats:
    """`centre` ± `reach`, by the delta method on the log or the logit scale."""
    steps = np.array([-reach, reach])
    if reach == 0.0 or not least < centre < most - 1e-12:
        return np.clip(centre + steps, least, most)
    if math.isinf(most):
        return centre * np.exp(steps / centre)
    width = most - least
    share = (centre - least) / width
    return least + width * expit(logit(share) + steps / (width * share * (1.0 - share)))


def _of_predictions(plain: Plain) -> Statistic:
    return lambda sample, counts, method: plain(sample.y, counts, sample.predicted[method])


def _mean_of(loss: Callable[[Floats, Floats], Floats]) -> Statistic:
    @_of_predictions
    def statistic(y: Floats, counts: Floats, predicted: Floats) -> tuple[float, Floats]:
        return _mean(loss(y, predicted), counts)

    return statistic


def _mean(losses: Floats, counts: Floats) -> tuple[float, Floats]:
    mean = counts @ losses / (n := counts.sum())
    return mean, (losses - mean) / math.sqrt(n * max(n - 1.0, 1.0))


def _log_loss(sample: HeldOut, counts: Floats, method: str) -> tuple[float, Floats]:
    """Undefined if an outcome came that no fit could learn of, which would make it infinite."""
    if not sample.is_foreseen:
        return math.nan, np.zeros(len(counts))
    if sample.chances:
        own = sample.chances[method][np.arange(len(counts)), ints(sample.y)]
    else:
        own = 1.0 - np.abs(sample.y - sample.predicted[method])
    return _mean(-np.log(np.maximum(own, _TINY)), counts)


def _ranked_probability(sample: HeldOut, counts: Floats, method: str) -> tuple[float, Floats]:
    """The mean over the thresholds of the Brier score for falling below each."""
    below = sample.chances[method].cumsum(axis=1)[:, :-1]
    misses = below - (sample.y[:, None] <= np.arange(below.shape[1]))
    return _mean((misses**2).mean(axis=1), counts)


def _poisson_deviance(y: Floats, mean: Floats) -> Floats:
    return POISSON.deviance(y, POISSON.inside(mean, _TINY), ())


def tallies(y: Floats, counts: Floats, probability: Floats) -> tuple[Floats, Floats, np.ndarray]:
    """The failures and successes at each distinct probability, rising, and each row's place."""
    # Equal rows can differ by rounding, which must not break their tie.
    places = np.unique(probability.round(13), return_inverse=True)[1]
    failures, successes = (floats(np.bincount(places, counts * share)) for share in (1.0 - y, y))
    return failures, successes, places


def _auc(y: Floats, counts: Floats, probability: Floats) -> tuple[float, Floats]:
    """With the placements of DeLong, DeLong and Clarke-Pearson (1988) for influence."""
    failures, successes, places = tallies(y, counts, probability)
    n0, n1 = failures.sum(), successes.sum()
    if not (n0 and n1):
        return math.nan, np.zeros(len(y))
    beaten = (failures.cumsum() - failures / 2.0) / n0
    beaten_by = 1.0 - (successes.cumsum() - successes / 2.0) / n1
    auc, sizes = successes @ beaten / n1, np.where(y == 1.0, n1, n0)
    placements = np.where(y == 1.0, beaten[places], beaten_by[places])
    return auc, (placements - auc) / np.sqrt(sizes * np.maximum(sizes - 1.0, 0.5))


@_of_predictions
def _level_concordance(y: Floats, counts: Floats, predicted: Floats) -> tuple[float, Floats]:
    """Among the pairs of rows at different levels. Its influence at two levels is DeLong's."""
    places, level = tallies(y, counts, predicted)[2], ints(y)
    table = np.zeros((level.max() + 1, places.max() + 1))
    np.add.at(table, (level, places), counts)
    sizes = table.sum(axis=1)
    pairs = (sizes.sum() - sizes)[level]
    if not (total := counts @ pairs):
        return math.nan, np.zeros(len(y))
    # For each level and place: the concordant rows less the discordant ones.
    net = table
    for axis in 0, 1:
        net = 2.0 * net.cumsum(axis) - net - net.sum(axis, keepdims=True)
    concordant = 0.5 * (pairs + net[level, places])
    share, lift = counts @ concordant / total, sizes / np.maximum(sizes - 1.0, 0.5)
    return share, 2.0 * (concordant - share * pairs) / total * np.sqrt(lift[level])


def _ranked(values: Floats, counts: Floats, ranks: list[float]) -> Floats:
    """The order statistics of these ranks, counted from 1."""
    order = np.argsort(values)
    places = np.searchsorted(counts[order].cumsum(), np.clip(ranks, 1, counts.sum()) - 1e-6)
    return values[order[places]]


def _median_limits(values: Floats, counts: Floats, alpha: float) -> Floats:
    n = counts.sum()
    rank = math.floor((n + 1.0 + ndtri(alpha / 2.0) * math.sqrt(n)) / 2.0)
    return _ranked(values, counts, [rank, n + 1.0 - rank]) if rank >= 1 else np.array([0.0, 1.0])


@_of_predictions
def _median_error(y: Floats, counts: Floats, probability: Floats) -> tuple[float, Floats]:
    errors, n = np.abs(y - probability), round(counts.sum())
    median = _ranked(errors, counts, [(n + 1) // 2, n // 2 + 1]).mean()
    # The error comes from the order statistics' interval, as the errors may have no density.
    se = np.abs(_median_limits(errors, counts, 0.05) - median).max() / ndtri(0.975)
    return median, np.full(len(y), se / math.sqrt(n))


def is_constant(values: Floats) -> bool:
    """Whether the values differ by no more than rounding."""
    return bool(np.ptp(values) <= 1e-13 * np.abs(values).max())


@_of_predictions
def _correlation(y: Floats, counts: Floats, predicted: Floats) -> tuple[float, Floats]:
    """Pearson's, with the jackknife for influence. A constant prediction has none."""
    if is_constant(y) or is_constant(predicted):
        return math.nan if is_constant(y) else 0.0, np.zeros(len(y))
    n = counts.sum()
    a, b = (values - counts @ values / n for values in (y, predicted))
    a, b = a / math.sqrt(counts @ a**2), b / math.sqrt(counts @ b**2)
    r, lift = float(np.clip(counts @ (a * b), -1.0, 1.0)), n / (n - 1.0)
    left = (1.0 - lift * a**2).clip(0.0) * (1.0 - lift * b**2).clip(0.0)
    without = np.divide(r - lift * a * b, np.sqrt(left), np.zeros(len(y)), where=left > 1e-12)
    return r, (counts @ without / n - without) / math.sqrt(lift)


def _concordance(sample: HeldOut, counts: Floats, method: str) -> tuple[float, Floats]:
    """Harrell's, within strata, with the infinitesimal jackknife for influence."""
    own = sample.survival
    concordant, pairs = pairs_by_row(sample.rows(counts), own.rankings[method].scores, own.stratum)
    if not (total := counts @ pairs):
        return math.nan, np.zeros(len(counts))
    share = counts @ concordant / total
    return share, 2.0 * (concordant - share * pairs) / total


def _censored_brier(sample: HeldOut, counts: Floats, method: str) -> tuple[float, Floats]:
    if not sample.has_risks(method):
        return math.nan, np.zeros(len(counts))
    y, standing, risk = sample.at_horizon(counts, method)
    shares, losses = standing / counts.sum(), (y - risk) ** 2
    mean = shares @ losses
    return mean, sample.allowing_for_censoring(counts, shares * (losses - mean))


def _censored_auc(sample: HeldOut, counts: Floats, method: str) -> tuple[float, Floats]:
    if not sample.survival.reaches_horizon:
        return math.nan, np.zeros(len(counts))
    y, standing, ranked = sample.at_horizon(counts, method)
    auc, influence = _auc(y, standing, ranked)
    return auc, sample.allowing_for_censoring(counts, standing * influence)


class Scoring(NamedTuple):
    """How a family's predictions are judged."""

    scores: dict[str, Score]
    overall: str  # the proper score that decides whether a method beats the null one
    ranking: str  # the score that ignores calibration, and the only one for which higher is better
    baseline: str  # what the null method predicts


_SQUARED = _mean_of(lambda y, mean: (y - mean) ** 2)
_MEASURED = {
    "mae": Score("mean absolute error", _mean_of(lambda y, mean: np.abs(y - mean))),
    "correlation": Score("correlation", _correlation, (-1.0, 1.0)),
}
_BINARY = {
    "brier": Score("Brier score", _SQUARED, (0.0, 1.0)),
    "log_loss": Score("log-loss", _log_loss),
    "auc": Score("AUC", _of_predictions(_auc), (0.0, 1.0)),
    "median_error": Score("median absolute error", _median_error, (0.0, 1.0)),
}
_ORDINAL = {
    "rps": Score("ranked probability score", _ranked_probability, (0.0, 1.0)),
    "log_loss": _BINARY["log_loss"],
    "concordance": Score("concordance", _level_concordance, (0.0, 1.0)),
}
_COUNTS = {"deviance": Score("mean deviance", _mean_of(_poisson_deviance)), **_MEASURED}
_NORMAL = {"mse": Score("mean squared error", _SQUARED), **_MEASURED}
# Weights that grew with the events would reward a Brier score for predicting too many.
_SURVIVAL = {
    "concordance": Score("concordance", _concordance, (0.0, 1.0), lambda study: study.events),
    "brier": Score("Brier score", _censored_brier, (0.0, 1.0), lambda study: study.size),
}
HORIZON_AUC = Score("AUC", _censored_auc, (0.0, 1.0), lambda study: study.events)
SCORINGS = {
    Ordinal.name: Scoring(_ORDINAL, "rps", "concordance", "the base rates"),
    BINOMIAL.name: Scoring(_BINARY, "brier", "auc", "the base rate"),
    POISSON.name: Scoring(_COUNTS, "deviance", "correlation", "the base rate"),
    GAUSSIAN.name: Scoring(_NORMAL, "mse", "correlation", "the training mean"),
    COX.name: Scoring(_SURVIVAL, "brier", "concordance", "the Kaplan–Meier curve"),
}
