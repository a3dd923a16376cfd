"""The fitted rows of a mixed model as a record, for those who ask to keep them."""

import dataclasses

import numpy as np
import pandas as pd

from _modelkit.saving.checks import numbers, positions, require
from _modelkit.saving.values import Record
from _modelkit.survival.hazard import Times
from hetglmm.design.matrices import Column, Columns, Matrices
from hetglmm.design.pairs import PairTerm
from hetglmm.design.response import Response
from hetglmm.design.specification import FittedRows, Specification
from hetglmm.pairs import rank_samples
from hetglmm.saving.residuals import read_visits


def rows_record(matrices: Matrices, index: pd.Index) -> Record:
    term, times = matrices.unscreened.pair_term, matrices.response.times
    visits = matrices.visits
    return {
        "times": times and {"stop": times.stop, "start": times.start, "stratum": times.stratum},
        "visits": visits and {"subject": visits.subject, "cell": visits.cell},
        "index": index,
        "y": matrices.response.y,
        "trials": matrices.response.trials,
        "frequencies": matrices.frequencies,
        "offset": matrices.offset,
        "groups": matrices.codes,
        "fixed": matrices.fixed.values,
        "random": matrices.random.values,
        "sides": matrices.sides and matrices.W,
        "screening": None if term is None else _screening_record(matrices.unscreened, term),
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
        "fixed": {"columns": unscreened.fixed.about, "values": unscreened.fixed.values},
        "random": {"columns": unscreened.random.about, "values": unscreened.random.values},
    }


def read_rows(record: Record, spec: Specification) -> FittedRows:
    """What `rows_record` was given."""
    n, codes = len(record["index"]), []
    y, trials = numbers(record["y"], n), numbers(record["trials"], n)
    for own, grouping in zip(record["groups"], spec.groupings, strict=True):
        count = len(grouping.combinations)
        codes.append(positions(own, count, n))
        require(np.bincount(codes[-1], minlength=count).all(), "a group without rows")
    matrices = Matrices(
        Response(spec.response, spec.family, y, trials, spec.success, _times(record, spec)),
        _columns(record["fixed"], spec.fixed, n),
        _columns(record["random"], spec.random, n),
        codes[0] if codes else np.zeros(n, dtype=np.int64),
        numbers(record["offset"], n),
        numbers(record["frequencies"], n),
        other_groups=tuple(codes[1:]),
        sides=_columns(record["sides"], spec.sides, n) if spec.sides else None,
        visits=read_visits(record, spec),
    )
    if spec.family.is_ordinal:  # Its kernels look thresholds up by the response.
        require(np.isin(y, np.arange(len(spec.family.extras) + 1)).all(), "the levels")
    if (screening := record["screening"]) is None:
        return FittedRows(matrices, record["index"])
    genes, given = pd.Index(screening["genes"], dtype=object), screening["given"]
    require(screening["ranks"].shape == (n, len(genes)) and screening["top"] > 0, "the screening")
    term = PairTerm(
        screening["code"],
        genes,
        rank_samples(screening["ranks"]),
        screening["top"],
        screening["disjoint"],
        None if given is None else list(map(tuple, given)),
        screening["screen"],
    )
    fixed, random = (
        _columns(screening[part]["values"], screening[part]["columns"], n)
        for part in ("fixed", "random")
    )
    unscreened = dataclasses.replace(matrices, fixed=fixed, random=random, pair_term=term)
    return FittedRows(dataclasses.replace(matrices, origin=unscreened), record["index"])


def _times(record: Record, spec: Specification) -> Times | None:
    if spec.survival is None:
        return None
    own, n, strata = record["times"], len(record["index"]), spec.survival.strata
    start = None if own["start"] is None else numbers(own["start"], n)
    stratum = positions(own["stratum"], len(strata.combinations) if strata else 1, n)
    require(start is None or (start <= own["stop"]).all(), "the times")
    return Times(numbers(own["stop"], n), start, stratum, spec.survival.ties)


def _columns(values: np.ndarray, about: tuple[Column, ...], n_rows: int) -> Columns:
    return Columns(numbers(values, n_rows, len(about)), about)
