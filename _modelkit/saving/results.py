"""Saving and loading, and the part of the record that all results share."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd

from _modelkit.arguments import check_alpha
from _modelkit.design.model import Model
from _modelkit.results.base import Results
from _modelkit.results.summary import Report, Section
from _modelkit.saving.archive import FilePath, read_archive, write_archive
from _modelkit.saving.checks import Refused, Trust, numbers, positions
from _modelkit.saving.terms import refuse_rows_in_terms
from _modelkit.saving.values import Encoder, Record, decode

Loaded = TypeVar("Loaded", bound=Results)
SUMMARY_ALPHAS = (0.01, 0.05, 0.1)


def save_record(path: FilePath, package: str, record: Record) -> None:
    encoder = Encoder()
    write_archive(path, package, encoder.document(record), bytes(encoder.arrays))


def load_results(
    path: FilePath,
    package: str,
    restore: Callable[[Record], Loaded],
    functions: Mapping[str, Any] | None,
    trusted: Iterable[str],
) -> Loaded:
    if isinstance(trusted, str | bool) or not isinstance(functions, Mapping | None):
        raise TypeError("functions takes a dict by name, and trusted a list of terms or types.")
    document, arrays = read_archive(path, package)
    trust = Trust(functions or {}, frozenset(trusted))
    try:
        return restore(decode(document, arrays, trust))
    except Refused:
        raise
    except Exception as error:  # Whatever a wrong record sets off, the caller gets one error.
        raise ValueError(
            f"{path} does not hold results as save() writes them ({type(error).__name__}: "
            f"{error}). Get the file again from its source."
        ) from error


def common_record(results: Results, model: Record, rows: Record | None) -> Record:
    """The estimates, their errors and the summary, with the records of the model and its rows."""
    if rows is None:
        refuse_rows_in_terms(model, results.nobs)
    covariance = results._covariance
    # Only the few that have errors: a penalized fit may have thousands that do not.
    known = np.flatnonzero(~np.isnan(covariance).all(axis=0))
    summary: Any = results.summary
    return {
        "model": model,
        "rows": rows,
        "formula": results.model.formula,
        "n_incomplete": results.model.n_incomplete,
        "params": results.params,
        "covariance": {"of": known, "values": covariance[np.ix_(known, known)]},
        "cov_type": results.cov_type,
        "untested": np.flatnonzero(results._untested),
        "resample_df": results._resample_df,
        "llf": results.llf,
        "nobs": results.nobs,
        "n_params": results.n_params,
        "df_model": results.df_model,
        "scale": results.scale,
        "converged": results.converged,
        "fit_history": results.fit_history,
        "replicates": results.replicates,
        "failed_resamples": results.failed_resamples,
        "summaries": [_summary_record(summary(alpha), alpha) for alpha in SUMMARY_ALPHAS],
    }


def _summary_record(report: Report, alpha: float) -> Record:
    tables = [
        {"title": one.title or "", "header": one.header, "cells": one.cells, "left": set(one.left)}
        for one in report.tables
    ]
    return {"alpha": alpha, "title": report.title, "tables": tables, "notes": report.notes}


class Saved(Results):
    """Results rebuilt from a record. Their summary is the one that they had when saved.

    Subclasses put this first, and set their own fields without the constructor of a new fit.
    """

    def __init__(self, model: Model, record: Record) -> None:
        model.formula, model.n_incomplete = record["formula"], record["n_incomplete"]
        self._attach(model, record["params"], record["scale"])
        size = len(self.params)
        known = positions(record["covariance"]["of"], size, None)
        self._covariance = np.full((size, size), np.nan)
        self._covariance[np.ix_(known, known)] = numbers(
            record["covariance"]["values"], len(known), len(known), finite=False
        )
        # A file without these fields gave z tests of every parameter, and goes on giving them.
        untested = positions(record.get("untested", known[:0]), size, None)
        self._untested = np.isin(np.arange(size), untested)
        self._resample_df = float(record.get("resample_df", np.inf))
        self._llf, self.cov_type = record["llf"], record["cov_type"]
        self.nobs, self.n_params = record["nobs"], record["n_params"]
        self.df_model, self.df_resid = record["df_model"], self.nobs - self.n_params
        self.converged, self.fit_history = record["converged"], record["fit_history"]
        self.replicates, self.failed_resamples = record["replicates"], record["failed_resamples"]
        self._summaries = {summary["alpha"]: summary for summary in record["summaries"]}
        self._has_rows = record["rows"] is not None

    def summary(self, alpha: float = 0.05) -> Report:
        """The summary as it was saved. Without rows, `alpha` is 0.01, 0.05 or 0.1."""
        check_alpha(alpha)
        if alpha not in self._summaries:
            if self._has_rows:
                return super().summary(alpha)
            raise ValueError(
                "Without the fitted rows there is a summary for alpha=0.01, 0.05 and 0.1 only. "
                f"Use summary_frame(alpha={alpha}) or conf_int({alpha})."
            )
        saved = self._summaries[alpha]
        report = Report(saved["title"], self.model.formula, {"": ""}, [], saved["notes"])
        report.tables = [
            Section(one["title"], one["header"], one["cells"], one["left"])
            for one in saved["tables"]
        ]
        return report

    def _with_replicates(
        self, replicates: pd.DataFrame, failures: dict[str, int], cov_type: str
    ) -> Self:
        resampled = super()._with_replicates(replicates, failures, cov_type)
        resampled._summaries = {}
        return resampled
