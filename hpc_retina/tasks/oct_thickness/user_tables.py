"""The tables that a user gives `assess`: of foveas, and of B-scans to accept or reject."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from hpc_retina.errors import UserError
from hpc_retina.ingest.file_index import name_key
from hpc_retina.ingest.label_values import read_cell
from hpc_retina.ingest.sheets import check_table_size, read_sheets
from hpc_retina.ingest.sources import split_suffix
from hpc_retina.tasks.oct_thickness.etdrs import Place

ACCEPT = "accept"
REJECT = "reject"

# For each column, the headings that it may have. The first is the one that we write.
_ID = ("id", "file")
_SCAN = ("scan", "b_scan", "bscan")
_FOVEA_HEADINGS = (_ID, ("fovea_scan", *_SCAN), ("fovea_column", "column"))
_REVIEW_HEADINGS = (_ID, _SCAN, ("decision", "review"))
_DECISIONS = {"accept": ACCEPT, "accepted": ACCEPT, "reject": REJECT, "rejected": REJECT}
_EDGE_SHARE = 0.01

Sizes = Mapping[str, tuple[int, int]]
"""By id, each volume's number of B-scans and of columns."""


class FoveaRow(NamedTuple):
    """One row of a table of foveas."""

    where: str
    """The file and the row's number, for messages."""
    id: str
    place: Place


class ReviewRow(NamedTuple):
    """One row of a table of decisions."""

    where: str
    id: str
    scan: int
    decision: str


def read_rows(path: Path, headings: Sequence[Sequence[str]]) -> Iterator[tuple[str, list[str]]]:
    """Where each row is, and its cells in the wanted columns. A repeated header is passed over."""

    def indices(present: Sequence[str]) -> list[int]:
        matches = ([present.index(name) for name in names if name in present] for names in headings)
        return [places[0] for places in matches if places]

    check_table_size(path.name, path.stat().st_size)
    sheets = read_sheets(
        path.name, path.read_bytes(), lambda row: len(indices(row)) // len(headings)
    )
    if not sheets:
        *others, last = (names[0] for names in headings)
        raise UserError(f"{path} has no header row with {', '.join(others)} and {last}. Add one.")
    for sheet in sheets:
        columns = [sheet.column(index) for index in indices(sheet.headings)]
        for (number, cells), *texts in zip(sheet.rows, *columns, strict=True):
            where = f"{sheet.name}, row {number}"
            if any(cells[len(sheet.headings) :]):
                raise UserError(f"{where} has more cells than the header. Check its separators.")
            if texts[0].casefold() not in headings[0]:
                yield where, texts


def read_foveas(path: Path) -> list[FoveaRow]:
    """The rows of a table of foveas. Those with neither a scan nor a column are passed over."""
    if not path.is_file():
        raise UserError(f"--fovea: {path} is not a file. Give a table, `detect` or `middle`.")
    rows = []
    for where, (name, *texts) in read_rows(path, _FOVEA_HEADINGS):
        scan, column = (read_cell("fovea", text) for text in texts)
        if scan is None and column is None:
            continue
        if not (isinstance(scan, int | float) and isinstance(column, int | float)):
            raise UserError(
                f"{where}: {texts[0]!r} and {texts[1]!r} are not a scan and a column.\n"
                "Write two numbers, counted from 0."
            )
        rows.append(FoveaRow(where, name, Place(float(scan), float(column))))
    if not rows:
        raise UserError(f"{path} gives no fovea. Fill in fovea_scan and fovea_column.")
    return rows


def read_review(path: Path) -> list[ReviewRow]:
    """The rows of a table of decisions. Those without a decision are passed over."""
    if not path.is_file():
        raise UserError(f"--review: {path} is not a file. Check the path.")
    rows = []
    for where, (name, scan_text, decision_text) in read_rows(path, _REVIEW_HEADINGS):
        if (decision := read_cell("decision", decision_text)) is None:
            continue
        if decision not in _DECISIONS:
            raise UserError(
                f"{where}: {decision_text!r} is no decision. Write accept or reject, or nothing."
            )
        if not isinstance(scan := read_cell("scan", scan_text), int):
            raise UserError(f"{where}: {scan_text!r} is not a B-scan. Write its number, from 0.")
        rows.append(ReviewRow(where, name, scan, _DECISIONS[str(decision)]))
    if not rows:
        raise UserError(f"{path} gives no decision. Write accept or reject in its column decision.")
    return rows


class _Ids:
    """Finds the volume that a cell names, however a spreadsheet has changed its spelling."""

    def __init__(self, ids: Iterable[str]) -> None:
        self._alike = defaultdict(list)
        for volume_id in ids:
            self._alike[name_key(volume_id)].append(volume_id)

    def find(self, text: str, where: str) -> str:
        bare = re.sub(r"^'(?=[=+\-@])", "", text)  # our own tables write such an id with a quote
        matches = self._alike[name_key(bare)] or self._alike[name_key(split_suffix(bare)[0])]
        if bare in matches:
            return bare
        if len(matches) != 1:
            raise UserError(
                f"{where}: {text!r} is not the id of one volume.\nCopy it from thickness.csv."
            )
        return matches[0]


def match_foveas(rows: Iterable[FoveaRow], sizes: Sizes) -> dict[str, Place]:
    """The foveas by the id of their volume."""
    ids = _Ids(sizes)
    foveas: dict[str, Place] = {}
    for where, text, place in rows:
        name = ids.find(text, where)
        scans, columns = sizes[name]
        if not (0 <= place.scan <= scans - 1 and 0 <= place.column <= columns - 1):
            raise UserError(
                f"{where}: {name} has scans 0 to {scans - 1} and columns 0 to {columns - 1}, so "
                f"its fovea cannot be at {place.scan:g}, {place.column:g}. Correct the row."
            )
        # This catches 1.020 written for 1020.
        if not _EDGE_SHARE * columns <= place.column <= (1 - _EDGE_SHARE) * columns:
            raise UserError(
                f"{where}: column {place.column:g} is at the very edge of {name}. Correct the row."
            )
        if foveas.setdefault(name, place) != place:
            raise UserError(
                f"{where}: an earlier row puts the fovea of {name} elsewhere. Keep one."
            )
    return foveas


def match_review(rows: Iterable[ReviewRow], sizes: Sizes) -> dict[str, dict[int, str]]:
    """The decisions by the id of their volume, and then by B-scan."""
    ids = _Ids(sizes)
    decisions: dict[str, dict[int, str]] = defaultdict(dict)
    for where, text, scan, decision in rows:
        name = ids.find(text, where)
        if not 0 <= scan < sizes[name][0]:
            raise UserError(
                f"{where}: {name} has scans 0 to {sizes[name][0] - 1}, and no scan {scan}. "
                "Correct the row."
            )
        if decisions[name].setdefault(scan, decision) != decision:
            raise UserError(
                f"{where}: an earlier row decides otherwise on scan {scan} of {name}. Keep one."
            )
    return dict(decisions)
