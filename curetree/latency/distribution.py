"""What a parametric latency must say of itself. Fitting, reports and saving follow from it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from _modelkit.numerics.compiled import Floats

# No maximum has an event at such a hazard, and a censored row there is cured to every digit.
LARGEST_EXPONENT = 150.0

Predictors = Sequence[Any]  # η, then each ancillary parameter: a number, or an array of rows


class RowDerivatives(NamedTuple):
    """In the predictors. Each entry is a number or an array of rows."""

    of_cumhaz: Predictors
    of_log_rate: Predictors
    second: Sequence[Predictors]  # of d log H′ − w H; the lower triangle


class Hazards(NamedTuple):
    cumhaz: Floats  # H
    log_rate: Floats  # the log of H′, its derivative in log time
    derivatives: Callable[[Floats, Floats], RowDerivatives]  # from the events d and exposures w


class Distribution(NamedTuple):
    """The law of an event time, given a linear predictor η and ancillary parameters.

    All are unbounded: a positive parameter is given by its log. The first ancillary one is the
    shape, which may have covariates too.
    """

    name: str  # in formulas and saved files
    title: str
    ancillary: tuple[str, ...]
    proportional: bool  # whether exp(η) multiplies the hazard; if not, it multiplies the time
    # From the mean and the spread of the events' log times to η and the ancillary parameters.
    start: Callable[[float, float], Sequence[float]]
    hazards: Callable[[Floats, Predictors], Hazards]  # of log times, which broadcast with the rest
    # Makes a Newton step independent of the unit of time. From a typical log time, the ancillary
    # parameters and their step, to what the intercept gives up and its Hessian at 0.
    curve: Callable[[float, Floats, Floats], tuple[float, Floats | float]] | None = None
    knots: tuple[float, ...] = ()  # log times that it took from the data
    reporting: Floats | None = None  # from the intercept and ancillary parameters to those shown
    positive: Floats | None = None  # combinations of the ancillary ones that must be over 0
