"""The centres of a model: their labels, and the columns whose effects vary between them."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from _modelkit.data.values import Values, find_levels, listing
from _modelkit.design.collinearity import independent_columns
from _modelkit.design.frame import Frame, bare
from _modelkit.design.grouping import Grouping, forgotten_note, is_nested, learn_groupings
from _modelkit.design.matrix import Design, learn_design
from _modelkit.design.strata import Strata
from _modelkit.design.table import Table
from _modelkit.formula.expression import Expression
from _modelkit.formula.syntax import Terms
from _modelkit.numerics.compiled import Floats, Ints, ints
from _modelkit.numerics.linalg import triangle
from curetree import limits


class RandomTerms(NamedTuple):
    """One bar of the formula."""

    role: str
    terms: Terms
    independent: bool


class CentreDesign(NamedTuple):
    """A factor whose groups have random effects or, without any, are the clusters of the errors."""

    grouping: Grouping
    expressions: tuple[Expression, ...] = ()  # of the factor's parts
    designs: tuple[Design, ...] = ()  # of each bar
    names: tuple[str, ...] = ()  # of the effects, with their parts' prefixes
    blocks: Ints = np.empty(0, dtype=np.int64)  # Effects are correlated if they share one.
    axes: Floats = np.empty((0, 0))  # The solver's columns are the formula's times this.
    origins: Floats | None = None  # by stratum, if each lies within one centre

    @property
    def name(self) -> str:
        return self.grouping.name

    @property
    def split(self) -> int:
        """How many effects are the incidence's, which lead."""
        return sum(name.startswith("incidence:") for name in self.names)

    def wanted(self, with_latency: bool) -> list[Design]:
        """The bars that a prediction reads."""
        ends = np.cumsum([len(design.names) for design in self.designs])
        return [
            d
            for d, end in zip(self.designs, ends, strict=True)
            if with_latency or end <= self.split
        ]

    def columns(self, frame: Frame, latency: Floats | None) -> Floats:
        """The solver's columns of new rows. Without their `latency`, its own are zero."""
        with_latency = latency is not None
        matrix = np.hstack(
            [np.empty((len(frame), 0)), *(d.matrix(frame) for d in self.wanted(with_latency))]
        )
        matrix = np.pad(matrix, ((0, 0), (0, len(self.names) - matrix.shape[1])))
        if self.origins is not None and latency is not None:
            matrix = matrix - self.origins[ints(latency[:, -1])]
        return matrix @ self.axes

    def codes(self, table: Table) -> Ints:
        """The centre of each of the table's rows: −1 if it is new, missing or not given."""
        codes = np.full(len(table.data), -1)
        if not all(name in table for part in self.expressions for name in part.columns):
            return codes
        if not self.grouping.is_known:
            warnings.warn(forgotten_note([self.name]), stacklevel=6)
        elif len(frame := table.new_rows(self.expressions)):
            values = [bare(frame.evaluate(part)) for part in self.expressions]
            codes[frame.kept] = self.grouping.codes(values)
        return codes


