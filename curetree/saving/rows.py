"""The fitted rows of a cure model as a record, for those who ask to keep them."""

import dataclasses

import numpy as np

from _modelkit.design.frame import Frame
from _modelkit.design.outcome import Outcome
from _modelkit.saving.checks import numbers, positions, require
from _modelkit.saving.learners import Learner
from _modelkit.saving.values import Record
from curetree.design.centres import Centres
from curetree.design.columns import Columns
from curetree.design.sample import Sample
from curetree.design.specification import Specification
from curetree.fitting.problem import Choice, Problem
from curetree.likelihood.parts import CureFit


def rows_record(problem: Problem, fit: CureFit) -> Record:
    """The rows in the caller's order, with the settings by which to fit them again."""
    frame, outcome, strata = problem.frame, problem.outcome, problem.latency.columns.strata
    incidence, latency = (dict(choice.settings) for choice in problem.choices)
    if "estimator" in incidence:
        incidence["estimator"] = Learner(vars(problem.incidence)["estimator"])
    if ties := problem.latency.ties:
        latency["ties"] = ties
    log_odds, sample = problem.rows.by_caller(fit.incidence.log_odds), problem.sample
    return {
        "index": frame.full_index,
        "used": frame.kept,
        "variables": frame.columns,
        "frequencies": frame.freq_weights,
        "time": outcome.time,
        "event": outcome.event,
        "entry": outcome.entry,
        "background": sample.background_hazard,
        "weights": sample.case,
        "incidence": problem.incidence.columns.coded,
        "latency": problem.latency.columns.coded if strata is None else sample.latency.matrix,
        "stratum": None if strata is None else strata.codes,
        "centre": problem.centres and problem.centres.codes,
        "random": problem.centres and problem.centres.matrix,
        "log_odds": log_odds,  # a learner's are cross-fitted, and cannot be predicted again
        "incidence_options": incidence,
        "latency_options": latency,
    }


def read_rows(rows: Record, spec: Specification) -> Problem:
    """The problem that `rows_record` was given."""
    n = int(rows["used"].sum())
    weights, entry, hazard, case = (
        None if rows.get(name) is None else numbers(rows[name], n)
        for name in ("frequencies", "entry", "background", "weights")
    )
    require(case is None or (case > 0).all(), "a weight")
    require(weights is None or (weights >= 1).all(), "a frequency")
    frame = Frame({}, rows["used"], rows["index"], {}, weights, spec.n_incomplete)
    frame.columns = rows["variables"]
    event, (time_name, event_name) = numbers(positions(rows["event"], 2, n), n), spec.response
    outcome = Outcome(numbers(rows["time"], n), event, time_name, event_name, [], entry)
    incidence, latency = (_filled(part.columns, rows, role, n) for role, part in spec.parts.items())
    if not spec.incidence.is_regression:
        for name, column in zip(incidence.names, incidence.matrix.T, strict=True):
            if name in incidence.levels:
                positions(column, len(incidence.levels[name]), n)
    settings = {
        name: value.estimator if isinstance(value, Learner) else value
        for name, value in rows["incidence_options"].items()
    }
    choices = (
        Choice(spec.incidence.kind, settings),
        Choice(spec.latency.kind, rows["latency_options"]),
    )
    centres = None
    if (design := spec.centres) is not None:
        codes = positions(rows["centre"], n, n)
        centres = Centres(design, codes, numbers(rows["random"], n, len(design.names)))
    more = spec.background, hazard, spec.weighting, case
    sample = Sample(frame, outcome, incidence, latency, centres, *more)
    problem = Problem.of(sample, choices, spec.tail, spec=spec, is_mixture=spec.is_mixture)
    require(problem.incidence.is_regression == spec.incidence.is_regression, "the incidence")
    fitted = problem.incidence.columns.names, problem.latency.columns.names
    require(fitted == (incidence.names, latency.names), "the list of columns")
    return problem


def _filled(columns: Columns, rows: Record, role: str, n: int) -> Columns:
    if strata := columns.strata:
        strata = strata._replace(codes=positions(rows["stratum"], len(strata.combinations), n))
    size = len(columns.names)
    matrix, more = np.hsplit(numbers(rows[role], n, size + len(columns.beside_names)), [size])
    beside = columns.beside and dataclasses.replace(columns.beside, matrix=more)
    return dataclasses.replace(columns, matrix=matrix, strata=strata, beside=beside)
