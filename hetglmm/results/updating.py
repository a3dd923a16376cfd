"""R's `update`: `. ~ . + x - (1 | g)` for a formula with bars, and a refit on fewer genes."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, cast

import pandas as pd
from statsmodels.tools.sm_exceptions import SpecificationWarning

from _modelkit.data.values import listing
from _modelkit.design.table import Table
from _modelkit.design.updating import Source, has_dot, new_sides, updated_terms, with_dots_as
from _modelkit.formula.bars import updated_bars
from _modelkit.formula.survival import strata_apart
from _modelkit.formula.syntax import (
    factors_in,
    sides,
    split_bars,
    split_call,
)
from hetglmm.design.formula import MixedFormula, read_formula
from hetglmm.design.intake import Intake
from hetglmm.design.model import MixedModel, respecified
from hetglmm.design.pairs import pair_term
from hetglmm.design.residual_syntax import read_residual
from hetglmm.genes.platforms import PLATFORM, near_matches, on_platform, platform_genes
from hetglmm.tuning.selector import Selector

UNCHANGED = ". ~ ."


def updated_model(
    model: MixedModel, formula: str, genes: Any, scope: Mapping[str, Any], changes: dict[str, Any]
) -> Any:
    """The model that `update` fits. `changes` are arguments of `from_formula`."""
    platform = None if genes is None else platform_genes(genes)
    is_saved = model.formula is not None and model.source is None
    if platform is not None and is_saved and formula == UNCHANGED and not changes:
        return _from_saved_rows(model, platform)
    old, source = model.recall(changes)
    if "family" in changes and "link" in source.keywords:
        changes.setdefault("link", None)  # The old link belonged to the old family.
    gone: list[str] = []
    if platform is not None:
        source, gone = _on_platform(model, old, source, platform)
    new = updated_formula(old, formula, source, scope)
    if gone:
        _refuse_leftovers(new, source, scope, gone)
    rebuilt = source.rebuild(type(model).from_formula, new, scope, changes)
    if PLATFORM in source.variables:
        rebuilt.source.variables[PLATFORM] = source.variables[PLATFORM]
    if gone:
        notes = [*rebuilt.notes, f"Refitted without what another platform lacks: {listing(gone)}."]
        return respecified(rebuilt, dataclasses.replace(rebuilt.spec, notes=notes))
    return rebuilt


def _on_platform(
    model: MixedModel, formula: str, source: Source, platform: frozenset[str]
) -> tuple[Source, list[str]]:
    """The source with fewer genes in `tsp`, or else in `cols`; and those that left `cols`."""
    if term := model.matrices.unscreened.pair_term:
        _warn_of_near_matches(term.genes, platform)
        both = platform & source.variables.get(PLATFORM, platform)
        return source._replace(variables=source.variables | {PLATFORM: both}), []
    fixed, bars = split_bars(sides(formula)[1])
    codes = [code for text in (fixed, *(bar.effects for bar in bars)) for code in factors_in(text)]
    calls = [call for call in map(split_call, codes) if call and call.name == "cols"]
    table = Table(source.data, formula, source.variables)
    variables = [call.args[0] for call in calls if call.args[0] in source.variables]
    lists = {name: table.column_names(name, "cols") for name in variables}
    if not lists:
        raise ValueError(
            "genes= needs a formula with tsp(...), or with cols(names) where names is a variable. "
            "To leave other terms out, use update('. ~ . - term')."
        )
    # A list of which the platform has nothing holds covariates, such as age and sex.
    shared = {key: own for key, own in lists.items() if not platform.isdisjoint(own)}
    names = list(dict.fromkeys(name for own in (shared or lists).values() for name in own))
    _warn_of_near_matches(names, platform)
    if not shared:
        raise ValueError(f"genes= has none of {listing(names)}. Name the genes as in the fit.")
    kept = {key: [name for name in own if name in platform] for key, own in shared.items()}
    return source._replace(variables=source.variables | kept), sorted(set(names) - platform)


def _refuse_leftovers(
    formula: str, source: Source, scope: Mapping[str, Any], gone: list[str]
) -> None:
    table = Table(source.data, formula, source.over(scope))
    if left := sorted(set(table.columns_of(_parsed(table, source).codes)).intersection(gone)):
        raise ValueError(
            f"The formula also uses {listing(left)} outside cols(...), but genes= lacks them. "
            "Give update a formula without them."
        )


def _from_saved_rows(model: MixedModel, platform: frozenset[str]) -> MixedModel:
    """Saved rows hold the order of the genes in each sample, which is all that screening reads."""
    if model.rows is None or not (term := model.matrices.unscreened.pair_term):
        raise ValueError(
            "A refit on other genes needs the patients' genes, which these results do not hold. "
            "Update the original results, or save a fit that has a tsp(...) term with "
            "save(path, rows=True)."
        )
    _warn_of_near_matches(term.genes, platform)
    names, pairs, notes = on_platform(list(term.genes), term.given, platform)
    ranks = pd.DataFrame(term.ranks, columns=term.genes)[sorted(names)]
    term = pair_term(term.code, ranks, term.top, term.disjoint, pairs, term.screen)
    # The last note is on collinear columns, if there were any, and the new model makes its own.
    earlier = model.notes[:-1] if model.spec.redundant else model.notes
    intake = Intake(
        dataclasses.replace(model.matrices.unscreened, pair_term=term),
        model.rows.index,
        model.spec.groupings,
        model.spec.recipe,
        model.n_incomplete,
        model.formula,
        (*earlier, *notes),
        survival=model.spec.survival,
        residual=model.spec.residual,
    )
    options, build = model.spec.options, cast(Any, type(model))
    return build(intake, **(options.keywords if isinstance(options, Selector) else {}))


def _warn_of_near_matches(names: Iterable[str], platform: frozenset[str]) -> None:
    if near := near_matches(sorted(set(names) - platform), platform, 6):
        message = f"The refit leaves out the genes whose names are not in genes=. {near}"
        warnings.warn(message, SpecificationWarning, stacklevel=5)


def _parsed(table: Table, source: Source) -> MixedFormula:
    weights = (source.keywords.get(name) for name in ("freq_weights", "weights"))
    residual = read_residual(source.keywords.get("residual"))
    return read_formula(table, [name for name in weights if isinstance(name, str)], residual)


def updated_formula(old: str, new: str, source: Source, scope: Mapping[str, Any]) -> str:
    """`new`, with each dot written out."""
    (old_left, old_right), (left, right) = sides(old), new_sides(new)
    left = with_dots_as(left, old_left)
    if right == "." or not has_dot(right):
        return f"{left} ~ {with_dots_as(right, old_right)}"
    table = Table(source.data, old, source.over(scope))
    parsed = _parsed(table, source)
    apart = [*parsed.offsets, *(f"strata({code})" for code in parsed.strata)]
    before = parsed.fixed._replace(terms=(*parsed.fixed.terms, *((code,) for code in apart)))
    fixed, bars = updated_bars(right, split_bars(old_right)[1], new)
    terms = updated_terms(strata_apart(fixed), before, table)
    return f"{left} ~ {' + '.join([terms, *bars])}"
