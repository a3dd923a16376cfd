"""What changes how a mixed model's fit is read, gravest first."""

import warnings

import numpy as np
from statsmodels.tools.sm_exceptions import ConvergenceWarning, PerfectSeparationWarning

from _modelkit.design.grouping import forgotten_note
from _modelkit.families.family import EXTREME
from _modelkit.mixed.refining import LARGEST_ERROR
from _modelkit.results.coefficients import why_withheld, withheld
from _modelkit.results.notes import NOT_CONVERGED, loss_notes
from hetglmm.inference.fitted import MixedFit
from hetglmm.inference.resamples import SUBSAMPLED
from hetglmm.inference.unpenalized import UnpenalizedFit
from hetglmm.results.repeated import SINGULAR_RESIDUAL, residual_notes
from hetglmm.tuning.fitted import LARGEST_LAPLACE_ERROR, PenalizedFit

_FEW_GROUPS = 10
_OVERDISPERSED = 1.5


def warn_of_doubts(fit: MixedFit) -> None:
    """What a new fit says without being asked."""
    if not fit.estimates.converged:
        warnings.warn(NOT_CONVERGED, ConvergenceWarning, stacklevel=3)
    if cause := failure(fit):
        kind = PerfectSeparationWarning if fit.estimates.separating else ConvergenceWarning
        warnings.warn(cause, kind, stacklevel=3)


def failure(fit: MixedFit) -> str | None:
    """What makes the estimates unusable, if that is known."""
    own = fit.estimates
    error = own.fit_history.get("integration_error", np.nan)
    if own.fit_history.get("singular_residual"):
        return SINGULAR_RESIDUAL
    if own.separating:
        return (
            f"Separation: {', '.join(own.separating)} can predict some outcomes perfectly, so the "
            "data set no upper limit on the size of such an effect, and its estimate, error and "
            "p-value mean little. Merge sparse levels, remove the term, or use a lasso or ridge "
            "penalty."
        )
    if isinstance(fit, PenalizedFit) and error >= LARGEST_LAPLACE_ERROR:
        return (
            "The groups hold too few events, or too few others, for Laplace's approximation, on "
            "which the penalty is fitted: it moves the estimates by over a standard error. Leave "
            "out any studies of one outcome, or get the selected terms' estimates from glmm()."
        )
    if isinstance(fit, UnpenalizedFit) and fit.estimates.extreme_variance and fit.spec.survival:
        return (
            "The groups all but give the order of the times, so the data set no upper limit on "
            "their variance. Check that they were not formed from the outcome, or use strata()."
        )
    if isinstance(fit, UnpenalizedFit) and fit.estimates.extreme_variance:
        # Only a rule that the caller chose converges there.
        return (
            "The groups all but separate the outcome: the log-odds vary between them with a "
            "standard deviation over 10. "
        ) + (
            "Laplace's approximation and short rules fail there, so use fit(n_quad='auto')."
            if own.converged
            else "Too few of them have both outcomes: use one row for each, or fewer random "
            "effects."
        )
    if isinstance(fit, UnpenalizedFit) and not own.converged and error > LARGEST_ERROR:
        return (
            "The groups say too little about their effects for those to be integrated out "
            f"accurately: the estimates may be {error:.1f} standard errors from the likelihood's "
            "maximum. Use fewer random effects."
        )
    return None


def summary_notes(fit: MixedFit, on_tables: list[str]) -> list[str]:
    """`on_tables` says what the summary leaves out."""
    lost = [grouping.name for grouping in fit.spec.groupings if not grouping.is_known]
    recovered = fit.estimates.recovered_notes
    notes = _notes(fit, on_tables) if recovered is None else recovered
    return notes + [forgotten_note(lost)] * bool(lost)


def _notes(fit: MixedFit, on_tables: list[str]) -> list[str]:
    own, resampling = fit.estimates, fit.estimates.resampling
    unusable = " ".join(filter(None, [NOT_CONVERGED * (not own.converged), failure(fit)]))
    notes = [unusable]
    notes += _of_penalty(fit) if isinstance(fit, PenalizedFit) else _of_likelihood(fit)
    notes += [*on_tables, *few_groups_notes(fit), *fit.spec.notes, *reversed(loss_notes(fit))]
    if resampling and resampling.gene_frequency is not None:
        genes = resampling.gene_frequency[resampling.gene_frequency > 0].head(8)
        shares = ", ".join(f"{gene} {share:.0%}" for gene, share in genes.items())
        notes.append(f"Genes selected most often, in any pair: {shares or 'none'}.")
    key = residual_notes(fit)
    if fit.spec.pairs is not None:
        key.append("A>B is 1 where gene A is expressed above gene B, and otherwise 0.")
    if isinstance(fit, PenalizedFit) and _is_centred(fit):
        key.append("The random intercept is that of a row with average values of the predictors.")
    return list(filter(None, [*notes, " ".join(key)]))


def _is_centred(fit: PenalizedFit) -> bool:
    own = fit.estimates
    return own.n_factors is None and own.has_random_intercept and bool(own.selected_random)


