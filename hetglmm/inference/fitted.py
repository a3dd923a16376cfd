"""A fitted mixed model as plain data, with or without a penalty."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from _modelkit.arguments import check_choice
from _modelkit.design.collinearity import Aliases
from _modelkit.design.frame import Frame
from _modelkit.design.matrix import Design
from _modelkit.design.model import needed
from _modelkit.families import Ordinal
from _modelkit.numerics.compiled import Bools, Floats, ints
from _modelkit.results.records import Estimates, Fitted
from hetglmm.design.matrices import Matrices
from hetglmm.design.recipe import FormulaRecipe
from hetglmm.design.specification import FittedRows, Specification
from hetglmm.inference.containment import Containment
from hetglmm.inference.grid import Typical, typical_values
from hetglmm.inference.hazard_errors import BaselineErrors, Sensitivity
from hetglmm.inference.hazards import Baseline, Hazards
from hetglmm.inference.intervals import Spread
from hetglmm.inference.posterior import Posterior
from hetglmm.inference.prediction import (
    KINDS,
    SIDE_KINDS,
    DesignRows,
    Effects,
    fitted_rows,
    predict_rows,
    read_rows,
)
from hetglmm.inference.shares import Shares, variance_shares


class Resampling(NamedTuple):
    """What a bootstrap leaves besides its replicates."""

    is_within: bool  # whether its errors hold for these groups only
    df: pd.Series
    containment: Containment
    spreads: dict[str, Spread]
    selections: pd.DataFrame | None = None
    selection_frequency: pd.Series | None = None
    gene_frequency: pd.Series | None = None


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class MixedEstimates(Estimates):
    """A field that defaults to None is worked out on request while there are rows."""

    effects: Effects
    separating: list[str]
    is_singular: bool
    settings: dict[str, Any]  # the arguments of `fit`
    resampling: Resampling | None
    allows_for_skew: bool = True  # in the limits of a marginal mean; not in a file of format 1
    shares: Shares | None = None
    typical: Typical | None = None
    # The coefficients of the zero inflation and the dispersion that have run off to infinity.
    unbounded: list[str] = dataclasses.field(default_factory=list)
    baseline: Baseline | None = None  # this and the rest are a Cox model's
    baseline_errors: BaselineErrors | None = None
    n_events: int | None = None

    @property
    def bic(self) -> float:
        """A Cox model counts its events, as in R."""
        return -2 * self.llf + float(np.log(self.n_events or self.nobs)) * self.n_params


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MixedFit(Fitted):
    """The record behind `MixedResults`."""

    spec: Specification
    estimates: MixedEstimates
    rows: FittedRows | None

    shows_df = True

    def settled(self) -> MixedEstimates:
        """The estimates with all that is worked out on request, so that the rows may go."""
        raise NotImplementedError

    @property
    def matrices(self) -> Matrices:
        return needed(self.rows).matrices

    @property
    def index(self) -> pd.Index:
        return needed(self.rows).index

    @property
    def effects(self) -> Effects:
        return self.estimates.effects

    @functools.cached_property
    def fe_params(self) -> pd.Series:
        return pd.Series(self.effects.beta, self.spec.fixed_names, copy=True)

    @property
    def sds(self) -> Floats:
        """Of each random effect, at the origin of the columns."""
        return np.linalg.norm(self.effects.loadings, axis=1)

    @functools.cached_property
    def shares(self) -> Shares:
        return self.estimates.shares or variance_shares(self.spec, self.matrices, self.effects)

    @functools.cached_property
    def typical(self) -> Typical:
        """The values at which marginal means hold the variables."""
        if self.estimates.typical is not None or self.rows is None:
            return self.estimates.typical or {}
        return typical_values(self.spec, self.rows, self.in_model)

    @functools.cached_property
    def hazards(self) -> Hazards:
        """Of a Cox model, as are the next four."""
        return Hazards(self.matrices, self.effects)

    @property
    def baseline(self) -> Baseline:
        return self.estimates.baseline or self.hazards.baseline

    @property
    def baseline_errors(self) -> BaselineErrors:
        return self.estimates.baseline_errors or self.sensitivity.baseline

    @property
    def curve_covariance(self) -> Floats:
        """Of all in which the baseline has slopes."""
        places = [*np.flatnonzero(self.in_model), *self.neighbourhood()[0]]
        return self.baseline_errors.covariance(self.estimates.covariance.among(places))

    @functools.cached_property
    def sensitivity(self) -> Sensitivity:
        errors, places = np.zeros(len(self.hazards.entries)), self.neighbourhood()[0]
        errors[ints(places) - len(self.spec.fixed)] = self.estimates.bse.to_numpy()[places]
        return Sensitivity(self.hazards, self.in_model, errors)

    @property
    def as_glmm(self) -> tuple[Matrices, Floats]:
        """The rows and their inverse links. A Cox model's are counts, given the baseline."""
        if self.spec.survival is not None:
            return self.hazards.counts[:2]
        return self.matrices, self.spec.family.mean(self.predict(which="linear"))

    def deviations(self, k: int) -> pd.DataFrame:
        """The modes of the groups of the `k`-th factor."""
        own, levels = self.effects.by_factor()[k], self.spec.groupings[k].levels
        return pd.DataFrame(own.modes, levels, self.spec.random_names[own.columns], copy=True)

    @property
    def random_effects(self) -> dict[str, pd.DataFrame]:
        """For the factors whose groups are known. If none is, an error says why."""
        groupings = list(enumerate(self.spec.groupings))
        known = [(k, grouping) for k, grouping in groupings if grouping.is_known]
        return {grouping.name: self.deviations(k) for k, grouping in known or groupings}

    def posterior(self) -> Posterior:
        """Over the fixed effects `in_model` only, which may be a few among thousands."""
        matrices, effects, kept = self.matrices, self.effects, self.in_model
        narrowed = dataclasses.replace(matrices, fixed=matrices.fixed.where(kept))
        if self.spec.survival is not None:
            exposure = matrices.risk_sets.log_exposure(self.hazards.linear)
            response = self.as_glmm[0].response
            narrowed = dataclasses.replace(
                narrowed, response=response, offset=matrices.offset + exposure
            )
        return Posterior(narrowed, effects._replace(beta=effects.beta[kept]))

    def posterior_of(self, rows: DesignRows) -> Iterator[tuple[Floats, Floats]]:
        """As `Posterior.of_rows`: at the estimates, then in their `neighbourhood`."""
        yield self.posterior().of_rows(rows)

    def read(
        self, exog: Any, which: str, sides: Sequence[str] = (), **given: Any
    ) -> tuple[Frame | None, DesignRows]:
        """The rows that `predict`'s arguments describe. The fitted ones have no frame.

        `sides` names any part that is needed beyond those of `which`.
        """
        check_choice("which", which, [*KINDS, *SIDE_KINDS] if self.spec.sides else KINDS)
        arrays = {name: value for name, value in given.items() if value is not None}
        if exog is not None:
            in_use = self.in_model, np.count_nonzero(self.effects.loadings, axis=1) > 0
            if which in SIDE_KINDS:
                in_use = in_use[0] & False, in_use[1] & False
            parts = [
                *sides,
                which if which in SIDE_KINDS else "zero_inflation" * (which != "linear"),
            ]
            return read_rows(self.spec, exog, which, arrays, *in_use, parts)
        if arrays:
            raise ValueError(f"{next(iter(arrays))}= describes new rows, so give exog too.")
        return None, fitted_rows(self.matrices)

    def predict(self, exog: Any = None, which: str = "mean", **given: Any) -> Any:
        """The mean of a Cox model's fitted row is its expected number of events."""
        if self.spec.survival is not None and which == "mean" and exog is None:
            return self.labelled(self.as_glmm[1].copy(), None, which)
        frame, rows = self.read(exog, which, **given)
        values = predict_rows(self.spec.family, self.effects, rows, which)
        return self.labelled(values, frame, which)

    def labelled(self, values: Floats, frame: Frame | None, name: str) -> Any:
        """On the rows that `read` gave. Those of an ordinal response may have a column by level."""
        if isinstance(family := self.spec.family, Ordinal) and values.ndim == 2:
            levels = pd.Index(family.levels, name=self.spec.response)
            return (
                pd.DataFrame(values, self.index, levels)
                if frame is None
                else frame.spread(values, levels)
            )
        if frame is None:
            return pd.Series(values, self.index, name=name)
        return frame.spread(values, name)

    # What tests and tables ask.

    @property
    def coefficient_names(self) -> list[str]:
        return self.spec.fixed_names + [self.estimates.names[k] for k in self.spec.side_places]

    @property
    def shown(self) -> list[str]:
        return self.spec.fixed_names

    @property
    def terms(self) -> dict[str, list[str]]:
        shown, terms = set(self.shown), dict[str, list[str]]()
        lost = [c for own in self.spec.redundant for c in own.columns[len(own.aliases.kept) :]]
        kept = [column for column in self.spec.fixed if column.name in shown]
        for column in kept + [column for column in lost if column.bar == -1]:
            terms.setdefault(column.term, []).append(column.name)
        return terms

    @property
    def designs(self) -> dict[str, Design]:
        recipe = self.spec.recipe
        return {"": recipe.designs[-1]} if isinstance(recipe, FormulaRecipe) else {}

    @property
    def aliases(self) -> list[Aliases]:
        return [own.aliases for own in self.spec.redundant if own.columns[-1].bar < 0]

    @property
    def spreads(self) -> Bools:
        return spread_mask(self.spec)

    @property
    def use_t(self) -> bool:
        return self.estimates.resampling is not None

    def df(self, contrast: Floats) -> float:
        if (own := self.estimates.resampling) is None:
            return np.inf
        others = own.df[np.atleast_2d(contrast).any(axis=0) & self.spreads]
        return min(self.estimates.resample_df, own.containment.df(contrast), *others)

    def row_df(self, contrasts: Floats) -> Floats:
        if (own := self.estimates.resampling) is None:
            return super().row_df(contrasts) if self.use_t else np.full(len(contrasts), np.inf)
        others = np.where((contrasts != 0) & self.spreads, own.df, self.estimates.resample_df)
        return np.minimum(own.containment.each_df(contrasts), others.min(axis=1))

    @functools.cached_property
    def each_df(self) -> Floats:
        if self.estimates.resampling is not None:
            return self.estimates.resampling.df.to_numpy()
        return np.full(len(self.estimates.values), np.inf)

    def spread_limits(self, names: pd.Index, alpha: float) -> dict[str, tuple[float, float]]:
        own, limits = self.estimates, {}
        assert own.resampling is not None and own.replicates is not None
        extras = own.params.index[self.spec.side_places.stop :]
        for last in extras.intersection(names):
            reach = special.stdtrit(own.resampling.df[last], alpha / 2) * own.bse[last]
            limits[last] = max(own.params[last] + reach, 0.0), own.params[last] - reach
        spreads = own.resampling.spreads
        for name in names.intersection(list(spreads)):
            limits[name] = spreads[name].limits(own.replicates[name].to_numpy(), alpha)
        return limits

    # Where a penalty makes a difference.

    @property
    def reml(self) -> bool:
        return False

    @property
    def selects(self) -> bool:
        """Whether the response had a say in which columns are in the model."""
        return self.spec.screens

    @property
    def is_diffuse(self) -> bool:
        """Whether many effects are shrunk together, so that none stands for itself."""
        return False

    @property
    def in_model(self) -> Bools:
        """Which fixed effects were estimated, even if at exactly 0."""
        return np.ones(len(self.spec.fixed), dtype=bool)

    @property
    def beyond_bootstrap(self) -> Bools:
        """The fixed effects that not even resampling can test.

        A resample takes a pair's estimate for the truth, and so cannot tell that it was luck.
        """
        return np.array([c.pair is not None for c in self.spec.fixed], bool) & self.spec.screens

    def contained(self, effects: Effects) -> Containment:
        """Which of the fixed effects are learned from the groups, were these the `effects`."""
        raise NotImplementedError

    def neighbourhood(self) -> tuple[list[int], Floats, list[Effects]]:
        """The variance parameters whose errors predictions allow for.

        With them come a small step in each, and the effects after it.
        """
        return [], np.empty(0), []

    def refit(self, matrices: Matrices) -> pd.Series:
        """One replicate, or `ResampleFailed`."""
        raise NotImplementedError

    def replicate(
        self, matrices: Matrices, covariance_names: list[str], params: Floats, loadings: Floats
    ) -> pd.Series:
        """`params` by name, and the standard deviation of each effect that has none among them."""
        names = self.spec.names_with(matrices.fixed.names, covariance_names)
        values = dict(zip(names, params, strict=True))
        for column, sd in zip(matrices.random.about, np.linalg.norm(loadings, axis=1), strict=True):
            values.setdefault(self.spec.label("sd", column), sd)
        return pd.Series(values)


def spread_mask(spec: Specification) -> Bools:
    """The parameters that are neither fixed effects nor coefficients of the family."""
    mask = np.arange(len(spec.param_names)) >= len(spec.fixed)
    mask[spec.side_places] = False
    return mask


def first_estimates(
    spec: Specification, matrices: Matrices, effects: Effects, separating: Sequence[int]
) -> dict[str, Any]:
    """The fields of `MixedEstimates` that every new fit fills in alike."""
    return {
        "names": spec.param_names,
        "effects": effects,
        "separating": [spec.fixed_names[j] for j in separating],
        "nobs": matrices.nobs,
        "df_model": int(np.count_nonzero(effects.beta)) - spec.has_intercept,
        "scale": spec.family.scale(effects.extras),
        "resampling": None,
        "n_events": spec.survival and spec.survival.n_events,
    }
