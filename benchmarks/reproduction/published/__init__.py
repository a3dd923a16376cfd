"""The papers' tables, with their printed digits."""

from pathlib import Path

import pandas as pd


def published(name: str) -> pd.DataFrame:
    """The figures as text, with a row for each cell and columns named `measure method`."""
    path = Path(__file__).with_name(f"{name}.csv")
    figures = pd.read_csv(path, dtype=str).filter(like=" ")
    cells = pd.read_csv(path).drop(columns=figures.columns)
    return figures.set_axis(pd.MultiIndex.from_frame(cells))
