"""Deciding which columns of a label table name files, and which hold which labels."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hpc_retina.config.base import plain_name
from hpc_retina.errors import UserError
from hpc_retina.ingest.file_index import FileIndex
from hpc_retina.ingest.label_values import EYES, STANDARD_COLUMNS
from hpc_retina.ingest.sheets import HeaderScore, Sheet

_USUAL_HEADINGS = {
    "file": "file filename imagename imagefile image imageid img imgname idcode photo photograph "
    "path filepath imagepath id name",
    "patient": "patient patientid subject subjectid participant participantid",
    "quality": "quality imagequality",
    "dr_grade": "drgrade level retinopathygrade drlevel",
    "laterality": "laterality eye",
    "split": "split",
}
"""The headings that are understood without --columns, without their spaces and underscores."""
_FILE_HEADINGS = _USUAL_HEADINGS["file"].split()
_VAGUE_FILE_HEADINGS = ("id", "name")
"""These may head row numbers or people as well as files."""

Chosen = Mapping[str, Sequence[str]]
"""From a column's name in the set to the headings that the user gave for it."""


class Column(NamedTuple):
    """A column of a sheet: its index, and the eye that its heading names, if any."""

    place: int
    eye: str = ""


def bare(heading: str) -> str:
    """A heading without letter case, spaces or punctuation."""
    return plain_name(heading).replace("_", "")


def standard_name(heading: str) -> str:
    """The standard column that a heading usually stands for, or else its own plain name."""
    names = (name for name in STANDARD_COLUMNS if bare(heading) in _USUAL_HEADINGS[name].split())
    return next(names, plain_name(heading))


def is_vague(heading: str) -> bool:
    return bare(heading) in _VAGUE_FILE_HEADINGS


def split_eye(heading: str) -> tuple[str, str]:
    """The eye that a heading names, and the rest: left and dr_level for `Left eye DR level`."""
    words = plain_name(heading).split("_")
    if len(words) == 1:  # as in LeftLevel
        eye = next((e for e in ("left", "right") if words[0].startswith(e)), "")
        words = [eye, words[0].removeprefix(eye)]
    eyes = {EYES[word] for word in words if word in EYES}
    if len(eyes) != 1:
        return "", plain_name(heading)
    return eyes.pop(), "_".join(word for word in words if word not in (*EYES, "eye", ""))


def _names_one_eye_s_file(heading: str) -> bool:
    eye, rest = split_eye(heading)
    return bool(eye) and bare(rest).removeprefix("fundus") in ("", *_FILE_HEADINGS)


def header_score(chosen: Chosen) -> HeaderScore:
    """Counts the understood headings of a row, provided that one of them heads files."""
    given = {name: {bare(h) for h in typed if not h.isdecimal()} for name, typed in chosen.items()}
    for_files = {*_FILE_HEADINGS, *given.get("file", ())}
    known = set(" ".join(_USUAL_HEADINGS.values()).split()).union(*given.values())

    def score(headings: Sequence[str]) -> int:
        present = set(map(bare, headings))
        for_each_eye = {split_eye(h)[0] for h in headings if _names_one_eye_s_file(h)}
        if len(for_each_eye) == 2 and not any(map(str.isdecimal, present)):
            return len(present & known) + 2
        return len(present & known) if present & for_files else 0

    return score


def file_columns(sheet: Sheet, index: FileIndex, chosen: Chosen, guess_eyes: bool) -> list[Column]:
    """The column that names files, or one for each eye."""
    present = [bare(heading) for heading in sheet.headings]
    if given := [present.index(bare(h)) for h in chosen.get("file", ()) if bare(h) in present]:
        several = len(given) > 1
        return [Column(at, split_eye(sheet.headings[at])[0] if several else "") for at in given]

    def rank(place: int) -> tuple[bool, int, int]:
        counts = [len(files) for files in index.find_column(sheet.column(place)) if files]
        # Row numbers under `id` can match numbered files by accident.
        return bool(counts) and not is_vague(present[place]), counts.count(1), len(counts)

    def holds_files(place: int) -> bool:
        # Under a bare `left` or `right`, numbers are grades.
        cells = (cell for cell in sheet.column(place) if cell)
        named = split_eye(sheet.headings[place])[1] or not all(map(str.isdecimal, cells))
        return bool(named) and rank(place)[2] > 0

    places = [present.index(name) for name in _FILE_HEADINGS if name in present]
    usual = max(places, key=rank) if len(places) > 1 else next(iter(places), None)
    by_eye = [at for at, heading in enumerate(sheet.headings) if _names_one_eye_s_file(heading)]
    if usual is None or (guess_eyes and any(map(holds_files, by_eye)) and not rank(usual)[0]):
        return [Column(at, split_eye(sheet.headings[at])[0]) for at in by_eye]
    return [Column(usual)]


def label_columns(sheet: Sheet, files: Sequence[Column], chosen: Chosen) -> dict[str, list[Column]]:
    """For each column of the set, the sheet's columns that fill it."""
    present = [bare(heading) for heading in sheet.headings]
    columns: dict[str, list[Column]] = defaultdict(list)
    for name, headings in chosen.items():
        wanted = list(map(bare, headings)) if name != "file" else []
        for heading in wanted:
            for place in (at for at, other in enumerate(present) if other == heading):
                eye = (
                    split_eye(sheet.headings[place])[0] if max(len(wanted), len(files)) > 1 else ""
                )
                _add(sheet, columns[name], name, Column(place, eye), present.index(heading) < place)
    taken = {column.place for group in (files, *columns.values()) for column in group}
    by_choice = set(columns)
    for place, heading in enumerate(sheet.headings if sheet.has_header else ()):
        if place in taken or not heading or heading.startswith("unnamed"):
            continue
        eye, rest = split_eye(heading) if all(file.eye for file in files) else ("", heading)
        name = standard_name(rest or heading)
        # The column that the user chose, or that has the name itself, comes before a synonym.
        if name in by_choice or (bare(name) in present and bare(name) != present[place]):
            name, eye = heading, ""
        if name not in by_choice:
            clash = any(other.eye == eye or not (other.eye and eye) for other in columns[name])
            _add(sheet, columns[name], name, Column(place, eye), clash)
    return dict(columns)


def _add(sheet: Sheet, columns: list[Column], name: str, column: Column, clash: bool) -> None:
    if clash:
        raise UserError(
            f"{sheet.name}: columns {columns[0].place + 1} and {column.place + 1} could both be "
            f"{name}.\nRename one, or choose as in --columns {name}={sheet.headings[column.place]}."
        )
    columns.append(column)
