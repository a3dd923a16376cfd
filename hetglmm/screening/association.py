"""A quick screen: pair the genes that rise most with the outcome against those that fall most.

It ranks pairs by an effect of one sign across the studies, and leaves luck far fewer pairs to
choose from than a search of them all.
"""

from typing import NamedTuple, Self

import numpy as np

from _modelkit.compiled import Bools, Floats, Ints, ints
from hetglmm.screening.counts import Cells, Narrow, count_above, gather, midranks, sort_into_cells

_GENES_EACH_WAY = 100
# Statistics that agree this far are ties, so that the order of a sum decides nothing.
_DECIMALS = 9


class Association(NamedTuple):
    """Each stratum's share of the score test of each gene's rank, to be summed over any of them."""

    ranks: Narrow
    cells: Cells
    strata: Ints  # the codes of those that have trials, in the order of the cells
    scores: Floats  # strata by genes
    variances: Floats

    @classmethod
    def of(cls, ranks: Narrow, successes: Floats, trials: Floats, strata: Ints) -> Self:
        cells = sort_into_cells(successes, trials, strata)
        codes = np.unique(strata[trials > 0])
        scores, variances = np.empty((2, len(codes), ranks.shape[1]))
        for k, code in enumerate(codes):
            rows = np.flatnonzero(strata == code)
            y, n, values = successes[rows], trials[rows], midranks(ranks[rows])
            values -= n @ values / n.sum()
            scores[k] = y @ values
            variances[k] = _outcome_variance(y.sum(), n.sum()) * (n @ values**2)
        return cls(ranks, cells, codes, scores, variances)

    def best_pairs(self, top: int, disjoint: bool, used: Bools | None = None) -> tuple[Ints, Ints]:
        """The first and second genes of the best pairs in the strata `used`, best first.

        Each is above its partner more often in the successes. Pairs that are not are left out.
        """
        used = np.ones(len(self.strata), dtype=bool) if used is None else used
        order = np.argsort(-_z(used @ self.scores, used @ self.variances), kind="stable")
        size = min(max(_GENES_EACH_WAY, 2 * top * disjoint), len(order))
        up, down = order[:size], order[::-1][:size]
        left, right = (gather(self.ranks, self.cells, genes) for genes in (up, down))
        counts = count_above(left, right, self.cells)
        score, variance = np.zeros((2, size, size))
        for k in np.flatnonzero(used):
            events, others = self.cells.totals[2 * k : 2 * k + 2]
            n, above = (
                events + others,
                np.add(*counts[:, 2 * k : 2 * k + 2].swapaxes(0, 1), dtype=float),
            )
            score += counts[:, 2 * k] - above * (events / n)
            variance += above * (n - above) * (_outcome_variance(events, n) / n)
        z = _z(score, variance)
        chosen: list[tuple[int, int]] = []
        while len(chosen) < top:
            i, j = divmod(int(z.argmax()), size)
            if z[i, j] <= 0.0:
                break
            chosen.append((up[i], down[j]))
            z[i, j] = 0.0
            for gene in chosen[-1] if disjoint else ():
                z[up == gene] = z[:, down == gene] = 0.0
        first, second = ints(chosen).reshape(-1, 2).T
        return first, second


def _outcome_variance(successes: float, trials: float) -> float:
    return float(successes * (trials - successes) / (trials * max(trials - 1.0, 1.0)))


def _z(score: Floats, variance: Floats) -> Floats:
    return (score / np.sqrt(np.maximum(variance, 1e-12))).round(_DECIMALS)
