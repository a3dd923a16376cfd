"""A model's correlated residuals: its subjects and visits, and the names of its parameters."""

import warnings
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from statsmodels.tools.sm_exceptions import SpecificationWarning

from _modelkit.data.values import find_levels, listing
from _modelkit.design.frame import Frame
from _modelkit.design.grouping import Grouping, learn_groupings, straddling
from _modelkit.families.extras import SIGMA
from _modelkit.limits import refuse_over
from _modelkit.mixed.linear.structure import Structure
from _modelkit.mixed.linear.visits import Visits
from _modelkit.numerics.compiled import Bools, Ints
from hetglmm.design.residual_syntax import ResidualTerm
from hetglmm.design.response import Response
from hetglmm.design.visit_order import read_schedule

MAX_VISITS = 100
MAX_OWN_VISITS = 50  # where visits or lags have parameters of their own
MAX_PARAMETERS = 500


class Residual(NamedTuple):
    """What a fit keeps of them, once the rows are gone."""

    term: ResidualTerm
    visits: tuple[Hashable, ...]
    arms: tuple[Hashable, ...]  # empty if all subjects share one covariance
    subjects: Grouping
    n_subjects: int

    @property
    def structure(self) -> Structure:
        return Structure(self.term.kind, len(self.visits), max(len(self.arms), 1))

    @property
    def names(self) -> list[str]:
        """Of the parameters, in the structure's order."""
        structure, visits = self.structure, [f"{self.term.visit}={v}" for v in self.visits]
        arms = [f" | {self.term.arm}={arm}" for arm in self.arms] or [""]
        correlations = [f"lag {lag + 1}" for lag in range(structure.n_correlations)]
        if structure.form == "us":
            correlations = [f"{a}, {b}" for k, b in enumerate(visits) for a in visits[:k]]
        elif structure.form == "cs":
            correlations = ["Residual"]
        sds = visits if structure.is_heterogeneous else ["Residual"]
        names = [f"sd({own}{arm})" for arm in arms for own in sds]
        assert structure.n_sds > 1 or names == [SIGMA.name]
        return names + [f"corr({own}{arm})" for arm in arms for own in correlations]


def read_visits(
    term: ResidualTerm | None, frame: Frame, response: Response, notes: list[str], has_sides: bool
) -> tuple[Residual | None, Visits | None]:
    """Any doubt about the visits is a warning, and joins the `notes`."""
    if term is None:
        return None, None
    _check_model(frame, response, has_sides)
    needs_order = Structure(term.kind, 0).is_ordered
    visit, labels, doubt = read_schedule(frame, term.visit, term.kind, needs_order)
    name = ":".join(term.subject)
    (subjects,), (subject,) = learn_groupings({name: {c: frame.values(c) for c in term.subject}})
    arm, arms = find_levels(frame.values(term.arm)) if term.arm else (0 * visit, ())
    counted = response.trials > 0
    n_subjects = np.count_nonzero(np.bincount(subject[counted]))
    residual = Residual(term, labels, arms, subjects, int(n_subjects))
    _check_size(residual)
    _check_subjects(residual, subject, visit, arm, counted)
    if doubt:
        warnings.warn(doubt, SpecificationWarning, stacklevel=4)
        notes.append(doubt)
    return residual, Visits(residual.structure, subject, arm * len(labels) + visit)


def _check_model(frame: Frame, response: Response, has_sides: bool) -> None:
    family = response.family
    if not family.is_linear:
        raise ValueError(
            f"residual= is for linear models, but {response.name!r} is fitted by the {family.name} "
            f"family with the {family.link} link. Use family='gaussian', or leave residual= out "
            "and give each subject random effects."
        )
    if has_sides:
        raise ValueError(
            "residual= does not go with dispersion= or zero_inflation=. For a variance at each "
            "visit use us, ar1h, csh or toeph, and for one in each arm write (visit | arm / id)."
        )
    if frame.frequencies.max() > 1:
        raise ValueError(
            "freq_weights above 1 would repeat a visit within a subject, and residual= takes one "
            "row for each. Repeat whole subjects under new labels, or use weights= for a row that "
            "is the mean of several."
        )


def _check_size(residual: Residual) -> None:
    term, structure = residual.term, residual.structure
    if structure.n_visits < 2:
        raise ValueError(
            f"{term.visit!r} has one level, {listing(residual.visits)}, so no residuals can be "
            "correlated. Leave residual= out."
        )
    remedy = f"If {term.visit!r} holds exact times, group them into the scheduled visits."
    what = "visits" + " (counting each arm's)" * bool(term.arm)
    refuse_over(MAX_VISITS, structure.n_cells, what, remedy)
    remedy = "Use a structure with fewer parameters, such as ar1."
    if term.kind not in ("ar1", "cs"):
        refuse_over(MAX_OWN_VISITS, structure.n_cells, f"{what} for {term.kind}", remedy)
    refuse_over(MAX_PARAMETERS, structure.size, f"parameters in {term}", remedy)


def _check_subjects(
    residual: Residual, subject: Ints, visit: Ints, arm: Ints, counted: Bools
) -> None:
    term, size = residual.term, len(residual.visits)
    cells, counts = np.unique((subject * size + visit)[counted], return_counts=True)
    if counts.max(initial=0) > 1:
        who, when = np.divmod(cells[counts > 1], size)
        remedy = "give each subject its own" if term.arm else "write centre:id after the bar"
        raise ValueError(
            f"Subject {listing(residual.subjects.levels[who[:1]])} of {residual.subjects.name!r} "
            f"has more than one row at {term.visit} = {residual.visits[when[0]]!r} ({len(who):,} "
            f"such visits in all), but {term} takes one row for each visit. Remove or average the "
            f"repeats. If labels are reused between centres or arms, {remedy}."
        )
    if term.arm and len(split := straddling(subject, arm)):
        raise ValueError(
            f"Subjects {listing(residual.subjects.levels[split])} are in more than one level of "
            f"{term.arm!r}, but {term} needs each in one. Give different subjects different "
            f"labels, or leave {term.arm} out of residual=."
        )
