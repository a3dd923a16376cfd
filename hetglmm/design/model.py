"""What `GLMM` and `PenalizedGLMM` share: their rows, and the likelihood as a function."""

import functools
from typing import Any, Self

from _modelkit.design.model import Model
from _modelkit.families.extras import SIGMA
from _modelkit.mixed.integrals import Rule
from _modelkit.numerics.compiled import Floats
from hetglmm.design.grouping import Grouping
from hetglmm.design.identifiability import Redundant
from hetglmm.design.intake import Intake
from hetglmm.design.matrices import Matrices

RESIDUAL_SD = SIGMA.name


class MixedModel(Model):
    """Rows, pairs and likelihood. Subclasses say how the covariance is parameterised."""

    reml = False
    rule = Rule()
    redundant: tuple[Redundant, ...] = ()

    def __init__(self, intake: Intake) -> None:
        self.unscreened = intake.matrices
        screened, self.pairs = intake.matrices.screened(intake.n_jobs, intake.progress)
        self.groupings, self.recipe = intake.groupings, intake.recipe
        self.notes = list(intake.notes)
        self.formula, self.n_incomplete = intake.formula, intake.n_incomplete
        self.matrices = self._usable(screened)
        response, fixed = self.matrices.response, self.matrices.fixed
        self.family = response.family
        super().__init__(response.y, fixed.values, intake.index, [response.name], fixed.names)
        self.param_names = self._parameter_names(self.matrices)

    @property
    def n_quad(self) -> int:
        """The most nodes along any one random effect, in `loglike`."""
        return self.rule.n_quad

    @property
    def grouping(self) -> Grouping | None:
        """The first grouping factor, if there is one."""
        return self.groupings[0] if self.groupings else None

    @functools.cached_property
    def random_intercepts(self) -> list[str]:
        """The columns of Z that are 1 in every row."""
        random = self.matrices.random
        return random.where((random.values == 1).all(axis=0)).names

    @functools.cached_property
    def has_offset(self) -> bool:
        """Whether any row has an offset."""
        return bool(self.matrices.offset.any())

    @functools.cached_property
    def _event_counts(self) -> list[int] | None:
        """The successes and the trials of a binomial response."""
        if not self.family.is_binomial:
            return None
        trials = self.matrices.frequencies * self.matrices.response.trials
        return [round((trials * self.matrices.response.y).sum()), round(trials.sum())]

    def loglike(self, params: Any) -> float:
        """The marginal log-likelihood, by Laplace's approximation, which is exact if Gaussian.

        The `model` of a fit by quadrature or REML evaluates that fit's own likelihood.
        """
        return float(self._evaluate(params)[0])

    def score(self, params: Any) -> Floats:
        """The gradient of `loglike`."""
        return self._evaluate(params)[1]

    def hessian(self, params: Any) -> Floats:
        """The second derivatives of `loglike`."""
        return self._evaluate(params, hessian=True)[2]

    def _evaluate(self, params: Any, hessian: bool = False) -> tuple[float, Floats, Floats]:
        raise NotImplementedError

    def _on(self, intake: Intake) -> Self:
        """A model with these settings, for other matrices."""
        return type(self)(intake)

    def _usable(self, matrices: Matrices) -> Matrices:
        """The matrices to fit, or an error if the rows cannot support them."""
        return matrices

    def _parameter_names(self, matrices: Matrices) -> list[str]:
        fixed = matrices.fixed.names
        last = [own.name + " (dispersion)" * (own.name in fixed) for own in self.family.extras]
        return [*fixed, *self._covariance_names(matrices), *last]

    def _covariance_names(self, matrices: Matrices) -> list[str]:
        raise NotImplementedError

    def _label(self, kind: str, *effects: str, factor: int = 0) -> str:
        """The name of a covariance parameter, such as `sd(x | study)`."""
        name = self.groupings[factor].name if self.groupings else ""
        return f"{kind}({', '.join(effects)} | {name})"
