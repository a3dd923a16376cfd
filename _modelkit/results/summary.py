"""Summary layout in text, HTML, LaTeX and CSV. Users' names stay text in each."""

import csv
import html
import io
import itertools
import math
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.iolib.summary import Summary
from statsmodels.iolib.table import SimpleTable

MAX_WIDTH = 100
_MIN_WIDTH = 78
_GAP = "  "
INDENT = "\N{EM SPACE}"  # which, unlike a blank, no format swallows
_LATEX = str.maketrans(
    {
        **{sign: "\\" + sign for sign in "&%$#_{}"},
        **{sign: "{" + sign + "}" for sign in "[]*"},  # or the \\ before them reads an option
        **{sign: f"${sign}$" for sign in "<>|"},
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "≤": r"$\leq$",
        "≥": r"$\geq$",
        "×": r"$\times$",
        "±": r"$\pm$",
        "∞": r"$\infty$",
        "²": "$^2$",
        "³": "$^3$",
        INDENT: r"\quad{}",
    }
)


def number(value: Any) -> str:
    """A cell: four decimals where those show the value, and blank for NaN."""
    if isinstance(value, bool | np.bool_) or not isinstance(value, int | float | np.number):
        return "" if value is None else str(value)
    if isinstance(value, int | np.integer):
        return str(value)
    if math.isnan(value):
        return ""
    return f"{value:.4f}" if value == 0 or 1e-3 <= math.fabs(value) < 1e6 else f"{value:.3e}"


