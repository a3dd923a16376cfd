"""Mixed models in files. docs/saving.md gives the format."""

from _modelkit.saving.results import Format
from hetglmm.saving.document import TYPES, describe, read
from hetglmm.saving.migration import migrate
from hetglmm.saving.privacy import without_rows

FILES = Format("hetglmm", TYPES, read, migrate)

__all__ = ["FILES", "describe", "without_rows"]
