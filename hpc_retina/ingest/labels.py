"""Joining label tables to photographs by file name."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hpc_retina.config.base import plain_name
from hpc_retina.errors import UserError, suggest
from hpc_retina.ingest.label_values import Value, read_cell
from hpc_retina.ingest.sheets import Sheet, read_sheets
from hpc_retina.ingest.sources import Entry, fold, split_suffix

_HEADINGS = {
    "file": "file filename imagename imagefile image imageid img imgname idcode photo photograph "
    "path filepath imagepath id name",
    "patient": "patient patientid subject subjectid participant participantid",
    "quality": "quality imagequality",
    "dr_grade": "drgrade level retinopathygrade drlevel",
    "laterality": "laterality eye",
    "split": "split",
}
"""The headings that are understood without --columns, less their spaces and underscores."""
STANDARD_COLUMNS = tuple(_HEADINGS)[1:]
_VAGUE = ("id", "name")
"""These may head row numbers or people as well as files."""

Folders = tuple[str, ...]


class Match(NamedTuple):
    entries: list[Entry]
    root: Folders
    """The folders that the name begins with and the files' paths do not."""
    shared: Folders
    """The rest of its folders."""


class FileIndex:
    """Finds the photographs that a name in a table or a recipe can mean.

    A look-up takes no longer when every patient's folder holds the same names.
    """

    def __init__(self, entries: Collection[Entry]) -> None:
        self._by_stem: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            self._by_stem[name_key(entry.stem)].append(entry)
        self._folders = {entry.folders[-1] for entry in entries}
        self._by_parent: dict[tuple[str, Folders], dict[str, list[Entry]]] = {}
        self._spelt: dict[tuple[Folders, str, str], list[Entry]] = {}

    def within(self, folders: Folders, stem: str) -> list[Entry]:
        """All with that stem whose folders end in `folders`."""
        key = name_key(stem)
        found = self._by_stem.get(key, [])
        for depth, folder in enumerate(reversed(folders)):
            if len(found) < 2:
                return [e for e in found if tuple(e.folders[-len(folders) :]) == folders]
            place = key, folders[len(folders) - depth :]
            if place not in self._by_parent:
                parents = self._by_parent[place] = defaultdict(list[Entry])
                for entry in found:
                    parents["".join(entry.folders[-depth - 1 : -depth or None])].append(entry)
            found = self._by_parent[place].get(folder, [])
        return found

    def find(self, text: str) -> Match:
        """All with that stem, narrowed by the folders, suffix and spelling that `text` gives."""
        path, suffix = split_suffix(text.replace("\\", "/"))
        *steps, stem = path.split("/")
        folders = tuple(fold(step) for step in steps if step not in ("", ".", ".."))
        cut, found = len(folders), self.within((), stem)
        while cut and (nearer := self.within(folders[cut - 1 :], stem)):
            cut, found = cut - 1, nearer
        root, shared = folders[:cut], folders[cut:]
        if root and not shared and root[-1] in self._folders:
            return Match([], root, shared)
        if len(found) > 1:
            if (shared, stem, suffix) not in self._spelt:
                found = [entry for entry in found if fold(entry.stem) == fold(stem)] or found
                found = [entry for entry in found if entry.suffix == suffix] or found
                self._spelt[shared, stem, suffix] = [e for e in found if e.stem == stem] or found
            found = self._spelt[shared, stem, suffix]
        return Match(found, root, shared)

    def find_column(self, texts: Sequence[str]) -> list[list[Entry]]:
        """A path may begin elsewhere, as on another machine, but its other rows show where.

        So the row of an absent folder does not land on the same name in another folder.
        """
        matches = [self.find(text) for text in texts]
        roots = {match.root for match in matches if match.shared}
        return [
            [] if any(match.root[:n] in roots for n in range(len(match.root))) else match.entries
            for match in matches
        ]


def name_key(stem: str) -> str:
    """A spreadsheet turns 007 into 7, or 7.0, and pasted text has other kinds of space."""
    return re.sub(r"^0*(\d+)(\.0)?$", r"\1", " ".join(fold(stem).split()))


@dataclass(frozen=True)
class Joined:
    table: str
    values: dict[Entry, dict[str, Value]]
    """The filled cells of each photograph's row."""
    strays: dict[int, str]
    """The rows that name no photograph."""
    headings: list[str]


def join_table(name: str, data: bytes, index: FileIndex, chosen: Mapping[str, str]) -> list[Joined]:
    """`chosen` maps a column's name in the set to its heading, where the user has said."""
    wanted = {_bare(chosen["file"])} if "file" in chosen else set()
    wanted.update(_HEADINGS["file"].split())
    known = {*" ".join(_HEADINGS.values()).split(), *map(_bare, chosen.values())}

    def header_score(headings: Sequence[str]) -> int:
        bare = set(map(_bare, headings))
        return len(bare & known) if bare & wanted else 0

    sheets = read_sheets(name, data, header_score)
    if not sheets:
        raise UserError(
            f"{name} has no header row that names a column of files, such as `image` or `file`, "
            "and at least one other.\nAdd one, or give the heading, as in --columns file=Photo."
        )
    return [_join_sheet(sheet, index, chosen) for sheet in sheets]


