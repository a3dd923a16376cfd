"""Residuals that are standard normal if the model holds."""

import numpy as np

from _modelkit.numerics.compiled import Floats, Ints
from hetglmm.inference.fitted import MixedFit
from hetglmm.inference.prediction_errors import prediction
from hetglmm.inference.repeated import RepeatedFit
from hetglmm.inference.residuals import quantile_residuals

_MOST_REPEATS = 100_000  # rows that frequency weights may add before a sample is drawn instead


def standardised_residuals(fit: MixedFit, rng: np.random.Generator) -> tuple[Ints, Floats, Floats]:
    """For each observation: its row, its linear predictor, and a standard normal residual."""
    matrices = fit.matrices
    counts = (matrices.frequencies * (matrices.response.trials > 0)).astype(np.int64)
    if counts.sum() > len(counts) + _MOST_REPEATS:
        counts = rng.multinomial(len(counts) + _MOST_REPEATS, counts / counts.sum())
    rows = np.repeat(np.arange(len(counts)), counts)
    if isinstance(fit, RepeatedFit):
        residuals = _studentised(fit.normalized_residuals, fit.leverages)
        return rows, fit.predict().to_numpy()[rows], residuals[rows]
    drawn, mean = matrices.take(rows), fit.as_glmm[1][rows]
    response, residuals = drawn.response, quantile_residuals(drawn, mean, fit.effects.extras, rng)
    if fit.spec.family.is_linear:
        errors = prediction(fit, None, "mean", None).se.to_numpy()[rows]
        leverages = np.nan_to_num(errors) ** 2 * response.trials / fit.estimates.scale
        residuals = _studentised(residuals, leverages)
    return rows, fit.predict(which="linear").to_numpy()[rows], residuals


def _studentised(residuals: Floats, leverages: Floats) -> Floats:
    """A row pulls the fit towards itself, which shrinks its residual by its leverage."""
    free = 1 - leverages
    return residuals / np.sqrt(np.where(free > 1e-8, free, np.inf))
