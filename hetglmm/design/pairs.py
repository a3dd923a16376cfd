"""Top-scoring pairs by name: the `tsp` term's choice of pairs, and `screen_pairs`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from _modelkit.arguments import check_choice, check_count
from _modelkit.data.containers import all_as_pandas
from _modelkit.design.arrays import shared_index
from _modelkit.design.table import Table
from _modelkit.families import Ordinal
from _modelkit.numerics.compiled import Bools, Floats, Ints
from _modelkit.survival.hazard import Times
from hetglmm.design.levels import is_ordered
from hetglmm.design.response import BINOMIAL, Response, read_family, read_response
from hetglmm.design.survival import (
    is_survival,
    read_survival,
    refuse_survival_settings,
    survival_columns,
)
from hetglmm.genes.expression import read_genes, refuse_genes_in_rows
from hetglmm.genes.gaps import usable_genes
from hetglmm.pairs.association import Association
from hetglmm.pairs.counts import rank_samples
from hetglmm.pairs.effects import PairEffects, pair_effects
from hetglmm.pairs.levels import ordinal_effects
from hetglmm.pairs.ordering import order_genes
from hetglmm.pairs.search import best_pairs

Pair = tuple[str, str]

# Each way to screen, with the pairs that it keeps by default.
SCREENS = {"likelihood": 50, "association": 25}


def pair_name(pair: Pair) -> str:
    """`KRT5>GATA6`."""
    return ">".join(pair)


class PairTerm(NamedTuple):
    """What `tsp(...)` needs to choose its pairs again on any rows."""

    code: str
    genes: pd.Index  # by `order_genes`, so that no choice depends on names or on column order
    ranks: np.ndarray
    top: int | None
    disjoint: bool
    given: Sequence[Pair] | None
    screen: str | None = None

    @property
    def size(self) -> int:
        """How many pairs screening keeps."""
        return self.top or SCREENS[self.screen or "likelihood"]

    def take(self, rows: Ints) -> "PairTerm":
        return self._replace(ranks=self.ranks[rows])

    def indicators(self, pairs: Sequence[Pair]) -> Bools:
        """Whether the first gene of each pair is above the second, for each row."""
        first, second = self._positions(pairs)
        return self.ranks[:, first] > self.ranks[:, second]

    def choose(
        self,
        response: Response,
        frequencies: Floats,
        groups: Ints,
        n_jobs: int | None,
        progress: bool | None,
        described: bool = True,
    ) -> pd.DataFrame:
        """The best pairs of these rows, or the given ones. If `described`, with their effects."""
        rows = *whole_counts(response, frequencies), groups, response.times
        counts, is_ordinal = response.trials * frequencies, response.family.is_ordinal
        can_score = response.family == BINOMIAL or is_ordinal or response.times is not None
        is_whole = not is_ordinal or np.array_equal(counts, rows[1])
        if self.given is not None:
            first, second = self._positions(self.given)
        elif not is_whole:
            raise ValueError(
                f"{self.code} counts samples, so the weights of {response.name!r} must be whole "
                "numbers. Leave them out, or name the pairs with pairs=[...]."
            )
        elif can_score and (genes := self.association(response, frequencies, groups)):
            first, second = genes.best_pairs(self.size, self.disjoint)
        elif can_score:
            first, second = self.best(*rows, n_jobs, progress)
        else:
            raise ValueError(
                f"{self.code} screens pairs on a binary or an ordinal response or on "
                f"Surv(time, event), but {response.name!r} is {response.family.name}. Name the "
                "pairs with pairs=[...]."
            )
        effects = dict.fromkeys(PairEffects._fields, np.nan)
        if described and (_is_graded(response) or not is_whole):
            indicators = self.ranks[:, first] > self.ranks[:, second]
            effects = ordinal_effects(indicators, response.y, counts, groups)._asdict()
        elif described and can_score:
            effects = pair_effects(self.ranks, first, second, *rows)._asdict()
        table = pd.DataFrame({"first": self.genes[first], "second": self.genes[second], **effects})
        table.index = pd.Index(table["first"] + ">" + table["second"], name="pair")
        return table

    def association(
        self, response: Response, frequencies: Floats, strata: Ints
    ) -> Association | None:
        """The tests of the quick screen, unless these rows are screened by likelihood."""
        if (is_graded := _is_graded(response)) and self.screen == "likelihood":
            raise ValueError(
                f"screen='likelihood' needs two outcomes or Surv(time, event), but "
                f"{response.name!r} has more levels. Leave out screen=, to screen by association."
            )
        if not (is_graded or self.screen == "association"):
            return None
        counts = whole_counts(response, frequencies)
        return Association.of(self.ranks, *counts, strata, response.times, is_graded)

    def best(
        self,
        successes: Floats,
        trials: Floats,
        groups: Ints,
        times: Times | None,
        n_jobs: int | None,
        progress: bool | None,
    ) -> tuple[Ints, Ints]:
        """Where the pairs of the highest likelihood are in `genes`."""
        rows = self.ranks, successes, trials, groups
        return best_pairs(*rows, self.size, self.disjoint, n_jobs, progress, times)

    def _positions(self, pairs: Sequence[Pair]) -> tuple[Ints, Ints]:
        first, second = (self.genes.get_indexer([pair[i] for pair in pairs]) for i in (0, 1))
        return first, second


def _is_graded(response: Response) -> bool:
    """Whether it is ordinal, and has more levels than a binary one."""
    return isinstance(response.family, Ordinal) and len(response.family.levels) > 2


def whole_counts(response: Response, frequencies: Floats) -> tuple[Floats, Floats]:
    """Each row's successes and trials, or its events and patients."""
    trials = response.trials * frequencies
    return np.round(response.y * trials), np.round(trials)


