"""`combine_studies`: separate expression tables as one, on the genes that they share."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from _modelkit.arguments import check_choice
from _modelkit.data.containers import as_dataframe
from _modelkit.data.values import (
    is_missing,
    listing,
    plain_level,
    refuse_lookalike_labels,
    refuse_numbers_as_text,
)
from _modelkit.design.table import Table, is_heading
from hetglmm.genes.expression import NameList, read_genes
from hetglmm.genes.gaps import describe_losses, find_losses
from hetglmm.genes.orders import declared_orders, shared_order


class _Study(NamedTuple):
    """A table whose columns are named by their keys."""

    name: Hashable
    table: pd.DataFrame
    spellings: list[str]
    is_numeric: np.ndarray


def combine_studies(
    studies: Mapping[Any, Any],
    outcome: str | Iterable[str] | None = None,
    *,
    covariates: Iterable[str] = (),
    study: str = "study",
    repeated: str = "raise",
) -> pd.DataFrame:
    """Stack the tables of several studies, on the columns that all of them have.

    Names are matched without regard to letter case or outer spaces. No value is rescaled, and no
    sample is dropped.

    Parameters
    ----------
    studies : dict
        For each study's name, a table with a row for each sample, indexed by the samples' ids.
    outcome : str or list of str, optional
        The outcome's column, or its columns such as time and event, which all studies must code
        alike. Without it, any column with at most two values in each study is taken for a possible
        outcome, and not for a gene.
    covariates : list of str
        Numeric columns that are not genes, such as age. They are kept, with NaN for a study that
        lacks them. Shared columns of text are kept without being named.
    study : str
        The name of the new column that holds the study.
    repeated : {"raise", "mean", "max"}
        What to do with a gene that one study has more than once, as when probes share a gene.

    Returns
    -------
    pandas.DataFrame
        The study, the other columns, then the genes in order of name. ``attrs["genes"]`` names
        the genes, ``attrs["left_out"]`` holds (column, reason) for each column left out, and
        ``attrs["account"]`` is a short account, which names the study that costs the most genes.

    Examples
    --------
    >>> a = pd.DataFrame({"y": [0, 1], "KRT5": [1.5, 2.5], "GATA6": [3.5, 0.5], "TP63": [1, 2]})
    >>> b = pd.DataFrame({"y": [1, 0], "Krt5 ": [90, 20], "GATA6": [40, 70]})
    >>> combine_studies({"a": a, "b": b}, "y").attrs["left_out"]
    [('TP63', "not measured in 'b'")]
    """
    check_choice("repeated", repeated, ("raise", "mean", "max"))
    if not isinstance(studies, Mapping) or not studies:
        raise TypeError("studies must be a dict that gives each study's table, by name.")
    refuse_lookalike_labels(np.array(list(studies), dtype=object), study)
    parts = [_read(name, table, study) for name, table in studies.items()]
    _refuse_genes_in_rows(parts)
    covariates = [covariates] if isinstance(covariates, str) else list(covariates)
    outcomes: list[Any] = [] if outcome is None else [outcome]
    if isinstance(outcome, Iterable) and not isinstance(outcome, str):
        outcomes = list(outcome)
    named = {_key(name): name for name in [*outcomes, *covariates]}
    _check_named(parts, outcomes, covariates)
    spelling = _usual_spellings(parts) | named
    lacking = _lacking(parts)
    shared = [key for key, names in lacking.items() if not names and key not in named]
    binary = [] if outcomes else _two_valued(parts, shared)
    row_names = [key for key in shared if not is_heading(spelling[key])]
    others = list(dict.fromkeys([*named, *binary, *row_names, *_text_columns(parts, shared)]))
    genes = sorted(set(shared).difference(others), key=spelling.__getitem__)
    overlap = _overlap(parts, lacking, named, bool(outcomes))
    if len(genes) < 2:
        problem = (
            f"The studies share {len(genes)} genes, and a pair needs two. {_shapes(parts)} Give "
            "all the same kind of gene names; if a table has genes in rows, transpose it with .T."
        )
        raise ValueError(" ".join([problem, *_costliest(overlap, len(genes))]))
    for key in map(_key, outcomes) if outcomes else binary:
        _check_coding(parts, key, spelling[key], is_named=bool(outcomes))

    names = {key: spelling[key] for key in [*others, *genes]}
    table = pd.concat(
        [_columns(part, names, others, repeated) for part in parts], ignore_index=True
    )
    for name in outcomes:
        if (order := shared_order(_each(parts, _key(name)), name)) is not None:
            table[name] = table[name].astype(order)
    table.insert(0, study, pd.Index(list(studies)).repeat([len(part.table) for part in parts]))
    table.index = _sample_ids(parts)
    left_out = [
        (spelling[key], f"not measured in {listing(lacking[key], len(parts))}")
        for key in sorted(lacking.keys() - names.keys())
    ]
    gene_names = NameList(spelling[key] for key in genes)
    account = list(_account(table, gene_names, outcomes, overlap))
    if left_out:
        columns = listing((name for name, _ in left_out), 3)
        account.append(f"Not in every study, and listed in attrs['left_out']: {columns}.")
    if others:
        account.append(f"Kept, but not as genes: {listing(names[key] for key in others)}.")
    table.attrs = {
        "genes": gene_names,
        "left_out": NameList(left_out),
        "account": "\n".join([*account, *_spelling_notes(parts, names, repeated)]),
    }
    return table


def _key(name: Any) -> str:
    return str(plain_level(name)).strip().casefold()


def _read(name: Hashable, data: Any, study: str) -> _Study:
    table = pd.DataFrame(as_dataframe(data), copy=False)
    if table.empty:
        raise ValueError(f"The table of study {name!r} is empty.")
    is_label = np.array([_key(column) == _key(study) for column in table.columns])
    if is_label.any():
        if (table.loc[:, is_label].nunique() > 1).any():
            raise ValueError(
                f"Study {name!r} has a column {study!r} with several values. Split the table, or "
                "give the new column another name with study=."
            )
        table = table.loc[:, ~is_label]
    spellings = [str(plain_level(column)) for column in table.columns]
    is_numeric = np.array([dtype.kind in "iuf" for dtype in table.dtypes], dtype=bool)
    return _Study(name, table.set_axis(list(map(_key, spellings)), axis=1), spellings, is_numeric)


def _refuse_genes_in_rows(parts: list[_Study]) -> None:
    """A table on its side has the other studies' columns in its index, or in a column of text."""
    for part in parts:
        elsewhere = {key for other in parts if other is not part for key in other.table.columns}
        labels = [column for _, column in part.table.loc[:, ~part.is_numeric].items()]
        labels += [] if isinstance(part.table.index, pd.RangeIndex) else [part.table.index]
        hits = max((len(elsewhere.intersection(map(_key, set(v)))) for v in labels), default=0)
        if hits > max(1, len(elsewhere.intersection(part.table.columns))):
            raise ValueError(
                f"The rows of study {part.name!r} are named like the columns of another, so one "
                f"of them has genes in rows. {_shapes(parts)} Put the gene names in that table's "
                "index, and transpose it with .T."
            )


