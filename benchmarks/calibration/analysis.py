"""What follows a fit, on the designs of `mixed`: means, tests of terms, and checks of residuals."""

import numpy as np
import pandas as pd

import hetglmm
from benchmarks.calibration import mixed
from benchmarks.calibration.study import Measure, Study, Trial, coverage, held, size

FALSE_ALARM = Measure("Summaries that call a true Poisson or binomial overdispersed", high=0.01)
_USUAL_ROWS = 600
_CHECKED_ROWS = 300  # A check costs many fits, so larger designs get one less often.


def light_design(rng: np.random.Generator, families: dict) -> mixed.Design:
    """Each takes more work than in `mixed`, so large ones are drawn less often still."""
    while True:
        design = mixed.draw_design(rng, families)
        slowness = (1 + 2 * (design.structure != "one factor")) * (
            1 + (design.slope_sd is not None)
        )
        if rng.random() < _USUAL_ROWS / (design.sizes.sum() * slowness):
            return design


def trial(rng: np.random.Generator) -> Trial:
    design = light_design(rng, mixed.FAMILIES)
    sample = mixed.draw_sample(design, rng)
    table, response, settings = sample.table, "y", {"family": design.family, "link": design.link}
    if design.family == "binomial" and rng.random() < 0.4:
        trials = rng.integers(1, rng.integers(3, 40), len(table))
        counts = rng.binomial(trials, mixed.MEANS[design.link](sample.eta))
        table, response = table.assign(y=counts, n=trials), "cbind(y, n - y)"
    # Later visits are missed more often, and most in one arm, so the cells are uneven.
    missed = (table.visit == "w") * np.where(table.arm == "a", 0.5, 0.2) * rng.random()
    table = table[rng.random(len(table)) > missed]
    formula = f"{response} ~ x + arm * visit + " + " + ".join(design.bars)
    try:
        fit = hetglmm.glmm(formula, table, **settings).fit()
    except ValueError:
        return Trial(mixed.features(design), {})
    if not fit.converged:
        return Trial(mixed.features(design), {})
    identified = design.information >= mixed.ENOUGH
    arms = np.array(sorted(table.arm.unique()))
    linear = sample.beta["Intercept"] + sample.beta["x"] * table.x.mean()
    linear = linear + sample.beta["arm[T.b]"] * (arms == "b")
    scores = of_means(fit, mixed.MEANS[design.link](linear), linear, identified)
    for kind in 2, 3:
        pvalues = fit.anova(kind).pvalue
        scores |= size(f"anova of type {kind}, within groups", pvalues["visit"])
        if not sample.beta["arm[T.b]"]:
            scores |= size(f"anova of type {kind}, between groups", pvalues["arm"])
    scores |= size("anova, an interaction", pvalues["arm:visit"])
    if design.family == "poisson" or response != "y":
        scores[FALSE_ALARM] = "overdispersed" in str(fit.summary())
    if design.family in ("poisson", "negativebinomial") or response != "y":
        scores |= of_checks(fit, rng)
    return Trial(mixed.features(design), scores)


def of_means(
    fit: hetglmm.GLMMResults, means: np.ndarray, linear: np.ndarray | None, identified: bool
) -> dict[Measure, float]:
    """The truth is for each arm, within any level of the response. Visits do not differ."""
    found = fit.marginal_means("arm")
    scores = held("a marginal mean", means, found.summary_frame(), identified)
    own = np.reshape(means, (-1, len(fit.marginal_means("arm", which="linear").summary_frame())))
    first, second = np.triu_indices(own.shape[1], 1)
    gaps, table = own[:, second] - own[:, first], found.contrasts()
    scores |= _together("Tukey's differences of means", gaps, table, identified)
    if linear is not None:
        table = fit.marginal_means("arm", which="linear").contrasts("control")
        gaps = (linear[1:] - linear[0])[None]
        scores |= _together("Dunnett's linear contrasts", gaps, table, identified)
    pvalues = fit.marginal_means("visit", which="linear").contrasts(adjust="holm").pvalue
    return scores | size("Holm's tests, together", pvalues.min())


def _together(
    name: str, truth: np.ndarray, table: pd.DataFrame, identified: bool
) -> dict[Measure, float]:
    """`truth` has a row for each family of comparisons."""
    lower, upper = (table[end].to_numpy().reshape(truth.shape) for end in ("ci_lower", "ci_upper"))
    if np.isnan(lower).all():
        return {}
    missed = ((truth < lower) | (upper < truth)).any(axis=1)
    return coverage(f"{name}, together", 1 - missed.mean(), identified)


def of_checks(fit: hetglmm.GLMMResults, rng: np.random.Generator) -> dict[Measure, float]:
    if rng.random() > _CHECKED_ROWS / fit.nobs:
        return {}
    pvalues = fit.check_residuals().tests.pvalue
    return size("the test of dispersion", pvalues["dispersion"]) | size(
        "the test of zeros", pvalues["zeros"]
    )


STUDY = Study(trial, designs=4000)
