"""Whether the subjects and visits can support a residual structure."""

import warnings

import numpy as np
from statsmodels.tools.sm_exceptions import SpecificationWarning

from _modelkit.data.values import listing
from _modelkit.design.grouping import straddling
from _modelkit.formula.syntax import formula_error, sides
from _modelkit.limits import CELLS, refuse_over
from _modelkit.mixed.linear.fit import undetermined
from _modelkit.mixed.linear.projection import check_size
from _modelkit.mixed.linear.visits import distinct_rows
from hetglmm.design.intake import Intake
from hetglmm.design.residual import MAX_VISITS, Residual
from hetglmm.design.residual_syntax import pasted_terms, remedy
from hetglmm.design.specification import FittedRows, Specification

MAX_OUTER_EFFECTS = 1_500


def with_pasted_checked(intake: Intake) -> Intake:
    """`us(visit | id)` in a formula is a random effect, seldom meant where no visit repeats."""
    formula, matrices = intake.formula or "", intake.matrices
    for term in pasted_terms(sides(formula)[1]) if "us" in formula else ():
        for grouping, own in zip(intake.groupings, matrices.by_factor(), strict=True):
            is_visit = np.array([column.term == term.visit for column in own.random.about])
            if set(grouping.parts) != set(term.codes[1:]) or not is_visit.any():
                continue
            first, visit = distinct_rows(own.random.values[:, is_visit] + 0.0)
            is_single = len(np.unique(own.groups * len(first) + visit)) == len(visit)
            if not (is_single and own.response.family.is_linear and own.frequencies.max() == 1):
                continue
            if len(own.random.about) >= len(first):
                raise formula_error(remedy(term), formula, "us")
            if len(first) <= min(MAX_VISITS, len(visit) / 2):
                note = (
                    f"{term.visit!r} holds numbers, so us(...) in the formula is a random slope, "
                    f"as in glmmTMB. For that, write ({term.visit} | {grouping.name}). For an "
                    f'unstructured covariance of the visits, as in mmrm, write residual="{term}".'
                )
                warnings.warn(note, SpecificationWarning, stacklevel=3)
                return intake._replace(notes=(*intake.notes, note))
    return intake


def check_structure(spec: Specification, rows: FittedRows) -> None:
    """Refuse what is not fitted, and variances that no response could determine."""
    residual = spec.residual
    assert residual is not None
    if spec.screens:
        raise ValueError(
            "Screening for pairs takes the rows as independent, so it does not go with residual=. "
            "Name the pairs with tsp(pairs=...)."
        )
    _check_factors(spec, residual, rows)
    _check_seen(residual, rows)
    data, names = rows.subjects, spec.param_names[len(spec.fixed) :]
    size = data.n_subjects * data.n_inner * (data.n_inner + data.n_fixed)
    what = "numbers (subjects times visits, times visits and columns)"
    refuse_over(CELLS // 5, size, what, "Use fewer visits or fixed effects.")
    fewer = "Use fewer effects, or a structure with fewer parameters."
    check_size(data.n_fixed, data.width - data.n_fixed, MAX_OUTER_EFFECTS, len(names), fewer)
    if not (flat := undetermined(data)).any():
        return
    involved, n_entries = np.array(names)[flat].tolist(), len(names) - residual.structure.size
    if flat[:n_entries].any() and flat[n_entries:].any():
        owners = [spec.random[row].factor for row in data.frame.layout.rows[flat[:n_entries]]]
        raise ValueError(
            f"The random effects of {spec.groupings[owners[0]].name!r} cannot be told from the "
            f"residual structure {residual.term}: either can stand in for the other, in "
            f"{listing(involved)}. Leave those random effects out, since the structure already "
            "holds them. ar1 can stand beside a subject's own intercept, given three visits."
        )
    raise ValueError(
        f"These rows cannot determine {listing(involved)} in {residual.term}: too few subjects "
        "have those visits, beside the fixed effects. Merge or leave out sparse visits, or use a "
        "structure with fewer parameters."
    )


def _check_factors(spec: Specification, residual: Residual, rows: FittedRows) -> None:
    matrices = rows.matrices
    assert matrices.visits is not None
    for grouping, codes in zip(spec.groupings, matrices.codes, strict=True):
        if len(subjects := straddling(matrices.visits.subject, codes)):
            split = residual.subjects.levels[subjects]
            raise ValueError(
                f"{grouping.name!r} changes within subjects {listing(split)} of "
                f"{residual.subjects.name!r}, but beside residual= each grouping factor must hold "
                "whole subjects, as a centre does. Make it a fixed effect, or leave residual= out. "
                f"If subjects' labels are reused, write {grouping.name}:{residual.subjects.name} "
                "after the bar."
            )


def _check_seen(residual: Residual, rows: FittedRows) -> None:
    """Each parameter needs a subject with the visits that show it."""
    assert rows.matrices.visits is not None
    structure, term = residual.structure, residual.term
    seen = rows.matrices.visits.take(rows.matrices.response.trials > 0).table(1.0)
    place, pairs = structure.entries()[0].copy(), seen.T @ seen
    place[np.diag_indices(len(place))] = structure.sd_of
    counts = np.bincount(place[place >= 0], pairs[place >= 0], structure.size)
    if not counts[structure.n_sds :].any():
        raise ValueError(
            f"Each level of {residual.subjects.name!r} has one row, so {term} has no correlation "
            "to estimate. Name the subjects after the bar, or leave residual= out."
        )
    if unseen := np.array(residual.names)[counts == 0].tolist():
        raise ValueError(
            f"No subject has the visits that would show {listing(unseen)}, so {term} cannot be "
            "estimated. Merge or leave out sparse visits, or use ar1 or cs."
        )
