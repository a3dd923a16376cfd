"""The default signature for survival, in studies whose baselines and follow-up may differ."""

import numpy as np
import pandas as pd

import hetglmm
from _modelkit.survival.hazard import RiskSets, Times
from benchmarks.calibration.cure_designs import band, pick
from benchmarks.calibration.selection import CONVERGED, FALSE, FLOODED, FOUND
from benchmarks.calibration.selection_designs import pair_design
from benchmarks.calibration.study import Measure, Study, Trial
from hetglmm.selection.survival import partial_loglik

SELECTS = Measure("No signal: fits that select", high=0.1)
GAIN = Measure(
    "With a signal: new studies' log-likelihood per event, less the null's", 0.0, spec=".3f"
)
WORSE = Measure("Fits that predict new studies worse than the null model", high=0.1)
# Takes the designs' log odds ratios to log hazard ratios that are about as easy to see.
_UNIT = 0.6


def with_times(rng: np.random.Generator, rows: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, str]]:
    """Weibull times from the column `eta`, and the features of how they were observed."""
    features = {
        "baselines": pick(rng, {"proportional": 1, "of different shapes": 1}),
        "follow-up": pick(rng, {"alike": 1, "differs": 1}),
        "times": pick(rng, {"exact": 2, "tied": 1, "late entry": 1}),
    }
    study = rows["study"].to_numpy()

    def by_study(sd: float) -> np.ndarray:
        return rng.lognormal(0.0, sd, study.max() + 1)[study]

    shape = rng.uniform(0.7, 1.5) * by_study(0.4 * (features["baselines"] != "proportional"))
    end = np.exp(rng.uniform(-0.5, 2.5)) * by_study(0.8 * (features["follow-up"] != "alike"))
    start = rng.uniform(0.0, 0.5, len(rows)) * (features["times"] == "late entry")
    needed = rng.exponential(size=len(rows)) * np.exp(-_UNIT * rows["eta"].to_numpy())
    death, exit = (start**shape + needed) ** (1 / shape), start + end * rng.uniform(size=len(rows))
    time = np.maximum(np.minimum(death, exit), start + 1e-6)
    time = np.ceil(6 * time) if features["times"] == "tied" else time
    return rows.assign(start=start, time=time, event=1 * (death <= exit)), features


def gain(new: pd.DataFrame, score: np.ndarray) -> float:
    """In the partial log-likelihood within studies, for each event."""
    times = Times(new["time"].to_numpy(), new["start"].to_numpy(), pd.factorize(new["study"])[0])
    sets = RiskSets(times, new["event"].to_numpy(), np.ones(len(new)))
    fitted, null = (partial_loglik(sets, own, own) for own in (score, 0.0 * score))
    return (fitted - null) / new["event"].sum()


def trial(rng: np.random.Generator) -> Trial:
    truth = pick(rng, {"none": 1, "sparse": 1, "diffuse": 1})
    design = pair_design(rng, truth)
    rows, features = with_times(rng, pd.concat([design.table, design.new]))
    table, new = rows[: len(design.table)], rows[len(design.table) :]
    formula = design.formula.replace("y ~", "Surv(start, time, event) ~")
    stratified = rng.random() < 0.25
    formula += " + strata(study)" * stratified
    fit = hetglmm.penalized_glmm(formula, table, eval_env={"names": design.names}).fit()

    score = fit.predict(new.drop(columns="study"), "linear").to_numpy()
    gained, false = gain(new, score), design.false(fit.selected)
    scores = {CONVERGED: fit.converged, WORSE: gained < 0.0}
    scores |= {SELECTS: false > 0} if truth == "none" else {GAIN: gained}
    if truth == "sparse":
        found = (len(fit.selected) - false) / len(design.effects)
        scores |= {FALSE: false, FLOODED: false > 5, FOUND: found}
    features |= {k: v for k, v in design.features.items() if k not in ("family", "terms")}
    features |= {"events": band(table["event"].sum(), 0, 150, 300, 600, 1500)}
    return Trial(features | {"strata": "by study" if stratified else "none"}, scores)


STUDY = Study(trial, 900)
