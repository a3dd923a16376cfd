"""What the default penalized fit selects when there is no signal, a sparse one or a diffuse one."""

from collections.abc import Callable

import numpy as np
from scipy.special import xlogy

import hetglmm
from benchmarks.calibration.cure_designs import pick
from benchmarks.calibration.selection_designs import Design, column_design, pair_design
from benchmarks.calibration.study import Measure, Study, Trial

CONVERGED = Measure("Fits that converge", low=0.97)
UNTESTED = Measure("Fits with any test or interval before `bootstrap`", high=0.0)
FALSE = Measure("Sparse truth: false variables", high=0.5, spec=".2f")
FLOODED = Measure("Sparse truth: fits with more than five", high=0.02)
FOUND = Measure("Sparse truth: true variables found", low=0.5)
OVER_RIDGE = Measure("Diffuse truth: held-out deviance over ridge's", high=1.02, spec=".3f")
_CRITERIA = ("ebic", "bic", "bich", "icq", "cv")
# Tuning by held-out studies traces up to ten more paths, so it is tried on the smaller designs.
_MOST_FOR_CV = 100


def trial(rng: np.random.Generator) -> Trial:
    truth = pick(rng, {"none": 1, "sparse": 2, "diffuse": 1})
    return judge(pick(rng, {column_design: 3, pair_design: 2})(rng, truth), _deviance)


def judge(
    design: Design, deviance: Callable[[Design, hetglmm.PenalizedGLMMResults], float]
) -> Trial:
    """The default fit of `design`. `deviance` is that of its new studies."""
    truth = design.truth
    fit = hetglmm.penalized_glmm(design.formula, design.table, **design.keywords).fit()
    has_tests = fit.pvalues.notna().any() or fit.conf_int().notna().any(axis=None)
    scores = {CONVERGED: fit.converged, UNTESTED: has_tests}
    false = design.false(fit.selected)
    if truth == "sparse":
        found = len(set(fit.selected) - {"site"}) - false
        scores |= {FALSE: false, FLOODED: false > 5, FOUND: found / len(design.effects)}
    elif truth == "diffuse":
        scores[OVER_RIDGE] = deviance(design, fit) / deviance(design, _ridge(design))
    elif design.effects.empty:
        for criterion in _CRITERIA[: 4 + (len(design.names) <= _MOST_FOR_CV)]:
            selects = design.false(fit.select(criterion).selected) > 0
            scores[Measure(f"No signal: fits that select, by `{criterion}`", high=0.1)] = selects
    else:
        scores[Measure("Slopes of mean zero alone: false variables", high=0.5, spec=".2f")] = false
    return Trial(design.features, scores)


def _ridge(design: Design) -> hetglmm.PenalizedGLMMResults:
    formula = design.formula.replace("tsp(names)", "tsp(names, top=50, screen='association')")
    settings = {"penalty": "ridge", "cov": "shared", **design.keywords}
    return hetglmm.penalized_glmm(formula, design.table, **settings).fit()


def _deviance(design: Design, fit: hetglmm.PenalizedGLMMResults) -> float:
    mean, y = fit.predict(design.new.drop(columns="study")).to_numpy(), design.new.y.to_numpy()
    if design.family == "gaussian":
        return float(np.mean((y - mean) ** 2))
    if design.family == "poisson":
        return float(2 * np.mean(xlogy(y, y / mean) - y + mean))
    return float(-2 * np.mean(xlogy(y, mean) + xlogy(1 - y, 1 - mean)))


STUDY = Study(trial, 3000)
