"""A table of text with its notes, in print, HTML, LaTeX, Markdown and CSV."""

import re
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from _modelkit.results.summary import INDENT, Section, escape_csv, escape_html, escape_latex

P_VALUE = "P"
_NOTES_WIDTH = 78


class JournalTable(pd.DataFrame):
    """A DataFrame of text, as a journal prints it. Picking or renaming rows keeps the notes.

    Each export returns text, or writes it to the path or open file that it is given. Names stay
    text in all. With pandas' own options, only `to_csv` keeps the notes.

    Attributes
    ----------
    notes : list of str
        What is printed under the table. Assign another list to change that.
    """

    _metadata = ["notes"]  # noqa: RUF012
    notes: Sequence[str] = ()

    @property
    def _constructor(self) -> type["JournalTable"]:
        return JournalTable

    def __repr__(self) -> str:
        outline = self._outline("  ")
        width = outline.natural_width()
        notes = [
            textwrap.fill(note, max(width, _NOTES_WIDTH), break_on_hyphens=False)
            for note in self.notes
        ]
        return "\n".join([outline.as_text(width), "-" * width, *notes])

    def _repr_html_(self) -> str:
        notes = [f"<p>{escape_html(note)}</p>" for note in self.notes]
        return "\n".join([self._outline(INDENT).as_html(), *notes])

    def to_string(self, buf: Any = None, **options: Any) -> str | None:
        """The table as it is printed."""
        return super().to_string(buf, **options) if options else _deliver(repr(self), buf)

    def to_html(self, buf: Any = None, **options: Any) -> str | None:
        """The table as HTML, which a word processor can open."""
        if options:
            return self._escaped(escape_html).to_html(buf, **options | {"escape": False})
        return _deliver(self._repr_html_(), buf)

    def to_latex(
        self,
        buf: Any = None,
        *,
        caption: str | None = None,
        label: str | None = None,
        **options: Any,
    ) -> str | None:
        """The table as LaTeX, for a document that loads booktabs.

        With a `caption` or a `label` it is a float. Those two are LaTeX, and are not escaped.
        """
        if options:
            options |= {"caption": caption, "label": label, "escape": False}
            return self._escaped(escape_latex).to_latex(buf, **options)
        parts = [self._outline(INDENT).as_latex_tabular()]
        parts += [rf"{{\footnotesize\noindent {escape_latex(note)}\par}}" for note in self.notes]
        given = {"caption": caption, "label": label}
        if heading := [rf"\{name}{{{text}}}" for name, text in given.items() if text]:
            parts = [r"\begin{table}", *heading, *parts, r"\end{table}"]
        return _deliver("\n".join(parts), buf)

    def to_markdown(self, buf: Any = None, **options: Any) -> str | None:
        """The table as Markdown."""
        if options:
            return self._escaped(_escape_markdown).to_markdown(buf, **options)
        outline = self._outline(INDENT)
        rows = [[_escape_markdown(cell) for cell in row] for row in outline.lines]
        widths = [max(4, *map(len, column)) for column in zip(*rows, strict=True)]
        rule = [":".ljust(width, "-") for width in widths]
        rows.insert(1, [side if j in outline.left else side[::-1] for j, side in enumerate(rule)])
        lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
        return _deliver("\n\n".join(["\n".join(lines), *map(_escape_markdown, self.notes)]), buf)

    def to_csv(self, path_or_buf: Any = None, **options: Any) -> str | None:
        """The table as CSV, with a column for each level of the index and a row for each note."""
        table = self._escaped(_for_spreadsheet)
        options.setdefault("encoding", "utf-8-sig")  # or Excel misreads × and ≤
        if options.pop("index", True):
            table = table.reset_index(allow_duplicates=True)
        notes = [[escape_csv(note), *[""] * (table.shape[1] - 1)] for note in self.notes]
        table = pd.DataFrame([*table.to_numpy(object), *notes], columns=table.columns)
        return table.to_csv(path_or_buf, index=False, **options)

    def _escaped(self, escape: Callable[[str], str]) -> pd.DataFrame:
        def cell(value: Any) -> str:
            return escape(_text(value))

        return pd.DataFrame(self).map(cell).rename(index=cell, columns=cell)

    def _outline(self, indent: str) -> Section:
        """Each outer level of the index is a heading, with the inner ones indented under it."""
        rows, above = [], list[str]()
        for key, *cells in self.itertuples(name=None):
            path = [text for text in map(_text, _levels(key)) if text] or [""]
            for depth, heading in enumerate(path[:-1]):
                if path[: depth + 1] != above[: depth + 1]:
                    rows.append([indent * depth + heading, *[""] * len(cells)])
            rows.append([indent * (len(path) - 1) + path[-1], *map(_text, cells)])
            above = path
        names = [_levels(column) for column in self.columns]
        header = ["", *(": ".join(filter(None, map(_text, name))) for name in names)]
        left = {0, *(j for j, name in enumerate(names, start=1) if name[-1] != P_VALUE)}
        return Section("", header, rows or [["(none)", *[""] * len(names)]], left)


def _levels(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _text(value: Any) -> str:
    return "" if pd.isna(value) is True else re.sub(r"[\r\n]+", " ", str(value))


def _escape_markdown(text: str) -> str:
    """`text` as Markdown that shows it."""
    escaped = re.sub(r"[\\`*_\[\]|$&~]|<(?![\d.]+$| )|^[#>](?![\d.]+$)", r"\\\g<0>", text)
    return escaped.replace(INDENT, "&emsp;")


def _for_spreadsheet(cell: str) -> str:
    """With a true minus sign, a negative estimate and its interval need no escaping."""
    is_estimate = re.fullmatch(r"[-+\d.,e]+ \([-+\d.,e∞]+ to [-+\d.,e∞]+\)", cell)
    return cell.replace("-", "\N{MINUS SIGN}") if is_estimate else escape_csv(cell)


def _deliver(text: str, target: Any) -> str | None:
    if target is None:
        return text
    if hasattr(target, "write"):
        target.write(text + "\n")
    else:
        Path(target).expanduser().write_text(text + "\n", encoding="utf-8")
    return None
