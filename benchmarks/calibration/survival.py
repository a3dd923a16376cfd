"""Cox models with random effects, on the groups and by the measures of `mixed`.

The times have rising, falling or humped hazards, and may be rounded, stratified, entered late, or
split where a covariate changes.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

import hetglmm
from benchmarks.calibration import mixed
from benchmarks.calibration.study import Study, Trial, size

# A cumulative hazard, and its inverse.
HAZARDS = {
    "rising": (np.square, np.sqrt),
    "falling": (np.sqrt, np.square),
    "humped": (lambda t: np.log1p(t**3), lambda h: np.cbrt(np.expm1(np.minimum(h, 700.0)))),
}
STRATA = {"none": 0.55, "across groups": 0.15, "of groups": 0.15, "each group": 0.15}
ROWS = {"one each": 0.6, "delayed entry": 0.2, "changing covariate": 0.2}
TWO_FACTORS = 800  # rows, beyond which such a slow design is drawn less often still
VISITS = 30  # over the whole of follow-up, where times are rounded


class Setting(NamedTuple):
    design: mixed.Design
    hazard: str
    strata: str
    rows: str
    is_rounded: bool

    @property
    def formula(self) -> str:
        bars = ["(0 + x | g)"] if self.strata == "each group" else self.design.bars
        left = "Surv(stop, event)" if self.rows == "one each" else "Surv(start, stop, event)"
        # With a baseline for each group, nothing compares one group with another.
        terms = ["x", "visit"] + ["arm"] * (self.strata != "each group")
        return f"{left} ~ {' + '.join(terms + ['strata(s)'] * (self.strata != 'none') + bars)}"


def draw_setting(rng: np.random.Generator) -> Setting:
    # A cloglog response is whether the event came by a given time, so its rates carry over.
    while True:
        design = mixed.draw_design(rng, {("binomial", "cloglog"): 1.0})
        if design.structure == "one factor" or rng.random() < TWO_FACTORS / design.sizes.sum():
            break
    design = design._replace(rate=rng.uniform(0.5, 0.95)) if rng.random() < 0.4 else design
    strata, rows = (str(rng.choice(list(own), p=list(own.values()))) for own in (STRATA, ROWS))
    if strata == "each group" and design.sizes.mean() < 10:
        strata = "none"
    if strata == "of groups" and len(design.sizes) < 12:
        strata = "across groups"
    if strata == "each group":
        slope_sd = rng.uniform(0, 1) * (rng.random() > 0.15)
        design = design._replace(structure="one factor", slope_sd=slope_sd, other_sd=0.0)
        design = design._replace(correlation=0.0)
    return Setting(design, str(rng.choice(list(HAZARDS))), strata, rows, rng.random() < 0.25)


def draw_sample(setting: Setting, rng: np.random.Generator) -> mixed.Sample:
    """The linear predictors include the baseline's level. Follow-up ends between 0.5 and 1.5."""
    design, (cumhaz, inverse) = setting.design, HAZARDS[setting.hazard]
    sample = mixed.draw_sample(design, rng)
    table, n = sample.table.drop(columns="y"), len(sample.table)
    stratum = {
        "none": np.zeros(n, dtype=int),
        "across groups": rng.integers(rng.integers(2, 6), size=n),
        "of groups": table.g.to_numpy() // rng.choice([6, 12, max(len(design.sizes) // 3, 6)]),
        "each group": table.g.to_numpy(),
    }[setting.strata]
    levels = (setting.strata != "none") * 0.5 * rng.normal(size=stratum.max() + 1)[stratum]
    fixed, eta = sample.fixed + levels, sample.eta + levels
    end = rng.uniform(0.5, 1.5, n)
    # Entry is drawn with the wait that follows it, so that it does not select the frailer groups.
    start = rng.uniform(0, 0.5, n) * (rng.random(n) < 0.7) * (setting.rows == "delayed entry")
    if setting.is_rounded:
        start, end = (np.ceil(t * VISITS / 1.5) * 1.5 / VISITS for t in (start, end + 0.05))
    time = inverse(cumhaz(start) + rng.exponential(size=n) * np.exp(-eta))
    table = table.assign(s=stratum, start=start, stop=np.minimum(time, end), event=time <= end)
    if setting.rows == "changing covariate":
        # `visit` has no effect, and the row that follows a change has the same hazard.
        change = np.round(rng.uniform(0.1, 1.0, n) * VISITS / 1.5) * 1.5 / VISITS
        later = np.flatnonzero(change < table.stop)
        rest = table.iloc[later].assign(
            start=change[later], visit=rng.choice(list("uvw"), len(later))
        )
        table.loc[later, ["stop", "event"]] = pd.DataFrame({"stop": change, "event": False}).loc[
            later
        ]
        table = pd.concat([table, rest], ignore_index=True)
        fixed, eta = (np.append(values, values[later]) for values in (fixed, eta))
    if setting.is_rounded:
        table["stop"] = np.ceil(table.stop * VISITS / 1.5 - 1e-9) * 1.5 / VISITS
    return mixed.Sample(table, sample.beta, fixed, eta)


