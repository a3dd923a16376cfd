"""Random-effects meta-analysis of estimates with known variances."""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from _modelkit.numerics.compiled import Floats

_NODES = 64


class Pooled(NamedTuple):
    """The estimates are normal about their studies' effects, whose variance is `tau2`."""

    estimates: Floats
    variances: Floats
    tau2: float

    @property
    def df(self) -> int:
        return len(self.estimates) - 1

    @property
    def weights(self) -> Floats:
        return 1 / (self.variances + self.tau2)

    @property
    def mean(self) -> float:
        return float(self.weights @ self.estimates / self.weights.sum())

    @property
    def q(self) -> float:
        """The weighted sum of squares, which is Cochran's Q at τ = 0."""
        return float(self.weights @ (self.estimates - self.mean) ** 2)

    @property
    def typical_variance(self) -> float:
        """Of one estimate, by Higgins and Thompson."""
        w = 1 / self.variances
        return float(self.df / (w.sum() - w @ w / w.sum()))

    @property
    def i_squared(self) -> float:
        return float(self.tau2 / (self.tau2 + self.typical_variance))

    def at(self, tau2: float) -> "Pooled":
        return self._replace(tau2=tau2)

    def std_err(self, floored: bool) -> float:
        """Knapp and Hartung's. If `floored`, chance agreement cannot make it less than Wald's."""
        return float(np.sqrt(max(self.q / self.df, floored) / self.weights.sum()))

    def quantile(self, share: float) -> "Pooled":
        """At this quantile of τ²'s confidence distribution, by Viechtbauer's Q-profile."""
        q = special.chdtri(self.df, share)
        if self.at(0.0).q <= q:
            return self.at(0.0)
        most = 2 * self.df * self.estimates.var(ddof=1) / q
        return self.at(most * optimize.brentq(lambda t: self.at(most * t).q - q, 0, 1, xtol=1e-15))

    def new_study(self, alpha: float) -> Floats:
        """Limits for a new study's effect, averaged over the confidence distribution of τ².

        Where the studies' own errors are negligible, these are Student's limits for a new value.
        """
        nodes, shares = special.roots_legendre(_NODES)
        fits = [self.quantile((1 + node) / 2) for node in nodes]
        means = np.array([own.mean for own in fits])
        sds = np.sqrt([own.tau2 + 1 / own.weights.sum() for own in fits])
        reach = 10 * sds.max() + np.ptp(means)

        def excess(t: float, tail: float) -> float:
            return shares @ special.ndtr((self.mean + reach * t - means) / sds) / 2 - tail

        roots = [optimize.brentq(excess, -1, 1, (tail,)) for tail in (alpha / 2, 1 - alpha / 2)]
        return self.mean + reach * np.array(roots)


def pool(estimates: Floats, variances: Floats) -> Pooled:
    """With τ² by REML."""
    pooled = Pooled(estimates, variances, 0.0)
    unit = variances.min()

    def deviance(stretched: float) -> float:
        own = pooled.at(unit * np.expm1(stretched))
        return own.q + np.log(own.weights.sum()) - np.log(own.weights).sum()

    # The likelihood can have two peaks, so a grid finds the higher first.
    grid = np.linspace(0, np.log1p((np.ptp(estimates) ** 2 + variances.max()) / unit), 40)
    best = int(np.argmin([deviance(point) for point in grid]))
    bounds = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
    found = optimize.minimize_scalar(deviance, bounds=bounds, options={"xatol": 1e-10})
    return pooled.at(unit * np.expm1(found.x)) if found.fun < deviance(0.0) - 1e-11 else pooled
