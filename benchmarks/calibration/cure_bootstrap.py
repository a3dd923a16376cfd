"""The intervals of cure models after `bootstrap`, in the smaller studies."""

import numpy as np

import curetree
from benchmarks.calibration.cure import intervals
from benchmarks.calibration.cure_designs import Design
from benchmarks.calibration.study import Measure, Study, Trial

RESAMPLED = Measure("Fits that can be resampled", low=0.9)
_INCIDENCES = {"logit": 2, "tree": 2, "mcp": 1}
_RESAMPLES = 60


def trial(rng: np.random.Generator) -> Trial:
    design = Design.draw(rng, _INCIDENCES, largest=1500)
    if not design.has_data:
        return Trial(design.features, {})
    fit = curetree.mixture_cure(design.formula, design.table).fit()
    try:
        fit = fit.bootstrap(_RESAMPLES, rng=rng, n_jobs=1, progress=False)
    except ValueError:  # every resample failed, and the user is told so
        return Trial(design.features, {RESAMPLED: False})
    return Trial(design.features, {RESAMPLED: True} | intervals(design, fit))


STUDY = Study(trial, 2000)
