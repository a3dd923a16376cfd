"""σ as a side predictor, for the families whose log density is otherwise divided by σ²."""

from collections.abc import Callable, Mapping
from typing import Any

from _modelkit.families.family import Dispersion, SideTerms, Terms
from _modelkit.families.series import scaled
from _modelkit.numerics.addresses import built_on
from _modelkit.numerics.compiled import Floats

# From the side predictor and the prior weight: the precision and the slope of its log, then the
# normalizer with its two derivatives.
Scaling = tuple[float, float, float, float, float]


def scaled_dispersion(
    name: str, rows: Mapping[str, Any], scaling: Callable[[float, float], Scaling], power: float
) -> Dispersion:
    """The kernels read the prior weight as a known side, since it must not multiply log σ."""
    terms = {link: _terms(row, scaling) for link, row in rows.items()}
    slopes = {link: _side_terms(row, scaling) for link, row in rows.items()}
    return Dispersion(name, terms, slopes, power)


def _terms(row: Any, scaling: Any) -> Callable[..., Terms]:
    def rescaled(y: float, eta: float, sides: Floats) -> Terms:
        own = scaling(sides[0], sides[1])
        return scaled(row(y, eta, sides), own[0], own[2] / sides[1])

    return built_on(rescaled, row)


def _side_terms(row: Any, scaling: Any) -> Callable[..., SideTerms]:
    def in_scale(y: float, eta: float, sides: Floats, one: int, other: int) -> SideTerms:
        (precision, rate, _, slope, bend), t = scaling(sides[0], sides[1]), row(y, eta, sides)
        a = scaled(t, rate * precision, slope / sides[1])
        b = scaled(t, rate * rate * precision, bend / sides[1])
        return a[0], a[1], a[2], a[3], b[0], b[1], b[2]

    return built_on(in_scale, row)
