"""A Cox model's baseline in a file."""

import numpy as np
import pandas as pd

from _modelkit.numerics.compiled import Floats, Ints, floats
from _modelkit.saving.checks import numbers, positions, require
from _modelkit.saving.hazards import grid_of, rounded_cumhaz
from hetglmm.design.specification import Specification
from hetglmm.inference.fitted import MixedEstimates
from hetglmm.inference.hazard_errors import BaselineErrors
from hetglmm.inference.hazards import Baseline

# From one event to the next, a slope changes by one patient's covariates.
_RUN = 10


def blurred(baseline: Baseline, errors: BaselineErrors) -> tuple[Baseline, BaselineErrors]:
    """No step shows a single patient any longer."""
    shapes = errors.slopes[:, errors.shape_slopes.shape[1] :]
    variance = errors.noise + (shapes**2).sum(axis=1) + errors.level_noise[baseline.stratum]
    cumhaz = rounded_cumhaz(baseline.cumhaz, baseline.cumhaz * variance**0.5, baseline.stratum)
    grid = grid_of(variance / 8)
    return baseline._replace(cumhaz=floats(cumhaz)), errors._replace(
        slopes=_in_runs(errors.slopes, baseline.stratum), noise=np.round(errors.noise / grid) * grid
    )


def _in_runs(slopes: Floats, stratum: Ints) -> Floats:
    """Lines between the means of runs of steps."""
    smooth = np.empty(slopes.shape)
    for steps in pd.Series(stratum).groupby(stratum).indices.values():
        runs = (np.arange(len(steps)) * max(len(steps) // _RUN, 1)) // len(steps)
        means = pd.DataFrame(np.c_[steps, slopes[steps]]).groupby(runs).mean().to_numpy().T
        for column, own in zip(smooth.T, means[1:], strict=True):
            column[steps] = np.interp(steps, means[0], own)
    return smooth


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
