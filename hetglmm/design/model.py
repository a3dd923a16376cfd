"""What `GLMM` and `PenalizedGLMM` share: their rows, and the likelihood as a function."""

from typing import Any, TypeVar

from _modelkit.design.model import Model, needed
from _modelkit.mixed.integrals import Rule
from _modelkit.numerics.compiled import Floats
from hetglmm.design.matrices import Matrices
from hetglmm.design.specification import Setup, Specification


class MixedModel(Model):
    """A specification, with its rows unless it belongs to results that have none."""

    reml = False
    rule = Rule()

    def __init__(self, setup: Setup) -> None:
        self.spec, self.rows = spec, rows = setup
        self.formula, self.n_incomplete, self.notes = spec.formula, spec.n_incomplete, spec.notes
        self.family, self.pairs, self.param_names = spec.family, spec.pairs, spec.param_names
        arrays = None
        if rows is not None:
            arrays = rows.matrices.response.y, rows.matrices.fixed.values, rows.index
        super().__init__(arrays, [spec.response], list(spec.fixed_names), spec.has_intercept)

    @property
    def matrices(self) -> Matrices:
        return needed(self.rows).matrices

    @property
    def n_quad(self) -> int:
        """The most nodes along any one random effect, in `loglike`."""
        return self.rule.n_quad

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


Respecified = TypeVar("Respecified", bound=MixedModel)


def respecified(model: Respecified, spec: Specification) -> Respecified:
    """A model of the same rows and table, so that earlier results keep the one that they had."""
    if spec is model.spec:
        return model
    other = type(model)(Setup(spec, model.rows))
    other.source = model.source
    return other
