"""A comparison as CSV, as LaTeX and as plain text."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from hpc_retina.metrics.bootstrap import Estimate
from hpc_retina.report.wording import number
from hpc_retina.tasks.comparison.comparison import Comparison
from hpc_retina.tasks.comparison.results import Measure

ARROWS = {1: " ↑", -1: " ↓", 0: ""}
_PAGE_CHARACTERS, _COLUMN_CHARACTERS = 72, 15
"""The widths of an article's text and of one measure's column."""
_LATEX = {
    **{character: "\\" + character for character in "#$%&_{}"},
    **{character: f"{{{character}}}" for character in "[]*`'"},  # arguments of \\, or ligatures
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
    "\N{MINUS SIGN}": "$-$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "Δ": r"$\Delta$",
}
_GREEK = re.compile(r"GREEK SMALL LETTER (?!OMICRON)(\w+)")
_OPENING = r"""% Use \input{table} in a paper, or compile this file alone. It needs no package.
\ifdefined\section\def\hpcretinaend{}\else
\documentclass{article}\pagestyle{empty}\begin{document}\def\hpcretinaend{\end{document}}
\fi"""
_FLOAT = r"""\begin{table}[htp]
\providecommand{\toprule}{\hline}\providecommand{\midrule}{\hline}\providecommand{\bottomrule}{\hline}
\centering\footnotesize\setlength{\tabcolsep}{4pt}"""


@dataclass(frozen=True)
class CellText:
    """A cell as it is printed."""

    value: str = ""
    interval: str = ""
    is_bold: bool = False


@dataclass(frozen=True)
class Line:
    """One row's cells, as they are printed."""

    name: str
    made_of: str
    figures: list[CellText]
    differences: list[CellText]
    """From the baseline. Empty if the row has none."""


def lines_of(comparison: Comparison, columns: Mapping[str, Measure]) -> list[Line]:
    """The rows that have a figure in any of `columns`."""
    lines = []
    for row in comparison.rows:
        figures, changes = [], []
        for name, measure in columns.items():
            cell = comparison.cell(row.name, name)
            figures.append(_text(cell.estimate, measure.digits, sd=cell.sd) if cell else CellText())
            change = cell.difference if cell else None
            changes.append(_text(change, measure.digits, sign="+") if change else CellText())
        if any(text.value for text in figures):
            has_changes = any(text.value for text in changes)
            lines.append(Line(row.name, row.made_of, figures, changes if has_changes else []))
    return lines


def _text(estimate: Estimate, digits: int, sign: str = "", sd: float | None = None) -> CellText:
    def shown(value: float | None) -> str:
        # A bound that is just below 0 keeps its minus, or the interval would seem to include 0.
        text = f"{value:+.{digits}f}" if is_bold else number(value, digits, sign)
        return text.replace("-", "\N{MINUS SIGN}")

    low, high = estimate["low"], estimate["high"]
    is_bold = bool(sign) and low is not None and high is not None and (low > 0 or high < 0)
    value = shown(estimate["value"]) + ("" if sd is None else f" ± {number(sd, digits)}")
    if low is None or high is None:
        return CellText(value)
    return CellText(value, f"[{shown(low)}, {shown(high)}]", is_bold)


def csv_table(comparison: Comparison) -> pd.DataFrame:
    """A line for each row and measure, at full precision."""
    lines = []
    for row in comparison.rows:
        for name, measure in comparison.measures.items():
            if cell := comparison.cell(row.name, name):
                difference = cell.difference or Estimate(value=None, low=None, high=None)
                lines.append(
                    {
                        "name": row.name,
                        "measure": name,
                        **cell.estimate,
                        "sd": cell.sd,
                        "sd_over": len(cell.spread),
                        "baseline": comparison.baseline.name,
                        "difference": difference["value"],
                        "difference_low": difference["low"],
                        "difference_high": difference["high"],
                        "images": cell.images,
                        "patients": cell.patients,
                        "better": {1: "higher", -1: "lower", 0: ""}[measure.sign],
                    }
                )
    return pd.DataFrame(lines)


def escape_latex(text: str) -> str:
    """Text that LaTeX prints as it is, and does not run."""

    def escaped(character: str) -> str:
        if greek := _GREEK.fullmatch(unicodedata.name(character, "")):
            return f"$\\{greek[1].lower().replace('lamda', 'lambda')}$"
        return _LATEX.get(character, character if character.isprintable() else " ")

    return re.sub("-(?=-)", "-{}", "".join(map(escaped, unicodedata.normalize("NFC", text))))


def latex_table(comparison: Comparison) -> str:
    """The main table. Columns that would not fit a page's width continue in further tables."""
    caption = escape_latex(" ".join([*comparison.legend(), *comparison.warnings()]))
    lines = [_OPENING]
    columns = list(comparison.columns.items())
    longest = max(len(text) for row in comparison.rows for text in (row.name, row.made_of))
    across = max(1, (_PAGE_CHARACTERS - longest) // _COLUMN_CHARACTERS)
    for start in range(0, len(columns), across):
        lines += [_FLOAT, rf"\caption[Comparison]{{{'Continued.' if start else caption}}}"]
        lines += [*_tabular(comparison, dict(columns[start : start + across])), r"\end{table}"]
    return "\n".join([*lines, r"\hpcretinaend", ""])


def _tabular(comparison: Comparison, columns: Mapping[str, Measure]) -> Iterator[str]:
    lines = lines_of(comparison, columns)
    headings = [
        r"\strut "
        + escape_latex(measure.title)
        + escape_latex(ARROWS[measure.sign]).replace(" ", "~")
        for measure in columns.values()
    ]
    yield rf"\par\medskip\begin{{tabular}}{{l{'c' * len(columns)}}}"
    yield r"\toprule"
    yield _latex_line(["", *(rf"\parbox[b]{{7.4em}}{{\centering {h}\strut}}" for h in headings)])
    yield r"\midrule"
    for line in lines:
        yield from _latex_row(line.name, line.made_of, line.figures)
    if differing := [line for line in lines if line.differences]:
        heading = escape_latex(f"Difference from {comparison.baseline.name}")
        yield r"\midrule"
        yield _latex_line([rf"\multicolumn{{{len(columns) + 1}}}{{l}}{{\emph{{{heading}}}}}"])
        for line in differing:
            yield from _latex_row(line.name, "", line.differences)
    yield r"\bottomrule"
    yield r"\end{tabular}"


def _latex_row(name: str, made_of: str, cells: Sequence[CellText]) -> Iterator[str]:
    """A line of values, and a smaller one of intervals."""
    values = []
    for cell in cells:
        value = escape_latex(cell.value)
        values.append(rf"{{\boldmath\textbf{{{value}}}}}" if cell.is_bold else value)
    yield _latex_line([escape_latex(name), *values])
    small = [made_of, *(cell.interval.replace("\N{MINUS SIGN}", "$-$") for cell in cells)]
    if any(small):
        yield _latex_line([rf"{{\scriptsize {text}}}" if text else "" for text in small])


def _latex_line(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def text_table(comparison: Comparison) -> list[str]:
    """The main table for a terminal, with a block for each measure."""
    text = []
    for name, measure in comparison.columns.items():
        table = []
        for line in lines_of(comparison, {name: measure}):
            figure, change = line.figures[0], (line.differences or [CellText()])[0]
            table.append([line.name, figure.value, figure.interval, change.value, change.interval])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        text.append(measure.title + ARROWS[measure.sign])
        if any(cells[3] for cells in table):
            text[-1] += f", and the difference from {comparison.baseline.name}"
        text += ["  " + "  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
    return text
