"""The summaries of mixed models."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from _modelkit.mixed.integrals import PROPAGATION, QUADRATURE
from _modelkit.results.base import NOT_CONVERGED
from _modelkit.results.summary import Report, Section, section
from hetglmm.design.model import RESIDUAL_SD, MixedModel
from hetglmm.design.pairs import pair_name
from hetglmm.inference.resamples import SUBSAMPLED

if TYPE_CHECKING:
    from hetglmm.results.mixed import MixedResults
    from hetglmm.results.penalized import PenalizedGLMMResults

LAPLACE_FAILS = (
    "The groups hold too few events, or too few others, for Laplace's approximation, on which the "
    "penalty is fitted: it moves the estimates by over a standard error. Leave out any studies of "
    "one outcome, or get the selected terms' estimates from glmm()."
)
_FEW_GROUPS = 10
_MOST_SHOWN = 50
_OVERDISPERSED = 1.5
_CORRELATIONS_ACROSS = 8
_FORMATS = {"t": ".3f", "df": ".1f", "selected": ".0%"}
_SCALES = {"logit": "log-odds", "identity": "the response's units"}


def glmm_summary(results: "MixedResults", alpha: float) -> Report:
    """The summary of an unpenalized fit."""
    model = results.model
    facts = {
        **_data_facts(results),
        "Method": _method(model),
        "Log-likelihood": results.llf,
        **({"REML criterion": -2 * results.llf} if model.reml else {}),
        "AIC": results.aic,
        "BIC": results.bic,
        **_fit_facts(results),
    }
    if model.family.side_extras:
        facts["Dispersion"] = model.family.describe(results._effects.extras)
    if results.replicates is None and results.use_t:
        facts["Tests"] = "t, on Satterthwaite's df" if model.family.is_linear else "t (inf df: z)"
    own = [_selection_note(results, "the screening of pairs")] if results._selects else []
    if results.is_singular and results.converged:
        own.append(
            "The fit is singular: a variance is 0 or a correlation is ±1, so the data support "
            "simpler random effects. The fixed effects and their errors remain usable."
        )
    notes = _notes(results, own)
    kind = "Linear" if model.family.is_linear else "Generalized linear"
    title = f"{kind} mixed model" if model.grouping else f"{kind} model"
    fixed = section(_fixed_title(results), _fixed_table(results, alpha), _FORMATS)
    return Report(title, model.formula, facts, [fixed, *_random_section(results, alpha)], notes)


def _method(model: MixedModel) -> str:
    if model.reml:
        return "REML"
    if model.rule.method == QUADRATURE:
        return f"maximum likelihood ({model.n_quad}-node quadrature)"
    if model.rule.method == PROPAGATION:
        return f"maximum likelihood ({PROPAGATION})"
    is_exact = model.family.is_linear or not model.grouping
    return "maximum likelihood" + ("" if is_exact else " (Laplace)")


def penalized_summary(results: "PenalizedGLMMResults", alpha: float) -> Report:
    """The summary of a penalized fit, with the selected effects only."""
    model, penalty = results.model, results.penalty
    candidates = len(results.fe_params) - (results._path.problem.intercept >= 0)
    facts = {
        **_data_facts(results),
        **({"Signal": _signal(results)} if results._path.verdict else {}),
        "Method": _tuning(results),
        "Lambda": f"{results.lam[0]:.3g}",
        "Selected": f"{len(results.selected):,} of {candidates:,}",
        "Log-likelihood": results.llf,
        "EBIC": results.ebic,
        **_fit_facts(results),
    }
    if model.grouping:
        facts["Lambda"] += f" fixed, {results.lam[1]:.3g} random"
        facts["Selected"] += f", {len(results.selected_random):,} with a random slope"
        facts["Log-likelihood"] = f"{results.llf:.4f}" + (not model.family.is_linear) * " (Laplace)"
    if penalty == "vote":
        del facts["Lambda"], facts["EBIC"]
    table, sds = _fixed_table(results, alpha), results._point.sds
    steps = "screening and selection" if model.unscreened.screens else "selection"
    notes = [*_signal_notes(results), *[_selection_note(results, steps)] * bool(results.selected)]
    if (scale := results.fit_history.get("dispersion", 1.0)) > _OVERDISPERSED:
        notes.append(
            f"The counts vary {scale:.1f} times as much as their family allows. The selection "
            "allows for that, but a parametric bootstrap does not: use method='within' or 'groups'."
        )
    if results._is_diffuse and len(results.selected) > _MOST_SHOWN:
        sizes = results.fe_params * results._path.problem.scales[: len(results.fe_params)]
        hidden = (
            sizes[results.selected]
            .drop(results._free_columns, errors="ignore")
            .abs()
            .sort_values()
            .index[:-_MOST_SHOWN]
        )
        table, sds = (
            table.drop(hidden, errors="ignore"),
            sds * ~np.isin(model.matrices.random.names, hidden),
        )
        notes.append(f"The {_MOST_SHOWN} strongest are shown. fe_params and table() have them all.")
    if results.n_factors is not None:
        sds = np.linalg.norm(results._effects.loadings, axis=1)
        facts["Covariance"] = f"{model.cov}, of rank {results.n_factors}"
    key = []
    is_diagonal = results.n_factors is None and results._path.problem.random_intercept >= 0
    if is_diagonal and results.selected_random:
        key = ["The random intercept is that of a row with average values of the predictors."]
    fixed = section(_fixed_title(results), table, _FORMATS)
    random = _random_section(results, alpha, sds)
    random += [] if results.n_factors is None else _correlation_sections(results, sds)
    title = "Penalized generalized linear " + ("mixed model" if model.grouping else "model")
    return Report(title, model.formula, facts, [fixed, *random], _notes(results, notes, key))


def _signal(results: "PenalizedGLMMResults") -> str:
    found = set(results.selected).difference(results._free_columns)
    return "diffuse" if results._is_diffuse else "sparse" if found else "none found"


def _tuning(results: "PenalizedGLMMResults") -> str:
    name = results.penalty.upper() if results.penalty in ("mcp", "scad") else results.penalty
    tuner = results.criterion.upper()
    if results._is_diffuse:
        tuner = "held-out rows" if results.model.unscreened.screens else "marginal likelihood"
    return (
        name + ", MCECM" * (results.method == "mcecm") + f", tuned by {tuner}" * results._path.tuned
    )


def _signal_notes(results: "PenalizedGLMMResults") -> list[str]:
    """What kind of fit this is, and under "auto" the evidence for it."""
    evidence = results.fit_history
    pvalue = evidence.get("global_pvalue", 1.0)
    together = "p < 0.0001" if pvalue < 1e-4 else f"p = {pvalue:.2g}"
    if not results.selected:
        test = f" The test of all genes together gives {together}." * ("global_pvalue" in evidence)
        return [f"No predictor was selected.{test}"]
    if results.penalty == "vote":
        note = "The pairs vote with one weight, learned on rows that the screening did not see."
        if verdict := results._path.verdict:
            is_pair = [bool(column.pair) for column in results.model.matrices.fixed.about]
            few = np.count_nonzero(verdict.sparse.best("ebic").beta[is_pair])
            note += (
                f" There they predicted better than the {few} that MCP selects."
                if few
                else f" No pair stands out alone, but all genes together give {together}."
            )
        return [f"{note} Read them as one score: another sample would choose other pairs."]
    if not results._is_diffuse:
        return []
    note = f"Ridge shrinks every effect toward 0, leaving {results._point.n_params:.1f} effective "
    note += "parameters."
    if "log_bayes_factor" in evidence:
        power = evidence["log_bayes_factor"] / np.log(10)
        note += f" The data favour it over a few effects by a Bayes factor of 10^{power:.0f}."
    return [f"{note} Read them as one score: a predictor in it need not matter by itself."]


def separation_note(names: list[str]) -> str:
    """What a warning and a summary say of separation."""
    return (
        f"Separation: {', '.join(names)} can predict some outcomes perfectly, so the data set no "
        "upper limit on the size of such an effect, and its estimate, error and p-value mean "
        "little. Merge sparse levels, remove the term, or use a lasso or ridge penalty."
    )


def extreme_variance_note(converged: bool) -> str:
    """The same of groups that separate the outcome. Only a rule that the caller chose converges."""
    return (
        "The groups all but separate the outcome: the log-odds vary between them with a standard "
        "deviation over 10. "
    ) + (
        "Laplace's approximation and short rules fail there, so use fit(n_quad='auto')."
        if converged
        else "Too few of them have both outcomes: use one row for each, or fewer random effects."
    )


def integration_note(error: float) -> str:
    """The same of an integral that is too far from the likelihood."""
    return (
        "The groups say too little about their effects for those to be integrated out accurately: "
        f"the estimates may be {error:.1f} standard errors from the likelihood's maximum. Use "
        "fewer random effects."
    )


def _data_facts(results: "MixedResults") -> dict[str, Any]:
    model, response = results.model, results.model.matrices.response
    facts: dict[str, Any] = {"Family": f"{model.family.name} ({model.family.link} link)"}
    if model.family.is_binomial:
        facts["Success"] = response.success
    else:
        facts["Response"] = response.name
    facts["Observations"] = f"{results.nobs:,}"
    if model.grouping:
        facts["Groups"] = ", ".join(f"{len(g.combinations):,} ({g.name})" for g in model.groupings)
    return facts


def _fit_facts(results: "MixedResults") -> dict[str, Any]:
    count = "" if results.replicates is None else f" ({len(results.replicates)})"
    errors = results.cov_type + count
    if results._selects and results.replicates is None:
        errors = "none given"
    return {"Errors": errors, "Converged": "yes" if results.converged else "NO"}


def _fixed_title(results: "MixedResults") -> str:
    link = results.model.family.link
    return f"Fixed effects ({_SCALES.get(link, f'{link} scale')})"


def _fixed_table(results: "MixedResults", alpha: float) -> pd.DataFrame:
    table = results.summary_frame(alpha=alpha).loc[results._shown]
    if results.selection_frequency is not None:
        table["selected"] = results.selection_frequency
    return table


def _random_section(
    results: "MixedResults", alpha: float, independent_sds: np.ndarray | None = None
) -> list[Section]:
    """lme4's table. A penalized fit lists only the slopes it kept, and its correlations apart."""
    model, rows = results.model, {}
    for k, (factor, covariance) in enumerate(results.cov_re.items()):
        about = model.matrices.random.about[model.matrices.factor_columns[k]]
        sds = np.sqrt(np.diag(covariance))
        for i, column in enumerate(about):
            sd = sds[i] if independent_sds is None else independent_sds[i]
            if independent_sds is not None and sd == 0 and i > 0:
                continue
            partners = [
                j for j in range(i) if about[j].bar == column.bar and not column.independent
            ]
            with np.errstate(invalid="ignore"):
                correlations = covariance.to_numpy()[i, partners] / (sds[i] * sds[partners])
            text = " ".join("    -" if np.isnan(r) else f"{r:5.2f}" for r in correlations)
            label = model._label("sd", column.name, factor=k)
            rows[label] = "" if i else factor, column.name, sd, text * (independent_sds is None)
    if model.family.is_scaled:
        rows[RESIDUAL_SD] = "Residual", "", np.sqrt(results.scale), ""
    if not rows:
        return []
    if getattr(results, "penalty", None) == "vote":
        rows = _with_one_vote(rows, model)
    table = pd.DataFrame(rows.values(), list(rows), ["groups", "name", "std dev", "corr"])
    table.insert(2, "variance", table["std dev"] ** 2)
    if results.replicates is not None and not results._is_diffuse:
        limits = results._bootstrap_limits(results.replicates[table.index], alpha)
        table.insert(4, f"[{alpha / 2:g}", limits[0])
        table.insert(5, f"{1 - alpha / 2:g}]", limits[1])
    if not any(table["corr"]):
        del table["corr"]
    return [section("Random effects", table.set_index("groups"))]


