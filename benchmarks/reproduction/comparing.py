"""Means over replicates, and whether they agree with the published figures."""

from decimal import Decimal

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.reproduction.plan import Table
from benchmarks.reproduction.published import published

_LEVEL = 0.01
_COUNTS = ["true", "false"]


def compare(table: Table, scores: pd.DataFrame) -> pd.DataFrame:
    """By measure, method and cell: `mean`, its `error`, `published` as text, and `differs`."""
    keys, cells = ["measure", "method", "cell"], scores.cell.unique()
    index = pd.MultiIndex.from_product([table.measures, table.methods, cells], names=keys)
    figures = scores.groupby(keys).value.agg(["mean", "std", "count"]).reindex(index)
    figures["count"] = figures["count"].fillna(0).astype(int)
    printed = published(table.name)
    figures["published"] = [
        printed[column].loc[cell] if (column := f"{measure} {method}") in printed else None
        for measure, method, cell in figures.index
    ]
    figures["error"] = figures["std"] / np.sqrt(figures["count"])
    figures["differs"] = [
        _differs(measure, figure, table.published_replicates)
        for (measure, _, _), figure in figures.iterrows()
    ]
    return figures


def _differs(measure: str, figure: pd.Series, published_replicates: int) -> float:
    """A t test that allows for rounding and for the paper's own error; NaN if there is no test."""
    n = figure["count"]
    if pd.isna(figure.published) or measure == "seconds" or n < 2:
        return np.nan
    # A count that never varied in n replicates could still do so about once in n.
    sd = max(figure["std"], n**-0.5 * (measure in _COUNTS))
    margin = stats.t.isf(_LEVEL / 2, n - 1) * sd * np.sqrt(1 / n + 1 / published_replicates)
    rounding = 0.5 * 10.0 ** Decimal(figure.published).as_tuple().exponent
    return float(abs(figure["mean"] - float(figure.published)) > margin + rounding)
