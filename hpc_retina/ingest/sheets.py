"""CSV and xlsx files as people save them: any separator, titles above the header, empty rows."""

import csv
import io
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from hpc_retina.config.base import plain_name
from hpc_retina.errors import UserError

MAX_TABLE_BYTES = 256 * 2**20
_SEPARATORS = (",", ";", "\t", "|")
_HEADER_ROWS = 50
_NO_HEADER = (0, 0)

Row = tuple[int, list[str]]
"""Its number as a spreadsheet shows it, and its cells."""
HeaderScore = Callable[[Sequence[str]], int]
"""How many of these headings are understood; 0 if they cannot be the header."""


@dataclass(frozen=True)
class Sheet:
    name: str
    headings: list[str]
    """As plain names; empty where the column has none."""
    rows: list[Row]

    def column(self, place: int) -> list[str]:
        return [cells[place] if place < len(cells) else "" for _, cells in self.rows]


def check_table_size(name: str, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise UserError(
            f"{name} is over the limit of {MAX_TABLE_BYTES // 2**20} MB for a table. "
            "Keep only the columns that you need."
        )


def read_sheets(name: str, data: bytes, score: HeaderScore) -> list[Sheet]:
    """The tables in a file: one for a CSV, or one for each sheet that has a header."""
    if name.lower().endswith((".xlsx", ".xlsm")):
        found = (_below_header(title, rows, score) for title, rows in _workbook(name, data))
        return [sheet for sheet in found if sheet]
    if name.lower().endswith((".xls", ".xlsb", ".ods", ".numbers")):
        raise UserError(f"{name} is in a format that is not read. Save it as xlsx or CSV.")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{name} is not UTF-8 text. Save it as CSV UTF-8, or as xlsx.") from None

    def fit(separator: str) -> tuple[int, int]:
        top = islice(_csv_rows(name, text, separator, strict=False), _HEADER_ROWS)
        return max((_as_header(row, score) for row in top), default=_NO_HEADER)

    sheet = _below_header(name, _csv_rows(name, text, max(_SEPARATORS, key=fit), True), score)
    return [sheet] if sheet else []


def _as_header(row: Row, score: HeaderScore) -> tuple[int, int]:
    """A title such as `Name:, Study 4` can pass for the header, but makes a poorer one."""
    headings = [name for name in map(plain_name, row[1]) if name]
    understood = score(headings) if len(headings) > 1 else 0
    return (understood, len(headings)) if understood else _NO_HEADER


def _below_header(name: str, rows: Iterator[Row], score: HeaderScore) -> Sheet | None:
    top = list(islice(rows, _HEADER_ROWS))
    fits = [_as_header(row, score) for row in top]
    if max(fits, default=_NO_HEADER) == _NO_HEADER:
        return None
    header, *below = top[fits.index(max(fits)) :]
    filled = [row for row in chain(below, rows) if any(row[1])]
    return Sheet(name, [plain_name(cell) for cell in header[1]], filled)


def _csv_rows(name: str, text: str, separator: str, strict: bool) -> Iterator[Row]:
    # The last line, an empty one, is a row of its own unless an open quote swallows it.
    lines = chain(io.StringIO(text, newline=""), ["\n"])
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    number, cells = 0, list[str]()
    try:
        for number, cells in enumerate(reader, 1):
            yield number, [cell.strip() for cell in cells]
    except csv.Error as error:
        if strict:
            raise UserError(f"{name}, row {number + 1}: {error}. Check its quotes.") from None
    if strict and cells:
        raise UserError(f"{name}, row {number}: a quote is never closed. Close or remove it.")


def _workbook(name: str, data: bytes) -> Iterator[tuple[str, Iterator[Row]]]:
    import openpyxl

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as packed:
            check_table_size(name, sum(member.file_size for member in packed.infolist()))
        with warnings.catch_warnings(action="ignore"):  # about styles
            book = openpyxl.load_workbook(io.BytesIO(data), data_only=True)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # the bytes are in memory, so they are at fault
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
