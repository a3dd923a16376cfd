"""What the files of both packages share in formats 1 and 2, as records of the current format."""

import numpy as np

from _modelkit.design.matrix import Block, Design
from _modelkit.design.variable import Variable
from _modelkit.results.records import Covariance
from _modelkit.saving.values import Record

_UNCHANGED = (
    "cov_type llf nobs n_params df_model converged fit_history scale replicates failed_resamples"
)


def shared_estimates(old: Record) -> Record:
    """The fields of `Estimates`."""
    params = old["params"]
    return {name: old[name] for name in _UNCHANGED.split()} | {
        "names": list(params.index),
        "values": params.to_numpy(),
        "covariance": Covariance(**old["covariance"]),
        # A file without these two gave z tests of every parameter, and goes on giving them.
        "untested": np.isin(np.arange(len(params)), old.get("untested", [])),
        "resample_df": float(old.get("resample_df", np.inf)),
        "recovered_notes": old["summaries"][0]["notes"],
    }


def printed_facts(old: Record) -> dict[str, str]:
    """The top of the summary, which is the only record that these formats have of some facts."""
    lines = old["summaries"][0]["tables"][0]["cells"]
    return {label.removesuffix(":"): text for line in lines for label, text in (line[:2], line[2:])}


def variable(old: Record) -> Variable:
    levels = None if old["levels"] is None else tuple(old["levels"])
    return Variable(old["term"], levels, tuple(old["suffixes"]), old["row_by_row"])


def design(old: Record) -> Design:
    return Design(
        {code: variable(one) for code, one in old["variables"].items()},
        [Block(tuple(one["factors"]), one["contrasts"], one["names"]) for one in old["blocks"]],
    )
