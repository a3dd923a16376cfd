"""What a user's function predicts of an ordinal response: a probability for each level."""

from typing import Any, cast

import numpy as np
import pandas as pd

from _modelkit.data.values import listing, match_levels, plain_values
from _modelkit.families import Ordinal
from _modelkit.numerics.compiled import Floats
from hetglmm.validation.comparators import Trial

_ROUNDING = 1e-5  # of a sum of probabilities in single precision


def level_probabilities(given: Any, trial: Trial, name: str) -> Floats:
    """Held-out rows by all levels. A level that `given` leaves out has probability 0."""
    response, n_rows = trial.held_out.response, len(trial.held_out.groups)
    levels = list(cast(Ordinal, response.family).levels)
    if np.ndim(given) != 2 or len(given) != n_rows or np.shape(given)[1] < 2:
        raise ValueError(
            f"The method {name!r} must return the probability of each level of {response.name!r} "
            f"for each of the {n_rows} held-out rows, but it returned the shape {np.shape(given)}."
        )
    labelled = "Return a DataFrame whose columns are the levels, such as model.classes_."
    if isinstance(given, pd.DataFrame):
        places = match_levels(plain_values(given.columns.to_numpy()), levels, response.name)
        if (places < 0).any() or len(set(places)) < len(places):
            raise ValueError(
                f"The method {name!r} gave the columns {listing(given.columns)}, but the levels "
                f"are {listing(levels)}. {labelled}"
            )
        values = given.to_numpy(dtype=float, na_value=np.nan) @ np.eye(len(levels))[places]
    elif levels != sorted(levels):  # scikit-learn would have sorted them
        raise ValueError(
            f"The method {name!r} gave an array, whose columns could be in the alphabet's order "
            f"or in that of {listing(levels)}. {labelled}"
        )
    elif (values := np.asarray(given, dtype=float)).shape[1] != len(levels):
        if values.shape[1] != trial.training.response.family.n_coefficients + 1:
            raise ValueError(
                f"The method {name!r} gave {values.shape[1]} columns for the levels "
                f"{listing(levels)}. {labelled}"
            )
        values = trial.on_all_levels(values, trial.training)
    if not ((values >= -1e-12).all() and np.allclose(values.sum(axis=1), 1.0, 0.0, _ROUNDING)):
        raise ValueError(
            f"The method {name!r} gave rows that are missing, negative or do not sum to 1. Return "
            "the probability of each level, not cumulative ones."
        )
    return values.clip(0.0, 1.0)
