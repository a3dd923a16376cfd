"""`leave_one_study_out`: how well each method predicts a study that it has not seen."""

import datetime
import functools
import math
import numbers
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import ConvergenceWarning, PerfectSeparationWarning

from _modelkit.arguments import check_choice
from _modelkit.data.values import listing
from _modelkit.design.grouping import require_one_factor
from _modelkit.design.outcome import read_times
from _modelkit.design.table import Table, caller_scope
from _modelkit.families import Ordinal
from _modelkit.numerics.compiled import Floats
from _modelkit.numerics.parallel import parallel_map
from _modelkit.results.notes import incomplete_notes
from _modelkit.survival.followup import sort_rows
from _modelkit.survival.scoring import Censoring
from hetglmm.design.intake import Intake, from_table
from hetglmm.design.matrices import Matrices
from hetglmm.design.response import BINOMIAL, Response, read_family
from hetglmm.design.survival import refuse_survival_settings
from hetglmm.penalized import check_response
from hetglmm.validation.comparators import (
    FIT_OPTIONS,
    METHODS,
    MODEL_OPTIONS,
    NULL,
    Forecast,
    Method,
    Trial,
)
from hetglmm.validation.held_out import score_table
from hetglmm.validation.own_methods import OwnMethod, Predictor, Tables
from hetglmm.validation.results import StudyValidation
from hetglmm.validation.samples import HeldOut
from hetglmm.validation.summary import unconverged_note

Choice: TypeAlias = str | Predictor | Mapping[str, str | Predictor]


def leave_one_study_out(
    formula: str,
    data: Any,
    methods: Choice | Iterable[Choice] | None = None,
    *,
    subset: Any = None,
    missing: str = "drop",
    freq_weights: Any = None,
    family: Any = None,
    link: str | None = None,
    weights: Any = None,
    ties: str | None = None,
    horizon: float | None = None,
    unpenalized: Iterable[str] = (),
    n_jobs: int | None = None,
    progress: bool | None = None,
    eval_env: int | Mapping[str, Any] = 0,
    **options: Any,
) -> StudyValidation:
    """Predict each study from the others, repeating screening and tuning each time.

    Parameters
    ----------
    formula : str
        With a bar that names the study, such as ``basal ~ tsp(genes) + (tsp | study)``.
    data, subset, missing, freq_weights, family, link, weights, ties, unpenalized, eval_env
        As for `PenalizedGLMM.from_formula`.
    methods : list or dict, optional
        "glmm" is `PenalizedGLMM`, and "glmm_ridge" has ``penalty="ridge"`` and ``cov="shared"``.
        "pooled" is one lasso for all rows. "per_study" averages the predictions of a lasso for
        each study, and "meta_lasso" those of the Meta-Lasso's studies, for a binomial response.
        The default is all that apply. "null", the mean or the Kaplan–Meier curve of the training
        rows, always comes last.

        A dict maps labels to these names or to functions, and a list may mix all three. A
        function takes the training table and the held-out one, which lacks the response, and
        returns the probability or mean of each held-out row. For an ordinal response it returns a
        DataFrame of probabilities, rows by levels. For survival it returns a risk score,
        higher for an earlier event; or, for a Brier score too, survival curves: a DataFrame of
        rows by times, or a function of time for each row. Both tables have ``attrs["horizon"]``.
    horizon : float, optional
        For survival, the time by which the risk of an event is judged. The default is the median
        time of all the observed events. Start-stop rows have none, and get only the concordance.
    n_jobs : int, optional
        Folds to run at once. The results do not depend on it.
    progress : bool, optional
    **options
        For the method "glmm": `penalty`, `cov`, `l1_ratio` and `concavity` as for
        `PenalizedGLMM`, and `criterion`, `lam`, `method` and `rng` as for its `fit`.

    Returns
    -------
    StudyValidation
    """
    chosen = _read_methods(list(METHODS) if methods is None else methods)
    _check_options(options, chosen)
    table = Table(data, formula, caller_scope(eval_env))
    rows = {"subset": subset, "missing": missing, "freq_weights": freq_weights}
    intake = from_table(table, read_family(family, link), 1, False, weights, ties, **rows)
    require_one_factor(intake.groupings, "leave_one_study_out")
    if not intake.groupings:
        raise ValueError(
            "The formula must name the studies in a bar, such as (1 | study), or beside "
            "strata(study) in a slope, such as (0 + x | study)."
        )
    if methods is None and intake.matrices.response.family != BINOMIAL:
        del chosen["meta_lasso"]
    _check_response(intake.matrices.response, chosen)
    if intake.survival:
        _check_events(intake)
    horizon = _horizon(intake.matrices, horizon)
    tables = functools.cache(lambda: Tables.of(table, intake, weights, freq_weights))
    runs: dict[str, Method] = {
        name: METHODS[how] if isinstance(how, str) else OwnMethod(name, how, tables())
        for name, how in chosen.items()
    }
    kept = (unpenalized,) if isinstance(unpenalized, str) else tuple(unpenalized)
    work = functools.partial(_forecast_study, intake, runs, kept, options, horizon)
    studies = range(len(intake.groupings[0].levels))
    with warnings.catch_warnings():
        # One warning below names the folds. Filters are shared by threads, so they are set here.
        for category in (ConvergenceWarning, PerfectSeparationWarning):
            warnings.filterwarnings("ignore", category=category, module=r"hetglmm\.")
        folds = list(parallel_map(work, studies, label="Studies", n_jobs=n_jobs, progress=progress))
    validation = _collect(intake, chosen, options, horizon, folds)
    if not validation.fits["converged"].all():
        warnings.warn(unconverged_note(validation.fits), ConvergenceWarning, stacklevel=2)
    return validation


