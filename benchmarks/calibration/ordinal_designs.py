"""Ordinal scales as users bring them: few or many levels, even or with rare ends."""

from typing import NamedTuple, Self

import numpy as np

from _modelkit.families import Binomial, Ordinal
from _modelkit.numerics.compiled import Floats
from benchmarks.calibration.cure_designs import pick

# Effects are drawn as log odds ratios. This makes them about as easy to see under each link.
_UNITS = {"logit": 1.0, "probit": 0.57}


class Scale(NamedTuple):
    family: Ordinal
    thresholds: list[float]
    features: dict[str, str]

    @classmethod
    def draw(cls, rng: np.random.Generator) -> Self:
        count, link = pick(rng, {3: 3, 4: 2, 5: 2, 10: 1}), pick(rng, {"logit": 3, "probit": 1})
        shape, places = pick(rng, {"even": 1, "falling": 1, "humped": 1}), np.linspace(0, 1, count)
        logs = {"even": 0 * places, "falling": -3 * places, "humped": -10 * (places - 0.5) ** 2}
        shares = np.exp(logs[shape]).cumsum()
        latent = Binomial(link).linear(shares[:-1] / shares[-1])
        features = {"levels": str(count), "link": link, "shares": shape}
        return cls(Ordinal(link, tuple(range(count))), latent.tolist(), features)

    @property
    def unit(self) -> float:
        return _UNITS[self.family.link]

    @property
    def keywords(self) -> dict[str, str]:
        return {"family": "ordinal", "link": self.family.link}

    def chances(self, eta: Floats) -> Floats:
        """Of each level, along a new last axis."""
        flat = self.family.probabilities(self.unit * eta.ravel(), self.thresholds)
        return flat.reshape(*eta.shape, -1)

    def levels(self, rng: np.random.Generator, eta: Floats) -> Floats:
        return self.family.draw(self.unit * np.asarray(eta), eta, self.thresholds, rng)
