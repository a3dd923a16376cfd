"""The tests and intervals that the default penalized Cox fit gives after `bootstrap`."""

import numpy as np

from benchmarks.calibration.cure_designs import pick
from benchmarks.calibration.selection_bootstrap import MOST_PREDICTORS, judge
from benchmarks.calibration.study import Study, Trial
from benchmarks.calibration.survival_selection import survival_design


def trial(rng: np.random.Generator) -> Trial:
    truth = pick(rng, {"none": 1, "sparse": 6, "diffuse": 1})
    return judge(survival_design(rng, truth, MOST_PREDICTORS), rng)


STUDY = Study(trial, 150)
