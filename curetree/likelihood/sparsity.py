"""What a selection of covariates is asked for, and the record that it leaves."""

from typing import NamedTuple

from _modelkit.numerics.compiled import Bools, Floats, Ints
from _modelkit.numerics.penalties import PenaltyShape


class Sparsity(NamedTuple):
    """The penalty on one part of the model."""

    shape: PenaltyShape
    penalized: Bools  # for each column
    lam: float | None  # None to tune it


class PenaltyPath(NamedTuple):
    """A row for each fit, from the sparsest on. Pairs of columns are incidence, then latency."""

    lams: Floats  # NaN for a part without a penalty
    sizes: Ints  # how many penalized coefficients are not zero
    loglik: Floats
    bic: Floats  # of the same covariates refitted without a penalty, with a charge for the search
    converged: Bools
    params: Floats  # on the solver's scale
    best: int
    penalized: Bools  # for each parameter
    dropped: Bools  # the parameters that the final fit holds at zero
    cut_short: bool  # whether the limit on the model's size came while BIC was still falling
    flat: Floats  # orthonormal columns along which the chosen fit has no finite optimum
