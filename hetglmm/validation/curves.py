"""The points of one held-out study's ROC and calibration curves."""

import numpy as np

from _modelkit.numerics.compiled import Floats
from hetglmm.validation.estimates import Estimate, proportion, student
from hetglmm.validation.scores import HeldOut, tallies

_BIN_SIZE, _MOST_BINS = 20, 5


def roc(sample: HeldOut, method: str) -> tuple[Floats, Floats]:
    """The false and the true positive rates, as the cut-off falls."""
    failures, successes, _ = tallies(sample.y, sample.counts, sample.predicted[method])
    x, y = (np.append(0.0, n[::-1].cumsum() / n.sum()) for n in (failures, successes))
    return x, y


def binned(sample: HeldOut, method: str, is_binary: bool, alpha: float) -> Floats:
    """The mean prediction, and the mean response with its limits. Tied rows stay together."""
    predicted, total = sample.predicted[method], sample.counts.sum()
    failures, successes, places = tallies(sample.y, sample.counts, predicted)
    sizes, n_bins = failures + successes, np.clip(total // _BIN_SIZE, 2, _MOST_BINS)
    bins = ((sizes.cumsum() - sizes / 2.0) * n_bins // max(total, 1.0))[places]
    points = []
    for number in np.unique(bins[sample.counts > 0]):
        counts = sample.counts * (bins == number)
        n = counts.sum()
        found = Estimate(counts @ sample.y / n)
        if is_binary:
            found = proportion(counts @ sample.y, n, alpha)
        elif n > 1:
            variance = counts @ (sample.y - found.value) ** 2 / (n * (n - 1.0))
            found = student(found.value, variance, n - 1.0, alpha)
        points.append([counts @ predicted / n, *found[:3]])
    return np.reshape(points, (-1, 4)).T
