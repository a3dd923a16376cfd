"""A mixed model as a record: its columns, its groups and how it reads new rows."""

import dataclasses
import math
from typing import Any

import numpy as np

from _modelkit.design.collinearity import Aliases
from _modelkit.design.model import Model
from _modelkit.formula.lookups import FEW, labels_in
from _modelkit.saving.checks import numbers, positions, require
from _modelkit.saving.designs import design_record, read_design
from _modelkit.saving.groups import Groups, levels_refusal, refuse_groups_in_terms
from _modelkit.saving.rowless import NO_ROWS, Absent, label_without_rows
from _modelkit.saving.values import Record
from hetglmm.design.grouping import Grouping
from hetglmm.design.identifiability import Redundant
from hetglmm.design.matrices import Columns, Matrices
from hetglmm.design.model import MixedModel
from hetglmm.design.recipe import ArrayRecipe, FormulaRecipe
from hetglmm.design.response import Response, read_family
from hetglmm.saving.rows import column_records, read_columns, read_rows


def model_record(model: MixedModel, labelled: set[str]) -> Record:
    """Only the `labelled` parts of the grouping factors keep any of their labels."""
    matrices = model.matrices
    return {
        "family": model.family.name,
        "link": model.family.link,
        "response": matrices.response.name,
        "success": matrices.response.success,
        "fixed": column_records(matrices.fixed.about),
        "random": column_records(matrices.random.about),
        "has_intercept": bool(model.k_constant),
        "random_intercepts": model.random_intercepts,
        "has_offset": model.has_offset,
        "event_counts": model._event_counts,
        "pairs": model.pairs,
        "notes": model.notes,
        "redundant": [
            {"columns": column_records(columns), "weights": own.weights, "slack": own.slack}
            for own, columns in model.redundant
        ],
        "recipe": _recipe_record(model.recipe, labelled),
    }


def refuse_labels_in_terms(model: MixedModel, factors: list[Record], labelled: set[str]) -> None:
    """A file without rows must not get the groups' labels by way of the formula's terms."""
    recipe = model.recipe
    if not isinstance(recipe, FormulaRecipe):
        return
    designs = list(recipe.designs.values())
    parts = [dataclasses.replace(term, categories={}) for term in recipe.parts.values()]
    for grouping, factor in zip(model.groupings, factors, strict=True):
        name, count, is_kept = grouping.name, factor["n_groups"], factor["groups"] is not None
        columns = [frozenset(recipe.parts[code].columns) for code in grouping.parts]
        known = grouping.part_levels if grouping.is_known else [()] * len(columns)
        for code, own, levels in zip(grouping.parts, columns, known, strict=True):
            # In `(1 | arm:patient)` the arms name nobody, and are usually a fixed effect too.
            if len(columns) == 1 or len(levels) > FEW or len(levels) == count:
                labels = frozenset(labels_in(levels, True))
                groups = Groups(name, own, labels, len(levels) or count, code in labelled)
                refuse_groups_in_terms(designs, [*recipe.offsets, *parts], groups)
        if len(columns) > 1:
            _refuse_combinations(recipe, name, frozenset().union(*columns), count, is_kept)


def _refuse_combinations(
    recipe: FormulaRecipe, name: str, columns: frozenset[str], count: int, is_kept: bool
) -> None:
    """Parts with few labels each still name a group when one term has them all."""
    designs = recipe.designs.values()
    terms = [*recipe.offsets, *(term for design in designs for term in design.expressions)]
    whole = [term for term in terms if columns.issubset(term.columns)]
    refuse_groups_in_terms([], whole, Groups(name, columns, frozenset(), count, is_kept))
    for design in [] if is_kept else designs:
        for block in design.blocks:
            coded = [design.variables[code] for code in block.term if code in design.levels]
            read = {column for variable in coded for column in variable.expression.columns}
            if columns <= read and math.prod(len(v.levels or ()) for v in coded) >= count:
                raise ValueError(levels_refusal(block.label, name))