def _shapes(parts: list[_Study]) -> str:
    heads = (f"{part.name!r} has the columns {listing(part.spellings, 3)}" for part in parts)
    return f"Study {'; '.join(heads)}."


def _check_named(parts: list[_Study], outcomes: list[str], covariates: list[str]) -> None:
    for outcome in outcomes:
        if without := [part.name for part in parts if _key(outcome) not in part.table]:
            raise ValueError(
                f"The outcome {outcome!r} is no column of study {listing(without)}. Give it one "
                "name in all studies; if a table has genes in rows, transpose it with .T."
            )
    if unknown := [c for c in covariates if all(_key(c) not in part.table for part in parts)]:
        raise ValueError(f"covariates names {listing(unknown)}, which no study has.")


def _usual_spellings(parts: list[_Study]) -> dict[str, str]:
    """The commonest spelling of each key; among equals, capitals win."""
    counts = Counter(spelling.strip() for part in parts for spelling in part.spellings)
    ranked = sorted(counts, key=lambda spelling: (-counts[spelling], spelling))
    return {_key(spelling): spelling for spelling in reversed(ranked)}


def _lacking(parts: list[_Study]) -> dict[str, list[Hashable]]:
    """For each column of any study, the studies that have no value of it."""
    measured = {part.name: set(part.table.columns[part.table.notna().any()]) for part in parts}
    keys = dict.fromkeys(key for part in parts for key in part.table.columns)
    return {key: [name for name in measured if key not in measured[name]] for key in keys}


