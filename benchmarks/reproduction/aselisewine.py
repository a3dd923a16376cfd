"""One replicate of each study of Aselisewine and Pal (2023)."""

import functools
import time

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import curetree
from benchmarks.speed_cure import tree_formula
from curetree.datasets import load_bmt, simulate

RESAMPLES = 100
# The resamples that are run, whose time is then scaled up.
_TIMED_RESAMPLES = {"logit": RESAMPLES, "tree": 20, "spline": 5, "cart": 2, "nn": 2, "forest": 2}
# The paper's four models take the first 2, 3, 4 and 7 of these.
_MARROW_COVARIATES = ["age", "donor_age", "mtx", "donor_cmv", "wait_days", "donor_male", "cmv"]


def accuracy(method: str, cell: tuple, seed: int) -> dict[str, float]:
    """Tables 1 to 4, 6 and 7. Survival is compared at each training patient's own time."""
    training, test = _simulate(*cell, seed)
    result = _fit(method, training, seed)
    uncured, test_uncured = (result.predict(rows, which="uncured") for rows in (training, test))
    latency = np.diag(result.predict(training, which="latency", times=training.time))
    true_uncured, true_latency = training.uncured_probability, training.uncured_survival
    errors = {
        "uncured": uncured - true_uncured,
        "survival": true_uncured * (1 - true_latency) - uncured * (1 - latency),
        "latency": latency - true_latency,
    }
    return {
        **{f"{name}_bias": error.abs().mean() for name, error in errors.items()},
        **{f"{name}_mse": (error**2).mean() for name, error in errors.items()},
        "test_mse": ((test_uncured - test.uncured_probability) ** 2).mean(),
        "train_auc": roc_auc_score(~training.cured, uncured),
        "test_auc": roc_auc_score(~test.cured, test_uncured),
        "converged": result.converged,
    }


def simulation_time(method: str, cell: tuple, seed: int) -> dict[str, float]:
    """Tables 5 and 7."""
    return _timed(method, _simulate(*cell, seed)[0], seed)


def marrow(method: str, cell: tuple, seed: int) -> dict[str, float]:
    """Table 8: the paper's AUC, the same after shuffling the outcomes, and a held-out AUC."""
    patients = _marrow(*cell)
    shuffled = patients[["time", "event"]].sample(frac=1, random_state=seed, ignore_index=True)
    result, noise = (_fit(method, rows, seed) for rows in (patients, patients.assign(**shuffled)))
    return {
        "imputed_auc": result.roc("paper").auc,
        "shuffled_auc": noise.roc("paper").auc,
        "held_out_auc": result.roc(rng=seed, progress=False).auc,
        "converged": result.converged,
    }


def marrow_time(method: str, cell: tuple, seed: int) -> dict[str, float]:
    """The times in the paper's section 5."""
    return _timed(method, _marrow(*cell), seed)


def _simulate(scenario: int, n: int, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Two thirds to fit, and a third to test."""
    patients = simulate(scenario, n, seed)
    return patients[: 2 * n // 3], patients[2 * n // 3 :]


def _marrow(p: int) -> pd.DataFrame:
    """Under the simulations' names, so that one formula serves both."""
    names = {name: f"z{j + 1}" for j, name in enumerate(_MARROW_COVARIATES[:p])}
    names |= {"t": "time", "d": "event"}
    return load_bmt()[list(names)].rename(columns=names)


def _fit(method: str, patients: pd.DataFrame, seed: int) -> curetree.MixtureCureResults:
    cart = tree_formula(patients).replace(") |", ", splits='cart') |")
    formula = cart if method == "cart" else tree_formula(patients, method)
    # The paper names no tail, but its figures are those of the zero tail.
    tail = None if method == "tree" else "zero"
    formula = formula if method == "tree" else formula.removesuffix(")") + ", ties='breslow')"
    return curetree.mixture_cure(formula, patients, tail=tail).fit(rng=seed)


def _timed(method: str, patients: pd.DataFrame, seed: int) -> dict[str, float]:
    """Processor seconds for a fit with its bootstrap errors."""
    _load_compiled_code(method)
    resamples, start = _TIMED_RESAMPLES[method], time.process_time()
    result = _fit(method, patients, seed)
    fitted = time.process_time()
    result.bootstrap(resamples, rng=seed, n_jobs=1, progress=False)
    seconds = fitted - start + (time.process_time() - fitted) * RESAMPLES / resamples
    return {"seconds": seconds, "converged": result.converged}


@functools.cache
def _load_compiled_code(method: str) -> None:
    _fit(method, simulate(2, 100, rng=0), seed=0)