class Section(SimpleTable):
    """One table of a summary. The columns in `left` hold words, which wrap; the rest, numbers."""

    def __init__(
        self, title: str, header: list[str], rows: list[list[str]], left: set[int]
    ) -> None:
        # A spreadsheet's heading may hold line breaks, which would end a row of text or LaTeX.
        rows = [[" ".join(cell.splitlines()) for cell in row] for row in rows]
        super().__init__(rows, headers=header or None, title=title or None)
        self.header, self.left = header, left
        self.lines = [header, *rows] if header else rows

    def widths(self, total: int = 0) -> list[int]:
        """Column widths, stretched to `total` and squeezed to the page."""
        widths = [max(map(len, column)) for column in zip(*self.lines, strict=True)]
        gaps = len(_GAP) * (len(widths) - 1)
        while sum(widths) + gaps > MAX_WIDTH and max(widths) > 1:
            wordy = [j for j in self.left if widths[j] > 12] or range(len(widths))
            widest = max(wordy, key=widths.__getitem__)
            widths[widest] = min(widths[widest] - 1, MAX_WIDTH)
        figures = [j for j in range(len(widths)) if j not in self.left] or [len(widths) - 1]
        share = min(max(total - sum(widths) - gaps, 0) // len(figures), 4)
        return [width + share * (j in figures) for j, width in enumerate(widths)]

    def natural_width(self) -> int:
        """Of the printed table, unstretched."""
        return len(_GAP.join(" " * width for width in self.widths()))

    def as_text(self, width: int = _MIN_WIDTH) -> str:
        widths = self.widths(width)
        text = textwrap.wrap(self.title or "", width)
        for row in self.lines:
            pieces = [
                [cell] if len(cell) <= size else _wrapped(cell, size)
                for cell, size in zip(row, widths, strict=True)
            ]
            for line in itertools.zip_longest(*pieces, fillvalue=""):
                padded = [
                    cell.ljust(size) if j in self.left else cell.rjust(size)
                    for j, (cell, size) in enumerate(zip(line, widths, strict=True))
                ]
                text.append(_GAP.join(padded).rstrip())
            if row is self.header:
                text.append("-" * width)
        return "\n".join(text)

    def as_html(self) -> str:
        def line(row: list[str], tag: str) -> str:
            sides = ["left" if j in self.left else "right" for j in range(len(row))]
            cells = [
                f'<{tag} style="text-align:{side}">{escape_html(cell)}</{tag}>'
                for cell, side in zip(row, sides, strict=True)
            ]
            return f"<tr>{''.join(cells)}</tr>"

        caption = [f"<caption>{escape_html(self.title)}</caption>"] if self.title else []
        rows = [line(row, "th" if row is self.header else "td") for row in self.lines]
        return "\n".join(['<table class="simpletable">', *caption, *rows, "</table>"])

    def as_latex_tabular(self) -> str:
        n_columns = len(self.lines[0])
        alignment = "".join("l" if j in self.left else "r" for j in range(n_columns))
        rows = [" & ".join(escape_latex(cell) for cell in row) + r" \\" for row in self.lines]
        if self.header:
            rows.insert(1, r"\midrule")
        title = [rf"\textbf{{{escape_latex(self.title)}}}", ""] if self.title else []
        table = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", *rows, r"\bottomrule"]
        return "\n".join([r"\begin{center}", *title, *table, r"\end{tabular}", r"\end{center}"])

    def as_csv(self) -> str:
        return _csv([[self.title], *self.lines] if self.title else self.lines)


def _wrapped(cell: str, width: int) -> list[str]:
    """An indented cell stays indented."""
    indent = min(2 * (len(cell) - len(cell.lstrip(" "))), width // 2)
    return textwrap.wrap(cell, width, subsequent_indent=" " * indent)


def section(title: str, frame: pd.DataFrame, formats: Mapping[str, str] | None = None) -> Section:
    """A table with the frame's index as its first column. `formats` gives specs such as `.1%`."""
    frame = _without_withheld(frame)
    specs = {"z": ".3f", **(formats or {})}
    errors = np.asarray(frame.get("std err", np.full(len(frame), np.nan)), dtype=float)
    # Decimals for three digits of the smallest error. Rows of extreme scale go their own way.
    ordinary = (errors >= 1e-5) & (errors < 1e5)
    decimals = 2 - math.floor(math.log10(errors[ordinary].min(initial=0.01)))

    def cell(column: str, value: Any, aligned: bool) -> str:
        if not isinstance(value, str) and pd.isna(value):
            return ""
        if column.startswith("P>"):
            return "<0.0001" if value < 1e-4 else f"{value:.4f}"
        if column in specs:
            return format(value, specs[column])
        aligned = aligned and isinstance(value, float) and abs(value) < 1e6
        return f"{value:.{decimals}f}" if aligned else number(value)

    header = [str(frame.index.name or ""), *map(str, frame.columns)]
    rows = [
        [str(label), *map(cell, header[1:], values, itertools.repeat(aligned))]
        for (label, *values), aligned in zip(frame.itertuples(name=None), ordinary, strict=True)
    ]
    wordy = {j + 1 for j, dtype in enumerate(frame.dtypes) if dtype.kind == "O"}
    return Section(title, header, rows or [["(none)"] + [""] * frame.shape[1]], {0, *wordy})


def _without_withheld(frame: pd.DataFrame) -> pd.DataFrame:
    """An error beside a coefficient invites the very test that was withheld."""
    pvalues = frame.filter(regex=r"^P>\|[tz]\|$")
    if pvalues.empty or not (withheld := pvalues.iloc[:, 0].isna().to_numpy()).any():
        return frame
    frame = frame.copy()
    frame.loc[withheld, frame.columns.intersection(["std err", "z", "t", "df"])] = np.nan
    return frame.dropna(axis=1, how="all")


class Report(Summary):
    """A statsmodels summary: a title, facts about the fit, tables, and notes in plain words."""

    def __init__(
        self,
        title: str,
        formula: str | None,
        facts: Mapping[str, Any],
        sections: Sequence[Section],
        notes: Sequence[str],
    ) -> None:
        """The first half of `facts` fills the left column, and the second half the right."""
        super().__init__()
        self.title, self.notes = title, list(notes)
        self.formula = formula and textwrap.shorten(formula, 400, placeholder=" ...")
        self._preamble = [f"Formula: {self.formula}"] if formula else []
        pairs = [[f"{label}:", number(value)] for label, value in facts.items()]
        half = (len(pairs) + 1) // 2
        halves = itertools.zip_longest(pairs[:half], pairs[half:], fillvalue=["", ""])
        self.tables = [Section("", [], [a + b for a, b in halves], {0, 1, 2, 3}), *sections]
        self.extra_txt = "\n".join(self.notes) or None

    def __repr__(self) -> str:
        return self.as_text()

    def as_text(self) -> str:
        """The summary as it is printed."""
        needed = [table.natural_width() for table in self.tables]
        width = min(max(_MIN_WIDTH, *needed), MAX_WIDTH)
        lines = [self.title.center(width).rstrip(), "=" * width]
        lines += [textwrap.fill(line, width, subsequent_indent=" " * 9) for line in self._preamble]
        for table in self.tables:
            lines += [table.as_text(width), "=" * width]
        lines += [
            textwrap.fill(
                note, width, initial_indent="* ", subsequent_indent="  ", break_on_hyphens=False
            )
            for note in self.notes
        ]
        return "\n".join(lines)

    def as_html(self) -> str:
        """The summary as HTML."""
        parts = [f"<h4>{escape_html(self.title)}</h4>"]
        parts += [f"<p>{escape_html(line)}</p>" for line in self._preamble]
        parts += [table.as_html() for table in self.tables]
        return "\n".join(parts + [f"<p>{escape_html(note)}</p>" for note in self.notes])

    def as_latex(self) -> str:
        """The summary as LaTeX, for a document that loads booktabs."""
        parts = [rf"\textbf{{{escape_latex(self.title)}}}"]
        parts += [escape_latex(line) for line in self._preamble]
        parts += [table.as_latex_tabular() for table in self.tables]
        return "\n\n".join(parts + [escape_latex(note) for note in self.notes])

    def as_csv(self) -> str:
        """The summary as comma-separated text."""
        parts = [_csv([line] for line in [self.title, *self._preamble])]
        parts += [table.as_csv() for table in self.tables]
        return "\n".join([*parts, _csv([note] for note in self.notes)])


def escape_latex(text: str) -> str:
    """`text` as LaTeX that prints it."""
    return text.translate(_LATEX)


def escape_html(text: str) -> str:
    """`text` as HTML that shows it."""
    return without_mathematics(html.escape(text))


def without_mathematics(markup: str) -> str:
    """Notebooks read a pair of dollar signs in one text node as mathematics."""
    return markup.replace("$", "<span>$</span>")


def escape_csv(cell: str) -> str:
    """`cell` as text that no spreadsheet runs as a formula."""
    runs = re.match(r"\s*[=+@-]", cell) and not re.fullmatch(r"-[\d.]+(e.\d+)?", cell)
    return "'" + cell if runs else cell


def _csv(rows: Iterable[Sequence[str]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(escape_csv, row) for row in rows)
    return buffer.getvalue()
