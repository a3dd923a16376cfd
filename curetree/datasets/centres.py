"""A trial in several centres, which differ in who is cured and in how soon the others fail."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from _modelkit.arguments import check_count
from curetree import limits


def simulate_centres(
    n: int = 1000,
    centres: int = 20,
    rng: Any = None,
    *,
    incidence_sd: float = 0.7,
    latency_sd: float = 0.4,
    correlation: float = 0.5,
) -> pd.DataFrame:
    """Draw a randomised trial whose centres have a random intercept in each part.

    The log-odds of being uncured are 0.5 − 0.7 `arm` + 0.4 `age` plus the centre's effect. The
    uncured have Weibull times of shape 1.5, and the log hazard ratio −0.4 `arm` + 0.2 `age` plus
    the centre's other effect. Follow-up ends between times 3 and 10, and some leave earlier.

    Parameters
    ----------
    n, centres : int
        The patients, and the centres among which they are shared evenly.
    rng : numpy.random.Generator or int, optional
    incidence_sd, latency_sd, correlation : float
        Of the centres' two effects.

    Returns
    -------
    pandas.DataFrame
        `t`, `d`, `arm`, `age` (standardised) and `centre`; and the truth, which no formula should
        read: `cured`, the probability `cure`, and the centre's `incidence_effect` and
        `latency_effect`.
    """
    check_count("centres", centres, least=1)
    check_count("n", n, least=centres)
    limits.refuse_over(limits.SIMULATED_ROWS, n, "simulated patients", "Lower n.")
    if not (min(incidence_sd, latency_sd) >= 0 and abs(correlation) <= 1):
        raise ValueError("The standard deviations must be 0 or more, and correlation from -1 to 1.")
    rng, centre = np.random.default_rng(rng), np.arange(n) % centres
    first, second = rng.normal(size=(2, centres))[:, centre]
    on_cure = incidence_sd * first
    on_hazard = latency_sd * (correlation * first + np.sqrt(1 - correlation**2) * second)
    arm, age = rng.integers(2, size=n), rng.normal(size=n)
    cure = expit(-(0.5 - 0.7 * arm + 0.4 * age + on_cure))
    cured = rng.random(n) < cure
    onset = (rng.exponential(size=n) / np.exp(-0.4 * arm + 0.2 * age + on_hazard)) ** (1 / 1.5)
    end = np.minimum(rng.uniform(3, 10, n), rng.exponential(15, n))
    event = ~cured & (onset <= end)
    seen = {"t": np.where(event, onset, end), "d": event.astype(int), "arm": arm, "age": age}
    truth = {"cured": cured, "cure": cure, "incidence_effect": on_cure, "latency_effect": on_hazard}
    return pd.DataFrame({**seen, "centre": centre + 1, **truth})
