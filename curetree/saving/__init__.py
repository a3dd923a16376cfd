"""Cure models in files. docs/saving.md gives the format."""

from _modelkit.saving.results import Format
from curetree.saving.document import TYPES, describe, read, without_rows
from curetree.saving.migration import migrate

FILES = Format("curetree", TYPES, read, migrate)

__all__ = ["FILES", "describe", "without_rows"]
