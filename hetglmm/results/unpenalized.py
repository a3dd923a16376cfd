"""The results of a `GLMM`."""

from collections.abc import Sequence

import pandas as pd

from hetglmm.design.model import MixedModel
from hetglmm.inference.profile import profile_limits
from hetglmm.inference.unpenalized import UnpenalizedFit
from hetglmm.results.mixed import MixedResults


class GLMMResults(MixedResults):
    """A fitted `GLMM`.

    `params` holds the fixed effects, then the standard deviation of each independent random
    effect or the Cholesky factor of each correlated block, then any dispersion:
    ``sd(Residual)``, which for the gamma is the coefficient of variation; the negative
    binomial's ``alpha``, which is R's 1/theta; or the beta's precision ``phi``.
    `cov_re` is easier to read.

    Attributes
    ----------
    reml : bool
        Whether `llf` is the restricted log-likelihood.
    integration : str
        How the random effects were integrated out: "Laplace", which is exact for a linear model,
        "quadrature" or "expectation propagation".
    n_quad : int
        The most nodes along any one random effect: 1 for Laplace's approximation.
    """

    record: UnpenalizedFit

    def __init__(self, model: MixedModel, record: UnpenalizedFit) -> None:
        super().__init__(model, record)
        self.reml, self.n_quad, self.integration = (
            record.reml,
            record.rule.n_quad,
            record.rule.method,
        )

    def profile_conf_int(
        self,
        alpha: float = 0.05,
        names: Sequence[str] | None = None,
        *,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> pd.DataFrame:
        """Limits from the profile likelihood, in columns 0 and 1, which allow for few groups.

        They stop at a standard deviation of 0 and a correlation of ±1. A REML fit is refitted by
        maximum likelihood first. After ``fit(reml=False)``, or with a number for `n_quad`, they
        are the plain ones of lme4's ``confint``.

        Parameters
        ----------
        alpha : float
            One minus the coverage.
        names : list of str, optional
            Some of the labels of `fe_params` and `variance_components`. The default is all.
        n_jobs, progress : optional
        """
        if self.record.selects:
            raise ValueError(
                "The response chose the pairs, so their likelihood overstates the evidence. Name "
                "them with tsp(pairs=...), and fit them to other patients."
            )
        fit = self.model.fit(reml=False) if self.reml else self
        is_plain = not (self.reml or self.record.chose_its_rule)
        return profile_limits(fit.record, names, alpha, is_plain, n_jobs, progress)