def _with_one_vote(rows: dict[str, tuple], model: MixedModel) -> dict[str, tuple]:
    """The pairs of a vote have one slope between them, and so one row."""
    firsts: dict[str, str] = {}
    for column in model.matrices.random.about:
        label = model._label("sd", column.name)
        if not column.pair or label not in rows:
            continue
        if firsts.setdefault(column.source, label) == label:
            name = column.name.replace(pair_name(column.pair), "the vote")
            rows[label] = rows[label][0], name, *rows[label][2:]
        else:
            del rows[label]
    return rows


def _correlation_sections(results: "MixedResults", sds: np.ndarray) -> list[Section]:
    """The lower triangle for the effects that vary, a few numbered columns at a time."""
    (covariance,), kept = results.cov_re.values(), np.flatnonzero(sds)
    values = covariance.to_numpy()[np.ix_(kept, kept)] / np.outer(sds[kept], sds[kept])
    numbers = [f"({place})" for place in range(1, kept.size + 1)]
    names = [f"{n} {name}" for n, name in zip(numbers, covariance.index[kept], strict=True)]
    table = pd.DataFrame(values, names, numbers).where(np.tri(kept.size, dtype=bool))
    title, formats = "Correlations of the random effects", dict.fromkeys(numbers, ".2f")
    return [
        section(title, table.iloc[first:, first : first + _CORRELATIONS_ACROSS], formats)
        for first in range(0, kept.size - 1, _CORRELATIONS_ACROSS)
    ]