def few_groups_notes(fit: MixedFit) -> list[str]:
    """Where the tests are t tests, their degrees of freedom already say it."""
    own = fit.estimates
    if own.resampling and own.resampling.is_within and fit.spec.groupings:
        return ["These errors leave out the variation between groups, and hold for these only."]
    fewest = min((len(factor.modes) for factor in fit.effects.by_factor()), default=_FEW_GROUPS)
    if fewest >= _FEW_GROUPS or fit.use_t or fit.selects or not own.converged:
        return []
    return [
        f"With only {fewest} groups, intervals for the effects that vary between them may be too "
        "narrow. Those of bootstrap() allow for it."
    ]


def _of_likelihood(fit: MixedFit) -> list[str]:
    notes = [_selection_note(fit, "the screening of pairs")] if fit.selects else []
    if isinstance(fit, UnpenalizedFit) and (ratio := fit.overdispersion):
        other = "betabinomial" if fit.spec.family.is_binomial else "negativebinomial"
        notes.append(
            f"The counts are overdispersed: they vary {ratio:.1f} times as much as the "
            f"{fit.spec.family.name} family allows, so errors may be too small. Try "
            f"family={other!r}, and see check_residuals()."
        )
    notes += _at_limits(fit) if fit.estimates.converged else []
    if fit.estimates.is_singular and fit.estimates.converged:
        notes.append(
            "The fit is singular: a variance is 0 or a correlation is ±1, so the data support "
            "simpler random effects. The fixed effects and their errors remain usable."
        )
    return notes


def _at_limits(fit: MixedFit) -> list[str]:
    """A chance of extra zeros, or a dispersion, can be best at the very end of its range."""
    own, family, notes = fit.estimates, fit.spec.family, []
    if own.unbounded:
        notes.append(
            f"No finite estimate for {', '.join(own.unbounded)}: some or all rows have no extra "
            "zeros, only extra zeros, or no overdispersion. The other estimates remain usable, "
            "and a simpler formula for that part may fit as well."
        )
    has_phi = family.is_binomial and len(family.extras) > family.n_coefficients
    if has_phi and np.log(own.values[-1]) > EXTREME:
        notes.append("phi has no finite estimate: the counts vary no more than a binomial's.")
    return notes


def _of_penalty(fit: PenalizedFit) -> list[str]:
    notes = _signal_notes(fit)
    if fit.estimates.selected:
        steps = "screening and selection" if fit.spec.screens else "selection"
        notes.append(_selection_note(fit, steps))
    if (scale := fit.estimates.fit_history.get("dispersion", 1.0)) > _OVERDISPERSED:
        notes.append(
            f"The counts vary {scale:.1f} times as much as their family allows. The selection "
            "allows for that, but a parametric bootstrap does not: use method='within' or 'groups'."
        )
    return notes


def _signal_notes(fit: PenalizedFit) -> list[str]:
    """What kind of fit this is, and under "auto" the evidence for it."""
    evidence = fit.estimates.fit_history
    pvalue = evidence.get("global_pvalue", 1.0)
    together = "p < 0.0001" if pvalue < 1e-4 else f"p = {pvalue:.2g}"
    if not fit.estimates.selected:
        test = f" The test of all genes together gives {together}." * ("global_pvalue" in evidence)
        return [f"No predictor was selected.{test}"]
    if fit.estimates.penalty == "vote":
        note = "The pairs vote with one weight, learned on rows that the screening did not see."
        if fit.estimates.judged_signal:
            few = fit.estimates.n_rival_pairs
            note += (
                f" There they predicted better than the {few} that MCP selects."
                if few
                else f" No pair stands out alone, but all genes together give {together}."
            )
        return [f"{note} Read them as one score: another sample would choose other pairs."]
    if not fit.is_diffuse:
        return []
    note = f"Ridge shrinks every effect toward 0, leaving {fit.estimates.n_params:.1f} effective "
    note += "parameters."
    if "log_bayes_factor" in evidence:
        power = evidence["log_bayes_factor"] / np.log(10)
        note += f" The data favour it over a few effects by a Bayes factor of 10^{power:.0f}."
    return [f"{note} Read them as one score: a predictor in it need not matter by itself."]


def _selection_note(fit: MixedFit, steps: str) -> str:
    if (resampling := fit.estimates.resampling) is None:
        if fit.beyond_bootstrap.any():
            return (
                f"After {steps} on these same data, no test or interval for one effect would be "
                "valid. leave_one_study_out() judges the whole, and bootstrap() its stability."
            )
        return (
            f"After {steps} on these same data, the usual tests and intervals would overstate the "
            "evidence. bootstrap() repeats every step, and gives them."
        )
    note = f"{why_withheld(fit)} " * bool(withheld(fit).any())
    note += "Each effect is adjusted for the terms shown, and for no other. " * (not fit.is_diffuse)
    note += f"Each resample repeated {steps}. An error is the typical distance of the resamples "
    note += "from the estimate, where an effect that was left out counts as 0"
    if fit.spec.screens:
        note += ", or as the part of it that similar pairs took over"
    if resampling.selections is None:
        return f"{note}. No subsample could be fitted, so there are no selection frequencies."
    return (
        f"{note}. 'selected' is the share of {len(resampling.selections)} subsamples, each "
        f"{SUBSAMPLED:.0%} of every group's rows, that chose it."
    )
