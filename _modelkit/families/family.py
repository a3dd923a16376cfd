"""What a family says of itself. The engines and the results know nothing else about it."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from _modelkit.families.extras import SIGMA, Chain, Extra
from _modelkit.families.links import LINKS
from _modelkit.numerics.addresses import built_on
from _modelkit.numerics.compiled import Bools, Floats, inlined

# One row of unit weight: its log density ℓ, and in η the score s = ℓ', w = −ℓ'', w' and w''.
Terms = tuple[float, float, float, float, float]
# The slopes of ℓ, s, w and w' in one side predictor, then those of ℓ's, s's and w's in another.
SideTerms = tuple[float, float, float, float, float, float, float]
Extras = Sequence[Any]  # as they are reported; in `row_values`, some have an entry for each row
Kernels = tuple[Callable[..., Terms], Callable[..., SideTerms] | None]

# A maximised likelihood pushes separated rows far beyond these log odds, or this log of a mean.
EXTREME = 12.0

FAMILIES: dict[str, type["Family"]] = {}


@functools.cache
def _first_order(row: Any, side_row: Any, n_known: int) -> Callable[..., float]:
    has_sides = side_row is not None

    def first_order(y: float, eta: float, sides: Floats, k: int, out: Floats) -> float:
        found = row(y, eta, sides)
        if has_sides:
            for side in range(k - n_known):
                out[1 + side] = side_row(y, eta, sides, side, side)[0]
        out[0] = found[1]
        return found[0]

    return inlined(built_on(first_order, row, *[side_row] * has_sides))


class Dispersion(NamedTuple):
    """The kernels of a family whose first side predictor is the log of glmmTMB's dispersion."""

    name: str
    terms: Mapping[str, Callable[..., Terms]]
    side_terms: Mapping[str, Callable[..., SideTerms]]
    power: float = 1.0  # of the dispersion, which gives the family's own extra