def _notes(results: "MixedResults", own: list[str], key: Sequence[str] = ()) -> list[str]:
    """Only what changes how this fit is read, the gravest first, and last a `key`."""
    common, cause = results._common_notes(), results._failure()
    unusable = [NOT_CONVERGED] * (not results.converged) + ([cause] if cause else [])
    notes = [" ".join(unusable)] if unusable else []
    notes += [*own, *_few_groups_notes(results), *results.model.notes]
    notes += [note for note in reversed(common) if note != NOT_CONVERGED]
    if results.gene_frequency is not None:
        genes = results.gene_frequency[results.gene_frequency > 0].head(8)
        shares = ", ".join(f"{gene} {share:.0%}" for gene, share in genes.items())
        notes.append(f"Genes selected most often, in any pair: {shares or 'none'}.")
    if results.model.pairs is not None:
        key = ["A>B is 1 where gene A is expressed above gene B, and otherwise 0.", *key]
    return notes + [" ".join(key)] * bool(key)


def _few_groups_notes(results: "MixedResults") -> list[str]:
    """Where the tests are t tests, their degrees of freedom already say it."""
    if results.cov_type.startswith("within") and results.model.groupings:
        return ["These errors leave out the variation between groups, and hold for these only."]
    fewest = min((len(own.modes) for own in results._effects.by_factor()), default=_FEW_GROUPS)
    if fewest >= _FEW_GROUPS or results.use_t or results._selects or not results.converged:
        return []
    return [
        f"With only {fewest} groups, intervals for the effects that vary between them may be too "
        "narrow. Those of bootstrap() allow for it."
    ]


def _selection_note(results: "MixedResults", steps: str) -> str:
    if results.replicates is None:
        if results._beyond_bootstrap.any():
            return (
                f"After {steps} on these same data, no test or interval for one effect would be "
                "valid. leave_one_study_out() judges the whole, and bootstrap() its stability."
            )
        return (
            f"After {steps} on these same data, the usual tests and intervals would overstate the "
            "evidence. bootstrap() repeats every step, and gives them."
        )
    note = f"{results._why_withheld} " * bool(results._withheld.any())
    note += "Each effect is adjusted for the terms shown, and for no other. " * (
        not results._is_diffuse
    )
    note += f"Each resample repeated {steps}. An error is the typical distance of the resamples "
    note += "from the estimate, where an effect that was left out counts as 0"
    if results.model.unscreened.screens:
        note += ", or as the part of it that similar pairs took over"
    if results.selections is None:
        return f"{note}. No subsample could be fitted, so there are no selection frequencies."
    return (
        f"{note}. 'selected' is the share of {len(results.selections)} subsamples, each "
        f"{SUBSAMPLED:.0%} of every group's rows, that chose it."
    )
