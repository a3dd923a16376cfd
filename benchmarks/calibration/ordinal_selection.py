"""What the default penalized ordinal fit selects, and the intervals of forests and validation."""

import numpy as np

import hetglmm
from benchmarks.calibration import ordinal_validation, replication
from benchmarks.calibration.cure_designs import pick
from benchmarks.calibration.ordinal_designs import Scale
from benchmarks.calibration.selection import judge
from benchmarks.calibration.selection_designs import Design, column_design, pair_design
from benchmarks.calibration.study import Study, Trial

# Beyond these, one design with a random slope for each column can take a minute.
_MOST_COLUMNS = {"none": 500, "sparse": 500, "diffuse": 150}


def _deviance(design: Design, fit: hetglmm.PenalizedGLMMResults) -> float:
    """Of the new rows whose level the fit has seen."""
    chances = fit.predict(design.new.drop(columns="study"))
    own = chances.to_numpy()[design.new.y.to_numpy()[:, None] == chances.columns.to_numpy()]
    return float(-2 * np.log(own).mean())


def selection(rng: np.random.Generator, scale: Scale) -> Trial:
    truth = pick(rng, {"none": 1, "sparse": 2, "diffuse": 1})
    draw, most = pick(rng, {(column_design, _MOST_COLUMNS[truth]): 3, (pair_design, 2000): 2})
    design = draw(rng, truth, most, "ordinal")
    table, new = (rows.assign(y=scale.levels(rng, rows.y)) for rows in (design.table, design.new))
    return judge(design._replace(table=table, new=new, link=scale.family.link), _deviance)


def trial(rng: np.random.Generator) -> Trial:
    scale, kinds = (
        Scale.draw(rng),
        {selection: 2, replication.trial: 1, ordinal_validation.trial: 1},
    )
    features, scores = pick(rng, kinds)(rng, scale)
    own = {name: level for name, level in features.items() if name != "family"}
    return Trial(own | scale.features, scores)


STUDY = Study(trial, 900)
