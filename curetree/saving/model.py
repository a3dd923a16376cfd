"""A cure model as a record: each part's kind and columns, and the rows if they are kept."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from _modelkit.design.collinearity import Aliases
from _modelkit.design.frame import Frame
from _modelkit.saving.checks import numbers, positions, require
from _modelkit.saving.designs import design_record, read_design, read_variable, variable_record
from _modelkit.saving.learners import Learner
from _modelkit.saving.rowless import NO_ROWS, label_without_rows
from _modelkit.saving.values import Record
from curetree.design.columns import Columns, Relations
from curetree.design.incidences import INCIDENCES
from curetree.design.latencies import LATENCIES, ParametricKind, ParametricMethod
from curetree.design.outcome import Outcome
from curetree.design.sample import Sample
from curetree.design.strata import Strata
from curetree.design.tails import WITHDRAWN
from curetree.fitting.problem import Problem
from curetree.likelihood.scaling import Scaling
from curetree.model import Choice, MixtureCure


def model_record(model: MixtureCure) -> Record:
    problem, (incidence, latency) = model.problem, model.choices
    return {
        "response": list(model.endog_names),
        "tail": model.tail,
        "event_times": problem.event_times,
        "incidence": _part_record(problem.incidence, incidence.kind),
        "latency": _part_record(problem.latency, latency.kind),
    }


def _part_record(method: Any, kind: str) -> Record:
    columns, strata, scaling = method.columns, None, None
    if columns.strata is not None:
        strata = {
            "variables": list(map(variable_record, columns.strata.variables)),
            "combinations": np.array(list(columns.strata.combinations)),
        }
    if (own := getattr(method, "scaling", None)) is not None:
        scaling = {"centre": own.centre, "spread": own.spread, "has_intercept": own.intercept}
    return {
        "kind": kind,
        "title": method.title,
        "names": columns.names,
        "offered": columns.offered,
        "left_out": list(columns.left_out),
        "design": None if columns.design is None else design_record(columns.design),
        "strata": strata,
        "scaling": scaling,
        "relations": None if columns.relations is None else _relations_record(columns.relations),
    }


def _relations_record(relations: Relations) -> Record:
    aliases = relations.aliases
    columns = {"kept": aliases.kept, "left_out": aliases.left_out}
    return columns | {
        "weights": aliases.weights,
        "slack": aliases.slack,
        "levels": relations.levels,
    }


def _read_relations(record: Record | None) -> Relations | None:
    if record is None:
        return None
    kept, left_out = record["kept"], record["left_out"]
    weights, size = numbers(record["weights"], len(kept), len(left_out)), len(left_out)
    aliases = Aliases(kept, left_out, weights, numbers(record["slack"], size))
    return Relations(aliases, numbers(record["levels"], None, size))


def rows_record(model: MixtureCure) -> Record:
    """The rows in the caller's order, with the settings by which to fit them again."""
    problem, (incidence, latency) = model.problem, model.choices
    frame, outcome, strata = problem.frame, problem.outcome, problem.latency.columns.strata
    settings = dict(incidence.settings)
    if "estimator" in settings:
        settings["estimator"] = Learner(vars(problem.incidence)["estimator"])
    ties = {"ties": vars(problem.latency)["ties"]} if latency.kind == "cox" else {}
    return {
        "index": frame.full_index,
        "used": frame.kept,
        "variables": frame.columns,
        "frequencies": frame.freq_weights,
        "time": outcome.time,
        "event": outcome.event,
        "entry": outcome.entry,
        "notes": outcome.notes,
        "incidence": problem.incidence.columns.matrix,
        "latency": problem.latency.columns.matrix,
        "stratum": None if strata is None else strata.codes,
        "incidence_options": settings,
        "latency_options": dict(latency.settings) | ties,
    }


