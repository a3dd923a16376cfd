"""A fitted `GLMM` as plain data."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Self

import numpy as np
import pandas as pd

from _modelkit.arguments import check_choice
from _modelkit.design.model import needed
from _modelkit.mixed.conditional import Conditional
from _modelkit.mixed.covariance import block_layout, gamma_entries, unpack_gamma
from _modelkit.mixed.fit import Start, fit_mixed
from _modelkit.mixed.integrals import Rule
from _modelkit.mixed.linear.kenward_roger import KenwardRoger, of_random_effects
from _modelkit.mixed.satterthwaite import FixedCovariance, Satterthwaite, fixed_uncertainty
from _modelkit.numerics.compiled import Floats
from _modelkit.numerics.linalg import triangle
from _modelkit.numerics.resampling import ResampleFailed
from _modelkit.results.records import Covariance
from hetglmm.design import identifiability
from hetglmm.design.matrices import Matrices, block_sizes
from hetglmm.design.specification import FittedRows, Integration, Specification
from hetglmm.inference.containment import Containment
from hetglmm.inference.dispersion import clear_overdispersion, is_counted, unbounded_sides
from hetglmm.inference.fitted import MixedEstimates, MixedFit, first_estimates, spread_mask
from hetglmm.inference.hazards import Hazards
from hetglmm.inference.posterior import beside_sides
from hetglmm.inference.prediction import DesignRows, Effects

_STEP = 1e-5  # of differences in a variance parameter, in standard errors
KENWARD_ROGER = "kenward-roger"


def wants_kenward_roger(df: str | None, spec: Specification, reml: bool) -> bool:
    """Reads the argument `df` of `fit`."""
    if df is None:
        return False
    df = df.lower() if isinstance(df, str) else df
    check_choice("df", df, ["satterthwaite", KENWARD_ROGER])
    if spec.family.plain.is_linear and spec.sides:
        raise ValueError(
            f"df={df!r} does not go with dispersion=. Use df=None, or for a variance at each visit "
            "or in each arm, residual='us(visit | arm / id)'."
        )
    if not spec.family.is_linear:
        raise ValueError(
            f"df={df!r} is for linear models, but this one is {spec.family.name} with the "
            f"{spec.family.link} link. Use df=None."
        )
    if df == KENWARD_ROGER and not reml:
        raise ValueError("df='kenward-roger' needs REML. Use reml=True, or df='satterthwaite'.")
    return df == KENWARD_ROGER


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class UnpenalizedEstimates(MixedEstimates):
    extreme_variance: bool  # the random effects all but separate a binomial response
    containment: Containment | None = None
    satterthwaite: Satterthwaite | None = None
    fixed_covariance: FixedCovariance | None = None
    design_root: Floats | None = None
    overdispersion: float | None = None
    kenward_roger: KenwardRoger | None = None

    def adjusted(self, rule: KenwardRoger | None) -> Self:
        """With that rule's errors and tests of the fixed effects, if one is given."""
        if rule is None:
            return self
        square, p = self.covariance.among(np.arange(len(self.values))), len(rule.spread)
        square[:p, :p] = rule.covariance
        covariance = Covariance.from_square(square)
        return dataclasses.replace(
            self, covariance=covariance, cov_type="Kenward-Roger", kenward_roger=rule
        )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class UnpenalizedFit(MixedFit):
    """The record behind `GLMMResults`."""

    estimates: UnpenalizedEstimates
    conditioned: tuple[Floats, Floats] | None = None  # a new fit's; a file has what follows from it

    @classmethod
    def of(
        cls,
        spec: Specification,
        rows: FittedRows,
        n_quad: int | str | Rule,
        reml: bool | None,
        df: str | None = None,
    ) -> Self:
        """Maximise the likelihood. The arguments are those of `GLMM.fit`."""
        family, is_reml = spec.family, spec.family.plain.is_linear if reml is None else bool(reml)
        adjusts = wants_kenward_roger(df, spec, is_reml)
        found = fit_mixed(rows.engine_data, reml=is_reml, n_quad=n_quad)
        if not family.is_discrete:
            identifiability.check_residual(rows.matrices, found.extras.tolist())
        if (options := Integration(is_reml, found.rule)) != spec.options:
            spec = dataclasses.replace(spec, options=options)
        effects = Effects(
            found.beta, found.gamma, found.effects, found.extras.tolist(), spec.shapes
        )
        estimates = UnpenalizedEstimates(
            **first_estimates(spec, rows.matrices, effects, found.separating),
            values=found.params,
            covariance=Covariance.from_square(found.cov_params),
            cov_type="information, given the variances"
            if family.is_linear
            else "observed information",
            untested=spread_mask(spec) | spec.screens,
            llf=float(found.loglik),
            n_params=len(found.params),
            converged=bool(found.converged),
            fit_history=found.record._asdict(),
            is_singular=found.singular,
            settings={"n_quad": n_quad, "reml": reml, "df": df},
            extreme_variance=found.extreme_variance,
            unbounded=unbounded_sides(rows.matrices, found.extras),
        )
        if adjusts:
            rule = of_random_effects(rows.engine_data, found.gamma, found.extras[-1])
            estimates = estimates.adjusted(rule)
        return cls(spec, estimates, rows, found.conditioned)

    def settled(self) -> MixedEstimates:
        own = dataclasses.replace(self.estimates, shares=self.shares)
        if self.rows is not None:
            root = self.design_root if self.spec.family.is_linear else None
            own = dataclasses.replace(own, design_root=root, overdispersion=self.overdispersion)
        if not self.spec.family.is_linear:
            return dataclasses.replace(own, containment=self.containment)
        if own.replicates is not None:
            return own
        satterthwaite, covariance = self.fixed_uncertainty
        return dataclasses.replace(own, satterthwaite=satterthwaite, fixed_covariance=covariance)

    @property
    def reml(self) -> bool:
        return self.spec.options.reml

    @property
    def rule(self) -> Rule:
        return self.spec.options.rule

    @property
    def chose_its_rule(self) -> bool:
        """Whether there is an integral to approximate, and the caller left its nodes to the fit."""
        has_integral = bool(self.spec.groupings) and not self.spec.family.is_linear
        return has_integral and isinstance(self.estimates.settings["n_quad"], str | Rule)

    @property
    def llf_error(self) -> float:
        return self.rule.slack

    @functools.cached_property
    def containment(self) -> Containment:
        if self.estimates.containment is not None:
            return self.estimates.containment
        between = self.contained(self.effects)
        return between.with_residual(self.matrices, self.effects)

    @functools.cached_property
    def design_root(self) -> Floats:
        """A root of XᵀX, by which lmerTest sets tests of type 2. Other families have car's."""
        if not self.spec.family.is_linear:
            covariance = self.estimates.covariance.among(range(len(self.spec.fixed)))
            errors = np.sqrt(covariance.diagonal())
            values, vectors = np.linalg.eigh(covariance / np.outer(errors, errors))
            return (vectors / np.sqrt(values.clip(min=1e-14))).T / errors
        if self.estimates.design_root is not None:
            return self.estimates.design_root
        counts = self.matrices.frequencies * (self.matrices.response.trials > 0)
        return triangle(self.matrices.fixed.values * np.sqrt(counts)[:, None])

    @functools.cached_property
    def overdispersion(self) -> float:
        """How many times as much the counts vary as their family allows, if clearly more; or 0."""
        if self.conditioned is None:  # A file keeps the summary that it was saved with.
            return self.estimates.overdispersion or 0.0
        if not (is_counted(self.matrices) and self.estimates.converged):
            return 0.0
        return clear_overdispersion(self.matrices, self.effects, self.as_glmm[1])

    @functools.cached_property
    def _conditional(self) -> Conditional:
        return Conditional(needed(self.rows).engine_data, self.estimates.values, self.effects.modes)

    @functools.cached_property
    def fixed_uncertainty(self) -> tuple[Satterthwaite, FixedCovariance]:
        """Of a linear model."""
        own = self.estimates
        if own.satterthwaite and own.fixed_covariance:
            return own.satterthwaite, own.fixed_covariance
        return fixed_uncertainty(self._conditional, *needed(self.conditioned))

    @property
    def kenward_roger(self) -> KenwardRoger | None:
        """If the errors and tests are by that rule."""
        return self.estimates.kenward_roger if self.estimates.replicates is None else None

    @property
    def _linear_rule(self) -> Satterthwaite | KenwardRoger:
        return self.kenward_roger or self.fixed_uncertainty[0]

    @property
    def use_t(self) -> bool:
        if super().use_t or self.spec.family.is_linear:
            return True
        return bool(self.containment.limits) or self.containment.rows_left < np.inf

    def df(self, contrast: Floats) -> float:
        p = len(self.spec.fixed)
        is_fixed = contrast.any() and not contrast[..., self.spreads].any()
        if self.estimates.replicates is not None or not is_fixed:
            return super().df(contrast)
        if self.spec.family.is_linear:
            return self._linear_rule.df(contrast[..., :p])
        return self.containment.df(contrast)

    def row_df(self, contrasts: Floats) -> Floats:
        p = len(self.spec.fixed)
        if self.estimates.replicates is not None:
            return super().row_df(contrasts)
        if not self.spec.family.is_linear:
            return self.containment.each_df(contrasts)
        is_fixed = contrasts[:, :p].any(axis=1) & ~contrasts[:, p:].any(axis=1)
        each = np.full(len(contrasts), np.inf)
        each[is_fixed] = self._linear_rule.each_df(contrasts[is_fixed, :p])
        return each

    def f_scale(self, contrasts: Floats) -> float:
        rule = self.kenward_roger
        return rule.f_law(contrasts[..., : len(self.spec.fixed)])[1] if rule else 1.0

    @functools.cached_property
    def each_df(self) -> Floats:
        each, p = super().each_df.copy(), len(self.spec.fixed)
        if self.estimates.replicates is not None:
            return each
        rule = self._linear_rule if self.spec.family.is_linear else self.containment
        if places := self.spec.side_places:
            each[places] = rule.each_df(1.0 * (np.c_[places] == np.arange(len(each))))
        return np.append(rule.each_df(np.eye(p)), each[p:])

    def posterior_of(self, rows: DesignRows) -> Iterator[tuple[Floats, Floats]]:
        places, steps, _ = self.neighbourhood()
        moves = steps[:, None] * (np.arange(len(self.estimates.values)) == np.c_[places])
        for variances, slopes in self._conditional.of_rows(rows.codes, rows.Z, moves):
            yield variances, beside_sides(rows.X, slopes)

    def contained(self, effects: Effects) -> Containment:
        matrices, mean = self.as_glmm
        own = Containment.of(matrices.with_intercept(), effects, mean)
        if self.spec.family.is_ordinal:
            return own.with_thresholds(self.spec.side_places, self.estimates.nobs**-0.5)
        return own.of_last(len(self.spec.fixed))

    @functools.cached_property
    def hazards(self) -> Hazards:
        return Hazards(self.matrices, self.effects, self.rule)

    def neighbourhood(self) -> tuple[list[int], Floats, list[Effects]]:
        errors, params = self.estimates.bse.to_numpy(), self.estimates.values
        p = len(self.spec.fixed)
        places = np.flatnonzero(self.spreads & (errors > 0)).tolist()
        steps, layout = _STEP * errors[places], block_layout(p, block_sizes(self.spec.random))
        nearby = []
        for k, step in zip(places, steps, strict=True):
            moved = params + step * (np.arange(len(params)) == k)
            extras = moved[gamma_entries(layout).stop :].tolist()
            nearby.append(
                self.effects._replace(loadings=unpack_gamma(layout, moved), extras=extras)
            )
        return places, steps, nearby

    def refit(self, matrices: Matrices) -> pd.Series:
        usable, redundant = identifiability.without_redundant_columns(matrices)
        lost_factor = len(usable.factor_columns) < len(matrices.factor_columns)
        lost_level = usable.response.with_seen_levels().family != self.spec.family
        if lost_factor or lost_level or (redundant and self.spec.pairs is None):
            raise ResampleFailed("lost a level or made a column redundant")
        start, n_quad = None, self.estimates.settings["n_quad"]
        if usable.fixed.names == self.spec.fixed_names and usable.blocks == self.matrices.blocks:
            start = Start(self.estimates.values, self.rule)
        found = fit_mixed(usable.mixed(), start, errors=False, reml=self.reml, n_quad=n_quad)
        if not found.converged:
            raise ResampleFailed("had separation" if found.separating else "did not converge")
        names = self.spec.options.covariance_names(self.spec, usable.random.about)
        return self.replicate(usable, names, found.params, found.gamma)
