"""A quick screen: pair the genes that rise most with the outcome against those that fall most.

It ranks pairs by an effect of one sign across the studies, and leaves luck far fewer pairs to
choose from than a search of them all. Other pairs join only if luck cannot explain them.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from _modelkit.numerics.compiled import Bools, Floats, Ints, ints, kernel
from _modelkit.survival.hazard import Times
from hetglmm.pairs.counts import (
    Narrow,
    StudyCells,
    count_above,
    exposures,
    gather,
    midranks,
    sort_into_cells,
)
from hetglmm.pairs.levels import ridits
from hetglmm.selection.luck import luck

_GENES_EACH_WAY = 100
_COUNTS_AT_ONCE = 2**18
# Statistics that agree this far are ties, so that the order of a sum decides nothing.
_DECIMALS = 9
# By expected events alone, one patient who died first would have a z of √n. With this share of the
# variance taken from the observed events, z² is close to the deviance, and for counts never above.
_OBSERVED = 1.0 / 3.0


class Association(NamedTuple):
    """Each stratum's share of the score test of each gene's rank, to be summed over any of them."""

    ranks: Narrow  # with their rows in the order of the cells
    cells: StudyCells
    strata: Ints  # the codes of those that have trials, in the order of the cells
    scores: Floats  # strata by genes
    variances: Floats
    spreads: Floats  # for each stratum: the outcome's variance, times its `units`
    units: Floats  # what one count of its cells is worth

    @classmethod
    def of(
        cls,
        ranks: Narrow,
        successes: Floats,
        trials: Floats,
        strata: Ints,
        times: Times | None = None,
        is_ordinal: bool = False,
    ) -> Self:
        """With `times` the tests are log-rank tests, in which exposure takes the trials' place.

        If `is_ordinal`, the successes are the trials times their level, and the tests are the
        stratified ones of Wilcoxon. Each sample is then so many trials that its ridit is whole.
        """
        if is_ordinal:
            counts, parts = trials, 2.0 * np.bincount(strata, trials)
            shares = ridits(successes / counts.clip(min=1.0), counts, strata)
            successes, trials = np.round(shares * parts[strata]) * counts, parts[strata] * counts
        cells = sort_into_cells(successes, trials, strata, times)
        trials = exposures(successes, trials, strata, times) if times else trials
        codes = np.unique(strata[trials > 0])
        scores, variances = np.empty((2, len(codes), ranks.shape[1]))
        spreads, units = np.ones((2, len(codes)))
        for k, code in enumerate(codes):
            rows = np.flatnonzero(strata == code)
            y, n, values = successes[rows], trials[rows], midranks(ranks[rows])
            values -= n @ values / n.sum()
            if is_ordinal:
                units[k], squares = 1.0 / parts[code], counts[rows] @ (shares[rows] - 0.5) ** 2
                spreads[k] = units[k] * squares / max(counts[rows].sum() - 1.0, 1.0)
            else:
                spreads[k] = _outcome_variance(y.sum(), n.sum(), cells.is_survival)
            scores[k], variances[k] = units[k] * (y @ values), spreads[k] * (n @ values**2)
            if times:
                variances[k] += _OBSERVED * (y @ values**2 - variances[k])
        gathered = gather(ranks, cells, np.arange(ranks.shape[1]))
        return cls(gathered, cells, codes, scores, variances, spreads, units)

    def best_pairs(
        self, top: int, disjoint: bool, used: Bools | None = None, widely: bool = True
    ) -> tuple[Ints, Ints]:
        """The first and second genes of the best pairs in the strata `used`, best first.

        Without ties, the first is the one that is higher in the successes. Only `widely` are the
        pairs that stand out looked for among all genes.
        """
        used = np.ones(len(self.strata), dtype=bool) if used is None else used
        errors = np.sqrt(np.maximum(used @ self.variances, 1e-12))
        z = (used @ self.scores / errors).round(_DECIMALS)
        size = max(_GENES_EACH_WAY, 2 * top * disjoint)
        up, down = (np.argsort(way * z, kind="stable")[:size] for way in (-1.0, 1.0))
        if widely and size < len(z):
            strongest = np.argsort(-np.abs(z), kind="stable")[: 2 * size]
            higher, lower = self._standing_out(strongest, top, used)
            up, down = np.union1d(up, higher), np.union1d(down, lower)
        # With ties, a gene that is not above another need not be below it.
        forwards, backwards = self._pair_z(up, down, used), -self._pair_z(down, up, used).T
        best = np.maximum(forwards, backwards)
        chosen: list[tuple[int, int]] = []
        while len(chosen) < top and best.max() > 0.0:
            i, j = divmod(int(best.argmax()), len(down))
            chosen.append((up[i], down[j])[:: 1 if forwards[i, j] >= backwards[i, j] else -1])
            best[i, j] = 0.0
            for gene in chosen[-1] if disjoint else ():
                best[up == gene] = best[:, down == gene] = 0.0
        first, second = ints(chosen).reshape(-1, 2).T
        return first, second

    def _standing_out(self, genes: Ints, top: int, used: Bools) -> tuple[Ints, Ints]:
        """The higher and lower genes of the best pairs of `genes` with any, if beyond luck."""
        count = self.ranks.shape[1]
        z = self._pair_z(genes, np.arange(count), used)
        partners = np.abs(z).argmax(axis=1)
        z = z[np.arange(len(genes)), partners]
        best = np.argsort(-np.abs(z), kind="stable")[:top]
        best = best[z[best] ** 2 > luck(math.perm(count, 2))]
        higher, lower = np.where(z > 0.0, [genes, partners], [partners, genes])[:, best]
        return higher, lower

    def _pair_z(self, left: Ints, right: Ints, used: Bools) -> Floats:
        """Mantel and Haenszel's z for each gene of `left` being above each of `right`."""
        z, below = np.empty((len(left), len(right))), self.ranks.take(right, axis=1)
        stride = max(1, _COUNTS_AT_ONCE // (len(self.cells.totals) * len(right)))
        for start in range(0, len(left), stride):
            own = slice(start, start + stride)
            counts = count_above(self.ranks.take(left[own], axis=1), below, self.cells)
            _test_counts(
                counts,
                self.cells.totals,
                self.spreads,
                self.units,
                self.cells.is_survival,
                used,
                z[own],
            )
        return z.round(_DECIMALS)


def group_means(values: Floats, weights: Floats, groups: Ints) -> Floats:
    """For each row, the weighted mean in its group."""
    sizes = np.bincount(groups, weights).clip(min=1e-300)
    return (np.bincount(groups, weights * values) / sizes)[groups]


def _outcome_variance(successes: float, trials: float, is_survival: bool) -> float:
    if is_survival:
        return successes / trials
    return successes * (trials - successes) / (trials * max(trials - 1.0, 1.0))


@kernel
def _test_counts(
    counts: Narrow,
    totals: Ints,
    spreads: Floats,
    units: Floats,
    is_survival: bool,
    used: Bools,
    z: Floats,
) -> None:
    # Exposure includes the rows that have events.
    apart, observed = (0.0, _OBSERVED) if is_survival else (1.0, 0.0)
    score, variance = np.empty(z.shape[1]), np.empty(z.shape[1])
    for i in range(z.shape[0]):
        for j in range(z.shape[1]):
            score[j], variance[j] = 0.0, 1e-12
        for k in range(len(used)):
            if used[k]:
                events, n = float(totals[2 * k]), apart * totals[2 * k] + totals[2 * k + 1]
                rate, spread, skew, unit = events / n, spreads[k] / n, observed / n, units[k]
                for j in range(z.shape[1]):
                    above = apart * counts[i, 2 * k, j] + float(counts[i, 2 * k + 1, j])
                    excess = counts[i, 2 * k, j] - above * rate
                    score[j] += unit * excess
                    variance[j] += above * (n - above) * spread + excess * (n - 2.0 * above) * skew
        for j in range(z.shape[1]):
            z[i, j] = score[j] / math.sqrt(variance[j]) if variance[j] > 1e-12 else 0.0
