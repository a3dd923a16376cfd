"""A fitted linear model with correlated residuals, as plain data."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import special

from _modelkit.data.values import match_levels
from _modelkit.design.arrays import vector_table
from _modelkit.design.frame import Frame, bare
from _modelkit.design.model import needed
from _modelkit.design.table import Table
from _modelkit.mixed.choice import checked_rule
from _modelkit.mixed.integrals import Rule
from _modelkit.mixed.linear.fit import fit_repeated
from _modelkit.mixed.linear.prediction import ErrorSlopes
from _modelkit.mixed.linear.structure import Structure
from _modelkit.numerics.compiled import Floats, Ints
from _modelkit.numerics.resampling import ResampleFailed
from _modelkit.results.records import Covariance
from hetglmm.design import identifiability
from hetglmm.design.matrices import Matrices
from hetglmm.design.recipe import FormulaRecipe
from hetglmm.design.residual import Residual
from hetglmm.design.specification import FittedRows, Integration, Specification
from hetglmm.inference.containment import Containment
from hetglmm.inference.fitted import first_estimates
from hetglmm.inference.intervals import Spread
from hetglmm.inference.posterior import Posterior
from hetglmm.inference.prediction import DesignRows, Effects, fitted_rows
from hetglmm.inference.unpenalized import UnpenalizedEstimates, UnpenalizedFit, wants_kenward_roger


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RepeatedFit(UnpenalizedFit):
    """The structure's parameters end `params`, in the place of σ."""

    @classmethod
    def of(
        cls,
        spec: Specification,
        rows: FittedRows,
        n_quad: int | str | Rule,
        reml: bool | None,
        df: str | None = None,
    ) -> Self:
        is_reml, matrices, p = reml is None or bool(reml), rows.matrices, len(spec.fixed)
        checked_rule(rows.engine_data, is_reml, n_quad)
        found = fit_repeated(rows.subjects, is_reml, wants_kenward_roger(df, spec, is_reml))
        spec = dataclasses.replace(spec, options=Integration(is_reml))
        own = found.params[len(found.params) - rows.subjects.structure.size :]
        visits, weights = needed(matrices.visits), matrices.response.trials
        variances = own[visits.structure.sd_of[visits.cell[weights > 0]]] ** 2
        sigma = [float(np.sqrt(np.average(variances, weights=1.0 / weights[weights > 0])))]
        effects = Effects(found.params[:p], found.gamma, found.effects, sigma, spec.shapes, own)
        estimates = UnpenalizedEstimates(
            **first_estimates(spec, matrices, effects, ()),
            values=found.params,
            covariance=Covariance.from_square(found.cov_params),
            cov_type="information, given the variances",
            untested=np.arange(len(found.params)) >= p,
            llf=found.loglik,
            n_params=len(found.params),
            converged=found.converged,
            fit_history=found.record._asdict() | {"singular_residual": found.degenerate},
            is_singular=not found.gamma.any(axis=0).all(),
            settings={"n_quad": n_quad, "reml": reml, "df": df},
            extreme_variance=False,
            satterthwaite=found.satterthwaite,
            fixed_covariance=found.fixed_covariance,
        )
        return cls(spec, estimates.adjusted(found.kenward_roger), rows)

    @property
    def residual(self) -> Residual:
        return needed(self.spec.residual)

    @property
    def structure(self) -> Structure:
        return self.residual.structure

    @property
    def cov_resid(self) -> pd.DataFrame:
        """Visits by visits. With arms, one such square below another."""
        term, visits, arms = self.residual[:3]
        size, labels = len(visits), pd.Index(list(visits), name=term.visit)
        whole = self.structure.covariance(self.effects.residual)
        squares = np.einsum("aiaj->aij", whole.reshape(2 * (self.structure.n_arms, size)))
        index = pd.MultiIndex.from_product([arms, labels], names=[term.arm, term.visit])
        return pd.DataFrame(squares.reshape(-1, size), index if arms else labels, labels, copy=True)

    def neighbourhood(self) -> tuple[list[int], Floats, list[Effects]]:
        places, steps, nearby = super().neighbourhood()
        sigma = self.effects.extras
        return (
            places,
            steps,
            [e._replace(extras=sigma, residual=np.array(e.extras)) for e in nearby],
        )

    @functools.cached_property
    def independent(self) -> tuple[Matrices, Floats, Effects]:
        """The same model on decorrelated rows of variance one, their means, and its effects."""
        own, visits, weights = (
            self.matrices,
            needed(self.matrices.visits),
            self.matrices.response.trials,
        )
        columns = [own.response.y, self.predict().to_numpy(), own.offset]
        columns += [own.fixed.values, own.random.values]
        covariance = self.structure.covariance(self.effects.residual)
        white = visits.decorrelated(covariance, weights, np.column_stack(columns))
        (y, mean, offset), (X, Z) = white.T[:3], np.split(white[:, 3:], [len(own.fixed.about)], 1)
        plain = dataclasses.replace(
            own,
            response=own.response._replace(y=y, trials=np.sign(weights)),
            fixed=own.fixed._replace(values=X),
            random=own.random._replace(values=Z),
            offset=offset,
            visits=None,
            origin=None,
        )
        return plain, mean, self.effects._replace(extras=[1.0])

    @property
    def normalized_residuals(self) -> Floats:
        matrices, mean, _ = self.independent
        return matrices.response.y - mean

    @property
    def leverages(self) -> Floats:
        """How far each decorrelated row pulls its own fit."""
        variances, slopes = self.posterior().of_rows(fitted_rows(self.independent[0]))
        basis, fixed = self.fixed_uncertainty[0][:2]
        return variances + ((slopes @ basis @ fixed) * (slopes @ basis)).sum(axis=1)

    def posterior(self) -> Posterior:
        return Posterior(*self.independent[::2])

    def posterior_of(self, rows: DesignRows) -> Iterator[tuple[Floats, Floats]]:
        """Only the sum of the errors matters a step away, so the variances take all its change."""
        variances, slopes = self.posterior().of_rows(rows)
        yield variances, slopes
        changes, p = self._error_slopes.of_rows(rows.X, rows.Z, rows.codes), len(self.spec.fixed)
        for place, step in zip(*self.neighbourhood()[:2], strict=True):
            counted = ((slopes @ self.fixed_uncertainty[1].slopes[place - p]) * slopes).sum(axis=1)
            yield variances + step * (changes[place - p] - counted), slopes

    @functools.cached_property
    def _error_slopes(self) -> ErrorSlopes:
        return ErrorSlopes(
            needed(self.rows).subjects, self.estimates.values[len(self.spec.fixed) :]
        )

    def cells(self, exog: Any, frame: Frame | None, visits: Any) -> Ints:
        """Of the rows that `read` gave: -1 where the visit or the arm is needed and unknown."""
        if frame is None:
            return needed(self.matrices.visits).cell
        (term, labels, arms), recipe = self.residual[:3], self.spec.recipe

        def codes(code: str, levels: tuple) -> Ints:
            found = np.full(len(frame.kept), -1)
            if isinstance(recipe, FormulaRecipe):
                table, expression = Table(exog), recipe.parts[code]
            elif visits is None:
                return found[frame.kept]
            else:
                table = vector_table({code: visits}, frame.full_index)
                expression = table.expression(code)
            is_given = all(name in table for name in expression.columns)
            if is_given and len(own := table.new_rows([expression])):
                found[own.kept] = match_levels(bare(own.evaluate(expression)), levels, code)
            return found[frame.kept]

        visit = arm = np.zeros(len(frame), dtype=np.int64)
        if self.structure.is_heterogeneous:
            visit = codes(term.visit, labels)
        if term.arm:
            arm = codes(term.arm, arms)
        return np.where((visit < 0) | (arm < 0), -1, arm * len(labels) + visit)

    def cell_variances(self, effects: Effects, cells: Ints) -> Floats:
        sds = effects.residual[self.structure.sd_of]
        return np.append(sds**2, np.nan)[cells]

    def contained(self, effects: Effects) -> Containment:
        each = self.fixed_uncertainty[0].each_df(np.eye(len(self.spec.fixed)))
        return Containment.of_each(each)

    def spread_limits(self, names: pd.Index, alpha: float) -> dict[str, tuple[float, float]]:
        """Those of a correlation are Student's on Fisher's scale."""
        own, limits = self.estimates, {}
        assert own.resampling is not None and own.replicates is not None
        count, n_sds = self.residual.n_subjects, self.structure.n_sds
        sds = {name: Spread(own.params[name]) for name in self.residual.names[:n_sds]}
        spreads = own.resampling.spreads | sds
        for name in names.intersection(list(spreads)):
            limits[name] = spreads[name].limits(own.replicates[name].to_numpy(), alpha)
        quantile = special.stdtrit(min(count - 1, own.resample_df), alpha / 2)
        for name in names.intersection(self.residual.names[n_sds:]):
            reach = quantile * np.arctanh(own.replicates[name]).std()
            limits[name] = tuple(np.tanh(np.arctanh(own.params[name]) + np.array([reach, -reach])))
        return limits

    def refit(self, matrices: Matrices) -> pd.Series:
        if identifiability.without_redundant_columns(matrices)[1]:
            raise ResampleFailed("lost a level or made a column redundant")
        found = fit_repeated(matrices.subjects(), self.reml)
        if not found.converged:
            raise ResampleFailed("did not converge")
        names = self.spec.options.covariance_names(self.spec, matrices.random.about)
        return self.replicate(matrices, names, found.params, found.gamma)