def _text_columns(parts: list[_Study], shared: list[str]) -> list[str]:
    """Columns that hold labels in some study. A gene that was read as text is an error."""
    text = set()
    for part in parts:
        chosen = ~part.is_numeric & part.table.columns.isin(shared)
        for key, column in part.table.loc[:, chosen].items():
            levels = _levels(column)
            if len(levels) > 2:
                refuse_numbers_as_text(levels, f"{key} of study {part.name}")
            if _holds_labels(levels):
                text.add(key)
    return [key for key in shared if key in text]


def _holds_labels(levels: list[Any]) -> bool:
    return not all(type(level) in (int, float) for level in levels)


def _levels(column: pd.Series) -> list[Any]:
    return sorted(set(map(plain_level, column[~is_missing(column.array)])), key=str)


def _two_valued(parts: list[_Study], shared: list[str]) -> list[str]:
    for part in sorted(parts, key=lambda part: -len(part.table)):
        table = part.table.loc[:, part.table.columns.isin(shared)]
        many = set(table.columns[table.nunique() > 2])
        shared = [key for key in shared if key not in many]
    return shared


def _each(parts: list[_Study], key: str) -> dict[Hashable, pd.Series]:
    """The column of each study that has it."""
    return {p.name: p.table.loc[:, [key]].iloc[:, 0] for p in parts if key in p.table.columns}


def _check_coding(parts: list[_Study], key: str, name: str, is_named: bool) -> None:
    columns = _each(parts, key)
    levels = {study: _levels(column) for study, column in columns.items()}
    union = {level for own in levels.values() for level in own}
    most = max(map(len, [*levels.values(), *declared_orders(columns).values()]))
    n_text = sum(isinstance(level, str) for level in union)
    if most < 2 and not is_named:
        return
    if 0 < n_text < len(union) or ((most <= 2 or n_text) and len(union) > max(most, 2)):
        codes = "; ".join(f"{listing(own, 4)} in {study!r}" for study, own in levels.items())
        remedy = "" if is_named else " If it is not the outcome, name the one that is in outcome=."
        raise ValueError(
            f"The studies code {name!r} differently: {codes}. Recode them alike, for instance "
            f"with .map().{remedy}"
        )


def _columns(part: _Study, names: dict[str, str], others: list[str], repeated: str) -> pd.DataFrame:
    """The study's kept columns, under their final names."""
    keys = part.table.columns
    twice = keys.duplicated(keep=False) & keys.isin(names if repeated == "raise" else others)
    if twice.any():
        clashing = listing(np.array(part.spellings)[twice])
        raise ValueError(
            f"Study {part.name!r} has repeated columns: {clashing}. "
            "Keep one of each, or merge repeated genes with repeated='mean' or 'max'."
        )
    places = np.flatnonzero(keys.isin(names) & ~keys.isin(others))
    labels = [f"{part.spellings[j]} (column {j + 1} of study {part.name})" for j in places]
    values = read_genes(Table(part.table.iloc[:, places].set_axis(labels, axis=1)), labels)
    genes = values[labels].set_axis(keys[places], axis=1)
    if genes.columns.has_duplicates:
        genes = genes.T.groupby(level=0).agg(repeated).T
    rest = part.table.loc[:, keys.isin(others)].reset_index(drop=True)
    # Stacked on another study's 0 and 1, booleans would make a column of objects.
    rest = rest.astype(
        {key: "Int64" if rest[key].hasnans else int for key in rest if rest[key].dtype.kind == "b"}
    )
    table = pd.concat([rest, genes], axis=1).reindex(columns=list(names))
    return table.set_axis(list(names.values()), axis=1)


def _sample_ids(parts: list[_Study]) -> pd.Index:
    """The samples' own ids. Whole numbers count as row numbers, and get the study's name."""
    owners: dict[str, list[Hashable]] = {}
    for part in parts:
        prefix = f"{part.name}:" if part.table.index.dtype.kind in "iu" else ""
        for label in part.table.index:
            owners.setdefault(f"{prefix}{label}", []).append(part.name)
    if twice := [label for label, names in owners.items() if len(names) > 1]:
        where = dict.fromkeys(name for label in twice for name in owners[label])
        raise ValueError(
            f"The sample ids {listing(twice)} are repeated, in study {listing(where)}. A sample "
            "that counts twice flatters any validation, so keep one row of each. If they are "
            "different samples, use .reset_index(drop=True); if they are genes in rows, use .T."
        )
    return pd.Index(list(owners), name="sample")


