"""Writing and reading the record of a fit, and the checks that every such record must pass."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from _modelkit.design.collinearity import Aliases
from _modelkit.design.matrix import Block, Design
from _modelkit.design.variable import Variable
from _modelkit.numerics.penalties import PenaltyShape
from _modelkit.results.records import Covariance, Estimates, Fitted
from _modelkit.saving.archive import FilePath, read_archive, write_archive
from _modelkit.saving.checks import Refused, Trust, numbers, positions, require
from _modelkit.saving.values import Encoder, Record, decode

# A record is saved field by field, so to rename a field of one of these is to change the format.
SHARED_TYPES = {
    "aliases": Aliases,
    "block": Block,
    "covariance": Covariance,
    "design": Design,
    "penalty shape": PenaltyShape,
    "variable": Variable,
}


class Format(NamedTuple):
    """How one package's fits are kept in files."""

    package: str
    types: Mapping[str, type]  # of its own records, by their names in a file
    read: Callable[[Record], Fitted]  # takes a document of the current format
    # Takes a document of format 1 or 2 to format 3. What later ones add to that has defaults.
    migrate: Callable[[Record], Record]

    def save(self, path: FilePath, document: Record) -> None:
        encoder = Encoder({**SHARED_TYPES, **self.types})
        write_archive(path, self.package, encoder.document(document), encoder.arrays)

    def load(
        self, path: FilePath, functions: Mapping[str, Any] | None, trusted: Iterable[str]
    ) -> Fitted:
        if isinstance(trusted, str | bool) or not isinstance(functions, Mapping | None):
            raise TypeError("functions takes a dict by name, and trusted a list of terms or types.")
        version, text, arrays = read_archive(path, self.package)
        trust = Trust(functions or {}, frozenset(trusted))
        try:
            document = decode(text, arrays, {**SHARED_TYPES, **self.types}, trust)
            document = self.migrate(document) if version < 3 else document
            _check(document["estimates"])
            return self.read(document)
        except Refused:
            raise
        except Exception as error:  # Whatever a wrong record sets off, the caller gets one error.
            raise ValueError(
                f"{path} does not hold results as save() writes them ({type(error).__name__}: "
                f"{error}). Get the file again from its source."
            ) from error


def _check(estimates: Estimates) -> None:
    size, (known, values) = len(estimates.names), estimates.covariance
    numbers(estimates.values, size, finite=False)
    require(len(set(positions(known, size, None))) == len(known), "a position")
    numbers(values, len(known), len(known), finite=False)
    require(estimates.untested.shape == (size,), "the list of untested parameters")
