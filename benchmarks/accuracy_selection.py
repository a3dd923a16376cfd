"""What the default penalized fit selects, and how well it predicts a study it has not seen."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss
from sklearn.model_selection import LeaveOneGroupOut
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import hetglmm
from benchmarks.harness import Row, benchmark, mean_with_error, seeds
from benchmarks.reproduction.published import published
from benchmarks.reproduction.rashid import unknown_variables
from benchmarks.speed_selection import basal, glioma, immunotherapy

# By effect, predictors, studies and SD.
PAPER = pd.concat(map(published, ["rashid-4", "rashid-5"])).astype(float)


@functools.cache
def selections(cell: tuple) -> pd.DataFrame:
    """For each replicate: true and false variables, and the percentage of false slopes."""
    scores = pd.DataFrame(unknown_variables("glmm", cell, seed) for seed in seeds())
    return scores.assign(slopes=100 * scores.false_slopes / (cell[1] - 2))


def overall(column: str) -> tuple[float, str]:
    return mean_with_error(pd.concat(map(selections, PAPER.index))[column], 3)


@benchmark("A1")
def true_variables() -> Iterator[Row]:
    for cell, paper in PAPER["true mcecm"].items():
        found = selections(cell)["true"]
        mean, text = mean_with_error(found, 2)
        task = "True variables of 2: effect {:g}, p = {}, K = {}, SD {:g}".format(*cell)
        yield Row(task, text, f"{paper:.2f}", bool(mean + 2 * found.sem() >= paper), "the paper")
    mean, text = overall("true")
    yield Row("True variables of 2, all cells", text, "1.9", mean >= 1.9)


@benchmark("A2")
def false_variables() -> Iterator[Row]:
    mean, text = overall("false")
    paper = round(PAPER["false mcecm"].mean(), 2)
    limit, peers = paper / 2, f"the paper {paper}"
    yield Row("False variables, all cells", text, f"{limit}", mean <= limit, peers)


@benchmark("A3")
def false_slopes() -> Iterator[Row]:
    mean, text = overall("slopes")
    yield Row("False random slopes (%), all cells", text, "1", mean <= 1.0, "glmmPen 2 to 7")


def held_out(formula: str, table: pd.DataFrame, **options: Any) -> hetglmm.StudyValidation:
    scope = {"names": table.columns.drop([formula.split()[0], "study", "sample"], errors="ignore")}
    return hetglmm.leave_one_study_out(formula, table, eval_env=scope, **options)


def means(validation: hetglmm.StudyValidation) -> pd.DataFrame:
    scores = validation.scores.assign(size=validation.fits["n_selected"])
    return scores.groupby(level="method", sort=False).mean()


@benchmark("A5")
def held_out_studies() -> Iterator[Row]:
    """The limits are the scores of release 0.1.0, and 0.003."""
    table, name = basal()
    brier = means(held_out("basal ~ cols(names) + (cols(names) | study)", table))["brier"]
    peers = "; ".join(f"{method} {value:.4f}" for method, value in brier.iloc[2:].items())
    for method, limit in [("glmm", 0.1307), ("glmm_ridge", 0.1268)]:
        task, value = f"Held-out Brier score, {name}, {method}", brier[method]
        yield Row(task, f"{value:.4f}", f"{limit:.4f}", bool(value <= limit), peers)

    table, name = glioma()
    brier = means(held_out("label ~ tsp(names) + (tsp | study)", table))["brier"]
    peers = "; ".join(f"{method} {value:.4f}" for method, value in brier.iloc[1:].items())
    task, value = f"Held-out Brier score, {name}, glmm", brier["glmm"]
    yield Row(task, f"{value:.4f}", "0.1293", bool(value <= 0.1293), peers)


def ridge_on_ranks(response: str, training: pd.DataFrame, new: pd.DataFrame) -> np.ndarray:
    """A logistic ridge on the ranks of all complete genes, tuned by leaving out studies."""
    genes = training.columns.drop([response, "study", "sample"], errors="ignore")
    genes = genes[training[genes].notna().all() & new[genes].notna().all()]
    folds = list(LeaveOneGroupOut().split(training, groups=training["study"]))
    ridge = LogisticRegressionCV(Cs=np.logspace(-5, -1, 9), cv=folds, scoring=_log_score)
    model = make_pipeline(StandardScaler(), ridge)
    model.fit(training[genes].rank(axis=1), training[response])
    return model.predict_proba(new[genes].rank(axis=1))[:, 1]


def _log_score(model: Any, X: np.ndarray, y: np.ndarray) -> float:
    return -log_loss(y, model.predict_proba(X), labels=[0, 1])


@benchmark("A15")
def real_studies() -> Iterator[Row]:
    for response, (table, name) in [("response", immunotherapy()), ("label", glioma())]:
        methods = {"glmm": "glmm", "ridge": functools.partial(ridge_on_ranks, response)}
        found = held_out(f"{response} ~ tsp(names) + (tsp | study)", table, methods=methods)
        ours, ridge, null = (row for _, row in means(found).iterrows())
        limit, peers = null.brier + 0.003, f"base rate {null.brier:.4f}; ridge {ridge.brier:.4f}"
        task = f"Held-out Brier score, {name}"
        yield Row(task, f"{ours.brier:.4f}", f"{limit:.4f}", bool(ours.brier <= limit), peers)
        most, least = found.fits.loc["glmm", "n_selected"].max(), ridge.auc - 0.02
        yield Row(
            f"Held-out AUC, {name}",
            f"{ours.auc:.3f}, with {most:.0f} pairs at most",
            f"{least:.3f}, with 25",
            bool(ours.auc >= least and most <= 25),
            f"ridge on all genes' ranks {ridge.auc:.3f}",
        )
