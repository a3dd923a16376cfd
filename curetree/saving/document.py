"""A fitted cure model as the document of a file, and back."""

import dataclasses
import math
from typing import Any

import numpy as np

from _modelkit.design.grouping import Grouping
from _modelkit.design.strata import Strata
from _modelkit.saving.checks import check_aliases, numbers, require
from _modelkit.saving.hazards import refuse_small_strata
from _modelkit.saving.terms import refuse_rows_in_terms
from _modelkit.saving.values import Record
from _modelkit.survival.expected import Mortality
from curetree.centres.latency import Centred, Effects
from curetree.design.background import Background
from curetree.design.centres import CentreDesign
from curetree.design.columns import Columns, Relations
from curetree.design.life_table import Population
from curetree.design.specification import PartDesign, Specification
from curetree.design.weights import Weighting
from curetree.incidence.tree.conditions import Membership, Range
from curetree.incidence.tree.evidence import Evidence
from curetree.incidence.tree.rules import Branch, Tree
from curetree.inference.clusters import Sandwich
from curetree.inference.fitted import CureEstimates, FittedCure, Observed
from curetree.inference.sensitivity import Sensitivity
from curetree.inference.variation import Account, Rates, Variation
from curetree.likelihood.em import evaluate
from curetree.likelihood.parts import CureFit, Incidence, Latency, Parts, plain
from curetree.likelihood.scaling import Scaling
from curetree.likelihood.sparsity import PenaltyPath, Sparsity
from curetree.likelihood.uncertainty import Spread
from curetree.saving import parts
from curetree.saving.centres import check_centres, without_groups
from curetree.saving.predictors import Describer
from curetree.saving.rows import read_rows, rows_record

# Each is saved field by field, so to rename one of its fields is to change the format.
TYPES = {
    "account": Account,
    "background": Background,
    "branch": Branch,
    "centres": CentreDesign,
    "columns": Columns,
    "effects": Effects,
    "estimates": CureEstimates,
    "evidence": Evidence,
    "grouping": Grouping,
    "membership": Membership,
    "mortality": Mortality,
    "observed": Observed,
    "part": PartDesign,
    "path": PenaltyPath,
    "population": Population,
    "range": Range,
    "rates": Rates,
    "relations": Relations,
    "sandwich": Sandwich,
    "scaling": Scaling,
    "sensitivity": Sensitivity,
    "sparsity": Sparsity,
    "specification": Specification,
    "spread": Spread,
    "strata": Strata,
    "tree": Tree,
    "variation": Variation,
    "weighting": Weighting,
}


def describe(fit: FittedCure, rows: bool, group_effects: bool = False) -> Record:
    """Without `rows`, nothing in it shows a single patient, or else it is refused."""
    z, tree = None if fit.rows is None else fit.rows.z, fit.tree
    if not rows:
        fit = without_groups(fit, group_effects)
        _refuse_patients(fit)
    describer = Describer(rows, z)

    def parts_record(one: CureFit | Parts) -> Record:
        incidence = parts.incidence_record(one.incidence, describer)
        latency = parts.latency_record(one.latency, rounded=z is not None and not rows)
        return {"incidence": incidence, "latency": latency}

    kept = rows_record(fit.problem, fit.on_rows) if rows else None
    estimates = fit.estimates.with_parts(parts_record)
    estimates = dataclasses.replace(estimates, observed=fit.observed, tree=tree)
    return {"spec": fit.spec, "estimates": estimates, "rows": kept}


def without_rows(fit: FittedCure) -> FittedCure:
    """What a file without rows would give back."""
    return read(describe(fit, rows=False))


