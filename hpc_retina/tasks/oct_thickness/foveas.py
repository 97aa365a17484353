"""A user's table of where the fovea lies."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from hpc_retina.errors import UserError
from hpc_retina.ingest.label_values import read_cell
from hpc_retina.ingest.file_index import name_key
from hpc_retina.ingest.sheets import check_table_size, read_sheets
from hpc_retina.ingest.sources import split_suffix
from hpc_retina.tasks.oct_thickness.etdrs import Place

_HEADINGS = (("id", "file"), ("fovea_scan", "scan", "b_scan", "bscan"), ("fovea_column", "column"))
_RIM = 0.01

FoveaRow = tuple[str, str, Place]
"""Where the row is, the id as it is written, and the place."""


def _places(headings: Sequence[str]) -> list[int]:
    found = (next((headings.index(n) for n in names if n in headings), None) for names in _HEADINGS)
    return [place for place in found if place is not None]


def read_foveas(path: Path) -> list[FoveaRow]:
    """Rows whose scan and column are both empty are passed over."""
    if not path.is_file():
        raise UserError(f"--fovea: {path} is not a file. Give a table, `detect` or `middle`.")
    check_table_size(path.name, path.stat().st_size)
    sheets = read_sheets(path.name, path.read_bytes(), lambda names: len(_places(names)) // 3)
    if not sheets:
        raise UserError(f"{path} has no header row with id, fovea_scan and fovea_column. Add one.")
    rows = []
    for sheet in sheets:
        columns = [sheet.column(place) for place in _places(sheet.headings)]
        for (number, cells), name, *texts in zip(sheet.rows, *columns, strict=True):
            where = f"{sheet.name}, row {number}"
            scan, column = (read_cell("fovea", text) for text in texts)
            if (scan is None and column is None) or name.casefold() in _HEADINGS[0]:
                continue
            if any(cells[len(sheet.headings) :]):
                raise UserError(f"{where} has more cells than the header. Check its separators.")
            if not (isinstance(scan, int | float) and isinstance(column, int | float)):
                raise UserError(
                    f"{where}: {texts[0]!r} and {texts[1]!r} are not a scan and a column.\n"
                    "Write two numbers, counted from 0."
                )
            rows.append((where, name, Place(float(scan), float(column))))
    if not rows:
        raise UserError(f"{path} gives no fovea. Fill in fovea_scan and fovea_column.")
    return rows


def match_foveas(
    rows: Iterable[FoveaRow], sizes: Mapping[str, tuple[int, int]]
) -> dict[str, Place]:
    """By id. `sizes` holds each volume's scans and columns."""
    alike = defaultdict(list)
    for name in sizes:
        alike[name_key(name)].append(name)
    foveas: dict[str, Place] = {}
    for where, text, place in rows:
        bare = re.sub(r"^'(?=[=+\-@])", "", text)  # as our own tables write such an id
        found = (
            [bare]
            if bare in sizes
            else alike[name_key(bare)] or alike[name_key(split_suffix(bare)[0])]
        )
        if len(found) != 1:
            raise UserError(
                f"{where}: {text!r} is not the id of one volume.\nCopy it from thickness.csv."
            )
        scans, columns = sizes[name := found[0]]
        if not (0 <= place.scan <= scans - 1 and 0 <= place.column <= columns - 1):
            raise UserError(
                f"{where}: {name} has scans 0 to {scans - 1} and columns 0 to {columns - 1}, so "
                f"its fovea cannot be at {place.scan:g}, {place.column:g}. Correct the row."
            )
        if not _RIM * columns <= place.column <= (1 - _RIM) * columns:  # such as 1.020 for 1020
            raise UserError(
                f"{where}: column {place.column:g} is at the very edge of {name}. Correct the row."
            )
        if foveas.setdefault(name, place) != place:
            raise UserError(
                f"{where}: an earlier row puts the fovea of {name} elsewhere. Keep one."
            )
    return foveas
