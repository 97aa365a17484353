"""Joining label tables to photographs by file name."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from hpc_retina.errors import UserError, suggest
from hpc_retina.fundus.label_values import Value, read_cell
from hpc_retina.fundus.sheets import Sheet, read_sheets
from hpc_retina.fundus.sources import Entry, fold, split_suffix
from hpc_retina.settings.dataset import plain_name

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


class FileIndex:
    """Finds the photographs that a name in a table or a recipe can mean."""

    def __init__(self, entries: Collection[Entry]) -> None:
        self._by_stem: dict[str, list[Entry]] = defaultdict(list)
        self._by_folder: dict[tuple[str, str], list[Entry]] = defaultdict(list)
        for entry in entries:
            self._by_stem[_key(entry.stem)].append(entry)
            self._by_folder[entry.folders[-1], _key(entry.stem)].append(entry)
        self._folders = {folder for folder, _ in self._by_folder}

    def same_stem(self, name: str) -> list[Entry]:
        return self._by_stem.get(_key(split_suffix(name)[0]), [])

    def find(self, text: str) -> list[Entry]:
        """All with that stem, narrowed by the folders, suffix and spelling that `text` gives."""
        path, suffix = split_suffix(text.replace("\\", "/"))
        *folders, stem = path.split("/")
        folders = [fold(folder) for folder in folders]
        if folders and folders[-1] in self._folders:
            found = self._by_folder.get((folders[-1], _key(stem)), [])
        else:
            found = self.same_stem(stem)
        for depth in range(2, len(folders) + 1):
            found = [e for e in found if e.folders[-depth:] == folders[-depth:]] or found
        found = [entry for entry in found if fold(entry.stem) == fold(stem)] or found
        found = [entry for entry in found if entry.suffix == suffix] or found
        return [entry for entry in found if entry.stem == stem] or found


def _key(stem: str) -> str:
    """A spreadsheet turns 007 into 7, or 7.0."""
    return re.sub(r"^0*(\d+)(\.0)?$", r"\1", fold(stem))


@dataclass(frozen=True)
class Joined:
    table: str
    values: dict[Entry, dict[str, Value]]
    """The filled cells of each photograph's row."""
    strays: dict[int, str]
    """The rows that name no photograph."""
    columns: list[str]


def join_table(name: str, data: bytes, index: FileIndex, chosen: Mapping[str, str]) -> list[Joined]:
    """`chosen` maps a column's name in the set to its heading, where the user has said."""
    wanted = {_bare(chosen["file"])} if "file" in chosen else set()
    wanted.update(_HEADINGS["file"].split())
    sheets = read_sheets(name, data, lambda headings: any(_bare(h) in wanted for h in headings))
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
    for number, cells in sheet.rows:
        cells = cells + [""] * (width - len(cells))
        where, text = f"{sheet.name}, row {number}", cells[file_at]
        if not (found := index.find(text)):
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
    return Joined(sheet.name, values, strays, list(places))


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

    def rank(place: int) -> tuple[bool, int]:
        found = sum(bool(index.find(row[place])) for _, row in sheet.rows if place < len(row))
        # Row numbers under `id` can match numbered files by accident.
        return bool(found) and bare[place] not in ("id", "name"), found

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
    """Refuse a heading that no table has: the patient column must not go missing unseen."""
    present = {column for join in joins for column in join.columns}
    for name in sorted(chosen.keys() - present - {"file"}):
        hint = suggest(plain_name(chosen[name]), present) if present else "Give one with --labels."
        raise UserError(f"No label table has a column {chosen[name]}. {hint}")
