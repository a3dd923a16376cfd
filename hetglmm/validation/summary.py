"""The summary of a leave-one-study-out validation, and its verdict in words."""

import pandas as pd

from _modelkit.data.values import listing
from _modelkit.results.summary import Report, Section, section
from hetglmm.validation.comparators import NULL
from hetglmm.validation.held_out import HeldOutStudies

# As a share of the null method's score. An empty fit differs from it by the solver's tolerance.
_NEGLIGIBLE = 1e-6
_WIDEST = 7  # methods side by side
_BY_SIZE = "Studies count by their events in the mean concordance, and by size in the Brier score."


def summarise(validation: HeldOutStudies, alpha: float, cutoff: float | None) -> Report:
    """The tables and notes of `StudyValidation.summary`."""
    scoring, scores, fits = validation.scoring, validation.scores, validation.fits
    main, level = [scoring.overall, scoring.ranking], f"{100 * (1 - alpha):g}%"
    means = scores.assign(variables=fits["n_selected"]).groupby(level="method", sort=False).mean()
    intervals, differences = validation.intervals(alpha), validation.differences(NULL, alpha)
    is_survival = validation.time_name is not None
    title = f"Means with {level} intervals"
    if is_survival:  # It has no other scores, so one table holds all.
        main = [name for name in scores if scores[name].notna().any()] or main
        tables = {title: _cells(intervals)[main].join(means["variables"])}
    else:
        tables = {"Mean over held-out studies": means, title: _cells(intervals)[main]}
    if len(differences):
        tables[f"Differences from {scoring.baseline} (null)"] = _cells(differences)[main]
    if cutoff is not None:
        accuracy = validation.classification(cutoff, alpha)
        cells = _cells(accuracy)
        tables[f"Positive if the probability is {cutoff:g} or more"] = cells.iloc[:, :2]
        tables["Predictive values, at these studies' prevalences"] = cells.iloc[:, 2:]
    sections = [section(title, table, {"variables": ".1f"}) for title, table in tables.items()]
    for name in main if is_survival else main[:1]:
        sections += _by_study(validation, name)
    ranking, n_studies = scoring.scores[scoring.ranking].label, len(validation.samples)
    notes = [
        *_verdict(validation, differences, alpha),
        "Each study is predicted by fits that never saw it, with any screening and all tuning "
        "repeated. " + (_BY_SIZE if is_survival else "Studies count equally in the means."),
        "Intervals are for the mean in new studies like these, and a single one can lie well "
        "outside. They allow for the folds' shared training rows, but not for picking the best "
        "of several methods.",
        f"Lower is better, except for {ranking}."
        + " The median error rewards overconfidence, so judge by the Brier score and log-loss."
        * ("median_error" in scores),
        *validation.notes,
    ]
    if is_survival:
        notes += _survival_notes(validation)
    elif undefined := list(scores.index[scores[scoring.ranking].isna()].unique("study")):
        notes.append(
            f"{capitalised(ranking)} is undefined in {listing(undefined)}, with one outcome only, "
            f"so its mean is over {n_studies - len(undefined)} of {n_studies} studies."
        )
    if novel := [study for study, own in validation.samples.items() if not own.is_foreseen]:
        notes.append(
            f"Log-loss is undefined in {listing(novel)}, with a level that no other study has, so "
            f"its mean is over {n_studies - len(novel)} of {n_studies} studies."
        )
    if validation.family.is_ordinal:
        notes.append(
            "rps, the ranked probability score, is the mean Brier score over the thresholds. "
            "Concordance is that of the predicted mean level. at_least(level) judges one threshold."
        )
    if cutoff is not None and (accuracy["n_studies"] < n_studies).any():
        notes.append(
            "A share at the cut-off is undefined in a study with nobody in its denominator, and "
            "its mean leaves that study out. classification() counts the studies."
        )
    if not fits["converged"].all():
        notes.append(unconverged_note(fits))
    facts = {
        "Studies": n_studies,
        "Observations": round(sum(sample.counts.sum() for sample in validation.samples.values())),
        "Family": validation.family.name,
    }
    if is_survival:
        facts["Events"] = round(sum(sample.events for sample in validation.samples.values()))
    if validation.horizon is not None:
        facts["Horizon"] = f"{validation.time_name} = {validation.horizon:g}"
    if validation.success:
        facts["Success"] = validation.success
    return Report("Leave-one-study-out validation", validation.formula, facts, sections, notes)


def _survival_notes(validation: HeldOutStudies) -> list[str]:
    """What the scores are, and where and why they are undefined."""
    scores, samples = validation.scores, validation.samples

    def undefined(score: str, studies: list, why: str) -> list[str]:
        mean = f"so its mean is over {len(samples) - len(studies)} of {len(samples)} studies"
        return [f"{score} is undefined in {listing(studies)}, {why}, {mean}."] * bool(studies)

    notes = ["Concordance is Harrell's, over all of follow-up, and within any strata."]
    unranked = list(scores.index[scores["concordance"].isna()].unique("study"))
    notes += undefined("Concordance", unranked, "where no event comes before another row's time")
    if validation.horizon is None:
        return [
            *notes,
            "Start-stop rows get no Brier score, as a row need not be a patient followed from time "
            "0. Each study's own intervals take its rows as independent.",
        ]
    notes.append(
        "The Brier score is for the risk of an event by the horizon, weighted for each study's "
        "censoring, which is taken to be independent of the predictors."
    )
    short = [study for study, sample in samples.items() if not sample.survival.reaches_horizon]
    notes += undefined("The Brier score", short, "where follow-up ends before the horizon")
    lacking = scores["brier"].drop(short, level="study").isna()
    lacking = lacking.index[lacking]
    is_own = validation.fits["n_selected"].isna()[lacking].to_numpy()
    if is_own.any():
        notes.append(
            f"Risk scores alone get no Brier score: {listing(lacking[is_own].unique('method'))}. "
            "For one, return survival curves."
        )
    if len(lost := lacking[~is_own]):
        notes.append(
            f"No other study follows {listing(lost.unique('study'))}, or some of its strata, to "
            f"the horizon. There {listing(lost.unique('method'))} get no Brier score, and "
            "their means leave those studies out."
        )
    return notes


