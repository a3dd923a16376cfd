"""What a parametric latency must say of itself. Fitting, reports and saving follow from it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from numpy.typing import ArrayLike

from _modelkit.numerics.compiled import Floats

RowDerivatives = tuple[ArrayLike, ArrayLike, ArrayLike]


class Distribution(NamedTuple):
    """The law of an event time, given a linear predictor η and ancillary parameters.

    All are unbounded: a positive parameter is given by its log. The functions take the log of the
    time, η, and the vector of ancillary parameters; the first two broadcast together.
    """

    name: str  # in formulas and saved files
    title: str
    ancillary: tuple[str, ...]
    proportional: bool  # whether exp(η) multiplies the hazard; if not, it multiplies the time
    # From the mean and the spread of the events' log times to η and the ancillary parameters.
    start: Callable[[float, float], Sequence[float]]
    # The cumulative hazard H, and the log of its derivative H′ in log time.
    hazards: Callable[[Floats, Floats, Floats], tuple[Floats, Floats]]
    # Also takes each row's weighted event d and exposure w. Gives the gradient of H, then the
    # gradient and Hessian of d log H′ − w H: in η and the ancillary parameters, with rows last.
    derivatives: Callable[[Floats, Floats, Floats, Floats, Floats], RowDerivatives]
    # Optional: makes a Newton step independent of the unit of time. From a typical log time, the
    # ancillary parameters and their step, to what the intercept gives up and its Hessian at 0.
    curve: Callable[[float, Floats, Floats], tuple[float, Floats | float]] | None = None