def fill_model(model: MixedModel, record: Record) -> None:
    """Set what `MixedModel`'s constructor would, without screening or checking the rows again."""
    own, rows = record["model"], record["rows"]
    family = read_family(own["family"], own["link"])
    assert family is not None
    model.family, model.pairs, model.notes = family, own["pairs"], own["notes"]
    model.random_intercepts, model.has_offset = own["random_intercepts"], own["has_offset"]
    model.redundant = tuple(map(_read_redundant, own.get("redundant", ())))
    model.recipe = _read_recipe(own["recipe"])
    model.groupings = tuple(map(_read_grouping, record["factors"]))
    response = Response(own["response"], family, NO_ROWS, NO_ROWS, own["success"])
    fixed, random = (Columns(NO_ROWS, read_columns(own[part])) for part in ("fixed", "random"))
    owners = [column.factor for column in random.about]
    require(owners == sorted(owners) and set(owners) == {*range(len(model.groupings))}, "a factor")
    model.matrices = Matrices(response, fixed, random, NO_ROWS, NO_ROWS, NO_ROWS)
    if rows is None:
        model.unscreened, model._event_counts = NO_ROWS, own.get("event_counts")
        label_without_rows(model, response.name, fixed.names, int(own["has_intercept"]))
    else:
        counts = [len(grouping.combinations) for grouping in model.groupings]
        model.matrices, model.unscreened = read_rows(rows, model.matrices, counts)
        y, X = model.matrices.response.y, model.matrices.fixed.values
        Model.__init__(model, y, X, rows["index"], [response.name], fixed.names)
    model.param_names = model.data.param_names = list(record["params"].index)


def _read_redundant(record: Record) -> Redundant:
    columns, slack = read_columns(record["columns"]), numbers(record["slack"], None)
    names, n_kept = [column.name for column in columns], len(columns) - len(slack)
    weights = numbers(record["weights"], n_kept, len(slack))
    return Redundant(Aliases(names[:n_kept], names[n_kept:], weights, slack), columns)


def groups_record(grouping: Grouping) -> Record:
    """Each part's labels, and each group's position among them."""
    shape = tuple(map(len, grouping.part_levels))
    return {
        "labels": [list(levels) for levels in grouping.part_levels],
        "positions": np.array(np.unravel_index(grouping.combinations, shape)),
    }


def _read_grouping(record: Record) -> Grouping:
    name, parts, groups = record["name"], tuple(record["parts"]), record["groups"]
    if groups is None:
        withheld: Any = Absent(
            f"The labels and effects of {name!r} were left out of these results, as patients' "
            "data. To keep them, use save(path, group_effects=True), or save(path, rows=True) if "
            "each group is one row."
        )
        return Grouping(name, parts, withheld, withheld)
    shape = tuple(map(len, groups["labels"]))
    places = positions(groups["positions"], math.prod(shape), len(parts), record["n_groups"])
    labels = tuple(map(tuple, groups["labels"]))
    return Grouping(name, parts, labels, np.ravel_multi_index(tuple(places), shape))


def _recipe_record(recipe: FormulaRecipe | ArrayRecipe, labelled: set[str]) -> Record:
    if isinstance(recipe, ArrayRecipe):
        return {
            "kind": "arrays",
            "exog": recipe.fixed_names,
            "groups": recipe.factors,
            "random": recipe.random_names,
            "exog_re": recipe.exog_re_names,
            "takes_offset": recipe.has_offset,
        }
    fixed, *bars = (design_record(design) for _, design in sorted(recipe.designs.items()))
    return {
        "kind": "formula",
        "fixed": fixed,
        "bars": bars,
        "offsets": list(recipe.offsets),
        "parts": {
            code: term if code in labelled else dataclasses.replace(term, categories={})
            for code, term in recipe.parts.items()
        },
        "factors": {name: list(parts) for name, parts in recipe.factors.items()},
    }


def _read_recipe(record: Record) -> FormulaRecipe | ArrayRecipe:
    if record["kind"] == "arrays":
        names = record["exog"], record["groups"], record["random"], record["exog_re"]
        return ArrayRecipe(*names, record["takes_offset"])
    return FormulaRecipe(
        dict(enumerate(map(read_design, [record["fixed"], *record["bars"]]), start=-1)),
        tuple(record["offsets"]),
        record["parts"],
        {name: tuple(parts) for name, parts in record["factors"].items()},
    )
