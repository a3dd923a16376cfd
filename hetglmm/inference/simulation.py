"""New responses for the fitted rows, drawn from a fit."""

import numpy as np
import pandas as pd

from _modelkit.arguments import check_count
from hetglmm.inference.fitted import MixedFit
from hetglmm.inference.prediction import fitted_rows, predict_rows
from hetglmm.inference.resamples import check_repeats, draw_modes, weights_as_repeats


def simulate(fit: MixedFit, n: int, rng: np.random.Generator, conditional: bool) -> pd.DataFrame:
    """A column for each data set. A row appears as often as its frequency says."""
    check_count("n", n, least=1)
    effects = fit.effects
    check_repeats(fit.matrices, "simulate", n)
    family, matrices = fit.spec.family, weights_as_repeats(fit.matrices)
    # No trials have no successes, but in other families a weight of zero leaves no distribution.
    repeats = matrices.frequencies * (family.is_binomial | (matrices.response.trials > 0))
    rows = np.repeat(np.arange(len(repeats)), repeats.astype(np.int64))
    trials, fitted = matrices.response.trials[rows], fitted_rows(matrices)
    draws = np.empty((len(rows), n), order="F")
    for column in draws.T:
        drawn = effects if conditional else draw_modes(effects, rng)
        eta = predict_rows(family, drawn, fitted, "linear")[rows]
        column[:] = family.draw(family.mean(eta), trials, effects.extras, rng)
    if family.is_binomial:
        draws = np.rint(draws * trials[:, None])
    table = pd.DataFrame(draws, fit.index[rows], pd.RangeIndex(n, name="simulation"))
    return table.astype(np.int64) if family.is_discrete else table
