"""What a file holds of correlated residuals and of Kenward and Roger's tests, and its checks."""

import numpy as np

from _modelkit.mixed.linear.structure import KINDS
from _modelkit.mixed.linear.visits import Visits
from _modelkit.saving.checks import numbers, positions, require
from _modelkit.saving.values import Record
from hetglmm.design.residual import MAX_VISITS
from hetglmm.design.specification import Specification
from hetglmm.inference.unpenalized import UnpenalizedEstimates


def read_visits(record: Record, spec: Specification) -> Visits | None:
    if spec.residual is None:
        return None
    structure, n, own = spec.residual.structure, len(record["index"]), record["visits"]
    subject = positions(own["subject"], len(spec.residual.subjects.combinations), n)
    cell = positions(own["cell"], structure.n_cells, n)
    seen = (subject * structure.n_cells + cell)[numbers(record["trials"], n) > 0]
    require(len(np.unique(seen)) == len(seen), "a repeated visit")
    return Visits(structure, subject, cell)


def check_linear(spec: Specification, estimates: UnpenalizedEstimates) -> None:
    p = len(spec.fixed)
    if (own := estimates.kenward_roger) is not None:
        for square in own.spread, own.plain.basis, own.plain.cov_fixed:
            numbers(square, p, p, finite=False)
        numbers(own.plain.slopes, len(own.plain.cov_variances), p, p, finite=False)
    if spec.residual is not None:
        structure = spec.residual.structure
        is_known = structure.kind in KINDS and 2 <= structure.n_cells <= MAX_VISITS
        require(is_known and spec.family.is_linear, "the residual structure")
        numbers(estimates.effects.residual, structure.size, finite=False)
        require(estimates.satterthwaite and estimates.fixed_covariance, "the degrees of freedom")
