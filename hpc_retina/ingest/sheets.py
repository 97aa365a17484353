"""Reading text tables and workbooks as people save them, with titles and empty rows."""

import bisect
import csv
import io
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from statistics import median_low
from typing import Any

from hpc_retina.config.base import plain_name
from hpc_retina.errors import UserError

MAX_TABLE_BYTES = 256 * 2**20
MAX_SHEET_CELLS = 10_000_000
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
"""What Excel saves as CSV UTF-8, as Unicode text and as plain CSV."""
_SEPARATORS = (",", ";", "\t", "|")
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c r="([A-Z]+)(\d+)"[^>]*(?<!/)><(?!/)')
_HEADER_ROWS = 50
_NO_HEADER = (0, 0)

Row = tuple[int, list[str]]
"""Its number as a spreadsheet shows it, and its cells."""
HeaderScore = Callable[[Sequence[str]], int]
"""How many of these headings are understood; 0 if they cannot be the header."""


@dataclass(frozen=True)
class Sheet:
    """One table: its headings, and the filled rows below them."""

    name: str
    headings: list[str]
    """As plain names, or as 1, 2 and so on in a table without a header row."""
    rows: list[Row]
    has_header: bool = True

    def column(self, place: int) -> list[str]:
        return [cells[place] if place < len(cells) else "" for _, cells in self.rows]


def check_table_size(name: str, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise UserError(
            f"{name} is over the limit of {MAX_TABLE_BYTES // 2**20} MB for a table. "
            "Keep only the columns that you need."
        )


def read_sheets(name: str, data: bytes, score: HeaderScore, bare_width: int = 0) -> list[Sheet]:
    """The tables in a file: one for a text file, or one for each sheet that has a header.

    With `bare_width`, a file without any header is read as a list of at least so many columns.
    """
    if name.lower().endswith(".numbers"):
        raise UserError(f"{name} is in a format that is not read. Save it as xlsx or CSV.")
    if name.lower().endswith(_WORKBOOK_SUFFIXES):
        grids = list(_workbook_sheets(name, data))
        sheets = [_below_header(title, iter(rows), score) for title, rows in grids]
        if bare_width and not any(sheets):
            sheets = [_without_header(title, iter(rows), bare_width) for title, rows in grids]
        return [sheet for sheet in sheets if sheet]
    text = _decode(name, data)

    def top(separator: str) -> Iterator[Row]:
        return islice(_csv_rows(name, text, separator, strict=False), _HEADER_ROWS)

    def header_fit(separator: str) -> tuple[int, int]:
        return max((_as_header(row, score) for row in top(separator)), default=_NO_HEADER)

    def wide_rows(separator: str) -> int:
        return sum(len(cells) >= bare_width for _, cells in top(separator))

    separator = max(_SEPARATORS, key=header_fit)
    if header_fit(separator) == _NO_HEADER and bare_width and header_fit(" ") == _NO_HEADER:
        separator = max((*_SEPARATORS, " "), key=wide_rows)
        sheet = _without_header(name, _csv_rows(name, text, separator, True), bare_width)
    else:
        if not any(other in text for other in _SEPARATORS):
            separator = " "
        sheet = _below_header(name, _csv_rows(name, text, separator, True), score)
    return [sheet] if sheet else []


def _decode(name: str, data: bytes) -> str:
    from charset_normalizer import from_bytes

    readings = from_bytes(data, cp_isolation=_ENCODINGS, threshold=100, preemptive_behaviour=False)
    if not readings:
        raise UserError(f"{name} is not text in a known encoding. Save it as CSV UTF-8 or xlsx.")
    return str(min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding)))


def _without_header(name: str, rows: Iterator[Row], min_width: int) -> Sheet | None:
    filled = [row for row in rows if any(row[1])]
    widths = [len(cells) for _, cells in filled if len(cells) >= min_width]
    if not widths:
        return None
    return Sheet(name, [str(n + 1) for n in range(median_low(widths))], filled, has_header=False)


def _as_header(row: Row, score: HeaderScore) -> tuple[int, int]:
    """How well a row serves as the header. A title such as `Name:, Study 4` serves less well."""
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


def _workbook_sheets(name: str, data: bytes) -> Iterator[tuple[str, list[Row]]]:
    """Each visible sheet's title and filled rows."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        _check_workbook_size(name, data)
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        can_merge = not name.lower().endswith(".ods")
        for about in book.sheets_metadata:
            if about.visible != SheetVisibleEnum.Visible:
                continue
            sheet = book.get_sheet_by_name(about.name, load_merged_cells=can_merge)
            cells: list[Any] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
            rows = [(n, [*map(_cell_text, row)]) for n, row in enumerate(cells, 1) if _filled(row)]
            _fill_merged_cells(rows, sheet.merged_cell_ranges if can_merge else [])
            yield f"{name} ({about.name})" if len(book.sheet_names) > 1 else name, rows
    except (CalamineError, zipfile.BadZipFile, zlib.error, OSError) as error:
        raise UserError(
            f"{name} cannot be opened as a workbook ({error}). Save it again, without a password."
        ) from None


def _check_workbook_size(name: str, data: bytes) -> None:
    """The reader keeps every cell up to the last filled one, so a stray one can cost gigabytes."""
    if not zipfile.is_zipfile(io.BytesIO(data)):
        return
    with zipfile.ZipFile(io.BytesIO(data)) as packed:
        check_table_size(name, sum(member.file_size for member in packed.infolist()))
        for member in (member for member in packed.namelist() if "worksheets/" in member):
            letters, last_row = b"A", 0
            for cell in _FILLED_CELL.finditer(packed.read(member)):
                letters = max(letters, cell[1], key=lambda column: (len(column), column))
                last_row = max(last_row, int(cell[2]))
            last_column = sum((c - ord("A") + 1) * 26**n for n, c in enumerate(letters[::-1]))
            if last_row * last_column > MAX_SHEET_CELLS:
                raise UserError(
                    f"{name} has a sheet that is filled up to column {letters.decode()} and row "
                    f"{last_row:,}, over the limit of {MAX_SHEET_CELLS:,} cells.\n"
                    "Delete stray cells far from the table, or save it as CSV."
                )


def _filled(cells: Sequence[object]) -> bool:
    return cells.count("") < len(cells)


def _fill_merged_cells(rows: list[Row], ranges: Sequence[tuple[tuple[int, int], ...]]) -> None:
    """Repeat a merged cell's text down its rows, such as one patient beside two eyes."""
    numbers = [number for number, _ in rows]
    for (top, left), (bottom, _) in ranges:
        first, end = bisect.bisect_left(numbers, top + 1), bisect.bisect_right(numbers, bottom + 1)
        if first < end and numbers[first] == top + 1 and left < len(rows[first][1]):
            for _, cells in rows[first + 1 : end]:
                cells[left] = rows[first][1][left]


def _cell_text(value: object) -> str:
    value = getattr(value, "value", value)  # an error cell, such as #REF!
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
