"""What summaries and tables say of correlated residuals."""

import numpy as np
import pandas as pd

from _modelkit.data.values import listing
from _modelkit.design.labels import Wording
from _modelkit.results.summary import Section, section
from _modelkit.results.tabulating import counted, figure
from hetglmm.design.recipe import FormulaRecipe
from hetglmm.inference.components import variance_components
from hetglmm.inference.fitted import MixedFit
from hetglmm.inference.repeated import RepeatedFit

_FORMS = {
    "us": "unstructured",
    "ar1": "first-order autoregressive",
    "cs": "compound-symmetric",
    "toep": "Toeplitz",
}
_CORRELATIONS_ACROSS = 10

SINGULAR_RESIDUAL = (
    "The residual covariance tends to a singular one: a variance to 0, or the visits to an exact "
    "linear relation. Use a structure with fewer parameters, or fewer random effects, and leave "
    "out any visit at which the response is fixed, such as a change from baseline at baseline."
)


def refuse_own_estimates(fit: MixedFit) -> None:
    """The groups' separate regressions know nothing of subjects."""
    if fit.spec.residual is not None:
        raise ValueError(
            "Each group's own estimate would take the residuals as independent, but the model has "
            f"residual='{fit.spec.residual.term}'. Give the term a random slope and use "
            "plot_heterogeneity(), or fit each group by itself with subset=."
        )


def residual_sections(fit: MixedFit, alpha: float) -> list[Section]:
    if not isinstance(fit, RepeatedFit):
        return []
    title, names = f"Residuals: {_description(fit)}", fit.residual.names
    if fit.structure.kind != "us" or fit.estimates.replicates is not None:
        table = variance_components(fit, alpha).loc[names]
        table.columns = pd.Index(
            ["estimate", f"[{alpha / 2:g}", f"{1 - alpha / 2:g}]"][: table.shape[1]]
        )
        return [section(title, table)]
    squares, arm = fit.cov_resid, fit.residual.term.arm
    if not arm:
        return _triangles(title, squares)
    parts = (_triangles(f"{title}, {arm} = {own}", squares.loc[own]) for own in fit.residual.arms)
    return [table for part in parts for table in part]


def _triangles(title: str, square: pd.DataFrame) -> list[Section]:
    """Each visit's variance, and its correlations with earlier ones, a few columns at a time."""
    size, sds = len(square), np.sqrt(np.diag(square))
    numbers = [f"({place + 1})" for place in range(size)]
    rows = [f"{number} {visit}" for number, visit in zip(numbers, square.index, strict=True)]
    lower = np.where(np.tri(size, k=-1), square.to_numpy() / np.outer(sds, sds), np.nan)
    table = pd.DataFrame(lower, pd.Index(rows, name=square.index.name), numbers).iloc[:, :-1]
    starts = range(0, size - 1, _CORRELATIONS_ACROSS)
    parts = [table.iloc[k + (k > 0) :, k : k + _CORRELATIONS_ACROSS] for k in starts]
    parts[0] = pd.DataFrame({"variance": sds**2, "std dev": sds}, table.index).join(parts[0])
    formats = dict.fromkeys(numbers, ".2f")
    return [section(f"{title}, with correlations", part, formats) for part in parts]


def residual_notes(fit: MixedFit) -> list[str]:
    if not (isinstance(fit, RepeatedFit) and fit.structure.is_ordered):
        return []
    return [f"A lag counts steps along the visits {listing(fit.residual.visits, 12)}."]


def residual_sentence(fit: RepeatedFit, wording: Wording, digits: int) -> str:
    """For a journal's table."""
    (term, visits), structure, recipe = fit.residual[:2], fit.structure, fit.spec.recipe

    def word(code: str) -> str:
        if isinstance(recipe, FormulaRecipe):
            return wording.expression(recipe.parts[code])
        return wording.column(code)

    sds, correlations = np.split(fit.effects.residual, [structure.n_sds])
    spread = " to ".join(dict.fromkeys(figure(end(sds), digits) for end in (min, max)))
    between = " to ".join(dict.fromkeys(f"{end(correlations):.2f}" for end in (min, max)))
    return (
        f"Residual covariance {_description(fit)} over {counted(len(visits), 'visit')} "
        f"({word(term.visit)}) in {counted(fit.residual.n_subjects, 'subject')} "
        f"({' × '.join(map(word, term.subject))})"
        + (f", separately by {word(term.arm)}" if term.arm else "")
        + f": SD {spread}; correlation{' at lag 1' * (structure.form == 'ar1')} {between}."
    )


def _description(fit: RepeatedFit) -> str:
    structure = fit.structure
    return "heterogeneous " * (structure.kind != structure.form) + _FORMS[structure.form]