def _labelled(methods: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(methods, Mapping):
        yield from methods.items()
    elif callable(methods):
        name = getattr(methods, "__name__", "")
        if not name.isidentifier():
            raise ValueError("A function in methods has no name. Give it one: {'name': function}.")
        yield name, methods
    elif isinstance(methods, Iterable) and not isinstance(methods, str):
        for item in sorted(methods, key=str) if isinstance(methods, set) else methods:
            yield from _labelled(item)
    else:
        yield methods, methods


def _read_methods(methods: Any) -> dict[str, str | Predictor]:
    """Each label with its built-in method or function, and the null method last."""
    chosen: dict[str, str | Predictor] = {}
    for name, how in list(_labelled(methods)) or [("", "")]:
        if not isinstance(how, str) and not callable(how):
            raise TypeError(
                f"methods takes the names {listing(METHODS, 9)} and functions of a training table "
                f"and a held-out one, not {type(how).__name__}."
            )
        if isinstance(how, str):
            check_choice("methods", how, METHODS)
        if not isinstance(name, str) or name in ("study", "observed") or name == NULL != how:
            raise ValueError(
                f"A method cannot be named {name!r}. Use text other than 'null', 'study' and "
                "'observed', which are columns of the predictions."
            )
        if chosen.setdefault(name, how) != how:
            raise ValueError(f"Two methods are named {name!r}. Give each its own name in a dict.")
    chosen.pop(NULL, None)
    return chosen | {NULL: NULL}


def _check_options(options: Mapping[str, Any], chosen: Mapping[str, Any]) -> None:
    known = [*MODEL_OPTIONS, *FIT_OPTIONS]
    if unknown := [name for name in options if name not in known]:
        raise TypeError(
            f"leave_one_study_out() takes no argument {listing(unknown)}. The options for the fit "
            f"are {listing(known, len(known))}."
        )
    if options.get("method") in tuple(METHODS):
        raise ValueError(f"method= is an option of the fit. Write methods={options['method']!r}.")
    if options and "glmm" not in chosen.values():
        raise ValueError(
            f"Only the method 'glmm' takes {listing(options)}. Add it to methods, or leave the "
            "options out."
        )


def _check_response(response: Response, chosen: Mapping[str, Any]) -> None:
    family = response.family
    check_response(response, "leave_one_study_out")
    if family != BINOMIAL and "meta_lasso" in chosen.values():
        raise ValueError(
            f"'meta_lasso' needs a binary response, but {response.name!r} is {family.name}. Leave "
            "it out of methods."
        )


def _check_events(intake: Intake) -> None:
    rows = intake.matrices
    studies = np.unique(rows.groups[rows.response.y * rows.frequencies > 0])
    if len(studies) == 1:
        raise ValueError(
            f"All the events are in study {intake.groupings[0].levels[studies[0]]}, so nothing can "
            "be learnt when it is left out. At least two studies must have events."
        )


def _horizon(matrices: Matrices, asked: Any) -> float:
    """`asked`, checked, or the default. NaN if the response has no risk by a given time."""
    times = matrices.response.times
    if times is None:
        refuse_survival_settings(horizon=asked)
    elif times.start is not None and asked is not None:
        raise ValueError(
            "Start-stop rows have no risk by a horizon, as a row need not be a patient followed "
            "from time 0. Leave out horizon=: they are judged by concordance."
        )
    if times is None or times.start is not None:
        return math.nan
    rows = sort_rows(times.stop, matrices.response.y, matrices.frequencies)
    if asked is None:
        events = (rows.weight * rows.event).cumsum()
        return float(rows.time[events.searchsorted(events[-1] / 2)])
    if isinstance(asked, datetime.timedelta | np.timedelta64):
        asked = read_times(asked, "horizon")[0]
    if isinstance(asked, bool) or not isinstance(asked, numbers.Real):
        raise TypeError(f"horizon must be one number, in the units of the times, not {asked!r}.")
    return Censoring(rows).horizon(float(asked))


def _forecast_study(
    intake: Intake,
    methods: Mapping[str, Method],
    unpenalized: tuple[str, ...],
    options: Mapping[str, Any],
    horizon: float,
    study: int,
) -> dict[str, Forecast]:
    trial, forecasts = Trial(intake, study, unpenalized, options, horizon), {}
    for name, method in methods.items():
        try:
            forecasts[name] = method(trial)
        except Exception as error:
            label = intake.groupings[0].levels[study]
            error.add_note(f"This happened in the method {name!r}, with study {label} held out.")
            raise
    return forecasts


def _collect(
    intake: Intake,
    chosen: Mapping[str, Any],
    options: Mapping[str, Any],
    horizon: float,
    folds: list[dict[str, Forecast]],
) -> StudyValidation:
    matrices, levels, methods = intake.matrices, intake.groupings[0].levels, list(chosen)
    predicted, samples = np.empty((len(matrices.groups), len(methods))), {}
    response, ranked = matrices.response, np.empty_like(predicted)
    family, probabilities = response.family, None
    chances = np.empty((*predicted.shape, (family.n_coefficients + 1) * family.is_ordinal))
    for k, (study, fold) in enumerate(zip(levels, folds, strict=True)):
        rows = matrices.groups == k
        own = {name: forecast.predicted for name, forecast in fold.items()}
        if family.is_ordinal:
            y, sizes = response.y[rows], matrices.frequencies[rows]
            is_foreseen = bool(np.isin(y, response.y[~rows]).all())
            samples[study] = HeldOut.of_levels(y, sizes, own, is_foreseen)
            chances[rows] = np.stack(list(own.values()), axis=1)
            predicted[rows] = chances[rows] @ np.arange(chances.shape[2])
            continue
        predicted[rows] = np.transpose(list(own.values()))
        given = response.take(rows), matrices.frequencies[rows], own
        if rankings := {name: each.ranking for name, each in fold.items() if each.ranking}:
            ranked[rows] = np.transpose([ranking.scores for ranking in rankings.values()])
            samples[study] = HeldOut.of_survival(*given, rankings, horizon)
        else:
            samples[study] = HeldOut.of(*given)
    predictions = pd.DataFrame(predicted, intake.index, methods)
    predictions.insert(0, "observed", _observed(response, horizon))
    predictions.insert(0, "study", studies := levels[matrices.groups].to_numpy())
    risk_scores = None
    if intake.survival:
        risk_scores = pd.DataFrame(ranked, intake.index, methods)
        risk_scores.insert(0, "study", studies)
    if isinstance(family, Ordinal):
        names = ["method", response.name]
        columns = pd.MultiIndex.from_product([methods, family.levels], names=names)
        probabilities = pd.DataFrame(chances.reshape(len(chances), -1), intake.index, columns)

    index = pd.MultiIndex.from_product([methods, levels], names=["method", "study"])
    fits = [(fold[name].n_selected, fold[name].converged) for name in methods for fold in folds]
    signed = [name for name in methods if folds[0][name].signature is not None]
    source = min(signed, key=lambda name: list(METHODS).index(chosen[name]), default=None)
    signatures = {
        study: fold[source].signature for study, fold in zip(levels, folds, strict=True) if source
    }
    notes = [*intake.notes, *incomplete_notes(intake.n_incomplete)]
    if settings := [f"{name}={value!r}" for name, value in options.items() if name != "rng"]:
        notes.append(f"The method 'glmm' was fitted with {', '.join(settings)}.")
    return StudyValidation(
        score_table(family, samples, index),
        predictions,
        pd.DataFrame(fits, index, ["n_selected", "converged"]),
        signatures,
        str(intake.formula),
        family,
        str(matrices.response.success or ""),
        samples,
        notes,
        None if math.isnan(horizon) else horizon,
        risk_scores,
        intake.survival.time_name if intake.survival else None,
        probabilities,
    )


def _observed(response: Response, horizon: float) -> Floats:
    """For survival, whether the event came by the horizon, or NaN if that is not known."""
    if response.times is None or math.isnan(horizon):
        return response.y
    stop = response.times.stop
    return np.where(
        stop > horizon, 0.0, np.where(response.y + (stop == horizon), response.y, np.nan)
    )
