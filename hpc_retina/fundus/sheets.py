"""CSV and xlsx files as people save them: any separator, titles above the header, empty rows."""

import csv
import io
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from hpc_retina.errors import UserError
from hpc_retina.settings.dataset import plain_name

MAX_TABLE_BYTES = 256 * 2**20
_SEPARATORS = (",", ";", "\t", "|")
_HEADER_ROWS = 50

Row = tuple[int, list[str]]
"""Its number as a spreadsheet shows it, and its cells."""
HeaderTest = Callable[[Sequence[str]], bool]


@dataclass(frozen=True)
class Sheet:
    name: str
    headings: list[str]
    """As plain names; empty where the column has none."""
    rows: list[Row]


def check_table_size(name: str, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise UserError(
            f"{name} is over the limit of {MAX_TABLE_BYTES // 2**20} MB for a table. "
            "Keep only the columns that you need."
        )


def read_sheets(name: str, data: bytes, is_header: HeaderTest) -> list[Sheet]:
    """The tables in a file: one for a CSV, or one for each sheet that has a header."""
    if name.lower().endswith(".xlsx"):
        found = (_below_header(title, rows, is_header) for title, rows in _workbook(name, data))
        return [sheet for sheet in found if sheet]
    if name.lower().endswith((".xls", ".ods", ".numbers")):
        raise UserError(f"{name} is in a format that is not read. Save it as xlsx or CSV.")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{name} is not UTF-8 text. Save it as CSV UTF-8, or as xlsx.") from None
    widths = {}
    for separator in _SEPARATORS:
        rows = _csv_rows(name, text, separator, strict=False)
        widths[separator] = len(_find_header(rows, is_header))
    rows = _csv_rows(name, text, max(widths, key=lambda separator: widths[separator]), strict=True)
    sheet = _below_header(name, rows, is_header)
    return [sheet] if sheet else []


def _find_header(rows: Iterator[Row], is_header: HeaderTest) -> list[str]:
    """Consumes `rows` up to the header. A title can pass for one, but has a single cell."""
    for number, cells in rows:
        headings = [plain_name(cell) for cell in cells]
        if sum(map(bool, headings)) > 1 and is_header(headings):
            return headings
        if number >= _HEADER_ROWS:
            break
    return []


def _below_header(name: str, rows: Iterator[Row], is_header: HeaderTest) -> Sheet | None:
    headings = _find_header(rows, is_header)
    return Sheet(name, headings, [row for row in rows if any(row[1])]) if headings else None


def _csv_rows(name: str, text: str, separator: str, strict: bool) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    number = 0
    try:
        for number, cells in enumerate(reader, 1):
            if strict and any(cell.count("\n") > 1 and separator in cell for cell in cells):
                _check_quotes(name, text, number)
            yield number, [cell.strip() for cell in cells]
    except csv.Error as error:
        if strict:
            raise UserError(f"{name}, row {number + 1}: {error}. Check its quotes.") from None


def _check_quotes(name: str, text: str, number: int) -> None:
    if text.count('"') % 2:
        raise UserError(f"{name}, row {number}: a quote is never closed, and hides later rows.")


def _workbook(name: str, data: bytes) -> Iterator[tuple[str, Iterator[Row]]]:
    import openpyxl

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as packed:
            check_table_size(name, sum(member.file_size for member in packed.infolist()))
        with warnings.catch_warnings(action="ignore"):  # about styles
            book = openpyxl.load_workbook(io.BytesIO(data), data_only=True)
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise UserError(
            f"{name} cannot be opened as a workbook ({error}). Save it again, without a password."
        ) from None
    for sheet in book.worksheets:
        if sheet.sheet_state != "visible":
            continue
        # Only the cells that exist: formatting can stretch a sheet to a million empty rows.
        cells: dict[int, dict[int, str]] = {}
        for (row, column), cell in sheet._cells.items():
            if cell.value is not None:
                cells.setdefault(row, {})[column] = _cell_text(cell.value)
        for merged in sheet.merged_cells.ranges:  # such as one patient beside two eyes
            text = cells.get(merged.min_row, {}).get(merged.min_col, "")
            for row in cells.keys() & range(merged.min_row, merged.max_row + 1):
                cells[row][merged.min_col] = text
        rows = (
            (number, [row.get(column + 1, "") for column in range(max(row))])
            for number, row in sorted(cells.items())
        )
        yield f"{name} ({sheet.title})" if len(book.worksheets) > 1 else name, rows


def _cell_text(value: object) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
