"""Whether the genes, taken together, say anything of the outcome that a fit has not explained.

This is the score test of Goeman and others (2004) for effects from one normal distribution. It
involves no choice among the genes, so no rows need to be held out.
"""

import math

import numpy as np
from scipy import linalg, sparse, special

from _modelkit.numerics.compiled import Floats, Ints, floats
from _modelkit.survival.hazard import Times
from hetglmm.pairs.association import group_means
from hetglmm.pairs.counts import Narrow, find_patients, midranks


def global_pvalue(
    ranks: Narrow, pearson: Floats, weights: Floats, repeats: Floats, groups: Ints, columns: Floats
) -> float:
    """Of a fit's `pearson` residuals and working `weights`, within groups and given its `columns`.

    A sample's product with itself is left out of the statistic: it says nothing of the genes, and
    with more genes than samples it would hide the rest. A row stands for `repeats` samples.
    """
    root = np.sqrt(repeats * weights)
    lengths = np.sqrt(np.bincount(groups, root**2)).clip(min=1e-150)
    levels = sparse.csr_array((root / lengths[groups], (np.arange(len(root)), groups)))
    weighted = root[:, None] * columns
    weighted /= np.linalg.norm(weighted, axis=0).clip(min=1e-150)
    basis, sizes, _ = linalg.svd(weighted - levels @ (levels.T @ weighted), full_matrices=False)
    basis = basis[:, sizes > 1e-8]

    def unexplained(values: Floats) -> Floats:
        values -= levels @ (levels.T @ values)
        values -= basis @ (basis.T @ values)
        return values

    genes = unexplained(root[:, None] * midranks(ranks))
    norms = np.sqrt(np.einsum("ij,ij->j", genes, genes))
    genes /= np.where(norms > 1e-6, norms, np.inf)
    residual = unexplained(np.sqrt(repeats) * pearson)

    # For one sample of each row: its product with itself, and its leverage.
    repeats = repeats.clip(min=1.0)
    own = np.einsum("ij,ij->i", genes, genes) / repeats
    leverage = ((root / lengths[groups]) ** 2 + (basis**2).sum(axis=1)) / repeats
    statistic = np.sum((residual @ genes) ** 2) - residual**2 @ (
        own / (1.0 - leverage).clip(min=1e-6)
    )

    cubed = np.linalg.multi_dot([genes, genes.T, genes])
    twice = np.einsum("ij,ij->i", cubed, genes)
    variance = 2.0 * (twice.sum() - repeats @ own**2)
    third = 8.0 * (np.vdot(cubed, cubed) - 3.0 * own @ twice + 2.0 * repeats @ own**3)
    if variance <= 1e-12:
        return 1.0
    # The chi-squared distribution with the same three moments.
    df = 8.0 * variance**3 / max(third, 1e-3 * variance**1.5) ** 2
    return float(special.chdtrc(df, max(df + statistic * math.sqrt(2.0 * df / variance), 0.0)))


def survival_pvalue(
    ranks: Narrow, residuals: Floats, repeats: Floats, groups: Ints, columns: Floats, times: Times
) -> float:
    """The same of martingale `residuals`, whose mean is 0 in each stratum of each group.

    They are weighted alike within those. A patient's own expected events would tie the genes'
    centre to the outcome, and with many genes that passes for a signal.
    """
    strata = np.unique(groups * (times.stratum.max() + 1) + times.stratum, return_inverse=True)[1]
    if times.start is not None:
        patient, first = find_patients(ranks, times, np.column_stack([strata, repeats]))
        residuals = floats(np.bincount(patient, residuals))
        ranks, columns = ranks[first], columns[first]
        repeats, strata = repeats[first], strata[first]
    variance = group_means(residuals**2, repeats, strata)
    pearson = residuals / np.sqrt(variance.clip(min=1e-20))
    return global_pvalue(ranks, pearson, variance, repeats, strata, columns)
