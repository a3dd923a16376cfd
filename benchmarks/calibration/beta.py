"""The designs and measures of `mixed`, for proportions of a precision from 2 to 500."""

import numpy as np

from benchmarks.calibration import mixed
from benchmarks.calibration.study import Study, Trial

_RECORDABLE = 1e-12  # A design whose responses come nearer to 0 or 1 is drawn again.


def trial(rng: np.random.Generator) -> Trial:
    while True:
        design = mixed.draw_design(rng, {("beta", "logit"): 1.0})
        design = design._replace(dispersion=mixed.log_uniform(rng, 2, 500))
        sample = mixed.draw_sample(design, rng)
        if sample.table.y.between(_RECORDABLE, 1 - _RECORDABLE).all():
            break
    features = mixed.features(design) | {"phi": mixed.band(design.dispersion, [10, 100])}
    del features["events"]
    return Trial(features, mixed.judge(design, sample, rng))


STUDY = Study(trial, designs=2000)
