"""The results of a `GLMM`."""

from collections.abc import Sequence

import pandas as pd

from _modelkit.design.inherited import NotOffered
from _modelkit.results.coefficients import why_withheld
from hetglmm.design.model import MixedModel
from hetglmm.inference.anova import anova
from hetglmm.inference.profile import profile_limits
from hetglmm.inference.repeated import RepeatedFit
from hetglmm.inference.unpenalized import UnpenalizedFit
from hetglmm.results.mixed import MixedResults
from hetglmm.results.notes import warn_of_doubts


class GLMMResults(MixedResults):
    """A fitted `GLMM`.

    `params` holds the fixed effects, then the standard deviation of each independent random
    effect or the Cholesky factor of each correlated block, then any dispersion:
    ``sd(Residual)``, which for the gamma is the coefficient of variation; the negative
    binomial's ``alpha``, which is R's 1/theta; or the precision ``phi`` of a beta or a
    beta-binomial. Before that come any thresholds, such as ``mild|severe``, and coefficients of
    ``zero_inflation:`` and ``dispersion:``.
    With ``residual=``, the residuals' standard deviations and correlations come last. `cov_re` and
    `cov_resid` are easier to read.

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
        self.reml, rule = record.spec.options
        self.n_quad, self.integration = rule.n_quad, rule.method

    def anova(self, type: int | str = 3) -> pd.DataFrame:
        """An F test of each term, as lmerTest's, whatever the coding of the factors.

        Parameters
        ----------
        type : {3, 2}
            Type 3 tests a term averaged equally over the factors that it interacts with. Type 2
            tests it as though those interactions were absent. Under either, a covariate that a
            term interacts with is at zero, so centre it where the test is wanted.

        Returns
        -------
        pandas.DataFrame
            `F`, `df_num`, `df_den` and `pvalue`. Where `df_den` is infinite, `F` times `df_num`
            is Wald's chi-squared.
        """
        kinds = {"2": 2, "II": 2, "3": 3, "III": 3}
        if str(type) not in kinds:
            raise ValueError(f"type must be 2 or 3, not {type!r}. For two fits, use compare().")
        if self.record.selects:
            raise ValueError(why_withheld(self.record))
        warn_of_doubts(self.record)
        return anova(self.record, kinds[str(type)])

    @property
    def cov_resid(self) -> pd.DataFrame:
        """With ``residual=``, the covariance of a subject's residuals, as visits by visits.

        It leaves out the random effects, and is at a weight of 1. With a covariance for each arm,
        ``cov_resid.loc[arm]`` is one arm's.
        """
        return self._repeated("cov_resid").cov_resid

    @property
    def resid_normalized(self) -> pd.Series:
        """With ``residual=``, `resid` made uncorrelated and of variance one, as in nlme and mmrm.

        Each is what the subject's earlier visits do not predict. A row of weight zero has 0.
        """
        return pd.Series(self._repeated("resid_normalized").normalized_residuals, self.record.index)

    def _repeated(self, name: str) -> RepeatedFit:
        if not isinstance(self.record, RepeatedFit):
            raise NotOffered(
                f"{name} needs correlated residuals, as from residual='us(visit | id)'. For "
                "independent ones, see scale and resid_pearson."
            )
        return self.record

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
        if self.record.spec.residual:
            raise ValueError(
                "A model with residual= has no profile limits. Use fit(df='kenward-roger') for the "
                "fixed effects, and bootstrap() for the variances and correlations."
            )
        fit = self.model.fit(reml=False) if self.reml else self
        is_plain = not (self.reml or self.record.chose_its_rule)
        return profile_limits(fit.record, names, alpha, is_plain, n_jobs, progress)
