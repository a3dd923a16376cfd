"""The four simulation scenarios of Aselisewine and Pal (2023)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from _modelkit.arguments import check_count
from _modelkit.numerics.compiled import Floats

_LONGEST_FOLLOW_UP = 20.0


class _Scenario(NamedTuple):
    uncured: Callable[..., Floats]
    shape: float
    coefficients: tuple[float, ...]
    binary: tuple[float, ...] = ()  # success rates of the leading covariates; the rest are normal


def _gumbel(linear: Floats) -> Floats:
    return np.exp(-np.exp(np.minimum(linear, 700.0)))


def _rugged(z1: Floats, z2: Floats, z3: Floats, z4: Floats, z5: Floats) -> Floats:
    product = 8 * z3 * z4 * z5 * (4 - 2 * z4 * z5) * (3 - 1.4 * z3 * z5)
    return _gumbel(0.3 - 5 * z1 * z4 + 3 * np.tanh(z2 * z3) - product + np.log(np.abs(z1 + z5)))


_SCENARIOS = {
    1: _Scenario(lambda z1, z2: expit(0.3 - 5 * z1 - 3 * z2), 0.5, (1.0, 0.5)),
    2: _Scenario(lambda z1, z2: expit(0.3 - 8 * z1 * z2), 0.5, (1.0, 0.5)),
    3: _Scenario(lambda z1, z2: _gumbel(0.3 - 5 * z1 * z2 - 3 * np.cos(z2)), 0.5, (1.0, 0.5)),
    4: _Scenario(_rugged, 0.9, (0.8, 1.2, 0.5, 1.1, -0.6), binary=(0.6, 0.3)),
}


def simulate(scenario: int, n: int, rng: np.random.Generator | int | None = None) -> pd.DataFrame:
    """Draw patients from one of the scenarios of Aselisewine and Pal (2023).

    The uncured have a Weibull proportional-hazards latency in all the covariates, and censoring
    is uniform on (0, 20).

    Parameters
    ----------
    scenario : {1, 2, 3, 4}
        The incidence is logistic in 1, a pure interaction in 2, curved in 3, and a rugged function
        of five covariates in 4.
    n : int
        The number of patients.
    rng : numpy.random.Generator or int, optional
        The source of random numbers, or its seed.

    Returns
    -------
    pandas.DataFrame
        What a study would see: `time`, `event` and the covariates `z1`, `z2`, .... And the truth:
        `uncured_probability`, `cured`, and `uncured_survival` at the patient's own time.
        `attrs` holds the true `latency_params` and the Weibull `shape`.
    """
    if scenario not in _SCENARIOS:
        raise ValueError(f"scenario must be 1, 2, 3 or 4, not {scenario!r}.")
    check_count("n", n, 1)
    uncured, shape, coefficients, binary = _SCENARIOS[scenario]
    rng = np.random.default_rng(rng)
    z = rng.standard_normal((n, len(coefficients)))
    z[:, : len(binary)] = rng.random((n, len(binary))) < binary
    probability, risk = uncured(*z.T), np.exp(z @ coefficients)
    cured = rng.random(n) >= probability
    onset = np.where(cured, np.inf, (rng.exponential(size=n) / risk) ** (1 / shape))
    censoring = rng.uniform(0, _LONGEST_FOLLOW_UP, n)
    time = np.minimum(onset, censoring)
    names = [f"z{j + 1}" for j in range(len(coefficients))]
    patients = pd.DataFrame(
        {
            "time": time,
            "event": (onset <= censoring).astype(int),
            **dict(zip(names, z.T, strict=True)),
            "uncured_probability": probability,
            "cured": cured,
            "uncured_survival": np.exp(-(time**shape) * risk),
        }
    )
    patients.attrs = {"latency_params": dict(zip(names, coefficients, strict=True)), "shape": shape}
    return patients
