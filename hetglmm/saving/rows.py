"""The fitted rows of a mixed model as a record, for those who ask to keep them."""

import dataclasses

import numpy as np
import pandas as pd

from _modelkit.saving.checks import numbers, positions, require
from _modelkit.saving.values import Record
from hetglmm.design.matrices import Column, Columns, Matrices
from hetglmm.design.model import MixedModel
from hetglmm.design.pairs import PairTerm
from hetglmm.pairs import rank_samples


def column_records(columns: tuple[Column, ...]) -> list[Record]:
    return [
        {
            "name": column.name,
            "source": column.source,
            "term": column.term,
            "bar": column.bar,
            "factor": column.factor,
            "independent": column.independent,
            "pair": list(column.pair) if column.pair else None,
            "awaits_pairs": column.awaits_pairs,
        }
        for column in columns
    ]


def read_columns(records: list[Record]) -> tuple[Column, ...]:
    return tuple(
        Column(
            name=one["name"],
            source=one["source"],
            term=one["term"],
            bar=one["bar"],
            factor=one["factor"],
            independent=one["independent"],
            pair=tuple(one["pair"]) if one["pair"] else None,
            awaits_pairs=one["awaits_pairs"],
        )
        for one in records
    )


def rows_record(model: MixedModel) -> Record:
    matrices, term = model.matrices, model.unscreened.pair_term
    return {
        "index": model.data.row_labels,
        "y": np.asarray(matrices.response.y),
        "trials": matrices.response.trials,
        "frequencies": matrices.frequencies,
        "offset": matrices.offset,
        "groups": matrices.codes,
        "fixed": matrices.fixed.values,
        "random": matrices.random.values,
        "screening": None if term is None else _screening_record(model.unscreened, term),
    }


def _screening_record(unscreened: Matrices, term: PairTerm) -> Record:
    return {
        "code": term.code,
        "genes": list(term.genes),
        "ranks": term.ranks,
        "top": term.size,
        "screen": term.screen,
        "disjoint": term.disjoint,
        "given": None if term.given is None else [list(pair) for pair in term.given],
        "fixed": {
            "columns": column_records(unscreened.fixed.about),
            "values": unscreened.fixed.values,
        },
        "random": {
            "columns": column_records(unscreened.random.about),
            "values": unscreened.random.values,
        },
    }


def read_rows(record: Record, rowless: Matrices, n_groups: list[int]) -> tuple[Matrices, Matrices]:
    """The matrices of the fit, and those before any screening."""
    n = len(record["index"])
    codes = [
        positions(own, count, n) for own, count in zip(record["groups"], n_groups, strict=True)
    ]
    for own, count in zip(codes, n_groups, strict=True):
        require(np.bincount(own, minlength=count).all(), "a group without rows")
    matrices = Matrices(
        rowless.response._replace(y=numbers(record["y"], n), trials=numbers(record["trials"], n)),
        _columns(record["fixed"], rowless.fixed.about, n),
        _columns(record["random"], rowless.random.about, n),
        codes[0] if codes else np.zeros(n, dtype=np.int64),
        numbers(record["offset"], n),
        numbers(record["frequencies"], n),
        other_groups=tuple(codes[1:]),
    )
    if (screening := record["screening"]) is None:
        return matrices, matrices
    genes, given = pd.Index(screening["genes"], dtype=object), screening["given"]
    require(screening["ranks"].shape == (n, len(genes)) and screening["top"] > 0, "the screening")
    term = PairTerm(
        screening["code"],
        genes,
        rank_samples(screening["ranks"]),
        screening["top"],
        screening["disjoint"],
        None if given is None else list(map(tuple, given)),
        screening.get("screen"),
    )
    fixed, random = (
        _columns(screening[part]["values"], read_columns(screening[part]["columns"]), n)
        for part in ("fixed", "random")
    )
    unscreened = dataclasses.replace(matrices, fixed=fixed, random=random, pair_term=term)
    return dataclasses.replace(matrices, origin=unscreened), unscreened


def _columns(values: np.ndarray, about: tuple[Column, ...], n_rows: int) -> Columns:
    return Columns(numbers(values, n_rows, len(about)), about)
