"""Grouping factors: their levels in the fitted rows, and which of them new rows belong to."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from _modelkit.data.values import Values, find_levels, listing, match_levels
from _modelkit.numerics.compiled import Bools, Ints, ints

NO_GROUPS = (
    "The model has no groups to compare. Add a term such as (1 | study), or beside strata(study) "
    "a slope, as in (0 + x | study)."
)
_INFINITE = frozenset([np.inf, -np.inf])


class Grouping(NamedTuple):
    """`a:b` has two parts, and its levels are the combinations that occur."""

    name: str
    parts: tuple[str, ...]
    part_levels: tuple[tuple, ...] = ()
    combinations: Ints = np.empty(0, dtype=np.int64)  # sorted positions in the grid of those

    @property
    def is_known(self) -> bool:
        """A saved file may leave the groups out."""
        return bool(self.part_levels)

    @property
    def levels(self) -> pd.Index:
        if not self.is_known:
            raise ValueError(
                f"The labels and effects of {self.name!r} were left out of these results, as "
                "patients' data. To keep them, use save(path, group_effects=True), or "
                "save(path, rows=True) if each group is one row."
            )
        positions = np.unravel_index(self.combinations, self._shape)
        labels = [
            [levels[i] for i in at] for levels, at in zip(self.part_levels, positions, strict=True)
        ]
        joined = [":".join(map(str, level)) for level in zip(*labels, strict=True)]
        return pd.Index(labels[0] if len(labels) == 1 else joined, name=self.name)

    @property
    def _shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.part_levels))

    def codes(self, values: Sequence[Values]) -> Ints:
        """The level of each new row, or -1 for a group that the fit has not seen."""
        matched = np.array(list(map(match_levels, values, self.part_levels, self.parts)))
        cells = np.ravel_multi_index(tuple(matched), self._shape, mode="clip")
        codes = pd.Index(self.combinations).get_indexer(cells)
        return ints(np.where((matched >= 0).all(axis=0), codes, -1))


def forgotten_note(factors: Sequence[str]) -> str:
    """What a summary and a prediction say of factors whose groups were not saved."""
    return (
        f"The groups of {listing(factors)} were not saved, so predictions treat every one of them "
        "as new. save(path, group_effects=True) keeps them."
    )


def learn_groupings(
    factors: dict[str, dict[str, Values]],
) -> tuple[tuple[Grouping, ...], tuple[Ints, ...]]:
    """The factors, those with most levels first as in lme4, and each row's level in each."""
    learned = [_learn_grouping(name, parts) for name, parts in factors.items()]
    learned.sort(key=lambda pair: -len(pair[0].combinations))
    return tuple(grouping for grouping, _ in learned), tuple(codes for _, codes in learned)


def is_nested(inner: Ints, outer: Ints) -> bool:
    """Whether all rows of each inner level share one outer level."""
    return not _strays(inner, outer).any()


def straddling(inner: Ints, outer: Ints) -> Ints:
    """The inner levels whose rows are not all in one outer level."""
    return np.unique(inner[_strays(inner, outer)])


def _strays(inner: Ints, outer: Ints) -> Bools:
    parent = np.empty(inner.max() + 1, dtype=outer.dtype)
    parent[inner] = outer
    return parent[inner] != outer


def require_one_factor(groupings: Sequence[Grouping], method: str) -> None:
    """Refuse several factors, on behalf of a `method` that takes one."""
    if len(groupings) > 1:
        raise ValueError(
            f"{method} takes one grouping factor, but the model has "
            f"{listing(grouping.name for grouping in groupings)}. Keep one of them. GLMM fits "
            "crossed and nested factors, with any gene pairs given by pairs=."
        )


def _learn_grouping(name: str, parts: dict[str, Values]) -> tuple[Grouping, Ints]:
    part_codes, part_levels = zip(*map(find_levels, parts.values()), strict=True)
    if any((codes < 0).any() for codes in part_codes):
        raise ValueError(f"The grouping factor {name!r} is undefined in some rows.")
    if not all(map(_INFINITE.isdisjoint, part_levels)):
        raise ValueError(f"The grouping factor {name!r} is infinite in some rows. Correct them.")
    codes, combinations = part_codes[0], np.arange(len(part_levels[0]))
    if math.prod(map(len, part_levels)) >= 2**63:
        raise ValueError(
            f"The levels in {name!r} can combine in more ways than the limit of 2^63. Make one "
            "column that names each group, and use that."
        )
    if len(parts) > 1:
        cells = np.ravel_multi_index(part_codes, tuple(map(len, part_levels)))
        combinations, codes = np.unique(cells, return_inverse=True)
    grouping = Grouping(name, tuple(parts), part_levels, ints(combinations))
    if len(combinations) < 2:
        raise ValueError(
            f"The grouping factor {name!r} has one level, {listing(grouping.levels)}, and "
            "variation between groups needs at least two. Leave its random effects out."
        )
    return grouping, ints(codes)
