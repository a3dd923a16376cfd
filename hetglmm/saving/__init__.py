"""Mixed models in files. docs/saving.md gives the format, whose names never change."""

from collections.abc import Iterable, Mapping
from typing import Any

from _modelkit.saving.archive import FilePath
from _modelkit.saving.results import load_results, save_record
from hetglmm.results.mixed import MixedResults
from hetglmm.saving.results import describe, restore

__all__ = ["describe", "load", "restore", "write"]


def write(results: MixedResults, path: FilePath, rows: bool, group_effects: bool = False) -> None:
    """What `results.save` does."""
    save_record(path, "hetglmm", describe(results, rows, group_effects))


def load(
    path: FilePath, *, functions: Mapping[str, Any] | None = None, trusted: Iterable[str] = ()
) -> MixedResults:
    """Open results that `save` wrote, in this release or any earlier one.

    Parameters
    ----------
    path : str or pathlib.Path
    functions : dict, optional
        Your own functions that the formula used, by name. The file holds no code.
    trusted : list of str
        Terms of the formula that may run although they use more than the known functions.

    Returns
    -------
    GLMMResults or PenalizedGLMMResults
    """
    return load_results(path, "hetglmm", restore, functions, trusted)
