"""Whether predictions can be taken at face value in one held-out study, and at a cut-off."""

import math

import numpy as np
from scipy import optimize, special

from _modelkit.families import Binomial, Family
from _modelkit.numerics.compiled import Floats
from _modelkit.survival.hazard import Times
from hetglmm.replication import firth_cox
from hetglmm.validation.estimates import Estimate, proportion, student
from hetglmm.validation.samples import HeldOut
from hetglmm.validation.scores import is_constant

_NEAREST = 1e-8  # to a certain prediction, whose linear predictor would be infinite
_HAZARDS = Binomial("cloglog")  # The link of a risk is the log of its cumulative hazard.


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
    if sample.followed:
        return _calibration_of_risks(sample, method, alpha)
    seen = sample.counts > 0
    y, counts = sample.y[seen], sample.counts[seen]
    eta, n = family.linear(family.inside(sample.predicted[method][seen], _NEAREST)), counts.sum()
    found = {"intercept": Estimate(), "slope": Estimate()}
    if n < 3 or is_constant(y) or not sample.is_foreseen:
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
        from statsmodels.genmod import families
        from statsmodels.genmod.generalized_linear_model import GLM

        columns = np.array([ones, (eta - eta.mean()) / eta.std()])
        # Least squares needs no iteration, and the GLM would warn of an exact fit.
        if family.is_linear:
            params = np.polyfit(columns[1], y, 1, w=np.sqrt(counts))[::-1]
        else:
            kind = families.Binomial() if family.is_binomial else families.Poisson()
            params = GLM(y, columns.T, kind, freq_weights=counts).fit().params
        slope = wald(columns, params @ columns, params[1])
        found["slope"] = Estimate(*np.divide(slope, eta.std() ** np.array([1, 1, 1, 2])))
    return found


def _calibration_of_risks(sample: HeldOut, method: str, alpha: float) -> dict[str, Estimate]:
    """The log hazard ratio that makes the mean risk Kaplan and Meier's, and Cox's slope."""
    found = {"intercept": Estimate(), "slope": Estimate()}
    if not sample.has_risks(method):
        return found
    counts, n = sample.counts, sample.size
    y, standing, risk = sample.at_horizon(counts, method)
    if n < 3 or is_constant(y[standing > 0]):
        return found
    eta, observed = _HAZARDS.linear(_HAZARDS.inside(risk, _NEAREST)), standing @ y / n
    intercept = intercept_beside(_HAZARDS, np.full(len(y), observed), counts, eta)
    influence = sample.allowing_for_censoring(counts, standing * (y - observed))
    influence -= _HAZARDS.mean(intercept + eta) - observed
    variance = counts @ influence**2 / (counts @ _HAZARDS.mean_slope(intercept + eta)) ** 2
    found["intercept"] = student(intercept, float(variance) * n / (n - 1.0), n - 1.0, alpha)
    if not is_constant(eta):
        found["slope"] = log_hazard_ratio(sample, counts, eta, sample.survival.horizon, alpha)
    return found


def log_hazard_ratio(
    sample: HeldOut, counts: Floats, x: Floats, until: float, alpha: float
) -> Estimate:
    """For a unit of `x` in a study of survival, within its strata and with Firth's correction."""
    own, seen = sample.survival, np.flatnonzero(counts)
    times = Times(own.time, own.entry, own.stratum).take(seen)
    if not (event := sample.y[seen] * (times.stop <= until)).any():
        return Estimate()
    rows = firth_cox.CoxRows.of(times, event, counts[seen], x[seen, None], np.zeros(len(seen)))
    fit = firth_cox.fit(rows) if rows.independent().all() else None
    return student(fit.effect, fit.variance, math.inf, alpha) if fit else Estimate()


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