def predictions(
    setting: Setting, sample: mixed.Sample, fit: hetglmm.GLMMResults, rng: np.random.Generator
) -> dict[str, float]:
    """At the median and last decile of the event times, in strata that expect five by the first."""
    table, design = sample.table, setting.design
    times = np.quantile(table.stop[table.event], [0.5, 0.9], method="nearest")
    cumhaz, first = HAZARDS[setting.hazard][0], slice(design.sizes.sum())
    exposure = (cumhaz(times[0]) - cumhaz(table.start[first])).clip(lower=0)
    expected = (-np.expm1(-exposure * np.exp(sample.eta[first]))).groupby(table.s[first]).sum()
    if not (is_ample := table.s.map(expected) >= 5).any():
        return {}
    rows = rng.choice(np.flatnonzero(is_ample), size=40)
    known, logs = table.iloc[rows], np.log(cumhaz(times))
    new, spread = known.drop(columns=["g", "h"]), design.spread(known.x.to_numpy())

    def survival(linear: np.ndarray) -> np.ndarray:
        return np.exp(-np.exp(np.minimum(linear[..., None] + logs, 700.0)))

    fixed = sample.fixed[rows]
    asked = {"a known group's curve": (known, "survival", survival(sample.eta[rows]))}
    if setting.strata != "each group":
        grid = survival(fixed[:, None] + np.outer(spread, mixed.NORMAL))
        asked |= {
            "a new group's curve": (
                new,
                "survival",
                survival(fixed + spread * rng.normal(size=40)),
            ),
            "the curve at zero effects": (new, "fixed", survival(fixed)),
            "the marginal curve": (new, "marginal", mixed.MASSES @ grid),
        }
    shares = {}
    for name, (exog, which, truth) in asked.items():
        frame = fit.get_prediction(exog, which, times=times).summary_frame()
        shares[name] = mixed.share_within(truth.ravel(), frame.ci_lower, frame.ci_upper)
    return mixed.printed(shares)


def trial(rng: np.random.Generator) -> Trial:
    setting = draw_setting(rng)
    design, sample = setting.design, draw_sample(setting, rng)
    features = mixed.features(design) | {
        "events": mixed.band(
            sample.table.event.sum() / design.sizes.sum(), [0.02, 0.1, 0.5], ".0%"
        ),
        "hazard": setting.hazard,
        "strata": setting.strata,
        "rows": setting.rows,
        "times": "rounded" if setting.is_rounded else "exact",
    }
    del features["family"]
    identified = sample.table.event.sum() >= mixed.ENOUGH
    try:
        fit = hetglmm.glmm(setting.formula, sample.table).fit()
    except ValueError:
        fit = None
    scores = mixed.outcomes(fit, identified)
    if fit is not None and fit.converged:
        found = mixed.intervals(design, sample, fit, rng) | predictions(setting, sample, fit, rng)
        scores |= mixed.coverages(design, found, identified) | mixed.tests(design, sample, fit, rng)
        scores |= size("check_ph", fit.check_ph().pvalue["GLOBAL"])
    return Trial(features, scores)


STUDY = Study(trial, designs=1200)