def _overlap(
    parts: list[_Study], lacking: dict[str, list[Hashable]], named: Iterable[str], has_outcome: bool
) -> pd.DataFrame:
    """Each study's samples and genes, and how many more genes the rest share without it."""
    others = set(named)
    for part in parts:
        others.update(_key(name) for name in part.spellings if not is_heading(name))
        for key, column in part.table.loc[:, ~part.is_numeric].items():
            others.update([key] * _holds_labels(_levels(column)))
    keys = [key for key in lacking if key not in others]
    if not has_outcome:
        others.update(_two_valued(parts, keys))
    without = [lacking[key] for key in keys if key not in others]
    n_lacking = Counter(name for names in without for name in names)
    n_alone = Counter(names[0] for names in without if len(names) == 1 < len(parts))
    rows = [(len(p.table), len(without) - n_lacking[p.name], n_alone[p.name]) for p in parts]
    names = pd.Index([part.name for part in parts], dtype=object, tupleize_cols=False)
    return pd.DataFrame(rows, names, ["patients", "genes", "gained without it"])


def _costliest(overlap: pd.DataFrame, n_shared: int) -> list[str]:
    """Of studies that cost equally many genes, the smallest is the first to give up."""
    ranked = overlap.sort_index(key=lambda names: names.map(str)).sort_values(
        ["gained without it", "patients"], ascending=[False, True]
    )
    name, (n_patients, _, gain) = ranked.index[0], ranked.iloc[0]
    if gain:
        return [
            f"Study {name!r} costs the most genes: without its {n_patients:,} patients there would "
            f"be {gain:,} more, or {n_shared + gain:,} in all."
        ]
    if len(overlap) > 1 and overlap["genes"].max() > n_shared:
        return ["No study alone costs a gene: each gene left out is lacking in two or more."]
    return []


def _spelling_notes(parts: list[_Study], names: dict[str, str], repeated: str) -> Iterable[str]:
    respelled: dict[Hashable, list[str]] = {}
    merged: dict[Hashable, list[str]] = {}
    for part in parts:
        keys = part.table.columns
        spelled = zip(keys, part.spellings, strict=True)
        respelled[part.name] = [own for key, own in spelled if names.get(key, own) != own]
        merged[part.name] = [names[key] for key in keys[keys.isin(names) & keys.duplicated()]]
    for text, found in (
        ("Matched in {} despite case or spaces: {}.", respelled),
        (f"Merged in {{}} by their {repeated}: {{}}.", merged),
    ):
        if columns := dict.fromkeys(name for own in found.values() for name in own):
            yield text.format(listing((s for s in found if found[s]), 3), listing(columns, 3))


def _account(
    table: pd.DataFrame, genes: list[str], outcomes: list[str], overlap: pd.DataFrame
) -> Iterable[str]:
    """The studies side by side, and what screening will make of any gaps."""
    yield f"{len(table):,} samples from {len(overlap)} studies, with {len(genes):,} shared genes."
    gaps = np.isnan(table[genes].to_numpy(dtype=float))
    groups = np.repeat(np.arange(len(overlap)), overlap["patients"])
    counts = np.ones(len(table))
    for outcome in outcomes:
        counts[is_missing(column := table[outcome].array)] = 0.0
        if len(outcomes) > 1 and column.dtype.kind in "iuf":  # Days beside months then stand out.
            means = table[outcome].astype(float).groupby(groups).mean()
            overlap = overlap.assign(**{f"mean {outcome}": means.round(2).to_numpy()})
    losses = find_losses(gaps, groups, counts)
    gaps &= ((counts > 0) & ~losses.samples)[:, None]
    if gaps.any():
        n_patchy = [gaps[groups == k].any(axis=0).sum() for k in range(len(overlap))]
        overlap = overlap.assign(**{"shared genes with gaps": n_patchy})
    yield overlap.to_string()
    yield from _costliest(overlap.iloc[:, :3], len(genes))
    yield from describe_losses(losses, pd.Index(genes))
    if losses.samples.any():
        yield f"The samples that screening drops are {listing(table.index[losses.samples])}."