def read_model(record: Record, rows: Record | None) -> MixtureCure:
    model = MixtureCure.__new__(MixtureCure)
    incidence, latency = record["incidence"], record["latency"]
    if rows is None:
        _set_up_without_rows(model, record)
    else:
        _set_up_with_rows(model, record, rows)
    problem = model.problem
    for method, part in ((problem.incidence, incidence), (problem.latency, latency)):
        # The coefficients belong to the saved columns and scales, however a new fit would choose.
        own = vars(method)
        require(own["columns"].names == part["names"], "the list of columns")
        own["title"] = part["title"]
        left_out, relations = tuple(part["left_out"]), _read_relations(part.get("relations"))
        own["columns"] = dataclasses.replace(own["columns"], left_out=left_out, relations=relations)
        if (scaling := part["scaling"]) is not None:
            centre, spread = (numbers(scaling[k], len(part["names"])) for k in ("centre", "spread"))
            own["scaling"] = Scaling(centre, spread, scaling["has_intercept"])
    if rows is not None:
        model.problem = problem._replace(
            outcome=problem.outcome._replace(notes=rows["notes"]),
            z=problem.incidence.prepare(problem.incidence.columns.matrix),
            x=problem.latency.prepare(problem.latency.columns.coded),
        )
    return model


def _set_up_without_rows(model: MixtureCure, record: Record) -> None:
    methods: list[Any] = []
    for kinds, part in ((INCIDENCES, record["incidence"]), (LATENCIES, record["latency"])):
        if isinstance(kind := kinds[part["kind"]], ParametricKind):
            methods.append(object.__new__(ParametricMethod))
            methods[-1].describe(kind.distribution)
        else:
            methods.append(object.__new__(kind))
        methods[-1].columns = _read_columns(part, NO_ROWS, NO_ROWS)
    incidence, latency = methods
    model.tail = latency.tail = record["tail"]
    model.choices = Choice(record["incidence"]["kind"], {}), Choice(record["latency"]["kind"], {})
    model.problem = Problem(
        frame=NO_ROWS,
        outcome=NO_ROWS,
        rows=NO_ROWS,
        incidence=incidence,
        latency=latency,
        z=NO_ROWS,
        x=NO_ROWS,
        event_times=numbers(record["event_times"], None),
    )
    model.freq_weights, model._solution = None, NO_ROWS
    label_without_rows(model, record["response"], latency.columns.names, 0)


def _set_up_with_rows(model: MixtureCure, record: Record, rows: Record) -> None:
    n = int(rows["used"].sum())
    weights, entry = (
        None if rows[k] is None else numbers(rows[k], n) for k in ("frequencies", "entry")
    )
    require(weights is None or (weights >= 1).all(), "a frequency")
    frame = Frame({}, rows["used"], rows["index"], {}, weights, 0)
    frame.columns = rows["variables"]
    event = numbers(positions(rows["event"], 2, n), n)
    time_name, event_name = record["response"]
    outcome = Outcome(numbers(rows["time"], n), event, time_name, event_name, [], entry)
    stratum = None
    if (strata := record["latency"]["strata"]) is not None:
        stratum = positions(rows["stratum"], len(strata["combinations"]), n)
    incidence, latency = (
        _read_columns(record[part], numbers(rows[part], n, len(record[part]["names"])), stratum)
        for part in ("incidence", "latency")
    )
    if not INCIDENCES[record["incidence"]["kind"]].is_regression:
        for name, column in zip(incidence.names, incidence.matrix.T, strict=True):
            if name in incidence.levels:
                positions(column, len(incidence.levels[name]), n)
    settings = {
        name: value.estimator if isinstance(value, Learner) else value
        for name, value in rows["incidence_options"].items()
    }
    # Format 1 left Breslow's rule unsaid, and had two tails that a new fit no longer takes.
    kind, tail = record["latency"]["kind"], record["tail"]
    ties = {"ties": "breslow"} if kind == "cox" else {}
    model._set_up(
        Sample(frame, outcome, incidence, latency),
        Choice(record["incidence"]["kind"], settings),
        Choice(kind, ties | rows["latency_options"]),
        "auto" if tail in WITHDRAWN else tail,
    )


def _read_columns(part: Record, matrix: Any, stratum: Any) -> Columns:
    strata = None
    if (saved := part["strata"]) is not None:
        combinations = pd.MultiIndex.from_arrays(list(saved["combinations"].T))
        strata = Strata(list(map(read_variable, saved["variables"])), combinations, stratum)
    design = None if part["design"] is None else read_design(part["design"])
    return Columns(matrix, part["names"], part["offered"], design, strata=strata)
