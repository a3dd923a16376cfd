"""How often each variable and each gene recurs in the signatures of the folds."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from hetglmm.design.pairs import Pair, pair_name


def variable_recurrence(signatures: Mapping[Any, pd.DataFrame]) -> pd.DataFrame:
    """Each variable's effect by fold. `B>A` counts as an earlier `A>B`, with its sign reversed."""
    effects: dict[Any, dict[str, float]] = {study: {} for study in signatures}
    seen: set[Pair] = set()
    for study, signature in signatures.items():
        pairs = _pairs(signature)
        for name, effect in signature["effect"].dropna().drop("Intercept", errors="ignore").items():
            if pair := pairs.get(name):
                if pair not in seen and pair[::-1] in seen and pair[::-1] not in pairs.values():
                    name, effect = name.replace(pair_name(pair), pair_name(pair[::-1])), -effect
                else:
                    seen.add(pair)
            effects[study][name] = effect
    table = pd.DataFrame(effects, dtype=float)
    return _counted(table, table.notna(), "variable")


def gene_recurrence(signatures: Mapping[Any, pd.DataFrame]) -> pd.DataFrame:
    """Whether each gene is in some pair, by fold."""
    genes = {
        study: {gene: 1.0 for pair in _pairs(signature).values() for gene in pair}
        for study, signature in signatures.items()
    }
    table = pd.DataFrame(genes, dtype=float).notna()
    return _counted(table, table, "gene")


def _pairs(signature: pd.DataFrame) -> dict[str, Pair]:
    genes = signature.reindex(columns=["first", "second"]).dropna()
    return {name: (first, second) for name, first, second in genes.itertuples()}


def _counted(table: pd.DataFrame, used: pd.DataFrame, name: str) -> pd.DataFrame:
    counts = pd.DataFrame({"folds": used.sum(axis=1), "share": used.mean(axis=1)})
    order = counts.sort_index().sort_values("folds", ascending=False, kind="stable").index
    return pd.concat([counts, table], axis=1).loc[order].rename_axis(name)
