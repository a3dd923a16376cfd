"""Folds of patients, and a model refitted without each."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from _modelkit.arguments import check_count
from _modelkit.data.values import listing
from _modelkit.numerics.compiled import Floats, Ints
from _modelkit.numerics.folds import at_random, by_group
from _modelkit.numerics.parallel import parallel_map
from _modelkit.survival.followup import FollowUp
from _modelkit.survival.scoring import Censoring, Status, mid_ranks
from curetree import limits
from curetree.design.centres import Centres
from curetree.fitting.problem import Problem
from curetree.inference.request import Request, read, require_all_causes

_DIGITS = 12  # predictions that differ only by rounding are ties


class Folds(NamedTuple):
    """The held-out rows of every fold, end to end. A row of many patients can be in several."""

    rows: FollowUp  # of all patients
    position: Ints  # in `rows`
    weight: Floats
    parts: list[slice]
    censoring: Censoring
    centre: Ints | None = None  # of each held-out row, if whole centres are held out

    @classmethod
    def deal(cls, rows: FollowUp, cv: int, rng: Any, centres: Centres | None = None) -> Self:
        """Deal the patients at random, with the events spread evenly; or else whole centres."""
        check_count("cv", cv, least=2)
        limits.refuse_over(limits.FOLDS, cv, "folds", "Five or ten are usual.")
        if centres is None:
            counts = _of_patients(rows, cv, np.random.default_rng(rng))
        else:
            cv = min(cv, centres.n_centres)
            counts = _of_centres(rows, centres, cv, np.random.default_rng(rng))
        number, position = np.nonzero(counts)
        ends = number.searchsorted(np.arange(cv + 1))
        parts = [slice(*ends[fold : fold + 2]) for fold in range(cv)]
        centre = None if centres is None else centres.codes[rows.source[position]]
        return cls(rows, position, counts[number, position], parts, Censoring(rows), centre)

    def error(self, influence: Floats) -> float:
        """Of a sum over the held-out patients, each of whom adds `influence` to its deviation."""
        if self.centre is None:
            case = 1.0 if self.rows.case is None else self.rows.case[self.position]
            return float(np.sqrt(influence**2 @ (self.weight * case)))
        sums = np.bincount(self.centre, influence * self.weight)
        return float(np.sqrt(sums @ sums * len(sums) / (len(sums) - 1)))

    @property
    def source(self) -> Ints:
        """Where each held-out row stands in the caller's arrays."""
        return self.rows.source[self.position]

    def split(self, part: slice) -> tuple[FollowUp, FollowUp]:
        """The patients outside one fold, and those in it."""
        everyone, held = np.zeros((2, len(self.rows.time)))
        everyone[self.rows.source] = self.rows.weight
        held[self.source[part]] = self.weight[part]
        return self.rows.reweighted(everyone - held), self.rows.reweighted(held)

    def status(self, time: float) -> Status:
        """Of the held-out rows."""
        status = self.censoring.status(time)
        return Status(status.case[self.position], status.control[self.position])

    def ranks(self, score: Floats) -> Floats:
        """Ranks within each fold. Raw scores would also rank the folds' fits, which is noise."""
        return np.concatenate([mid_ranks(score[p], self.weight[p]) for p in self.parts])


def _of_patients(rows: FollowUp, cv: int, rng: np.random.Generator) -> Floats:
    for event, kind in enumerate(("censored patients", "events")):
        if (total := int(rows.patients[rows.event == event].sum())) < cv and (total or event):
            raise ValueError(f"{cv} folds need {cv} {kind}, but there are {total}.")
    counts = at_random(rows.event, rows.patients, cv, rng)
    return counts if rows.case is None else counts * rows.case


def _of_centres(rows: FollowUp, centres: Centres, cv: int, rng: np.random.Generator) -> Floats:
    counts = rows.weight * (by_group(centres.codes, cv, rng)[rows.source] == np.arange(cv)[:, None])
    for kind, which in ("censored patients", 1 - rows.event), ("events", rows.event):
        if np.count_nonzero(counts @ which) < 2:
            raise ValueError(
                f"The folds take whole levels of {centres.design.name!r}, and one of them has all "
                f"the {kind}, so no model can be fitted without it."
            )
    return counts


class HeldOut(NamedTuple):
    """Predictions for the rows of `Folds`, each from the fit that did not see it."""

    cure: Floats
    survival: Floats  # rows by times
    unconverged: int


def require_baselines(problem: Problem, folds: Folds) -> None:
    """Refuse to score the curves of a stratum that is held out whole, with its centres."""
    if folds.centre is None or (strata := problem.latency.columns.strata) is None:
        return
    seen = np.concatenate([np.unique(strata.codes[folds.source[part]]) for part in folds.parts])
    if lone := [strata.labels[code] for code in np.flatnonzero(np.bincount(seen) == 1)]:
        raise ValueError(
            f"The folds take whole centres, which leaves no baseline hazard for {strata.name} = "
            f"{listing(lone)} when it is held out, so its survival cannot be predicted. Replace "
            f"strata({strata.name}) by a term or a random effect in cox(), or use roc(), which "
            "scores the probability of cure alone."
        )


def cross_fit(
    problems: Sequence[Problem],
    folds: Folds,
    times: Floats,
    n_jobs: int | None,
    progress: bool | None,
) -> list[HeldOut]:
    """Fit each problem from scratch without each fold. All must have the rows of `folds`."""
    for problem in problems:
        require_all_causes(problem.spec, "Scoring held-out patients")

    def refit(task: tuple[int, slice]) -> HeldOut:
        problem, part = problems[task[0]], task[1]
        training, held = folds.split(part)
        estimate = problem.solve(training)

        def predict(which: str, times: Floats | None) -> Floats:
            query = read(problem.spec, problem, Request(None, None, which, times, None))
            return query.put_to(estimate.fit)[held.source].round(_DIGITS)

        cure = predict("cure", None)[:, 0]
        return HeldOut(cure, predict("survival", times), not estimate.converged)

    tasks = [(number, part) for number in range(len(problems)) for part in folds.parts]
    done = list(parallel_map(refit, tasks, label="Folds", n_jobs=n_jobs, progress=progress))
    joined = []
    for first in range(0, len(done), len(folds.parts)):
        cure, survival, unconverged = zip(*done[first : first + len(folds.parts)], strict=True)
        joined.append(HeldOut(np.concatenate(cure), np.concatenate(survival), sum(unconverged)))
    return joined
