"""Ordered levels for the simulators, by the cumulative logit."""

import numpy as np
import pandas as pd
from scipy.special import logit

from _modelkit.arguments import check_count
from _modelkit.families import Ordinal
from _modelkit.numerics.compiled import Floats, ints


def even_thresholds(n_levels: int) -> Floats:
    """Those at which the levels are equally likely where the linear predictor is 0."""
    check_count("n_levels", n_levels, least=2)
    return logit(np.arange(1, n_levels) / n_levels)


def draw_levels(eta: Floats, n_levels: int, rng: np.random.Generator) -> pd.Categorical:
    """One of 1 to `n_levels` for each linear predictor."""
    codes = Ordinal("logit").draw(eta, np.ones(len(eta)), even_thresholds(n_levels).tolist(), rng)
    return pd.Categorical.from_codes(ints(codes), range(1, n_levels + 1), ordered=True)
