"""The bootstrap loop: one seed for each resample, and an account of those that fail."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from scipy import special

from _modelkit.arguments import check_count
from _modelkit.numerics.compiled import Floats
from _modelkit.numerics.parallel import parallel_map

Replicate = TypeVar("Replicate")


class ResampleFailed(Exception):
    """Raised by a resample that has no estimate. The message completes "3 resamples ..."."""


class Resamples(NamedTuple, Generic[Replicate]):
    """The replicates that succeeded, by their number, and how many failed for each reason."""

    replicates: dict[int, Replicate]
    failures: dict[str, int]


def resample(
    refit: Callable[[np.random.Generator], Replicate],
    n: int,
    *,
    rng: Any = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
    prefer: str = "threads",
) -> Resamples[Replicate]:
    """Call `refit` once for each of `n` independent generators. A failure is never redrawn."""
    check_count("n", n, least=2)
    # Drawn rather than spawned, so that a SeedSequence passed twice gives the same resamples.
    entropy = np.random.default_rng(rng).integers(2**63, size=2)
    seeds = np.random.SeedSequence(entropy.tolist()).spawn(n)
    attempt = functools.partial(_attempt, refit)
    outcomes = list(
        parallel_map(
            attempt, seeds, label="Bootstrap", n_jobs=n_jobs, progress=progress, prefer=prefer
        )
    )
    failures = Counter(str(item) for item in outcomes if isinstance(item, ResampleFailed))
    replicates = {
        number: item for number, item in enumerate(outcomes) if not isinstance(item, ResampleFailed)
    }
    if len(replicates) < 2:
        raise ValueError(
            f"The bootstrap has no result: {failure_account(failures)}. The data are too few for "
            "this model; simplify it."
        )
    return Resamples(replicates, dict(failures))


def percentile_limits(draws: Any, alpha: float) -> Floats:
    """The lower and the upper percentile of the draws, which run along the first axis."""
    # Plotting positions k / (n + 1) do not narrow the interval when resamples are few.
    return np.quantile(draws, [alpha / 2, 1 - alpha / 2], axis=0, method="weibull")


def percentile_pvalues(draws: Floats) -> Floats:
    """For each column, the least alpha at which `percentile_limits` exclude zero.

    None is below 2 / (n + 1), where the limits reach the outermost draws.
    """
    n, pvalues = len(draws), []
    for column in np.sort(draws, axis=0).T:
        ranks = []
        for rising in (column, -column[::-1]):
            k = np.count_nonzero(rising <= 0)
            ranks.append(k + rising[k - 1] / (rising[k - 1] - rising[k]) if 0 < k < n else k)
        is_within = min(ranks) < n
        pvalues.append(min(2 * max(min(ranks), 1) / (n + 1), 1.0) if is_within else 1.0)
    return np.array(pvalues)


def t_multiplier(n_resamples: float, alpha: float) -> float:
    """Standard errors to a limit. Student's, since few resamples give an inexact error."""
    return float(-special.stdtrit(n_resamples - 1, alpha / 2))


def failure_account(failures: dict[str, int]) -> str:
    """`3 did not converge, 1 had no events`."""
    return ", ".join(f"{count} {reason}" for reason, count in failures.items())


def _attempt(
    refit: Callable[[np.random.Generator], Replicate], seed: np.random.SeedSequence
) -> Replicate | ResampleFailed:
    try:
        return refit(np.random.default_rng(seed))
    except ResampleFailed as failure:
        return failure.with_traceback(None)
