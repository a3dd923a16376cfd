"""A fitted mixed model as the document of a file, and back."""

import dataclasses
import math
from typing import Any, cast

from _modelkit.design.grouping import Grouping
from _modelkit.design.strata import Strata
from _modelkit.families import Dispersed, Family, Ordinal, ZeroInflated
from _modelkit.mixed.integrals import MAX_POINTS, MOST_CHOSEN_NODES, PROPAGATION, QUADRATURE, Rule
from _modelkit.mixed.linear.kenward_roger import KenwardRoger
from _modelkit.mixed.satterthwaite import FixedCovariance, Satterthwaite
from _modelkit.saving.checks import check_aliases, numbers, positions, require
from _modelkit.saving.values import Record
from hetglmm.design.identifiability import Redundant
from hetglmm.design.matrices import DISPERSION, ZERO_INFLATION, Column, modified
from hetglmm.design.recipe import ArrayRecipe, FormulaRecipe
from hetglmm.design.residual import Residual
from hetglmm.design.residual_syntax import ResidualTerm
from hetglmm.design.response import COX, Success, read_family
from hetglmm.design.specification import Integration, Specification
from hetglmm.design.survival import Survival
from hetglmm.inference.containment import Containment, ErrorStratum
from hetglmm.inference.fitted import MixedFit, Resampling
from hetglmm.inference.hazard_errors import BaselineErrors
from hetglmm.inference.hazards import Baseline
from hetglmm.inference.intervals import Spread
from hetglmm.inference.prediction import Effects
from hetglmm.inference.repeated import RepeatedFit
from hetglmm.inference.shares import Shares
from hetglmm.inference.unpenalized import UnpenalizedEstimates, UnpenalizedFit
from hetglmm.saving.hazards import check_baseline
from hetglmm.saving.privacy import without_rows
from hetglmm.saving.residuals import check_linear
from hetglmm.saving.rows import read_rows, rows_record
from hetglmm.selection.cholesky import Entries
from hetglmm.tuning.fitted import PenalizedEstimates, PenalizedFit
from hetglmm.tuning.selector import Selector

# Each is saved field by field, so to rename one of its fields is to change the format.
TYPES = {
    "array recipe": ArrayRecipe,
    "baseline": Baseline,
    "baseline errors": BaselineErrors,
    "column": Column,
    "containment": Containment,
    "effects": Effects,
    "entries": Entries,
    "fixed covariance": FixedCovariance,
    "formula recipe": FormulaRecipe,
    "grouping": Grouping,
    "integration": Integration,
    "kenward-roger": KenwardRoger,
    "penalized estimates": PenalizedEstimates,
    "redundant": Redundant,
    "resampling": Resampling,
    "residual": Residual,
    "residual term": ResidualTerm,
    "rule": Rule,
    "satterthwaite": Satterthwaite,
    "selector": Selector,
    "shares": Shares,
    "specification": Specification,
    "spread": Spread,
    "strata": Strata,
    "stratum": ErrorStratum,
    "success": Success,
    "survival": Survival,
    "unpenalized estimates": UnpenalizedEstimates,
}


def describe(fit: MixedFit, rows: bool, group_effects: bool) -> Record:
    """The arguments are those of `save`."""
    kept = rows_record(fit.matrices, fit.index) if rows else None
    fit = fit if rows else without_rows(fit, group_effects)
    own = fit.spec.family
    family = [own.name, own.link, *(own.levels if isinstance(own, Ordinal) else ())]
    spec = dataclasses.replace(fit.spec, family=cast(Any, family))
    estimates = dataclasses.replace(fit.settled(), typical=fit.typical)
    return {"spec": spec, "estimates": estimates, "rows": kept}


def read(document: Record) -> MixedFit:
    """The fit that `describe` was given."""
    saved, estimates = document["spec"], document["estimates"]
    spec = dataclasses.replace(saved, family=_family(saved))
    _check_effects(spec, estimates.effects)
    require(len(spec.param_names) == len(estimates.names), "the number of parameters")
    for redundant in spec.redundant:
        check_aliases(redundant.aliases)
    if estimates.resampling is not None:
        _check_containment(estimates.resampling.containment, spec)
    require((spec.survival is None) == (spec.family != COX), "the family")
    if spec.survival is not None and not document["rows"]:
        check_baseline(spec, estimates)
    rows = document["rows"] and read_rows(document["rows"], spec)
    if isinstance(estimates, PenalizedEstimates):
        numbers(estimates.sds, len(spec.random), finite=False)
        if spec.options.entries is not None:
            positions(spec.options.entries, len(spec.random), 2, None)
        return PenalizedFit(spec, estimates, rows)
    numbers(estimates.effects.loadings, len(spec.random), len(spec.random), finite=False)
    for rule in spec.options.rule, estimates.settings["n_quad"]:
        if isinstance(rule, Rule) and rule.points:
            _check_rule(rule, len(spec.random))
    if estimates.containment is not None:
        _check_containment(estimates.containment, spec)
    check_linear(spec, estimates)
    return (RepeatedFit if spec.residual else UnpenalizedFit)(spec, estimates, rows)


def _family(saved: Any) -> Family:
    name, link, *levels = saved.family
    family, bars = read_family(str(name), link), [column.bar for column in saved.sides]
    assert family is not None
    require(len(levels) > 1 if family.is_ordinal else not levels, "the levels")
    takes = {ZERO_INFLATION: ZeroInflated.takes(family), DISPERSION: Dispersed.takes(family)}
    require(all(map(takes.get, bars)) and bars == sorted(bars, reverse=True), "the family")
    return Ordinal(link, tuple(levels)) if levels else modified(family, saved.sides)


def _check_effects(spec: Specification, effects: Effects) -> None:
    """A fit that failed may hold any numbers, but not any shapes."""
    owners = [column.factor for column in spec.random]
    require(owners == sorted(owners) and set(owners) == {*range(len(spec.groupings))}, "a factor")
    numbers(effects.beta, len(spec.fixed), finite=False)
    numbers(effects.loadings, len(spec.random), None, finite=False)
    numbers(effects.modes, None, len(spec.random), finite=False)
    numbers(effects.extras, len(spec.family.extras), finite=False)
    factors = effects.by_factor()
    require([own.columns for own in factors] == spec.factor_columns, "a factor")
    for grouping, own in zip(spec.groupings, factors, strict=True):
        if grouping.is_known:
            n_cells = math.prod(map(len, grouping.part_levels))
            positions(grouping.combinations, n_cells, len(own.modes))


def _check_rule(rule: Rule, rank: int) -> None:
    method, points = rule
    is_grid = (
        method == QUADRATURE
        and max(points) <= MAX_POINTS
        and math.prod(points) <= MOST_CHOSEN_NODES
    )
    positions(points, max(points) + 1, rank, least=1)
    require(is_grid or method == PROPAGATION, "the nodes")


def _check_containment(containment: Containment, spec: Specification) -> None:
    has_thresholds = spec.family.is_ordinal and len(containment.root) > len(spec.fixed)
    p = len(spec.param_names if has_thresholds else spec.fixed)
    for root in containment.root, *(stratum.root for stratum in containment.strata):
        numbers(root, p, None)