def read(document: Record) -> FittedCure:
    """The fit that `describe` was given."""
    spec, saved, rows = document["spec"], document["estimates"], document["rows"]
    _check(spec, saved)
    nobody = np.empty((0, spec.incidence.columns.coded.shape[1]))
    base = parts.read_incidence(saved.parts["incidence"], nobody)

    def read_parts(record: Record) -> Parts:
        incidence = parts.read_varied(record["incidence"], nobody, base)
        return Parts(incidence, parts.read_latency(record["latency"]))

    estimates = saved.with_parts(read_parts)
    size = len(estimates.parts.incidence.params) + len(plain(estimates.parts.latency).params)
    require(size == len(estimates.names), "the number of parameters")
    check_centres(spec, estimates)
    if rows is None:
        return FittedCure(spec, estimates, None)
    problem = read_rows(rows, spec)
    order = problem.rows.source
    z, log_odds = problem.z[order], numbers(rows["log_odds"], len(order))[order]
    incidence = parts.read_incidence(saved.parts["incidence"], z, log_odds)

    def on_rows(incidence: Incidence, latency: Latency) -> CureFit:
        fit = evaluate(problem.rows, incidence, parts.with_rows(latency, problem))
        if not (isinstance(latency, Centred) and isinstance(joined := fit.latency, Centred)):
            return fit
        return fit._replace(latency=joined.but(effects=latency.effects, integrals=joined.integrals))

    def varied(record: Record) -> CureFit:
        own = parts.read_varied(record["incidence"], z, incidence)
        return on_rows(own, parts.read_latency(record["latency"]))

    def placed(line: Sensitivity, records: Any) -> Sensitivity:
        return line._replace(typical=varied(records.typical), summit=varied(records.summit))

    fit, variation = on_rows(incidence, estimates.parts.latency), estimates.variation
    others = estimates.sensitivity and placed(estimates.sensitivity, saved.sensitivity)
    if variation is not None:
        variation = variation._replace(
            lines=list(map(placed, variation.lines, saved.variation.lines))
        )
    estimates = dataclasses.replace(estimates, parts=fit, sensitivity=others, variation=variation)
    return FittedCure(spec, estimates, problem)


def _check(spec: Specification, estimates: CureEstimates) -> None:
    size = len(estimates.names)
    numbers(spec.event_times, None)
    solved = None if spec.random else size  # `check_centres` counts the variances too
    numbers(estimates.spread.root, solved, None, finite=False)
    numbers(estimates.spread.flat, solved, None)
    for part in spec.parts.values():
        if part.scaling is not None:
            numbers(part.scaling[:2], 2, len(part.columns.names))
        if part.columns.relations is not None:
            aliases, levels = part.columns.relations
            check_aliases(aliases)
            numbers(levels, None, len(aliases.left_out))
        if part.beside is not None:
            numbers(part.beside[:2], 2, len(part.columns.beside_names))
    if (population := spec.population) is not None:
        ages, years, rates, unit = population.mortality
        groups = math.prod(map(len, population.levels))
        numbers(rates, groups, len(numbers(ages, None)), len(numbers(years, None)))
        require(rates.size and 0 < unit <= 1, "the life table")
    if (others := estimates.sensitivity) is not None:
        count = len(others.parts)
        numbers([others.z, others.level, others.level_error], 3, count)
        numbers(others.params, count, size)
        numbers(others.roots, count, size, None)
        numbers(others.spread.root, None, None)


def _refuse_patients(fit: FittedCure) -> None:
    columns = [part.columns for part in fit.spec.parts.values()]
    columns += [own.beside for own in columns if own.beside]
    variables = [v for own in columns if own.design for v in own.design.variables.values()]
    strata = None if fit.rows is None else fit.rows.latency.columns.strata
    if fit.rows is not None and strata is not None:
        refuse_small_strata(strata, strata.codes[fit.rows.rows.source], fit.rows.rows.patients)
    variables += [v for own in columns if own.strata for v in own.strata.variables]
    random = fit.spec.random
    variables += [v for bar in (random.designs if random else ()) for v in bar.variables.values()]
    refuse_rows_in_terms(variables, [*random.expressions] if random else [], fit.estimates.nobs)
