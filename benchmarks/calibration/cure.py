"""Every interval and test that a default cure model prints, against the truth."""

import contextlib
from typing import Any

import numpy as np

import curetree
from benchmarks.calibration.cure_designs import REGRESSIONS, Design
from benchmarks.calibration.study import Measure, Study, Trial, held, size

Scores = dict[Measure, float]

BIAS = Measure("Bias of the cure fraction, with ample follow-up", -0.02, 0.02, ".3f")
CONVERGED = Measure("Fits that converge, with ample follow-up", low=0.97)
PRINTED = Measure("Cure fractions that have an interval, where identified", low=0.97)
LEAVES_ZERO = Measure("Fits that leave the zero tail, with ample follow-up", high=0.08)
_NEW_PATIENTS = 30


def trial(rng: np.random.Generator) -> Trial:
    design = Design.draw(rng)
    features = design.features
    ample, identified = features["follow-up"] == "ample", design.is_identified
    if not design.has_data:
        return Trial(features, {})
    fit = curetree.mixture_cure(design.formula, design.table).fit()
    scores: Scores = {}
    if ample:
        scores[CONVERGED] = fit.converged
        scores[BIAS] = fit.cure_fraction - design.others.cure.mean()
    if identified and features["latency"] == "cox":
        scores[LEAVES_ZERO] = fit.tail != "zero"
    if identified and features["incidence"] in (*REGRESSIONS, "tree"):
        scores[PRINTED] = np.isfinite(fit.cure_fraction_conf_int()).all()
    return Trial(features, scores | intervals(design, fit) | tests(design, fit))


def intervals(design: Design, fit: Any) -> Scores:
    """The share of each kind of interval that holds the truth. Those not printed have no score."""
    new = design.others[design.others.centre.isin(design.table.centre)][:_NEW_PATIENTS]
    cure = new.cure.to_numpy()
    survival = cure + (1 - cure) * np.exp(-design.law.cumhaz(design.time, new.linear.to_numpy()))
    pairs = {
        "the cure fraction": (design.others.cure.mean(), fit.cure_fraction_conf_int()),
        "a patient's cure": (cure, fit.get_prediction(new).limits()),
        "a patient's survival": (
            survival,
            fit.get_prediction(new, "survival", design.time).limits(),
        ),
    }
    limits = fit.conf_int()
    for part in "incidence", "latency":
        if names := [name for name in design.params if name.startswith(part) and name in limits[0]]:
            truth = np.array([design.params[name] for name in names])
            pairs[f"{part} coefficients"] = truth, limits.loc[names].to_numpy().T
    scores: Scores = {}
    for name, (truth, ends) in pairs.items():
        scores |= held(name, truth, ends, design.is_identified)
    return scores


def tests(design: Design, fit: Any) -> Scores:
    """Hypotheses about `arm` are true in the designs where it has no effect on that part."""
    scores: Scores = {}
    pvalues = fit.pvalues
    for part in "incidence", "latency":
        if design.params.get(name := f"{part}:arm") == 0 and name in pvalues:
            scores |= size(f"the test of a coefficient in the {part}", pvalues[name])
    if design.params.get("incidence:x") == 0 and fit.converged:
        joint = fit.wald_test("incidence:arm = 0, incidence:x = 0")
        scores |= size("a joint Wald test", float(joint.pvalue))
        table = curetree.compare(fit.update(". ~ . - x | ."), fit)
        scores |= size("the likelihood-ratio test", table.pvalue.iloc[1])
    if design.features["follow-up"] == "too short":
        scores |= size("the test of follow-up", fit.followup_test().pvalue)
    if design.features["latency"] == "cox" and np.isfinite(fit.bse["latency:arm":]).all():
        with contextlib.suppress(ValueError):  # refused, as its hazard ratios overflow
            scores |= size("the test of proportional hazards", fit.check_ph().pvalue["GLOBAL"])
    return scores


STUDY = Study(trial, 12_000)
