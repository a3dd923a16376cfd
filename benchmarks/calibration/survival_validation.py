"""The intervals of `leave_one_study_out` for survival.

Hazards of the event and of loss are constant, so each true score is an average of a formula over
many pairs of patients. The methods are exponential regressions, whose coefficients are kept.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import optimize

import hetglmm
from _modelkit.survival.hazard import Times
from benchmarks.calibration.cure_designs import band, pick
from benchmarks.calibration.selection_designs import log_uniform
from benchmarks.calibration.study import Study, Trial, coverage
from hetglmm.replication import firth_cox
from hetglmm.validation.scores import HORIZON_AUC

_NEW_STUDIES, _NEW_PAIRS, _OWN_PAIRS = 300, 50, 10_000
_CALIBRATED, _LARGE = 30, 5000  # new studies, and the patients of each


class Design(NamedTuple):
    mean: np.ndarray  # the log hazard's intercept and slopes
    sds: np.ndarray  # between studies
    loss: float  # the hazard of censoring
    end: float  # of follow-up

    def studies(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.normal(self.mean, self.sds, (count, len(self.mean)))

    def patients(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        return np.concatenate(
            [np.ones((*shape, 1)), rng.normal(size=(*shape, len(self.mean) - 1))], -1
        )

    def seen(self, hazard: np.ndarray, patients: int) -> np.ndarray:
        """The expected time until the first of some patients fails or is lost."""
        total = hazard + patients * self.loss
        return -np.expm1(-total * self.end) / total


def exponential_fit(X: np.ndarray, time: np.ndarray, event: np.ndarray) -> np.ndarray:
    """With a slight ridge, by Newton's steps of limited size."""
    beta = np.zeros(X.shape[1])
    for _ in range(15):
        expected = time * np.exp(X @ beta)
        step = np.linalg.solve(
            X.T * expected @ X + np.eye(len(beta)), (event - expected) @ X - beta
        )
        beta += step / max(1.0, 2 * np.abs(step).max())
    return beta


def true_scores(
    design: Design, hazard: np.ndarray, predicted: np.ndarray, horizon: float
) -> dict[str, np.ndarray]:
    """From true and predicted hazards, as 2 by studies by pairs: each study's scores."""
    risk, said = -np.expm1(-horizon * hazard), -np.expm1(-horizon * predicted)
    higher = (1 + np.sign(predicted - predicted[::-1])) / 2
    first, case = hazard * design.seen(hazard.sum(axis=0), 2), risk * (1 - risk[::-1])
    return {
        "concordance": (first * higher).sum(axis=(0, 2)) / first.sum(axis=(0, 2)),
        "auc": (case * higher).sum(axis=(0, 2)) / case.sum(axis=(0, 2)),
        "brier": (risk * (1 - said) ** 2 + (1 - risk) * said**2).mean(axis=(0, 2)),
    }


def true_calibration(
    design: Design, rng: np.random.Generator, study: np.ndarray, fit: np.ndarray, horizon: float
) -> dict[str, float]:
    """The slope has no formula, and is estimated in a large sample."""
    X = design.patients(rng, _LARGE)
    hazard, eta = np.exp(X @ study), X @ fit
    free = np.exp(-horizon * hazard).mean()
    level = optimize.brentq(lambda a: np.exp(-horizon * np.exp(a + eta)).mean() - free, -20, 20)
    death, loss = (
        rng.exponential(1 / hazard),
        rng.exponential(1 / design.loss, _LARGE).clip(max=horizon),
    )
    times = Times(np.minimum(death, loss), None, np.zeros(_LARGE, int))
    slope = firth_cox.fit(firth_cox.CoxRows.of(times, death < loss, X[:, 0], eta[:, None], 0 * eta))
    return {"intercept": level, "slope": slope.effect if slope else np.nan}


