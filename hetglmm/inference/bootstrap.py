"""One resample of a mixed model, and what many of them say about the selection."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from _modelkit.numerics.resampling import ResampleFailed
from hetglmm.design.matrices import Column, Columns, Matrices
from hetglmm.design.model import MixedModel
from hetglmm.inference.prediction import Effects
from hetglmm.inference.resamples import SCHEMES, subsample


class Replicate(NamedTuple):
    """What is kept of one resample."""

    values: pd.Series
    chosen: list[Column] | None  # by a subsample; None if it failed, or nothing is ever selected


@dataclass(frozen=True)
class Refit:
    """Draws a data set, screens it, and hands it to `fit`, which tunes afresh."""

    model: MixedModel
    effects: Effects
    fit: Callable[[Matrices], pd.Series]
    method: str
    selects: bool

    def __call__(self, rng: np.random.Generator) -> Replicate:
        drawn = SCHEMES[self.method](self.model, self.effects, rng)
        own = self._own_columns(drawn)
        screened, values = self._screen_and_fit(drawn)
        if drawn.screens:
            values = _credited_to(own, screened, values)
        return Replicate(values, self._choice(rng) if self.selects else None)

    def _screen_and_fit(self, drawn: Matrices) -> tuple[Matrices, pd.Series]:
        if not drawn.response.varies:
            raise ResampleFailed("had only one outcome")
        screened = drawn.screened(n_jobs=1)[0]
        return screened, self.fit(screened)

    def _own_columns(self, drawn: Matrices) -> Columns:
        """The columns that the original fit uses, on the drawn rows."""
        original = self.model.matrices.fixed.where(self.effects.beta != 0)
        columns = drawn.fixed
        if drawn.pair_term:
            pairs = list(dict.fromkeys(column.pair for column in original.about if column.pair))
            columns = columns.with_pairs(drawn.pair_term, pairs)
        places = {name: j for j, name in enumerate(columns.names)}
        values = columns.values[:, [places[name] for name in original.names]]
        if ((np.ptp(values, axis=0) == 0) & (np.ptp(original.values, axis=0) > 0)).any():
            raise ResampleFailed("lost a level or made a column redundant")
        return Columns(values, original.about)

    def _choice(self, rng: np.random.Generator) -> list[Column] | None:
        try:
            screened, values = self._screen_and_fit(subsample(self.model, rng))
        except ResampleFailed:
            return None
        kept = values.reindex(screened.fixed.names, fill_value=0.0) != 0
        return list(itertools.compress(screened.fixed.about, kept))


def _credited_to(own: Columns, screened: Matrices, values: pd.Series) -> pd.Series:
    """Express a resample's fixed effects in the original fit's columns, by least squares.

    A pair that gave way to a similar one is credited with as much of its effect as they share.
    """
    beta = values.reindex(screened.fixed.names, fill_value=0.0)
    root = np.sqrt(screened.frequencies * screened.response.trials)
    design, target = root[:, None] * own.values, root * (screened.fixed.values @ beta.to_numpy())
    norms = np.linalg.norm(design, axis=0)
    credited = pd.Series(np.linalg.lstsq(design / norms, target)[0] / norms, own.names)
    return pd.concat([credited, values.drop(beta.index, errors="ignore")])


def selections(choices: dict[int, list[Column]], fixed: Columns) -> pd.DataFrame:
    """Subsamples by variables, true where selected. The intercept is no variable."""
    # A subsample may turn a pair round. It counts under the name that the two genes first had.
    columns = [*fixed.about, *itertools.chain(*choices.values())]
    name = {(c.source, frozenset(c.pair or ())): c.name for c in reversed(columns)}
    names = [[name[c.source, frozenset(c.pair or ())] for c in row] for row in choices.values()]
    everything = pd.Index(list(dict.fromkeys(itertools.chain(fixed.names, *names))))
    table = pd.DataFrame([everything.isin(row) for row in names], list(choices), everything, bool)
    constant = itertools.compress(fixed.about, np.ptp(fixed.values, axis=0) == 0)
    return table.drop(columns=[column.name for column in constant if not column.pair])


def gene_frequency(choices: Sequence[list[Column]], fixed: Columns) -> pd.Series:
    """The share of the subsamples that selected some pair with each gene."""
    counts = dict.fromkeys(_genes(fixed.about), 0.0)
    for gene in itertools.chain.from_iterable(map(_genes, choices)):
        counts[gene] = counts.get(gene, 0.0) + 1
    return (pd.Series(counts) / len(choices)).sort_values(ascending=False, kind="stable")


def _genes(columns: Sequence[Column]) -> list[str]:
    return list(dict.fromkeys(gene for column in columns for gene in column.pair or ()))
