"""A pair's score: the Laplace log-likelihood of `y ~ pair + (pair | study)`, from its counts."""

import numpy as np

from _modelkit.compiled import Floats, Ints, ints
from hetglmm.engine.data import Layout, group_rows, workspace
from hetglmm.engine.families import BINOMIAL
from hetglmm.engine.maximize import climb, search_space

_TOLERANCE = 1e-8
_MAX_EVALUATIONS = 100


class PairModel:
    """The model with two rows for each study, refilled for each pair. Not for two threads at once.

    Each side of the pair has an intercept of its own, fixed and random, which is the same model.
    """

    def __init__(self, totals: Ints) -> None:
        self.totals = totals
        sides = np.tile(np.eye(2), (len(totals) // 2, 1))
        studies = np.arange(len(sides)) // 2
        self.data = group_rows(np.zeros(len(sides)), sides, sides, studies, BINOMIAL)
        self.layout = Layout(fixed=ints([0, 1]), rows=ints([0, 1, 1]), cols=ints([0, 0, 1]), rank=2)
        self.work = workspace(self.data, self.layout, hessian=True)
        self.search = search_space(self.work)

    def scores(self, counts: Ints) -> Floats:
        """The first part of `fit`."""
        return self.fit(counts)[0]

    def fit(self, counts: Ints) -> tuple[Floats, Floats]:
        """The score and the mean log odds ratio of each row of counts, on the Bernoulli scale.

        Under separation the maximum is a limit, and the score is the value on reaching it.
        """
        data, work = self.data, self.work
        # The smaller side is fitted as side 1, so that a pair and its reverse score the same.
        excess = 2 * counts - self.totals
        reverse = 2 * excess.sum(axis=1) + np.sign(excess[:, 0::2].sum(axis=1)) > 0
        counts = np.where(reverse[:, None], self.totals - counts, counts)
        tables = np.stack([self.totals - counts, counts], axis=1).astype(float)
        successes, failures = tables[:, :, 0::2], tables[:, :, 1::2]  # pairs, sides, studies
        trials = (successes + failures).transpose(0, 2, 1).reshape(len(counts), len(data.y))
        means = successes.transpose(0, 2, 1).reshape(trials.shape) / np.maximum(trials, 1.0)
        scores = np.empty(len(counts))
        estimates = _moment_starts(successes, failures)
        for pair, params in enumerate(estimates):
            data.y[:], data.weights[:] = means[pair], trials[pair]
            work.modes.fill(0.0)
            scores[pair], _, _ = climb(
                data, self.layout, params, work, self.search, _TOLERANCE, _MAX_EVALUATIONS
            )
        return scores, np.where(reverse, -1.0, 1.0) * (estimates[:, 1] - estimates[:, 0])


def _moment_starts(successes: Floats, failures: Floats) -> Floats:
    """For each pair, the mean and the Cholesky factor of the covariance of its studies' logits."""
    trials = successes + failures
    logits = np.log((successes + 0.5) / (failures + 0.5))
    weights = (trials > 0) / (0.5 + 1.0 / (successes + 0.5) + 1.0 / (failures + 0.5))
    weights /= np.maximum(weights.sum(axis=2, keepdims=True), 1e-300)
    means = (weights * logits).sum(axis=2)
    deviations = np.sqrt(weights) * (logits - means[:, :, None])
    factors = np.linalg.cholesky(deviations @ deviations.transpose(0, 2, 1) + 0.01 * np.eye(2))
    return np.column_stack([means, factors[:, 0, 0], factors[:, 1, 0], factors[:, 1, 1]])
