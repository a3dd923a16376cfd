"""A Cox model's baseline in a file."""

import numpy as np

from _modelkit.numerics.compiled import floats
from _modelkit.saving.checks import numbers, positions, require
from _modelkit.saving.hazards import rounded, rounded_cumhaz
from hetglmm.design.specification import Specification
from hetglmm.inference.fitted import MixedEstimates, MixedFit
from hetglmm.inference.hazard_errors import BaselineErrors
from hetglmm.inference.hazards import Baseline


def blurred(fit: MixedFit) -> tuple[Baseline, BaselineErrors]:
    """Rounded, since from one event to the next a slope changes by one patient's covariates."""
    baseline, errors = fit.baseline, fit.baseline_errors
    shapes = errors.slopes[:, errors.shape_slopes.shape[1] :]
    variance = errors.noise + (shapes**2).sum(axis=1) + errors.level_noise[baseline.stratum]
    cumhaz = rounded_cumhaz(baseline.cumhaz, baseline.cumhaz * variance**0.5, baseline.stratum)
    with np.errstate(divide="ignore", invalid="ignore"):
        # A parameter without an error gives no band, and needs no slope.
        spreads = np.sqrt(fit.curve_covariance.diagonal() * errors.slopes.shape[1])
        slopes = np.nan_to_num(rounded(errors.slopes, np.sqrt(variance)[:, None] / spreads))
    noise = rounded(errors.noise, variance / 8)
    return baseline._replace(cumhaz=floats(cumhaz)), errors._replace(slopes=slopes, noise=noise)


def check_baseline(spec: Specification, estimates: MixedEstimates) -> None:
    """A fit that failed may hold any numbers, but not any shapes."""
    assert spec.survival is not None and estimates.baseline and estimates.baseline_errors
    baseline, errors = estimates.baseline, estimates.baseline_errors
    n, strata = len(baseline.time), spec.survival.strata
    count = len(strata.combinations) if strata else 1
    require(n > 0 and (np.diff(positions(baseline.stratum, count, n)) >= 0).all(), "the baseline")
    numbers(baseline.time, n)
    numbers(baseline.ends, count)
    numbers(baseline.centres, count, len(spec.random), finite=False)
    for by_step in baseline.cumhaz, errors.noise:
        numbers(by_step, n, finite=False)
    numbers(errors.slopes, n, sum(errors.shape_slopes.shape), finite=False)
    numbers(errors.level_slopes, count, errors.slopes.shape[1], finite=False)
