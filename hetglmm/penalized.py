"""`PenalizedGLMM`: selection of fixed and random effects along a tuned path."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd

from _modelkit import limits
from _modelkit.arguments import check_choice
from _modelkit.data.values import listing
from _modelkit.design.grouping import is_nested, require_one_factor
from _modelkit.design.inherited import check_keywords
from _modelkit.design.model import needed, parameter_vector
from _modelkit.design.table import Table, caller_scope
from _modelkit.design.updating import Source
from _modelkit.mixed.covariance import block_layout
from _modelkit.mixed.data import GroupedData
from _modelkit.numerics.compiled import Floats
from _modelkit.numerics.penalties import PenaltyShape, penalty_shape
from _modelkit.results.base import RESTORERS
from hetglmm.design import identifiability
from hetglmm.design.intake import Intake, from_arrays, from_table
from hetglmm.design.model import MixedModel, respecified
from hetglmm.design.response import BINOMIAL, COX, GAUSSIAN, POISSON, Response, read_family
from hetglmm.design.specification import Setup
from hetglmm.results.notes import warn_of_doubts
from hetglmm.results.penalized import PenalizedGLMMResults
from hetglmm.selection.cholesky import Entries
from hetglmm.selection.correlated import CORRELATED
from hetglmm.selection.criteria import CRITERIA
from hetglmm.selection.path import checked_lambdas
from hetglmm.selection.survival import evaluate_rows
from hetglmm.tuning.fitted import PenalizedFit
from hetglmm.tuning.folds import grouped_times
from hetglmm.tuning.selector import Selector, centred, entry_names, squeezed

_OWN_SCREEN = ("auto", "vote")


class PenalizedGLMM(MixedModel):
    """A mixed model that selects its effects. Most users start from `from_formula`.

    Parameters
    ----------
    endog, exog, groups, exog_re, family, link, offset, weights, freq_weights, strata, ties, missing
        As for `GLMM`. Without `groups` the model is a penalized GLM or Cox model.
    penalty, cov, unpenalized, l1_ratio, concavity
        As for `from_formula`.
    """

    def __init__(
        self,
        endog: Any,
        exog: Any = None,
        groups: Any = None,
        exog_re: Any = None,
        family: Any = None,
        *,
        penalty: str = "auto",
        cov: str = "diagonal",
        unpenalized: Iterable[str] = (),
        l1_ratio: float = 1.0,
        concavity: float | None = None,
        link: str | None = None,
        offset: Any = None,
        weights: Any = None,
        freq_weights: Any = None,
        strata: Any = None,
        ties: str | None = None,
        missing: str = "drop",
    ) -> None:
        check_choice("cov", cov, ["diagonal", *CORRELATED, "shared"])
        shape = _shape_of(penalty, l1_ratio, concavity)
        if not isinstance(endog, Intake | Setup):
            rows = {"offset": offset, "freq_weights": freq_weights, "missing": missing}
            rows |= {"strata": strata, "ties": ties}
            known = read_family(family, link)
            endog = from_arrays(endog, exog, groups, exog_re, known, True, weights=weights, **rows)
        if not isinstance(endog, Setup):
            kept = (unpenalized,) if isinstance(unpenalized, str) else tuple(unpenalized)
            endog = _set_up(endog, penalty, shape, cov, kept)
        super().__init__(endog)
        own: Selector = self.spec.options
        self.penalty, self.cov, self.unpenalized = own.penalty, own.cov, own.unpenalized

    @classmethod
    def from_formula(
        cls,
        formula: str,
        data: Any,
        subset: Any = None,
        missing: str = "drop",
        freq_weights: Any = None,
        family: Any = None,
        *,
        penalty: str = "auto",
        cov: str = "diagonal",
        unpenalized: Iterable[str] = (),
        l1_ratio: float = 1.0,
        concavity: float | None = None,
        link: str | None = None,
        weights: Any = None,
        ties: str | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
        eval_env: int | Mapping[str, Any] = 0,
    ) -> Self:
        """Build the model from a formula, such as ``basal ~ tsp(genes) + (tsp | study)``.

        Parameters
        ----------
        formula, data, subset, missing, freq_weights, family, ties, n_jobs, progress, eval_env
            As for `GLMM.from_formula`.
        penalty : {"auto", "mcp", "scad", "lasso", "ridge", "vote"}
            "auto" selects by MCP, unless the data show that the signal is spread over many
            variables. It then fits a ridge, or for screened pairs a vote, in which they have equal
            weights. `results.penalty` says which.
        cov : {"diagonal", "unstructured", "factor", "shared"}
            The form of the random effects' covariance, whichever bar the formula uses.
        unpenalized : list of str
            Terms or columns whose fixed effects are always kept. Intercepts always are.
        l1_ratio : float
            The share of the penalty that selects; the rest is ridge.
        concavity : float, optional
            3 for MCP and 3.7 for SCAD by default.
        link, weights
            As for `GLMM.from_formula`, but only canonical links and the ordinal probit, and only
            weights that are the trials behind binomial proportions.
        """
        table = Table(data, formula, caller_scope(eval_env))
        rows = {"subset": subset, "missing": missing, "freq_weights": freq_weights}
        settings: dict[str, Any] = {
            "penalty": penalty,
            "cov": cov,
            "l1_ratio": l1_ratio,
            "concavity": concavity,
        }
        intake = from_table(
            table, read_family(family, link), n_jobs, progress, weights, ties, **rows
        )
        model = cls(intake, unpenalized=unpenalized, **settings)
        settings |= {"family": family, "link": link, "ties": ties, "unpenalized": model.unpenalized}
        model.source = Source.of(table, **rows, **settings, weights=weights)
        return model

    def fit(
        self,
        criterion: str = "ebic",
        lam: float | tuple[float, float] | None = None,
        method: str = "laplace",
        rng: int | np.random.Generator | None = None,
        **unknown: Any,
    ) -> PenalizedGLMMResults:
        """Fit over a grid of penalties and keep the best point.

        Parameters
        ----------
        criterion : {"ebic", "icq", "bic", "bich", "cv"}
            "cv" leaves out whole groups, and repeats any screening without them.
        lam : (float, float), optional
            Fit only this strength of penalty on the (fixed, random) effects. One number will do
            for a model with no random slopes. With it, or with "mcecm", "auto" means MCP.
        method : {"laplace", "mcecm"}
            Monte Carlo ECM replaces the Laplace approximation by sampling, and is slower. It takes
            no ordinal response.
        rng : int or numpy.random.Generator, optional
            For the draws of "mcecm". By default a fixed seed.
        """
        check_keywords("fit", unknown)
        check_choice("criterion", criterion, [*CRITERIA, "cv"])
        seed = self._seed(method, rng)
        if self.penalty == "vote" and (lam is not None or seed is not None):
            raise ValueError(
                "A vote has one slope, learned on held-out rows. Leave out lam and method."
            )
        pair = None
        if lam is not None:
            is_single = np.ndim(lam) == 0 and not np.ptp(self.matrices.random.values, axis=0).any()
            pair = checked_lambdas((lam, 0.0) if is_single else lam)
        path = self.spec.options.path(self.matrices, pair, seed)
        record = PenalizedFit.of(self.spec, needed(self.rows), path, criterion)
        warn_of_doubts(record)
        return PenalizedGLMMResults(respecified(self, record.spec), record)

    def _seed(self, method: str, rng: int | np.random.Generator | None) -> int | None:
        """The seed of the Monte Carlo method, or None for the deterministic one."""
        check_choice("method", method, ["laplace", "mcecm"])
        if method == "laplace":
            return None
        if self.family.is_ordinal:
            raise ValueError("method='mcecm' fits no ordinal response. Use method='laplace'.")
        if self.cov == "shared" or self.spec.options.shape.l1_ratio == 0.0:
            raise ValueError(
                "method='mcecm' fits neither a pure ridge penalty nor cov='shared'. "
                "Use method='laplace'."
            )
        return int(np.random.default_rng(0 if rng is None else rng).integers(2**63))

    def _evaluate(self, params: Any, hessian: bool = False) -> tuple[float, Floats, Floats]:
        spec, entries, matrices = self.spec, self.spec.options.entries, self.matrices
        if spec.options.is_correlated and isinstance(params, pd.Series):
            # Labels say which entries are meant, so the model can take those of any of its fits.
            triangle = Entries(*np.tril_indices(len(spec.random)))
            named = pd.Index(entry_names(spec, spec.random, triangle)).isin(params.index)
            entries = Entries(*np.array(triangle)[:, named]) if named.any() else entries
        if entries is None:
            vector = parameter_vector(params, self.param_names)
            layout = block_layout(len(spec.fixed), [1] * len(spec.random))
            return evaluate_rows(self._centred, grouped_times(matrices), layout, vector, hessian)
        names = spec.names_with(spec.fixed_names, entry_names(spec, spec.random, entries))
        layout = entries.layout(np.arange(len(spec.fixed)))
        vector = parameter_vector(params, names)
        return evaluate_rows(matrices.grouped(), grouped_times(matrices), layout, vector, hessian)

    @functools.cached_property
    def _centred(self) -> GroupedData:
        problem = self.spec.options.problem(self.matrices)
        return centred(self.matrices, problem, np.arange(len(self.spec.random)))


def _set_up(
    intake: Intake, penalty: str, shape: PenaltyShape, cov: str, unpenalized: tuple[str, ...]
) -> Setup:
    """Screen any pairs, and refuse what the rows or the penalty cannot support."""
    check_response(intake.matrices.response, "PenalizedGLMM")
    unscreened = intake.matrices.with_quick_screen() if penalty in _OWN_SCREEN else intake.matrices
    matrices, pairs = unscreened.screened(intake.n_jobs, intake.progress)
    require_one_factor(intake.groupings, "PenalizedGLMM")
    fixed, random = matrices.fixed.about, matrices.random.about
    remedy = "Keep the columns that vary most, or screen genes with tsp()."
    limits.refuse_over(limits.COLUMNS, len(fixed) + len(random), "fixed and random columns", remedy)
    terms = list(dict.fromkeys(column.term for column in fixed))
    known = set(map(squeezed, [*terms, *matrices.fixed.names]))
    if unknown := [name for name in unpenalized if squeezed(name) not in known]:
        raise ValueError(
            f"unpenalized names {listing(unknown)}, but the terms are {listing(terms, 12)}."
        )
    for grouping in intake.groupings:
        identifiability.check_replication(matrices, grouping.name, 1)
        identifiability.check_variation_within(matrices, grouping.name)
    is_correlated = cov in CORRELATED and len(random) > 1
    selector = Selector(
        penalty, shape, cov, unpenalized, is_correlated, unscreened.n_pairs_screened
    )
    if penalty == "vote" and (is_correlated or not selector.can_vote(matrices)):
        raise ValueError(
            "penalty='vote' needs a penalized tsp(genes) term whose pairs are screened, and "
            "cov='diagonal' or 'shared'. For other columns, use penalty='ridge'."
        )
    times = matrices.response.times
    if times and matrices.random.ones and is_nested(times.stratum, matrices.groups):
        note = "The strata give each group its own baseline, so the random intercept stays at 0."
        intake = intake._replace(notes=(*intake.notes, note))
    return Setup.of(intake, matrices, pairs, selector)


def _shape_of(penalty: str, l1_ratio: float, concavity: float | None) -> PenaltyShape:
    """The penalty that traces the path. Beside a vote, MCP selects the other terms."""
    check_choice("penalty", penalty, ["auto", "mcp", "scad", "lasso", "ridge", "vote"])
    if penalty in _OWN_SCREEN and l1_ratio == 0.0:
        raise ValueError("l1_ratio=0 selects nothing. For that, use penalty='ridge'.")
    return penalty_shape("mcp" if penalty in _OWN_SCREEN else penalty, l1_ratio, concavity)


def check_response(response: Response, caller: str) -> None:
    """Refuse a family or weights that no penalized fit takes."""
    family = response.family
    if not (family in (BINOMIAL, POISSON, GAUSSIAN, COX) or family.is_ordinal):
        raise ValueError(
            f"{caller} fits logistic, ordinal, Poisson, linear and Cox models, not the "
            f"{family.name} family with the {family.link} link. Use GLMM for that."
        )
    if family != BINOMIAL and (response.trials != 1).any():
        raise ValueError(
            f"{caller} takes weights= only as the trials of a binomial response. Use "
            "freq_weights= for repeated rows, offset() for exposures, or GLMM."
        )


RESTORERS[PenalizedFit] = lambda fit: PenalizedGLMMResults(
    PenalizedGLMM(Setup(fit.spec, fit.rows)), fit
)