@dataclass(frozen=True)
class Family:
    """A distribution with one of its links.

    Its row has the linear predictor η, which the link takes to the mean, and any number of side
    predictors, which have fixed effects only. A parameter that all rows share is a side predictor
    with an intercept alone. If the last of the `extras` is σ, the engines divide each log density
    by σ² and take log σ from it, so the kernels never see it.

    Responses are on the scale of the mean, and `trials` are prior weights outside the binomial.
    The methods that describe a row take the inverse link of η as `mean`, and `row_values`.

    Attributes
    ----------
    terms : mapping
        For each link, the default first, a kernel from y, η and the side predictors to `Terms`.
        It may leave out what `constants` and `normalizer` give.
    side_terms : mapping
        Likewise, from these and the numbers of two side predictors, to `SideTerms`.
    refusal : str
        What to say of the `impossible` {values}, in {rows} of the response {name}.
    """

    link: str

    name: ClassVar[str]
    aliases: ClassVar[tuple[str, ...]] = ()
    terms: ClassVar[Mapping[str, Callable[..., Terms]]]
    side_terms: ClassVar[Mapping[str, Callable[..., SideTerms]]] = {}
    extras: ClassVar[tuple[Extra, ...]] = ()
    dispersion: ClassVar[Dispersion | None] = None
    refusal: ClassVar[str] = ""
    refused_links: ClassVar[Mapping[str, str]] = {}  # with the reason
    mean_range: ClassVar[tuple[float, float]] = -math.inf, math.inf
    is_discrete: ClassVar[bool] = False
    is_binomial: ClassVar[bool] = False
    is_ordinal: ClassVar[bool] = False
    has_one_mode: ClassVar[bool] = True  # as a rule, in a group's effects
    has_known_side: ClassVar[bool] = False  # a last side predictor, which no parameter enters

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            FAMILIES[cls.name] = cls

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    @property
    def kernels(self) -> Kernels:
        """Those of its link."""
        return self.terms[self.link], self.side_terms.get(self.link)

    @property
    def slopes(self) -> Callable[..., float]:
        """A kernel for the nodes of an integral, which need no more than first derivatives.

        From y, η, the side predictors and their count, it gives ℓ, and writes the slopes in η and
        in each side predictor to its last argument.
        """
        return _first_order(*self.kernels, int(self.has_known_side))

    @property
    def plain(self) -> "Family":
        """Without zero inflation, and with one dispersion for all rows."""
        return self

    @cached_property
    def is_scaled(self) -> bool:
        """Whether the last parameter is σ."""
        return self.extras[-1:] == (SIGMA,)

    @cached_property
    def is_linear(self) -> bool:
        """Whether the log density is quadratic in η, so that Laplace's method is exact."""
        return False

    @cached_property
    def side_extras(self) -> tuple[Extra, ...]:
        """All but σ."""
        return self.extras[: len(self.extras) - self.is_scaled]

    @cached_property
    def n_sides(self) -> int:
        """The number of side predictors."""
        return len({extra.side for extra in self.side_extras}) + self.has_known_side

    @cached_property
    def n_coefficients(self) -> int:
        """How many of the extras are coefficients. They come first."""
        return sum(extra.is_coefficient for extra in self.extras)

    @property
    def weights_are_repeats(self) -> bool:
        """Whether a prior weight only multiplies the log density, as copies of its row would."""
        return not (self.plain.is_scaled or self.is_binomial)

    @property
    def neutral(self) -> Extras:
        """The extras at which `variance` is the variance function."""
        return [extra.neutral for extra in self.extras]

    def scale(self, extras: Extras) -> float:
        """σ², or 1."""
        return extras[-1] ** 2 if self.is_scaled else 1.0

    def allows(self, params: Floats) -> bool:
        """Whether the reported extras at the end of a vector are possible."""
        pairs = zip(self.extras[::-1], params[::-1].tolist(), strict=False)
        return all(math.isfinite(extra.to_searched(value)) for extra, value in pairs)

    def from_reported(self, params: Floats) -> Chain:
        """To the kernels' scale, for a vector that ends with the extras."""
        return Chain(params, [extra.reported for extra in self.extras])

    def from_searched(self, params: Floats) -> Chain:
        """Likewise."""
        return Chain(params, [extra.searched for extra in self.extras])

    def mean(self, eta: ArrayLike) -> Floats:
        """The inverse of the link."""
        return LINKS[self.link].mean(np.asarray(eta, dtype=float))

    def mean_slope(self, eta: ArrayLike) -> Floats:
        """The derivative of the mean in η."""
        return LINKS[self.link].slope(np.asarray(eta, dtype=float))

    def linear(self, mean: ArrayLike) -> Floats:
        """The link."""
        with np.errstate(divide="ignore"):
            return LINKS[self.link].linear(np.asarray(mean, dtype=float))

    def inside(self, mean: ArrayLike, margin: float) -> Floats:
        """Means kept `margin` away from the ends of their range."""
        return np.clip(mean, self.mean_range[0] + margin, self.mean_range[1] - margin)

    def marginal_mean(self, eta: ArrayLike, sd: ArrayLike) -> Floats:
        """The mean response when the linear predictor is normal, with mean `eta` and SD `sd`."""
        eta, sd = np.broadcast_arrays(np.asarray(eta, dtype=float), np.asarray(sd, dtype=float))
        return LINKS[self.link].marginal(eta, sd)

    def working_weights(self, mean: Floats, extras: Extras) -> Floats:
        """The information about η in the mean of a response of unit weight."""
        slope = self.mean_slope(self.linear(mean))
        return slope**2 / np.maximum(self.variance(mean, extras), np.finfo(float).tiny)

    # Every family gives these.

    def variance(self, mean: Floats, extras: Extras) -> Floats:
        """Of a response of unit weight, given its group's effects."""
        raise NotImplementedError

    def deviance(self, y: Floats, mean: Floats, extras: Extras) -> Floats:
        """Of a row of unit weight: 2 ∫ (y − μ) / `variance` dμ from `mean` to y, at σ = 1."""
        raise NotImplementedError

    def constants(self, y: Floats, trials: Floats) -> Floats:
        """The part of each row's log density that no parameter enters."""
        raise NotImplementedError

    def starting_eta(self, y: Floats, weights: Floats) -> Floats:
        """A finite stand-in for the link of each response."""
        raise NotImplementedError

    def draw(
        self, mean: Floats, trials: Floats, extras: Extras, rng: np.random.Generator
    ) -> Floats:
        """New responses. Where weights are repeats, the caller makes the copies."""
        raise NotImplementedError

    def distribution(self, mean: Floats, trials: Floats, extras: Extras) -> Any:
        """SciPy's, for the response or a binomial's successes."""
        raise NotImplementedError

    # These have defaults.

    def known_side(self, trials: Floats) -> Floats | float:
        """Its values, if the family has one."""
        return trials

    def row_values(self, extras: Extras, W: Floats, trials: Floats) -> Extras:
        """The extras of some rows. W has their columns for the coefficients that have any."""
        return extras

    def expected(self, mean: Floats, extras: Extras) -> Floats:
        """The expectation of the response."""
        return mean

    def redraw(
        self, mean: Floats, trials: Floats, extras: Extras, rng: np.random.Generator
    ) -> Floats:
        """As `draw`, for a refit: in any form that the family's own kernels and methods read."""
        return self.draw(mean, trials, extras, rng)

    def includes(self, other: "Family") -> bool:
        """Whether `other` is this family, or a special case of it."""
        return other == self

    def impossible(self, y: Floats) -> Bools:
        """The responses that the family cannot give."""
        return np.zeros(len(y), dtype=bool)

    def starting_sides(self, y: Floats, mean: Floats, weights: Floats) -> list[float]:
        """Where the search for the `side_extras` begins, given rough means."""
        return [0.0] * len(self.side_extras)

    def tallied(self, y: Floats, trials: Floats, repeats: Floats) -> tuple[Floats, Floats] | None:
        """The value in each row that `normalizer` depends on, and how often the row counts."""
        return None

    def normalizer(self, tally: Floats, last: float) -> tuple[float, float, float]:
        """Terms without η, summed over distinct values, with two derivatives in the last extra.

        `tally` has those values over their counts, and `last` is on the kernels' scale.
        """
        raise NotImplementedError

    def side_information(self, w: Floats, h: Floats, weights: Floats) -> list[float] | None:
        """The expected information in each of the `side_extras`, if it has a short form.

        It guides the search under several factors. w is weighted, and h the variance of η.
        """
        return None

    def runaway(self, y: Floats, weights: Floats, eta: Floats) -> tuple[Floats, Floats] | None:
        """Which way each η could run to infinity at no loss (±1, or 0), and η as log odds."""
        return None

    def describe(self, extras: Extras) -> str:
        """The `side_extras`, for a summary."""
        pairs = zip(self.side_extras, extras, strict=False)
        return ", ".join(f"{extra.name} {value:.4g}" for extra, value in pairs)
