"""One replicate of each study of Rashid, Li, Yeh and Ibrahim (2020)."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy.special import expit

import hetglmm
from benchmarks.harness import EXTRA_DATA
from hetglmm.datasets import load_basal, simulate_studies

# Effect, rows or predictors, studies and SD, in the paper's order.
ORACLE_CELLS = list(itertools.product((1, 2), (100, 500), (2, 5, 10), (0.5, 1, 2)))
SELECTION_CELLS = list(itertools.product((1, 2), (10, 50), (5, 10), (1, 2)))
TRUE = ["x1", "x2"]
BASAL_FILE = EXTRA_DATA / "basal.RData"
_SEEDS_PER_CELL = 1000


class Outcome(NamedTuple):
    """What one fit found, and predicts for a new study."""

    effects: pd.Series  # of the variables that it kept
    probabilities: np.ndarray
    converged: bool
    slopes: Sequence[str] = ()


def known_variables(method: str, cell: tuple, seed: int) -> dict[str, float]:
    """Tables 2 and 3."""
    effect, n, k, sd = cell
    training, new = _simulate(n, 2, k, effect, sd, ORACLE_CELLS.index(cell), seed)
    if method == "truth":
        return _true_scores(new, effect)
    fits = [_unpenalized(method, rows, new, seed) for rows in _samples(method, training)]
    return _mean_scores(method, fits, new)


def unknown_variables(method: str, cell: tuple, seed: int) -> dict[str, float]:
    """Tables 4 and 5."""
    effect, p, k, sd = cell
    training, new = _simulate(500, p, k, effect, sd, SELECTION_CELLS.index(cell), seed)
    if method == "truth":
        return _true_scores(new, effect)
    fits = [_penalized(method, rows, new, seed) for rows in _samples(method, training)]
    return _mean_scores(method, fits, new)


def held_out_study(method: str, cell: tuple, seed: int) -> dict[str, float]:
    """Figure 5: predict the basal subtype in one study from the other three."""
    (study,) = cell
    table = basal()
    training, new = table[table.study != study], table[table.study == study]
    if method == "meta_lasso":
        validation = _meta_lasso()
        probabilities = validation.predictions.loc[new.index, method]
        converged = validation.fits.converged[method, study]
    else:
        rows = _samples(method, training)
        fits = [_penalized(method, sample, new.drop(columns="study"), seed) for sample in rows]
        probabilities = np.mean([fit.probabilities for fit in fits], axis=0)
        converged = all(fit.converged for fit in fits)
    return _errors(new, probabilities) | {"converged": converged}


@functools.cache
def basal() -> pd.DataFrame:
    """The local copy if there is one, and otherwise glmmPen's."""
    return load_basal(BASAL_FILE if BASAL_FILE.exists() else None).rename(columns={"basal": "y"})


@functools.cache
def _meta_lasso() -> hetglmm.StudyValidation:
    scope = {"names": basal().attrs["predictors"]}
    formula = "y ~ cols(names) + (1 | study)"
    return hetglmm.leave_one_study_out(
        formula, basal(), "meta_lasso", progress=False, eval_env=scope
    )


def _simulate(
    n: int, p: int, k: int, effect: float, sd: float, place: int, seed: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The training studies, and a new one of 100 rows."""
    rng = np.random.default_rng(seed + _SEEDS_PER_CELL * place)
    draw = functools.partial(simulate_studies, effects=[effect] * 2, sd=sd, rng=rng)
    return draw(n, p, k), draw(100, p, 1).drop(columns="study")


def _samples(method: str, training: pd.DataFrame) -> list[pd.DataFrame]:
    """The rows of each fit. A study with one outcome only cannot be fitted alone."""
    if method != "per_study":
        return [training]
    return [rows for _, rows in training.groupby("study") if rows.y.nunique() == 2]


def _unpenalized(method: str, rows: pd.DataFrame, new: pd.DataFrame, seed: int) -> Outcome:
    formula = "y ~ x1 + x2 + (x1 + x2 || study)"
    if method == "glmm":
        fit = hetglmm.glmm(formula, rows).fit()
        return Outcome(fit.fe_params[TRUE], fit.predict(new), fit.converged)
    if method == "mcecm":
        fit = hetglmm.penalized_glmm(formula, rows).fit(lam=(0, 0), method="mcecm", rng=seed)
        return Outcome(fit.fe_params[TRUE], fit.predict(new, which="fixed"), fit.converged)
    x, new_x = (sm.add_constant(table[TRUE].to_numpy()) for table in (rows, new))
    # R's limit, which is what stops the fit of a small study whose outcomes are separated.
    fit = sm.GLM(rows.y.to_numpy(), x, sm.families.Binomial()).fit(maxiter=25)
    return Outcome(pd.Series(fit.params[1:], TRUE), expit(new_x @ fit.params), fit.converged)


def _penalized(method: str, rows: pd.DataFrame, new: pd.DataFrame, seed: int) -> Outcome:
    mixed = "y ~ cols(names) + (cols(names) | study)"
    model = functools.partial(
        hetglmm.penalized_glmm, data=rows, eval_env={"names": rows.attrs["predictors"]}
    )
    if method == "glmm":
        fit = model(mixed).fit()
    elif method == "glmm_ridge":
        fit = model(mixed, penalty="ridge", cov="shared").fit()
    elif method == "mcecm":
        fit = model(mixed, penalty="mcp").fit("icq", method="mcecm", rng=seed)
    else:
        fit = model("y ~ cols(names)", penalty="mcp").fit("bic")
    probabilities = fit.predict(new, which="fixed" if method == "mcecm" else "mean")
    return Outcome(fit.fe_params[fit.selected], probabilities, fit.converged, fit.selected_random)


def _mean_scores(method: str, fits: list[Outcome], new: pd.DataFrame) -> dict[str, float]:
    scores = pd.DataFrame([_scores(fit, new) for fit in fits]).mean()
    if method == "per_study":  # small studies are often separated, and have no finite estimate
        scores = scores.drop(["beta1", "beta2"])
    return scores.to_dict() | {"converged": all(fit.converged for fit in fits)}


def _scores(fit: Outcome, new: pd.DataFrame) -> dict[str, float]:
    is_true = fit.effects.index.isin(TRUE)
    return _errors(new, fit.probabilities) | {
        "beta1": fit.effects.get("x1", np.nan),
        "beta2": fit.effects.get("x2", np.nan),
        "true": is_true.sum(),
        "false": (~is_true).sum(),
        "false_slopes": len(set(fit.slopes) - set(TRUE)),
    }


def _true_scores(new: pd.DataFrame, effect: float) -> dict[str, float]:
    return _errors(new, expit(effect * (new.x1 + new.x2))) | {"converged": True}


def _errors(new: pd.DataFrame, probabilities: np.ndarray) -> dict[str, float]:
    errors = np.abs(new.y.to_numpy() - np.asarray(probabilities))
    return {"error": np.median(errors), "mean_error": errors.mean(), "brier": np.mean(errors**2)}
