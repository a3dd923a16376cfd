"""Simulated gene expression from several studies on different platforms."""

import numpy as np
import pandas as pd
from scipy.special import expit

from _modelkit.arguments import check_choice
from _modelkit.numerics.compiled import Floats
from hetglmm.datasets.ordinal import draw_levels
from hetglmm.datasets.survival import draw_times
from hetglmm.genes.expression import NameList


def simulate_expression(
    n_samples: int = 400,
    n_genes: int = 100,
    n_studies: int = 4,
    n_pairs: int = 5,
    *,
    effect: float = 2.0,
    heterogeneity: float = 0.5,
    family: str = "binomial",
    n_levels: int = 4,
    rng: int | np.random.Generator | None = None,
) -> pd.DataFrame:
    """Simulate tumours whose subtype or survival depends on the order of a few pairs of genes.

    The log-odds of the subtype in study k is a_k + Σ b_kj (x_j − ½), where x_j says whether the
    first gene of planted pair j is above the second. The other genes are noise. Each study shifts
    every gene a little, and reports on a scale of its own (log intensities, skewed positive
    values or compressed ones), with a further gain for each sample. So values cannot be compared
    between samples, while the order within a sample can.

    Parameters
    ----------
    n_samples : int
        Samples in all, shared evenly among the studies.
    n_genes, n_studies : int
    n_pairs : int
        Planted pairs, which share no gene. With 0 the genes say nothing about the subtype.
    effect : float
        The mean of b_kj, the log odds ratio or log hazard ratio of a planted pair.
    heterogeneity : float
        The standard deviation between studies of a_k and of each b_kj.
    family : {"binomial", "cox", "ordinal"}
        With "cox" the same sum is the log relative hazard. The baseline and the censoring are
        the defaults of `simulate_survival`. An `effect` of 2 is then very strong. With "ordinal"
        it shifts the log-odds of a higher grade.
    n_levels : int
        How many grades there are, as in `simulate_studies`.
    rng : int or numpy.random.Generator, optional

    Returns
    -------
    pandas.DataFrame
        `basal` (0 or 1), `grade`, or `time` and `event`; then `study`, and a column for each gene.
        `attrs["genes"]` names those columns. `attrs["pairs"]` holds the planted pairs as (first,
        second), in the orientation that screening reports: first above second raises the odds,
        or the hazard.

    Examples
    --------
    >>> tumours = simulate_expression(n_genes=30, n_pairs=2, rng=0)
    >>> tumours.shape, len(tumours.attrs["pairs"])
    ((400, 32), 2)
    """
    if not 1 <= n_studies <= n_samples:
        raise ValueError(f"n_studies must be from 1 to n_samples ({n_samples}), not {n_studies}.")
    if not 0 <= 2 * n_pairs <= n_genes:
        raise ValueError(f"n_pairs must be from 0 to half of n_genes ({n_genes}), not {n_pairs}.")
    if heterogeneity < 0:
        raise ValueError("heterogeneity is a standard deviation, so it cannot be negative.")
    check_choice("family", family, ("binomial", "cox", "ordinal"))
    rng = np.random.default_rng(rng)
    study = np.arange(n_samples) * n_studies // n_samples
    first, second = np.sort(rng.choice(n_genes, (n_pairs, 2), replace=False), axis=1).T

    # The genes of a planted pair share a typical level, so that either can be the higher.
    typical = rng.normal(size=n_genes)
    typical[second] = typical[first]
    levels = rng.normal(size=(n_samples, n_genes))
    levels += rng.normal(typical, 0.3, (n_studies, n_genes))[study]

    means = effect * (-1.0) ** np.arange(n_pairs)
    effects = rng.normal(means, heterogeneity, (n_studies, n_pairs))
    eta = rng.normal(0.0, heterogeneity, n_studies)[study]
    eta += (effects[study] * ((levels[:, first] > levels[:, second]) - 0.5)).sum(axis=1)
    for k in range(n_studies):
        levels[study == k] = _measure(levels[study == k], k, rng)

    genes = NameList(f"G{j + 1:0{len(str(n_genes))}d}" for j in range(n_genes))
    names = np.array([f"study{k + 1:0{len(str(n_studies))}d}" for k in range(n_studies)])
    table = pd.DataFrame(levels, columns=list(genes), copy=False)
    table.insert(0, "study", names[study])
    if family == "cox":
        time, event = draw_times(eta, rng)
        table.insert(0, "event", event)
        table.insert(0, "time", time)
    elif family == "ordinal":
        table.insert(0, "grade", draw_levels(eta, n_levels, rng))
    else:
        table.insert(0, "basal", rng.binomial(1, expit(eta)))
    first, second = np.where(means < 0.0, [second, first], [first, second])
    pairs = sorted((genes[i], genes[j]) for i, j in zip(first, second, strict=True))
    table.attrs = {"genes": genes, "pairs": tuple(pairs)}
    return table


def _measure(levels: Floats, study: int, rng: np.random.Generator) -> Floats:
    """What the study's platform reports: an increasing function of each sample's levels."""
    gain, background = rng.lognormal(0.0, 0.2, (2, len(levels), 1))
    signal = gain * levels + background
    if study % 3 == 0:
        return rng.uniform(6.0, 10.0) + signal
    return rng.uniform(5.0, 50.0) * (np.exp(signal) if study % 3 == 1 else np.arcsinh(signal))
