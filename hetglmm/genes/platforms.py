"""A new platform: the signature's genes that it lacks, and a fit's genes cut to those it has."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import pandas as pd
from patsy import PatsyError

from _modelkit.data.containers import as_pandas
from _modelkit.data.values import is_missing, listing
from _modelkit.design.table import Table
from hetglmm.genes.expression import read_genes

# Where `update` keeps a platform's genes among a formula's variables. No formula can spell it.
PLATFORM = "<platform>"
REFIT = "To refit on the genes that the table has, use fit.update(genes=table)."


def signature_genes(table: Table, names: Iterable[str], remedy: str = REFIT) -> pd.DataFrame:
    """As `read_genes`, but one error names every gene that is absent or has no value."""
    names = sorted(names)
    absent = [name for name in names if name not in table]
    genes = read_genes(table, set(names).difference(absent))
    empty = list(genes.columns[genes.isna().all()]) if len(genes) else []
    if not absent and not empty:
        return genes
    if len(absent) == len(names) and table.data.index.astype(str).isin(names).any():
        remedy = "It seems to have genes in rows. Transpose it with .T."
    elif len(absent) == len(names) and table.data.shape[1] == 1:
        remedy = f"{table.unknown(absent[0]).message} {remedy}"
    causes = [
        f"{cause} {listing(lacking, len(lacking))}"
        for cause, lacking in (("no column", absent), ("no value of", empty))
        if lacking
    ]
    sentences = [
        f"The data lacks {len(absent) + len(empty)} of the signature's {len(names)} genes: it has "
        f"{', and '.join(causes)}.",
        near_matches(absent, table.headings),
        remedy,
    ]
    raise PatsyError(" ".join(filter(None, sentences)))


def refuse_absent_columns(table: Table, names: Iterable[str]) -> None:
    """Name all at once, since `cols(...)` may have brought in hundreds."""
    absent = [name for name in dict.fromkeys(names) if name not in table]
    if len(absent) > 1:
        sentences = [
            table.unknown(absent[0]).message,
            f"It also lacks {listing(absent[1:], len(absent))}.",
            near_matches(absent[1:], table.headings),
            "If they are genes of cols(...), fit.update(genes=table) refits without them.",
        ]
        raise PatsyError(" ".join(filter(None, sentences)))


def near_matches(absent: Iterable[str], offered: Iterable[str], most: int | None = None) -> str:
    """A sentence on the names that are there but for letter case or spaces, if any is."""

    def folded(name: str) -> str:
        return "".join(name.split()).casefold()

    spellings = {folded(name): name for name in sorted(offered)}
    near = [f"{spellings[folded(n)]!r} to {n!r}" for n in absent if folded(n) in spellings]
    if not near:
        return ""
    more = f" and {len(near) - most} more" if most and len(near) > most else ""
    return f"Some differ only by letter case or spaces: rename {', '.join(near[:most])}{more}."


def platform_genes(genes: Any) -> frozenset[str]:
    """The argument `genes` of `update`: names, or a table's columns that hold any value."""
    genes = as_pandas(genes)
    if isinstance(genes, pd.Series) and _is_a_sample(genes):
        genes = genes.dropna().index
    elif isinstance(genes, Mapping) or hasattr(genes, "columns"):
        columns = Table(genes).data.items()
        genes = [name for name, column in columns if not is_missing(column.to_numpy()).all()]
    if isinstance(genes, str) or not isinstance(genes, Iterable) or getattr(genes, "ndim", 1) != 1:
        raise TypeError(
            f"genes takes a list of names, or a table with genes in columns, not "
            f"{type(genes).__name__}."
        )
    return frozenset(map(str, genes))


def _is_a_sample(series: pd.Series) -> bool:
    """Whether it holds values under the genes' names, and not names, which may be whole numbers."""
    held = pd.api.types.infer_dtype(series)
    is_numbered = held == "integer" and series.index.dtype.kind in "iu"
    return held not in ("string", "categorical") and not is_numbered


def on_platform(
    names: Sequence[str], pairs: Sequence[tuple[str, str]] | None, platform: Collection[str]
) -> tuple[list[str], list[tuple[str, str]] | None, list[str]]:
    """The genes and any named pairs that the platform has, and notes for a summary."""
    kept = [name for name in names if name in platform]
    if pairs is None:
        whole, part, what = len(names), len(kept), "genes"
    else:
        whole, pairs = len(pairs), [pair for pair in pairs if all(g in platform for g in pair)]
        kept, part, what = list({gene for pair in pairs for gene in pair}), len(pairs), "pairs"
    if len(kept) < 2:
        near = near_matches(sorted(set(names).difference(platform)), platform, 3)
        raise ValueError(
            f"genes= has {part} of the fit's {whole:,} {what}, which is too few to refit. The fit "
            f"names its genes like {listing(sorted(names), 3)}, and genes= like "
            f"{listing(sorted(platform), 3) or 'nothing'}. {near or 'Name them as in the fit.'}"
        )
    note = f"Refitted on the {part:,} of {whole:,} {what} that another platform has."
    return kept, pairs, [note] * (part < whole)
