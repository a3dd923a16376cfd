"""Whether predictions can be taken at face value in one held-out study, and at a cut-off."""

import math

import numpy as np
from scipy import optimize, special

from _modelkit.families import Family
from _modelkit.numerics.compiled import Floats
from hetglmm.validation.estimates import Estimate, proportion, student
from hetglmm.validation.scores import HeldOut, is_constant

_NEAREST = 1e-8  # to a certain prediction, whose linear predictor would be infinite


def intercept_beside(family: Family, y: Floats, counts: Floats, offset: Floats) -> float:
    """The intercept of a GLM that has nothing else but `offset`."""
    mean = np.average(y, weights=counts)
    if family.is_linear:
        return mean - np.average(offset, weights=counts)
    if family.link == "log":
        return math.log(counts @ y) - special.logsumexp(offset, b=counts)
    start = float(family.linear(mean))
    return optimize.brentq(
        lambda intercept: counts @ (family.mean(intercept + offset) - y),
        start - offset.max() - 1.0,
        start - offset.min() + 1.0,
        xtol=1e-14,
    )


def calibration(family: Family, sample: HeldOut, method: str, alpha: float) -> dict[str, Estimate]:
    """The intercept with the slope held at 1, and the slope. Each is NaN if it has no maximum."""
    seen = sample.counts > 0
    y, counts = sample.y[seen], sample.counts[seen]
    eta, n = family.linear(family.inside(sample.predicted[method][seen], _NEAREST)), counts.sum()
    found = {"intercept": Estimate(), "slope": Estimate()}
    if n < 3 or is_constant(y):
        return found

    def wald(columns: Floats, linear: Floats, value: float) -> Estimate:
        """For the last column, with the HC3 error, as the predictions may be of the wrong shape."""
        mean = family.mean(linear)
        variance = family.variance(mean, family.neutral)
        solved = np.linalg.pinv(columns * (counts * variance) @ columns.T) @ columns
        spare = np.maximum(1.0 - variance * (solved * columns).sum(axis=0), _NEAREST)
        sandwich = counts @ (solved[-1] * (y - mean) / spare) ** 2
        if family.is_binomial:  # near separation the residuals, and so the sandwich, vanish
            least = counts * variance @ solved[-1] ** 2
            return student(value, max(sandwich, least), math.inf, alpha)
        return student(value, sandwich, n - len(columns), alpha)

    ones, intercept = np.ones(len(y)), intercept_beside(family, y, counts, eta)
    found["intercept"] = wald(ones[None], intercept + eta, intercept)
    if not (is_constant(eta) or _separates(family, y, eta)):
        from statsmodels.genmod.families import Binomial, Poisson
        from statsmodels.genmod.generalized_linear_model import GLM

        columns = np.array([ones, (eta - eta.mean()) / eta.std()])
        # Least squares needs no iteration, and the GLM would warn of an exact fit.
        if family.is_linear:
            params = np.polyfit(columns[1], y, 1, w=np.sqrt(counts))[::-1]
        else:
            kind = Binomial() if family.is_binomial else Poisson()
            params = GLM(y, columns.T, kind, freq_weights=counts).fit().params
        slope = wald(columns, params @ columns, params[1])
        found["slope"] = Estimate(*np.divide(slope, eta.std() ** np.array([1, 1, 1, 2])))
    return found


def _separates(family: Family, y: Floats, eta: Floats) -> bool:
    if family.is_linear:
        return False
    events, others = eta[y > 0], eta[y == 0] if family.is_binomial else eta
    return bool(events.min() >= others.max() or events.max() <= others.min())


def classification(
    sample: HeldOut, method: str, cutoff: float, alpha: float
) -> dict[str, Estimate]:
    """The accuracy of calling a probability of `cutoff` or more positive."""
    called = sample.predicted[method].round(13) >= round(cutoff, 13)
    tn, fp, fn, tp = np.bincount(2 * sample.y.astype(int) + called, sample.counts, 4)
    return {
        "sensitivity": proportion(tp, tp + fn, alpha),
        "specificity": proportion(tn, tn + fp, alpha),
        "ppv": proportion(tp, tp + fp, alpha),
        "npv": proportion(tn, tn + fn, alpha),
    }
