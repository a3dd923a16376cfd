"""The tests and intervals that the default penalized Cox fit gives after `bootstrap`."""

import numpy as np

from benchmarks.calibration.cure_designs import pick
from benchmarks.calibration.selection_bootstrap import MOST_PREDICTORS, judge
from benchmarks.calibration.selection_designs import column_design, pair_design
from benchmarks.calibration.study import Study, Trial
from benchmarks.calibration.survival_selection import with_times


def trial(rng: np.random.Generator) -> Trial:
    truth = pick(rng, {"none": 1, "sparse": 6, "diffuse": 1})
    design = pick(rng, {column_design: 2, pair_design: 1})(rng, truth, MOST_PREDICTORS, "cox")
    return judge(with_times(rng, design), rng)


STUDY = Study(trial, 200)
