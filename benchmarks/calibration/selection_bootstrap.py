"""The tests and intervals that the default penalized fit gives after `bootstrap`."""

import numpy as np
import pandas as pd
from scipy import special

import hetglmm
from benchmarks.calibration.cure_bootstrap import RESAMPLED
from benchmarks.calibration.cure_designs import pick
from benchmarks.calibration.selection_designs import Design, column_design, pair_design
from benchmarks.calibration.study import Measure, Study, Trial, coverage, size

_RESAMPLES = 30
MOST_PREDICTORS = 100
_MEANS = {"binomial": special.expit, "poisson": np.exp, "gaussian": np.positive}


def trial(rng: np.random.Generator) -> Trial:
    truth = pick(rng, {"none": 1, "sparse": 6, "diffuse": 1})
    return judge(pick(rng, {column_design: 2, pair_design: 1})(rng, truth, MOST_PREDICTORS), rng)


def judge(design: Design, rng: np.random.Generator) -> Trial:
    """The default fit of `design`, resampled."""
    truth = design.truth
    fit = hetglmm.penalized_glmm(design.formula, design.table, **design.keywords).fit()
    try:
        fit = fit.bootstrap(_RESAMPLES, rng=rng, n_jobs=1, progress=False)
    except ValueError:  # the user is told that the fit or every resample failed
        return Trial(design.features, {RESAMPLED: False})
    scores: dict[Measure, float] = {RESAMPLED: True}
    limits = fit.conf_int().dropna()

    def cover(name: str, values: pd.Series) -> None:
        if len(values := values[values.index.isin(limits.index)]):
            own = limits.loc[values.index]
            scores.update(coverage(name, values.between(own[0], own[1]).mean(), False))

    if truth != "diffuse":
        turned = design.effects.rename(lambda name: ">".join(name.split(">")[::-1]))
        effects = design.effects.combine_first(-turned).reindex(fit.selected, fill_value=0.0)
        cover("a selected effect", effects.drop("site", errors="ignore"))
        cover("the intercepts' SD", pd.Series({"sd(Intercept | study)": design.sd}))
    if "site" in design.formula:
        cover("an unpenalized effect between studies", pd.Series({"site": design.level}))
        if not design.level:
            scores |= size("a test between studies", fit.pvalues["site"])
    if truth == "none" and design.effects.empty:
        tested = fit.pvalues[[name for name in fit.selected if name != "site"]]
        scores |= size("the tests of all that noise selects", np.append(tested.dropna(), 1.0).min())
    # A prediction's interval is for the mean given the selected variables, so it needs them all.
    if (
        design.family in _MEANS
        and "eta" in design.new
        and design.effects.index.isin(fit.selected).all()
    ):
        lower, upper = fit.get_prediction(design.new.drop(columns="study"), "fixed").limits()
        if lower.notna().all():
            covered = _MEANS[design.family](design.new.eta).between(lower, upper).mean()
            scores |= coverage("a predicted mean", covered, False)
    return Trial(design.features, scores)


STUDY = Study(trial, 600)