class Centres(NamedTuple):
    """On the fitted rows."""

    design: CentreDesign
    codes: Ints
    matrix: Floats  # the solver's columns

    @property
    def n_centres(self) -> int:
        return int(self.codes.max()) + 1

    @classmethod
    def of_clusters(cls, name: str, labels: Values) -> Self:
        """Their labels serve no prediction, and are not kept."""
        if len(levels := find_levels(labels)[1]) < 2:
            raise ValueError(
                f"The cluster {name!r} has one level, {listing(levels)}, and errors by cluster "
                "need at least two. Leave cluster= out."
            )
        codes = learn_groupings({name: {name: labels}})[1][0]
        return cls(CentreDesign(Grouping(name, (name,))), codes, np.empty((len(codes), 0)))

    @classmethod
    def of_bars(
        cls, parts: Sequence[str], bars: Sequence[RandomTerms], frame: Frame, strata: Strata | None
    ) -> Self:
        name = ":".join(parts)
        (grouping,), (codes,) = learn_groupings(
            {name: {code: frame.values(code) for code in parts}}
        )
        if np.bincount(codes, frame.frequencies).max() < 2:
            raise ValueError(
                f"Each level of {name!r} has one patient, so its effects cannot be told from the "
                "patients' own chance. Group by a variable that patients share."
            )
        designs, matrices = zip(*(learn_design(bar.terms, frame) for bar in bars), strict=True)
        of_bar = np.repeat(np.arange(len(bars)), [len(design.names) for design in designs])
        names = [f"{b.role}:{n}" for b, d in zip(bars, designs, strict=True) for n in d.names]
        remedy = "Let fewer terms vary between centres."
        limits.refuse_over(limits.RANDOM_EFFECTS, len(names), "random effects", remedy)
        matrix, origins = np.hstack(matrices), None
        in_latency = np.array([bars[bar].role == "latency" for bar in of_bar.tolist()])
        if strata is not None and in_latency.any() and is_nested(strata.codes, codes):
            # A baseline of the centre's own would take up whatever its patients share.
            origins = _means(matrix, strata.codes, frame.frequencies) * in_latency
            matrix = matrix - origins[strata.codes]
            if lost := np.array(names)[in_latency & (np.abs(matrix).max(axis=0) < 1e-10)].tolist():
                raise ValueError(
                    f"strata({strata.name}) gives each level of {name!r} a baseline of its own, "
                    f"which leaves nothing for the random {listing(lost)}. Keep one of the two. "
                    f"Beside the strata, a slope can still vary, as in (0 + arm | {name})."
                )
        _refuse_redundant(matrix, names, in_latency, codes, name)
        blocks, axes = _blocks(bars, of_bar), np.zeros((len(names), len(names)))
        weighted = matrix * np.sqrt(frame.frequencies / frame.frequencies.sum())[:, None]
        for key in set(zip(blocks, of_bar, strict=True)):
            own = np.flatnonzero((blocks == key[0]) & (of_bar == key[1]))
            upper = triangle(weighted[:, own])
            axes[np.ix_(own, own)] = np.linalg.inv(upper * np.sign(upper.diagonal())[:, None])
        expressions = tuple(frame.learn(code)[0] for code in parts)
        design = CentreDesign(grouping, expressions, designs, tuple(names), blocks, axes, origins)
        return cls(design, codes, matrix @ axes)


def _means(matrix: Floats, codes: Ints, weight: Floats) -> Floats:
    sums = [np.bincount(codes, weight * column) for column in matrix.T]
    return np.transpose(sums / np.bincount(codes, weight))


def _blocks(bars: Sequence[RandomTerms], of_bar: Ints) -> Ints:
    """The first single bar of each part share a block. Others have their own, as in lme4."""
    blocks, seen = 1 + np.arange(len(of_bar)), set()
    for number, bar in enumerate(bars):
        if not bar.independent:
            own = of_bar == number
            blocks[own] = blocks[own][0] if bar.role in seen else 0
            seen.add(bar.role)
    return ints(blocks)


def _refuse_redundant(
    matrix: Floats, names: list[str], in_latency: Any, codes: Ints, factor: str
) -> None:
    for own in filter(np.any, (~in_latency, in_latency)):
        labels, columns = np.array(names)[own], matrix[:, own]
        if repeated := labels[~independent_columns(columns)].tolist():
            raise ValueError(
                f"The random {listing(repeated)} adds nothing to the other effects of {factor!r}. "
                f"Give each once, as in (1 | {factor}) + (0 + arm | {factor})."
            )
        first = np.unique(codes, return_index=True)[1]
        is_shared = (columns == columns[first][codes]).all(axis=0)
        if is_shared.sum() > 1:
            raise ValueError(
                f"{listing(labels[is_shared][1:].tolist())} is constant within each level of "
                f"{factor!r}, so its effect cannot vary between them. Take it out of the bar."
            )
