"""A mixed model as plain data: what it is apart from its rows, and those rows."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import pandas as pd

from _modelkit.design.grouping import Grouping
from _modelkit.families import Family
from _modelkit.mixed.covariance import block_entries
from _modelkit.mixed.integrals import Rule
from _modelkit.mixed.linear.subjects import Subjects
from _modelkit.mixed.sparse.data import MixedData
from hetglmm.design.identifiability import Redundant
from hetglmm.design.intake import Intake
from hetglmm.design.matrices import Column, Matrices, block_sizes, factor_slices
from hetglmm.design.recipe import ArrayRecipe, FormulaRecipe
from hetglmm.design.residual import Residual
from hetglmm.design.response import Success
from hetglmm.design.survival import Survival


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Specification:
    """All that a fit needs of its model, once the rows are gone."""

    formula: str | None
    family: Family
    response: str
    success: Success | None
    fixed: tuple[Column, ...]
    random: tuple[Column, ...]
    groupings: tuple[Grouping, ...]
    recipe: FormulaRecipe | ArrayRecipe
    pairs: pd.DataFrame | None
    screens: bool  # whether the response chose those pairs
    redundant: tuple[Redundant, ...]
    fixed_intercepts: list[str]  # the columns of X that are 1 in every row
    random_intercepts: list[str]  # and those of Z
    has_offset: bool
    event_counts: list[int] | None  # the successes and the trials of a binomial response
    n_incomplete: int
    notes: list[str]  # on how the rows were read
    options: Any  # an `Integration`, or a penalized model's `Selector`
    survival: Survival | None = None  # of a Cox model
    sides: tuple[Column, ...] = ()  # of the zero inflation, then of the dispersion
    residual: Residual | None = None  # where the residuals are correlated

    @functools.cached_property
    def fixed_names(self) -> list[str]:
        return [column.name for column in self.fixed]

    @functools.cached_property
    def random_names(self) -> list[str]:
        return [column.name for column in self.random]

    @functools.cached_property
    def factor_columns(self) -> list[slice]:
        return factor_slices(self.random)

    @property
    def has_intercept(self) -> bool:
        """Whether the first fixed column is one."""
        return bool(self.fixed) and self.fixed[0].name in self.fixed_intercepts

    @functools.cached_property
    def param_names(self) -> list[str]:
        return self.names_with(self.fixed_names, self.options.covariance_names(self, self.random))

    @property
    def side_places(self) -> range:
        """Where the family's coefficients stand among the parameters."""
        first = len(self.param_names) - self.n_extras
        return range(first, first + self.family.n_coefficients)

    @property
    def n_extras(self) -> int:
        """The parameters that follow the random effects': the family's, or the residuals'."""
        return self.residual.structure.size if self.residual else len(self.family.extras)

    @property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        """Each factor's levels and columns."""
        pairs = zip(self.groupings, self.factor_columns, strict=True)
        return tuple((len(grouping.combinations), own.stop - own.start) for grouping, own in pairs)

    def names_with(self, fixed: list[str], covariance: list[str]) -> list[str]:
        """Of the parameters: these, then the family's own."""
        if self.residual:
            return [*fixed, *covariance, *self.residual.names]
        last = [own.name + " (dispersion)" * (own.name in fixed) for own in self.family.extras]
        return [*fixed, *covariance, *last]

    def label(self, kind: str, *effects: Column) -> str:
        """The name of a covariance parameter, such as `sd(x | study)`."""
        names = ", ".join(column.name for column in effects)
        return f"{kind}({names} | {self.groupings[effects[0].factor].name})"


class Integration(NamedTuple):
    """The likelihood of a `GLMM`."""

    reml: bool = False
    rule: Rule = Rule()

    def covariance_names(self, spec: Specification, random: Sequence[Column]) -> list[str]:
        entries = block_entries(block_sizes(random))
        correlated = {k for row, col in entries if row != col for k in (row, col)}
        return [
            spec.label("chol", random[row], random[col])
            if row in correlated
            else spec.label("sd", random[row])
            for row, col in entries
        ]


@dataclasses.dataclass(frozen=True, eq=False)
class FittedRows:
    """The screened matrices, with the caller's labels for their rows."""

    matrices: Matrices
    index: pd.Index
    variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # as `Intake` has them

    def __reduce__(self) -> tuple[Any, ...]:
        return FittedRows, (self.matrices, self.index, self.variables)

    @functools.cached_property
    def engine_data(self) -> MixedData:
        return self.matrices.mixed()

    @functools.cached_property
    def subjects(self) -> Subjects:
        return self.matrices.subjects()


class Setup(NamedTuple):
    """What a model is made from."""

    spec: Specification
    rows: FittedRows | None

    @classmethod
    def of(
        cls,
        intake: Intake,
        matrices: Matrices,
        pairs: pd.DataFrame | None,
        options: Any,
        redundant: tuple[Redundant, ...] = (),
    ) -> Self:
        """`matrices` are the intake's, screened for `pairs` and without any `redundant` columns."""
        response, counts = matrices.response, None
        if response.family.is_binomial:
            trials = matrices.frequencies * response.trials
            counts = [round((trials * response.y).sum()), round(trials.sum())]
        spec = Specification(
            formula=intake.formula,
            family=response.family,
            response=response.name,
            success=response.success,
            fixed=matrices.fixed.about,
            random=matrices.random.about,
            groupings=intake.groupings,
            recipe=intake.recipe,
            pairs=pairs,
            screens=intake.matrices.screens,
            redundant=redundant,
            fixed_intercepts=matrices.fixed.ones,
            random_intercepts=matrices.random.ones,
            has_offset=bool(matrices.offset.any()),
            event_counts=counts,
            n_incomplete=intake.n_incomplete,
            notes=list(intake.notes),
            options=options,
            survival=intake.survival,
            sides=matrices.sides.about if matrices.sides else (),
            residual=intake.residual,
        )
        variables = dict(intake.variables)
        for part in (intake.matrices.fixed, intake.matrices.sides) if redundant else ():
            # A column that was left out is no longer in the matrices.
            for column, values in zip(part.about, part.values.T, strict=True) if part else ():
                variables.setdefault(column.source, values)
        return cls(spec, FittedRows(matrices, intake.index, variables))