def pair_term(
    code: str,
    expression: pd.DataFrame,
    top: int | None = None,
    disjoint: bool = True,
    pairs: Sequence[Pair] | None = None,
    screen: str | None = None,
) -> PairTerm:
    """The term for complete, checked expression values."""
    check_count("top", 1 if top is None else top, least=1)
    check_choice("screen", screen or "likelihood", SCREENS)
    if not isinstance(disjoint, bool | np.bool_):
        raise ValueError(f"disjoint must be True or False, not {disjoint!r}.")
    if expression.shape[1] < 2:
        raise ValueError(f"{code} needs two genes or more, but has {expression.shape[1]} to use.")
    ranks = rank_samples(expression.to_numpy())
    if pairs is None and (ranks == ranks[0]).all():
        raise ValueError(
            f"The genes of {code} have the same order in every sample, so no pair can tell "
            "samples apart. Check that they are on one scale."
        )
    order = order_genes(ranks)
    genes, ranks = expression.columns[order], ranks.take(order, axis=1)
    return PairTerm(code, genes, ranks, top, bool(disjoint), pairs, screen)


def read_pairs(pairs: Any) -> list[Pair]:
    """Pairs as tuples, as text such as `"KRT5>GATA6"`, or as a table from `screen_pairs`."""
    if isinstance(pairs, pd.DataFrame):
        pairs = pairs[["first", "second"]].itertuples(index=False)
    read = []
    for item in [pairs] if isinstance(pairs, str) else pairs:
        genes = item.split(">") if isinstance(item, str) else item
        if np.shape(genes) != (2,) or genes[0] == genes[1]:
            raise ValueError(f"A pair is two different genes, as in ('A', 'B'), not {item!r}.")
        read.append((str(genes[0]), str(genes[1])))
    if not read:
        raise ValueError("pairs is empty. Name at least one pair, or leave it out to screen.")
    return list(dict.fromkeys(read))


def screen_pairs(
    expression: Any,
    y: Any,
    study: Any,
    top: int = 50,
    disjoint: bool = True,
    *,
    screen: str | None = None,
    family: str | None = None,
    strata: Any = None,
    ties: str | None = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> pd.DataFrame:
    """Find the pairs of genes whose order best predicts a binary or ordinal outcome, or survival.

    Each pair is scored by the marginal log-likelihood of ``y ~ pair + (pair | study)``. For
    survival each study has its own baseline hazard, whose shape is held at that of no effect.
    Three or more ordered levels are screened by association, and only the pairs kept are scored.

    Parameters
    ----------
    expression : DataFrame or array
        Samples by genes. A gene with gaps is left out with a warning, and its samples are kept.
        A sample that lacks most genes is dropped.
    y, study : array_like
        The outcome and the study of each sample. Series and tables are aligned on the index. `y`
        has two values, or is an ordered categorical, the columns time and event, the columns
        start, stop and event, or scikit-survival's records.
    top : int
        How many pairs to keep.
    disjoint : bool
        Skip a pair that shares a gene with a better one.
    screen : {"likelihood", "association"}, optional
        "association" is the quick screen of the default `PenalizedGLMM`. It ranks pairs of the most
        associated genes by a test for an effect of one sign across the studies. The default
        is "likelihood" wherever that applies.
    family : {"binomial", "ordinal"}, optional
        "ordinal" takes numbers in `y` as ordered levels.
    strata : array_like, optional
        For survival: labels that divide each study's baseline hazard further.
    ties : {"efron", "breslow"}, optional
        For survival.
    n_jobs : int, optional
    progress : bool, optional

    Returns
    -------
    pandas.DataFrame
        Best first. The pair's column is ``first > second``, and `loglik` is its score. `effect` is
        its mean log odds ratio or log hazard ratio, `direction` the sign of that, and `effect_sd`
        its standard deviation between studies. Under separation the effect is infinite or NaN. Of
        the `n_studies` that can compare the pair's two values, `n_agree` point in `direction`.
        The pairs were chosen for their fit, so their effects are overstated.
    """
    expression, y, study, strata = all_as_pandas(expression, y, study, strata)
    known = read_family(family)
    if has_times := is_survival(y, known) or np.shape(y)[1:] > (1,):
        outcomes = survival_columns(y, "y")
    else:
        outcomes = {"y": y}
        refuse_survival_settings(strata=strata, ties=ties)
    vectors = outcomes | {"study": study} | ({} if strata is None else {"strata": strata})
    first = next(iter(outcomes.values()))
    if isinstance(expression, np.ndarray):
        refuse_genes_in_rows(expression, pd.RangeIndex(np.size(first)), "expression")
        expression = pd.DataFrame(expression, index=shared_index(**vectors))
    table = Table(expression)
    samples = first.index if isinstance(first, pd.Series) else pd.RangeIndex(np.size(first))
    refuse_genes_in_rows(table.data, samples, "expression")
    labels = Table({name: table.aligned(values, name) for name, values in vectors.items()})
    genes = read_genes(table, table.headings)
    frame = labels.frame(list(vectors))
    genes, incomplete, _ = usable_genes(genes, frame, pd.factorize(frame.values("study"))[0])
    frame = labels.frame(list(vectors), also_missing={"expression": incomplete})
    if has_times:
        named = "y", list(outcomes), ["strata"] * (strata is not None)
        response = read_survival(frame, *named, known, False, ties)[0]
    else:
        values = frame.values("y")
        known = known or (None if is_ordered(values) else BINOMIAL)
        response = read_response(values, "y", frame.index, known)
    groups = pd.factorize(frame.values("study"), sort=True)[0]
    term = pair_term("expression", genes[frame.kept], top, disjoint, screen=screen)
    return term.choose(response, np.ones(len(frame)), groups, n_jobs, progress)
