"""The comparisons as Markdown."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from benchmarks.reproduction.plan import Table
from benchmarks.reproduction.published import published

_METHODS = {
    "mcecm": "MCECM",
    "glmm": "Default",
    "glmm_ridge": "Ridge GLMM",
    "pooled": "Pooled",
    "per_study": "Per study",
    "meta_lasso": "Meta-Lasso",
    "truth": "True β",
    "cart": "CART",
    "tree": "Default",
    "spline": "Spline",
    "logit": "Logit",
    "nn": "Network",
    "forest": "Forest",
}
# Each measure's heading, and its format.
_MEASURES = {
    "beta1": ("β₁", ".2f"),
    "beta2": ("β₂", ".2f"),
    "true": ("True variables", ".2f"),
    "false": ("False variables", ".2f"),
    "error": ("Median error", ".3f"),
    "mean_error": ("Mean error", ".3f"),
    "brier": ("Brier score", ".3f"),
    "uncured_bias": ("Bias of π", ".4f"),
    "uncured_mse": ("MSE of π", ".4f"),
    "test_mse": ("MSE of π, test rows", ".4f"),
    "survival_bias": ("Bias of S", ".4f"),
    "survival_mse": ("MSE of S", ".4f"),
    "latency_bias": ("Bias of Sᵤ", ".4f"),
    "latency_mse": ("MSE of Sᵤ", ".4f"),
    "train_auc": ("Training AUC", ".3f"),
    "test_auc": ("Test AUC", ".3f"),
    "imputed_auc": ("The paper's AUC", ".3f"),
    "shuffled_auc": ("The paper's AUC, shuffled", ".3f"),
    "held_out_auc": ("Held-out AUC", ".3f"),
    "seconds": ("Seconds", ".2f"),
}
_OVERVIEW = ["Table", "Measure", "Published", "Rerun", "Default", "Agree", "Comparators agree"]


def overview(compared: list[tuple[Table, pd.DataFrame, pd.DataFrame]]) -> str:
    """The paper's method and the default, averaged over the cells of each table."""
    rows = []
    for table, figures, scores in compared:
        own, default = table.methods[:2]
        for place, measure in enumerate(table.measures):
            heading, form = _MEASURES[measure]
            block = figures.loc[measure]
            printed = block.published[own].astype(float).mean()
            rows.append(
                [
                    "" if place else table.title,
                    heading,
                    "" if np.isnan(printed) else format(printed, form),
                    *(_mean_over_cells(scores, measure, method) for method in (own, default)),
                    _agreement(block.differs[own]),
                    _agreement(block.differs.drop(own, level="method")),
                ]
            )
    return _markdown(_OVERVIEW, rows)


def every_cell(table: Table, figures: pd.DataFrame, scores: pd.DataFrame) -> str:
    """A table for each measure, folded away under the title."""
    blocks = [_measure_table(table, measure, figures.loc[measure]) for measure in table.measures]
    summary = f"<details><summary>{table.title}</summary>"
    return "\n\n".join([summary, _account(table, figures, scores), *blocks, "</details>"])


def _measure_table(table: Table, measure: str, figures: pd.DataFrame) -> str:
    heading, form = _MEASURES[measure]
    cells = figures.index.unique("cell")
    columns = {
        name: [format(cell[j]) for cell in cells]
        for j, name in enumerate(published(table.name).index.names)
        if name != "effect"  # the title gives it
    }
    for method, own in figures.groupby("method", sort=False):
        if own.published.notna().any():
            columns[f"{_METHODS[method]}, paper"] = list(own.published)
        elif not own["count"].any():
            continue
        columns[_METHODS[method]] = [
            _with_error(row.mean, row.error, form) + " †" * (row.differs == 1)
            for row in own.itertuples()
        ]
    return f"**{heading}**\n\n" + _markdown(columns, zip(*columns.values(), strict=True))


def _account(table: Table, figures: pd.DataFrame, scores: pd.DataFrame) -> str:
    """How many replicates there are, and how many went wrong."""
    counts = figures["count"].groupby("method", sort=False).max()
    sentences = [f"Replicates in each cell: {_by_method(counts)}."]
    if "seconds" in table.measures[1:]:
        timed = figures["count"]["seconds"].groupby("method", sort=False).max()
        sentences.append(f"Timed: {_by_method(timed)}.")
    for measure, bad, text in [
        ("converged", 0, "Not converged, but kept"),
        ("failed", 1, "Failed, and left out"),
    ]:
        flags = scores[scores.measure == measure]
        by_method = (flags.value == bad).groupby(flags.method, sort=False).agg(["sum", "size"])
        if not (by_method := by_method[by_method["sum"] > 0]).empty:
            shares = by_method["sum"].astype(str) + " of " + by_method["size"].astype(str)
            sentences.append(f"{text}: {_by_method(shares)}.")
    return " ".join(sentences)


def _by_method(values: pd.Series) -> str:
    return ", ".join(f"{_METHODS[method]} {value}" for method, value in values.items())


def _mean_over_cells(scores: pd.DataFrame, measure: str, method: str) -> str:
    # Cells can share a seed's random numbers, so the error comes from the spread between seeds.
    chosen = scores[(scores.measure == measure) & (scores.method == method)]
    by_seed = chosen.groupby("seed").value.mean()
    return _with_error(by_seed.mean(), by_seed.sem(), _MEASURES[measure][1])


def _agreement(differs: pd.Series) -> str:
    return f"{(differs == 0).sum()} of {differs.count()}" if differs.count() else ""


def _with_error(mean: float, error: float, form: str) -> str:
    if np.isnan(mean):
        return "none"
    return format(mean, form) + ("" if np.isnan(error) else f" ± {error:{form}}")


def _markdown(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    names = list(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in [names, ["---"] * len(names), *rows])
