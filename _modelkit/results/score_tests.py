"""A table of score tests."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy import special

from _modelkit.numerics.compiled import Floats


def chi_squared(scores: Mapping[str, Sequence[tuple[Floats, Floats]]]) -> pd.DataFrame:
    """For each term, the weakest evidence among its scores, which come with their variances."""
    tests = []
    for term, own in scores.items():
        chi2, df = min(_statistic(*score) for score in own)
        tests.append((term, chi2, df, special.chdtrc(df, chi2)))
    return pd.DataFrame(tests, columns=["term", "chi2", "df", "pvalue"]).set_index("term")


def _statistic(score: Floats, variance: Floats) -> tuple[float, int]:
    solved, _, df, _ = np.linalg.lstsq(variance, score, rcond=1e-9)
    return float(score @ solved), int(df)