def _bare(heading: str) -> str:
    return plain_name(heading).replace("_", "")


def _join_sheet(sheet: Sheet, index: FileIndex, chosen: Mapping[str, str]) -> Joined:
    width = len(sheet.headings)
    file_at = _file_column(sheet, index, chosen.get("file"))
    places = _label_columns(sheet, file_at, chosen)
    values: dict[Entry, dict[str, Value]] = {}
    first_rows: dict[Entry, int] = {}
    strays = {}
    matches = index.find_column(sheet.column(file_at))
    for (number, cells), found in zip(sheet.rows, matches, strict=True):
        cells = cells + [""] * (width - len(cells))
        where, text = f"{sheet.name}, row {number}", cells[file_at]
        if not found:
            if text and plain_name(text) != sheet.headings[file_at]:  # a header can be repeated
                strays[number] = text
            continue
        if len(found) > 1:
            raise UserError(
                f"{where}: {text} could be {found[0].name} or {found[1].name}.\n"
                "Put each file's folder in the table, or ingest the folders separately."
            )
        if any(cells[width:]):
            raise UserError(f"{where} has more cells than the header. Check its separators.")
        row = _read_row(where, sheet.headings, cells, places)
        earlier = values.setdefault(found[0], {})
        first_rows.setdefault(found[0], number)
        for column, value in row.items():
            if str(earlier.setdefault(column, value)).casefold() != str(value).casefold():
                raise UserError(
                    f"{sheet.name}: rows {first_rows[found[0]]} and {number} both name "
                    f"{found[0].name}, and differ in {column}.\nKeep one of them."
                )
    if not values and _bare(sheet.headings[file_at]) in _VAGUE:
        strays = {}  # such as a sheet of patients, whose names must not be listed in the set
    return Joined(sheet.name, values, strays, sheet.headings)


def _read_row(
    where: str, headings: Sequence[str], cells: Sequence[str], places: Mapping[str, int]
) -> dict[str, Value]:
    row = {}
    for column, place in places.items():
        try:
            value = read_cell(column, cells[place])
        except ValueError as expected:
            raise UserError(
                f"{where}: {headings[place]} is {cells[place]!r}, but {column} is {expected}.\n"
                "Correct or empty the cell. If the column means something else, keep it under "
                f"another name, as in --columns my_{column}={headings[place]}."
            ) from None
        if value is not None:
            row[column] = value
    return row


def _file_column(sheet: Sheet, index: FileIndex, heading: str | None) -> int:
    bare = [_bare(name) for name in sheet.headings]
    if heading and _bare(heading) in bare:
        return bare.index(_bare(heading))
    places = [bare.index(name) for name in _HEADINGS["file"].split() if name in bare]
    if len(places) == 1:
        return places[0]

    def rank(place: int) -> tuple[bool, int, int]:
        counts = [len(found) for found in index.find_column(sheet.column(place)) if found]
        # Row numbers under `id` can match numbered files by accident.
        return bool(counts) and bare[place] not in _VAGUE, counts.count(1), len(counts)

    return max(places, key=rank)


def _label_columns(sheet: Sheet, file_at: int, chosen: Mapping[str, str]) -> dict[str, int]:
    """Each column's name in the set, and its place in the sheet."""
    places: dict[str, int] = {}
    bare = [_bare(heading) for heading in sheet.headings]
    for place, heading in enumerate(sheet.headings):
        names = [name for name in chosen if _bare(chosen[name]) == bare[place] and name != "file"]
        if not names and place != file_at and heading and not heading.startswith("unnamed"):
            standard = (n for n in STANDARD_COLUMNS if bare[place] in _HEADINGS[n].split())
            name = next(standard, heading)
            # The column that the user chose, or that has the name itself, comes before a synonym.
            taken = _bare(chosen.get(name, name))
            name = heading if taken != bare[place] and taken in bare else name
            names = [] if name in chosen and taken in bare else [name]
        for name in names:
            if places.setdefault(name, place) != place:
                raise UserError(
                    f"{sheet.name}: columns {places[name] + 1} and {place + 1} could both be "
                    f"{name}.\nRename one, or choose as in --columns {name}={heading}."
                )
    return places


def check_chosen(chosen: Mapping[str, str], joins: Sequence[Joined]) -> None:
    """Refuse a heading that no table has: no column may go missing, or be replaced, unseen."""
    present = {heading for join in joins for heading in join.headings if heading}
    bare = set(map(_bare, present))
    for name, heading in sorted(chosen.items()):
        if _bare(heading) not in bare and (joins or name != "file"):
            hint = suggest(plain_name(heading), present) if present else "Give one with --labels."
            raise UserError(f"No label table has a column {heading}. {hint}")