def sides(validation: HeldOutStudies, differences: pd.DataFrame) -> pd.DataFrame:
    """For each method, where its `differences` from the null method lie."""
    scoring, names = validation.scoring, differences.index.get_level_values("score")
    overall, ranking = (
        differences[names == name].droplevel("score") for name in (scoring.overall, scoring.ranking)
    )
    margin = _NEGLIGIBLE * validation.scores[scoring.overall][NULL].mean()
    return pd.DataFrame(
        {
            "scored": overall["estimate"].notna(),
            "better": overall["ci_upper"] < -margin,
            "seems_better": overall["estimate"] < -margin,
            "worse": overall["ci_lower"] > margin,
            "ranks": ranking["ci_lower"] > _NEGLIGIBLE,
            "seems_to_rank": ranking["estimate"] > _NEGLIGIBLE,
        }
    )


def _verdict(validation: HeldOutStudies, differences: pd.DataFrame, alpha: float) -> list[str]:
    if not len(differences):
        return []
    scoring, side = validation.scoring, sides(validation, differences)
    overall, ranking = (scoring.scores[name].label for name in (scoring.overall, scoring.ranking))
    baseline, n_studies = scoring.baseline, len(validation.samples)
    better, seems_better, ranks = side["better"], side["seems_better"], side["ranks"]
    here = sides(validation, validation.differences(NULL, alpha, new_studies=False))["better"]
    notes, scored = [], side["scored"]
    if scored.any() and not seems_better.any():
        notes.append(f"No method beats {baseline}: none has a lower {overall} on average.")
    elif scored.any() and not here.any():
        notes.append(f"No method beats {baseline} by more than chance.")
    ranked = f"Ranking within a study ({ranking}) is better than the null's"
    findings = {
        f"Better than {baseline} in {overall}, for new studies like these": better,
        f"Better than {baseline} in {overall} in these {n_studies} studies, which are too few or "
        "too different to show it for new ones": here & ~better,
        f"Lower in {overall} than {baseline}, but within chance": seems_better & ~here,
        f"Worse than {baseline} in {overall}, beyond chance": side["worse"],
        f"{ranked}, for new studies too": ranks & (seems_better | ~scored) & ~better,
        f"{ranked}, but the {overall} is no better. The order of the predictions is useful, but "
        "their values are not calibrated for a new study": ranks & ~seems_better & scored,
        f"{ranked} only within chance, and the {overall}, which also needs calibration, is no "
        "better": side["seems_to_rank"] & ~ranks & ~seems_better & scored,
        f"Not shown to rank ({ranking}) better than the null": ~ranks & ~scored,
    }
    return notes + [
        f"{finding}: {listing(side.index[holds], len(side))}."
        for finding, holds in findings.items()
        if holds.any()
    ]


def _by_study(validation: HeldOutStudies, name: str) -> list[Section]:
    methods = validation.methods
    title = f"{capitalised(validation.scoring.scores[name].label)} in each held-out study"
    table = validation.scores[name].unstack("method").loc[list(validation.samples), methods]
    return [section(title, table.iloc[:, j : j + _WIDEST]) for j in range(0, len(methods), _WIDEST)]


def _cells(table: pd.DataFrame) -> pd.DataFrame:
    """Methods by scores, with an estimate and its interval in each cell."""
    cells = pd.Series([with_interval(row) for _, row in table.iterrows()], table.index)
    return cells.unstack("score").loc[table.index.unique("method"), table.index.unique("score")]


def with_interval(row: pd.Series, decimals: int = 3) -> str:
    """`0.812 (0.701 to 0.923)`, in powers of ten if the numbers are of extreme size."""
    values = row.filter(["estimate", "ci_lower", "ci_upper"]).dropna()
    size = values.abs().max()
    spec = f"z.{decimals}e" if size >= 1e5 or 1e-12 < size < 0.1**decimals else f"z.{decimals}f"
    texts = [format(value, spec) for value in values]
    return "{} ({} to {})".format(*texts) if len(texts) == 3 else "".join(texts)


def capitalised(label: str) -> str:
    """The label at the start of a sentence. `str.capitalize` would spoil AUC."""
    return label[:1].upper() + label[1:]


def unconverged_note(fits: pd.DataFrame) -> str:
    """Which fits did not converge."""
    failed = [f"{method} without {study}" for method, study in fits.index[~fits["converged"]]]
    return f"These fits did not converge, so their scores are doubtful: {listing(failed)}."