def trial(rng: np.random.Generator) -> Trial:
    count, typical = log_uniform(rng, 3, 15), log_uniform(rng, 20, 300)
    spread, columns = pick(rng, {0.1: 1, 0.9: 1}), pick(rng, {2: 1, 10: 1})
    sizes = np.maximum(typical * rng.lognormal(0.0, spread, count), 10).astype(int)
    effect, tau = pick(rng, {0.0: 1, 0.4: 1, 1.0: 1}), pick(rng, {0.0: 1, 0.2: 1, 0.5: 1})
    mean, sds = np.zeros((2, columns + 1))
    mean[1:3], sds[:3] = effect, tau
    design = Design(mean, sds, pick(rng, {0.05: 1, 1.0: 1}), pick(rng, {0.3: 1, 3.0: 2}))
    truth, study = design.studies(rng, count), np.repeat(np.arange(count), sizes)
    X = design.patients(rng, len(study))
    death = rng.exponential(np.exp(-(X * truth[study]).sum(axis=1)))
    loss = rng.exponential(1 / design.loss, len(study)).clip(max=design.end)
    table = pd.DataFrame({"time": np.minimum(death, loss), "event": death < loss, "study": study})
    features = {"studies": band(count, 3, 5, 8, 15), "rows": band(typical, 20, 50, 120, 300)}
    features |= {"effect": str(effect), "tau": str(tau), "columns": str(columns)}
    features |= {"sizes": str(spread), "loss": str(design.loss), "follow-up": str(design.end)}
    fits = {"all": np.zeros_like(truth), "one": np.zeros_like(truth)}

    def method(name: str, width: int):
        def predict(training: pd.DataFrame, held_out: pd.DataFrame) -> pd.DataFrame:
            own, horizon = fits[name][held_out.study.iloc[0]], held_out.attrs["horizon"]
            rows = X[training.index, :width], training.time.to_numpy(), training.event.to_numpy()
            own[:width] = exponential_fit(*rows)
            return pd.DataFrame(
                {horizon: np.exp(-horizon * np.exp(X[held_out.index] @ own))}, held_out.index
            )

        return predict

    methods = {"all": method("all", columns + 1), "one": method("one", 2)}
    try:
        found = hetglmm.leave_one_study_out(
            "Surv(time, event) ~ (1 | study)", table, methods, n_jobs=1
        )
    except ValueError:  # all the events are in one study, and the user is told so
        return Trial(features, {})
    horizon, null = found.horizon, found.predictions.groupby("study")["null"].first().to_numpy()
    fits["null"] = np.pad(
        np.log(-np.log1p(-null[:, None].clip(1e-12)) / horizon), ((0, 0), (0, columns))
    )

    # Each fold's true scores: in its own study, and on average in new ones.
    patients, strangers = (
        design.patients(rng, 2, _OWN_PAIRS),
        design.patients(rng, 2, _NEW_STUDIES, _NEW_PAIRS),
    )
    own_hazard = np.exp(patients @ truth.T).transpose(0, 2, 1)
    hazard = np.exp(np.einsum("asij,sj->asi", strangers, design.studies(rng, _NEW_STUDIES)))
    events = (hazard * design.seen(hazard, 1)).mean(axis=(0, 2))
    own, new = {}, {}
    for name, fit in fits.items():
        predicted = np.exp(patients @ fit.T).transpose(0, 2, 1)
        own[name] = pd.DataFrame(true_scores(design, own_hazard, predicted, horizon))
        folds = [true_scores(design, hazard, np.exp(strangers @ beta), horizon) for beta in fit]
        each = sum(map(pd.DataFrame, folds)) / count
        new[name] = (events @ each / events.sum()).mask(each.columns == "brier", each.mean())
    weights = {"brier": sizes, "concordance": table.groupby("study").event.sum().to_numpy()}

    covered = {}

    def judge(name: str, limits: pd.DataFrame | pd.Series, true: object) -> None:
        lower, upper = np.atleast_1d(limits["ci_lower"], limits["ci_upper"])
        if (given := np.isfinite(lower)).any():
            covered[name] = ((lower <= true) & (true <= upper))[given].mean()

    for reference, what in {None: "", "null": " less the null's", "one": " less a rival's"}.items():
        tables = [
            found.differences(reference, **scope) if reference else found.intervals(**scope)
            for scope in ({}, {"new_studies": False}, {"by_study": True})
        ]
        true_own, true_new = (t["all"] - (t[reference] if reference else 0) for t in (own, new))
        for score, weight in weights.items():
            across, here, each = (limits.loc["all", score] for limits in tables)
            true, weight = true_own[score].to_numpy(), weight * each["estimate"].notna().to_numpy()
            judge(f"{score}{what}, in new studies", across, true_new[score])
            judge(f"{score}{what}, in these studies", here, weight @ true / weight.sum())
            judge(f"{score}{what}, in one study", each, true)
    auc = found.intervals_of({"auc": HORIZON_AUC}, 0.05, False).loc["all", "auc"]
    judge("the AUC, in new studies", auc, new["all"]["auc"])

    calibrated = [found.calibration(by_study=by).loc["all"] for by in (True, False)]
    others = design.studies(rng, _CALIBRATED), np.resize(fits["all"], (_CALIBRATED, columns + 1))
    true_own, true_new = (
        pd.DataFrame(
            true_calibration(design, rng, *both, horizon) for both in zip(*own, strict=True)
        )
        for own in ((truth, fits["all"]), others)
    )
    for name in true_own:
        judge(
            f"the calibration {name}, in one study",
            calibrated[0].loc[name],
            true_own[name].to_numpy(),
        )
        judge(
            f"the calibration {name}, in new studies",
            calibrated[1].loc[name],
            true_new[name].mean(),
        )
    scores = {m: v for name, hit in covered.items() for m, v in coverage(name, hit, False).items()}
    return Trial(features, scores)


STUDY = Study(trial, 700)
