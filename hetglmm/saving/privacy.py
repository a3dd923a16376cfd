"""A mixed model's fit without what it knows of single patients."""

import dataclasses
import math

from _modelkit.design.grouping import Grouping
from _modelkit.design.matrix import Design
from _modelkit.formula.lookups import FEW, labels_in
from _modelkit.saving.groups import GroupLabels, levels_refusal, refuse_groups_in_terms
from _modelkit.saving.hazards import refuse_small_strata
from _modelkit.saving.terms import refuse_rows_in_terms
from hetglmm.design.recipe import FormulaRecipe
from hetglmm.inference.fitted import MixedFit
from hetglmm.saving.hazards import blurred


def without_rows(fit: MixedFit, group_effects: bool = False) -> MixedFit:
    """Also without the groups, unless `group_effects`. A term that holds either is refused."""
    spec, effects = fit.spec, fit.effects._replace(modes=fit.effects.modes.copy())
    n_rows = math.inf if fit.rows is None else len(fit.rows.index)  # `nobs` sums the weights
    groupings = []
    for grouping, own in zip(spec.groupings, effects.by_factor(), strict=True):
        # With a group for each row, the labels and effects are the rows' own.
        if not (group_effects and len(own.modes) < n_rows):
            grouping, own.modes[:] = Grouping(grouping.name, grouping.parts), 0.0
        groupings.append(grouping)
    recipe, strata = spec.recipe, spec.survival and spec.survival.strata
    if strata and fit.rows is not None:
        refuse_small_strata(strata, fit.matrices.risk_sets.times.stratum, fit.matrices.frequencies)
    if isinstance(recipe, FormulaRecipe):
        labelled = {part for grouping in groupings if grouping.is_known for part in grouping.parts}
        named = {v.expression.code: v for v in strata.variables} if strata else {}
        # Strata keep their labels, as a term keeps its levels.
        whole = recipe._replace(designs=recipe.designs | {-9: Design(named, [])})
        for before, after, own in zip(spec.groupings, groupings, effects.by_factor(), strict=True):
            _refuse_labels(whole, before, len(own.modes), after.is_known, labelled)
        if (residual := spec.residual) is not None:
            is_kept = labelled.issuperset(residual.subjects.parts)
            _refuse_labels(whole, residual.subjects, residual.n_subjects, is_kept, labelled)
        parts = {
            code: term if code in labelled else dataclasses.replace(term, categories={})
            for code, term in recipe.parts.items()
        }
        recipe = recipe._replace(parts=parts)
        variables = (v for design in whole.designs.values() for v in design.variables.values())
        refuse_rows_in_terms(variables, [*recipe.offsets, *parts.values()], fit.estimates.nobs)
    spec = dataclasses.replace(spec, groupings=tuple(groupings), recipe=recipe)
    if (residual := spec.residual) is not None:
        subjects = Grouping(residual.subjects.name, residual.subjects.parts)
        spec = dataclasses.replace(spec, residual=residual._replace(subjects=subjects))
    estimates = dataclasses.replace(fit.settled(), effects=effects, typical=fit.typical)
    if spec.survival is not None and fit.rows is not None:
        baseline, errors = blurred(fit)
        estimates = dataclasses.replace(estimates, baseline=baseline, baseline_errors=errors)
    return type(fit)(spec, estimates, None)


def _refuse_labels(
    recipe: FormulaRecipe, grouping: Grouping, count: int, is_kept: bool, labelled: set[str]
) -> None:
    """The labels of a factor's `count` groups must not return by way of the formula's terms."""
    designs = list(recipe.designs.values())
    parts = [dataclasses.replace(term, categories={}) for term in recipe.parts.values()]
    columns = [frozenset(recipe.parts[code].columns) for code in grouping.parts]
    known = grouping.part_levels or [()] * len(columns)
    for code, own, levels in zip(grouping.parts, columns, known, strict=True):
        # In `(1 | arm:patient)` the arms name nobody, and are usually a fixed effect too.
        if len(columns) == 1 or len(levels) > FEW or len(levels) == count:
            labels = frozenset(labels_in(levels, True))
            groups = GroupLabels(grouping.name, own, labels, len(levels) or count, code in labelled)
            refuse_groups_in_terms(designs, [*recipe.offsets, *parts], groups)
    if len(columns) > 1:
        _refuse_combinations(recipe, grouping.name, frozenset().union(*columns), count, is_kept)


def _refuse_combinations(
    recipe: FormulaRecipe, name: str, columns: frozenset[str], count: int, is_kept: bool
) -> None:
    """Parts with few labels each still name a group when one term has them all."""
    designs = recipe.designs.values()
    terms = [*recipe.offsets, *(term for design in designs for term in design.expressions)]
    whole = [term for term in terms if columns.issubset(term.columns)]
    refuse_groups_in_terms([], whole, GroupLabels(name, columns, frozenset(), count, is_kept))
    for design in [] if is_kept else designs:
        for block in design.blocks:
            coded = [design.variables[code] for code in block.term if code in design.levels]
            read = {column for variable in coded for column in variable.expression.columns}
            if columns <= read and math.prod(len(v.levels or ()) for v in coded) >= count:
                raise ValueError(levels_refusal(block.label, name))
