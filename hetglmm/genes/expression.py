"""Expression values from the caller's table."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import SpecificationWarning

from _modelkit.data.values import as_numbers, is_missing, plain_values
from _modelkit.design.table import Table
from _modelkit.numerics.compiled import Ints
from _modelkit.survival.hazard import Times
from hetglmm.pairs.counts import find_patients

# Two samples with so many distinct values do not share their order by chance.
_DISTINCT_VALUES = 20


class NameList(list):
    """A list of names that pandas, which deep-copies `attrs` at every step, need not walk."""

    def __deepcopy__(self, memo: dict) -> "NameList":
        return NameList(self)


def read_genes(table: Table, names: Iterable[str]) -> pd.DataFrame:
    """These columns as floats, sorted by name, with NaN where a value is missing."""
    names = sorted(names)
    chosen = table.data.iloc[:, [table.position(name) for name in names]]
    is_plain = np.array([dtype.kind in "iuf" for dtype in chosen.dtypes], dtype=bool)
    values = np.full(chosen.shape, np.nan)
    values[:, is_plain] = chosen.iloc[:, is_plain].to_numpy(dtype=float, na_value=np.nan)
    # The slow, careful route is for columns of other types, and for naming an infinite value.
    for j in np.flatnonzero(~is_plain | np.isinf(values).any(axis=0)):
        column = chosen.iloc[:, j].array
        present = ~is_missing(column)
        values[present, j] = as_numbers(
            plain_values(column[present]), names[j], chosen.index[present]
        )
    return pd.DataFrame(values, columns=pd.Index(names, dtype=object), copy=False)


def refuse_genes_in_rows(genes: Any, samples: pd.Index, name: str) -> None:
    """Refuse a table or array whose columns, and not its rows, match the samples."""
    on_its_side = len(genes) != len(samples) and genes.shape[1:] == (len(samples),)
    if isinstance(genes, pd.DataFrame):
        by_label = samples.isin(genes.columns).all()
        on_its_side = (on_its_side or by_label) and not samples.isin(genes.index).all()
    if on_its_side:
        raise ValueError(
            f"{name!r} seems to have genes in rows and samples in columns. Transpose it: {name}.T"
        )


def warn_of_repeated_samples(ranks: np.ndarray, times: Times | None, groups: Ints) -> list[str]:
    """Warn of samples whose genes are in the very same order, and return the words as notes."""
    if times and times.start is not None:
        ranks = ranks[find_patients(ranks, times, groups)[1]]
    detailed = ranks[ranks.max(axis=1) >= _DISTINCT_VALUES]
    if not (repeats := len(detailed) - len({row.tobytes() for row in detailed})):
        return []
    note = (
        f"{repeats:,} of {len(ranks):,} samples repeat another's order of the genes exactly. If "
        "they are the same patients, keep one of each: a repeat makes noise look like signal, and "
        "flatters validation."
    )
    warnings.warn(note, SpecificationWarning, stacklevel=3)
    return [note]
