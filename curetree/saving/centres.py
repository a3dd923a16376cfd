"""What a file keeps of the centres, whose labels and effects may be patients' data."""

import dataclasses

from _modelkit.design.grouping import Grouping
from _modelkit.design.matrix import Design
from _modelkit.formula.lookups import FEW, labels_in
from _modelkit.saving.checks import numbers, require
from _modelkit.saving.groups import GroupLabels, refuse_groups_in_terms
from curetree.centres.fitting import centred
from curetree.centres.latency import Centred
from curetree.design.specification import Specification
from curetree.inference.fitted import CureEstimates, FittedCure
from curetree.likelihood.parts import CureFit, Parts


def without_groups(fit: FittedCure, group_effects: bool) -> FittedCure:
    """Without the centres, unless `group_effects`. A term that holds their labels is refused."""
    if (design := fit.spec.random) is None:
        return fit
    are_kept = group_effects and design.grouping.is_known
    _refuse_labels(fit, are_kept)
    if are_kept:
        return fit

    def anonymous(one: CureFit | Parts) -> Parts:
        return Parts(one.incidence, centred(one).anonymous())

    estimates = fit.estimates.with_parts(anonymous)
    if (variation := estimates.variation) is not None and variation.rates is not None:
        variation = variation._replace(rates=variation.rates.anonymous())
    design = design._replace(
        grouping=Grouping(design.name, design.grouping.parts),
        expressions=tuple(dataclasses.replace(part, categories={}) for part in design.expressions),
    )
    estimates = dataclasses.replace(estimates, variation=variation, observed=fit.observed)
    return FittedCure(fit.spec._replace(centres=design), estimates, fit.rows)


def _refuse_labels(fit: FittedCure, are_kept: bool) -> None:
    design, count = fit.spec.random, fit.estimates.n_centres
    assert design is not None
    columns = [part.columns for part in fit.spec.parts.values()]
    designs = [*filter(None, (own.design for own in columns)), *design.designs]
    for strata in filter(None, (own.strata for own in columns)):
        designs.append(Design({v.expression.code: v for v in strata.variables}, []))
    parts = [dataclasses.replace(part, categories={}) for part in design.expressions]
    known = design.grouping.part_levels or [()] * len(parts)
    for part, levels in zip(parts, known, strict=True):
        # In `(1 | arm:centre)` the arms name nobody, and are usually a fixed effect too.
        if len(parts) == 1 or len(levels) > FEW or len(levels) == count:
            labels = frozenset(labels_in(levels, True))
            groups = design.name, frozenset(part.columns), labels, len(levels) or count, are_kept
            refuse_groups_in_terms(designs, parts, GroupLabels(*groups))


def check_centres(spec: Specification, estimates: CureEstimates) -> None:
    """That the arrays of a loaded fit agree on the numbers of effects and of parameters."""
    (incidence, latency), design = estimates.parts[:2], spec.random
    size = len(incidence.params) + len(latency.params)
    require(isinstance(latency, Centred) == (design is not None), "the random effects")
    require(len(estimates.spread.root) == len(estimates.spread.flat) == size, "the covariance")
    if (sandwich := estimates.sandwich) is not None:
        height, width = numbers(sandwich.axes, None, None).shape
        require(height >= size, "the covariance")
        numbers(sandwich.meat, width, None)
        numbers(sandwich.forms, None, width, width)
    if design is not None and isinstance(latency, Centred):
        rank, count = len(design.names), len(design.grouping.combinations)
        numbers(design.axes, rank, rank)
        numbers(design.blocks, rank)
        numbers(latency.effects.modes, count, rank)
        require(estimates.variation and len(estimates.variation.curves) == rank, "the variances")
