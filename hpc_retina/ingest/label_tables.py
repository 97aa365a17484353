"""Joining the rows of label tables to the files that they name."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from hpc_retina.config.base import plain_name
from hpc_retina.errors import UserError, suggest
from hpc_retina.ingest.archives import Unusable, archive_stem
from hpc_retina.ingest.file_index import FileIndex
from hpc_retina.ingest.headings import (
    Chosen,
    Column,
    bare,
    file_columns,
    header_score,
    is_vague,
    label_columns,
)
from hpc_retina.ingest.label_values import Recoder, Value, code_of
from hpc_retina.ingest.recipes import Part
from hpc_retina.ingest.sheets import Sheet, check_table_size, read_sheets
from hpc_retina.ingest.sources import Entry, Reader, list_sources, split_suffix

_SAMPLE_SUBMISSION = re.compile(r"sample[\W_]*submission", re.IGNORECASE)
_FIRST_RULES_SUFFIXES = ("csv", "tsv", "xlsx")

EyeOf = Callable[[Entry], str]
"""Gives the eye that a file's name states, or an empty string."""


@dataclass
class JoinedTable:
    """What one sheet says about the files."""

    name: str
    headings: list[str]
    columns: dict[str, list[str]]
    """The headings that fill each column of the set."""
    values: dict[Entry, dict[str, Value]] = field(default_factory=dict)
    """The known labels of each file that has a row."""
    strays: list[tuple[int, str]] = field(default_factory=list)
    """The number and text of each row that names no file."""
    same_row: list[tuple[str, list[Entry]]] = field(default_factory=list)
    """Files that share a row, and so a patient, with the first one's name in the table."""
    other_eye: list[tuple[Entry, str]] = field(default_factory=list)
    """Files whose row holds a label only for the other eye, with that column."""
    codes: Counter[tuple[str, Value, Value | None]] = field(default_factory=Counter)
    """How often each column's codes were read as each value."""
    usual_quality_codes: set[Value] = field(default_factory=set)
    """The numbers under quality, in any row, that no rule of the user's covers."""


def find_tables(
    paths: Iterable[Path], part: Part, first_rules: bool = False
) -> tuple[list[Entry], list[str]]:
    """The tables at the paths of --labels, and a note on each file that is passed over."""
    tables, notes = [], []
    for path in dict.fromkeys(paths):
        given_by_name = path.is_file() and not archive_stem(path.name)
        if given_by_name:
            listed = [Entry(path.name, path.stat().st_size, 0, os.fspath(path.parent), (path,))]
        elif not (listed := list_sources([path]).tables):
            raise UserError(f"{path} holds no CSV file or workbook. Check the path.")
        for table in listed:
            if first_rules:
                if given_by_name or table.suffix in _FIRST_RULES_SUFFIXES:
                    tables.append(table)
            elif _SAMPLE_SUBMISSION.search(table.stem):
                notes.append(f"{table.name} is not read: a sample submission holds no labels.")
            elif table.suffix == "txt" and not (given_by_name or _is_table(table, part)):
                notes.append(f"{table.name} is not read: it has no header row that names files.")
            else:
                tables.append(table)
    if notes and not tables:
        raise UserError(f"{notes[0]}\nGive the table of labels with --labels, or leave that out.")
    return tables, notes


def _is_table(table: Entry, part: Part) -> bool:
    try:
        with closing(Reader()) as reader:
            return bool(_sheets_of(table.name, reader.read(table), part.headings))
    except (UserError, Unusable):
        return False


def _sheets_of(name: str, data: bytes, chosen: Chosen) -> list[Sheet]:
    numbers = [
        int(heading) for given in chosen.values() for heading in given if heading.isdecimal()
    ]
    by_number = any(heading.isdecimal() for heading in chosen.get("file", ()))
    return read_sheets(name, data, header_score(chosen), max(numbers) if by_number else 0)


def join_tables(
    tables: Sequence[Entry], index: FileIndex, part: Part, eye_of: EyeOf, guess_eyes: bool
) -> list[JoinedTable]:
    """Read the tables with a part's columns and codes, and match their rows to the files."""
    for table in tables:
        check_table_size(table.name, table.size)
    joined = []
    with closing(Reader()) as reader:
        for table, data in reader.in_order(tables):
            if isinstance(data, Unusable):
                raise UserError(f"{table.name}: {data}.")
            if not (sheets := _sheets_of(table.name, data, part.headings)):
                raise UserError(
                    f"{table.name} has no header row that names a column of files, such as `image` "
                    "or `file`, and at least one other.\nGive the heading, as in --columns "
                    "file=Photo. For a list without a header, number the columns: --columns "
                    "file=1 dr_grade=2."
                )
            for sheet in sheets:
                files = file_columns(sheet, index, part.headings, guess_eyes)
                joined.append(_SheetJoin(sheet, files, part, eye_of).run(index))
    return joined


class _SheetJoin:
    """Reads one sheet, row by row, into a `JoinedTable`."""

    def __init__(self, sheet: Sheet, files: Sequence[Column], part: Part, eye_of: EyeOf) -> None:
        self.sheet, self.files, self.eye_of = sheet, files, eye_of
        self.columns = label_columns(sheet, files, part.headings)
        self.recoder = Recoder(part.recode)
        self.coded = {"quality", "dr_grade", "laterality", "split", *part.recode}
        filled_by = {
            n: [sheet.headings[c.place] for c in group] for n, group in self.columns.items()
        }
        self.table = JoinedTable(sheet.name, sheet.headings, filled_by)
        self.first_rows: dict[Entry, int] = {}

    def run(self, index: FileIndex) -> JoinedTable:
        sheet, table = self.sheet, self.table
        matches = [index.find_column(sheet.column(file.place)) for file in self.files]
        for (number, cells), *candidates in zip(sheet.rows, *matches, strict=True):
            cells = cells + [""] * (len(sheet.headings) - len(cells))
            named = [
                (cells[file.place], entry)
                for file, entries in zip(self.files, candidates, strict=True)
                if (entry := self._join_row(number, cells, file, entries))
            ]
            if len(self.files) > 1 and named:
                first = next(cells[file.place] for file in self.files if cells[file.place])
                table.same_row.append((split_suffix(first)[0], [entry for _, entry in named]))
        if not table.values and all(is_vague(sheet.headings[file.place]) for file in self.files):
            table.strays = []  # such as a sheet of patients, whose names must stay out of the set
        for column in self.columns.get("quality", ()) if table.values else ():
            for text in set(sheet.column(column.place)):
                if code_of(text) in (0, 1, 2) and self.recoder.lookup("quality", text) is None:
                    table.usual_quality_codes.add(code_of(text))
        if table.usual_quality_codes and self.recoder.renumbers("quality"):
            code = min(table.usual_quality_codes)
            raise UserError(
                f"{sheet.name} also has the quality code {code}, and its meaning is not given.\n"
                f"Add it to --recode, as in quality:{code}=usable."
            )
        return table

    def _join_row(
        self, number: int, cells: Sequence[str], file: Column, candidates: Sequence[Entry]
    ) -> Entry | None:
        sheet, text = self.sheet, cells[file.place]
        where = f"{sheet.name}, row {number}"
        if not candidates:
            if text and plain_name(text) != sheet.headings[file.place]:  # a repeated header
                self.table.strays.append((number, text))
            return None
        if len(candidates) > 1:
            raise UserError(
                f"{where}: {text} could be {candidates[0].name} or {candidates[1].name}.\n"
                "Put each file's folder in the table, or ingest the folders separately."
            )
        if any(cells[len(sheet.headings) :]):
            other = "header" if sheet.has_header else "other rows"
            raise UserError(f"{where} has more cells than the {other}. Check its separators.")
        (entry,) = candidates
        labels = self.table.values.setdefault(entry, {})
        self.first_rows.setdefault(entry, number)
        for column, value in self._read_row(where, cells, file, entry).items():
            if not _same(labels.setdefault(column, value), value):
                raise UserError(
                    f"{sheet.name}: rows {self.first_rows[entry]} and {number} both name "
                    f"{entry.name}, and differ in {column}.\nKeep one of them."
                )
        return entry

    def _read_row(
        self, where: str, cells: Sequence[str], file: Column, entry: Entry
    ) -> dict[str, Value]:
        row: dict[str, Value] = {"laterality": file.eye} if file.eye else {}
        for name in sorted(self.columns, key=lambda name: name != "laterality"):
            columns = self.columns[name]
            if any(column.eye for column in columns):
                eye = str(row.get("laterality") or self.eye_of(entry))
                columns = self._columns_of_eye(where, cells, name, eye, entry)
            elif len(columns) == len(self.files) > 1:
                columns = [columns[self.files.index(file)]]
            for column in columns:
                value = self._read_cell(where, name, cells[column.place], column)
                if value is not None and not _same(row.setdefault(name, value), value):
                    raise UserError(
                        f"{where} gives {entry.name} two values of {name}: {row[name]} and "
                        f"{value}.\nGive each heading a name of its own in --columns."
                    )
        return row

    def _columns_of_eye(
        self, where: str, cells: Sequence[str], name: str, eye: str, entry: Entry
    ) -> list[Column]:
        """Of a label's columns for each eye, those that are about this file."""
        filled = [column for column in self.columns[name] if cells[column.place]]
        if not eye and len({code_of(cells[column.place]) for column in filled}) > 1:
            raise UserError(
                f"{where} gives {name} for each eye, and the eye of {entry.name} is not known.\n"
                "Add a laterality column, or pass a --pattern with a group named eye."
            )
        of_eye = [column for column in filled if not eye or column.eye in ("", eye)]
        if filled and not of_eye and len(self.files) == 1:
            self.table.other_eye.append((entry, name))
        return of_eye

    def _read_cell(self, where: str, name: str, text: str, column: Column) -> Value | None:
        try:
            value = self.recoder.read(name, text)
        except ValueError as expected:
            heading = self.sheet.headings[column.place]
            raise UserError(
                f"{where}: {heading} is {text!r}, but {name} is {expected}.\nCorrect the cell, or "
                f"say what it means, as in --recode '{name}:{text}=unknown'. If the column means "
                f"something else, keep it under another name: --columns my_{name}={heading}."
            ) from None
        if text and name in self.coded and name != "patient":
            self.table.codes[name, code_of(text), value] += 1
        return value


def _same(value: Value, other: Value) -> bool:
    return str(value).casefold() == str(other).casefold()


def check_headings_exist(chosen: Chosen, tables: Sequence[JoinedTable]) -> None:
    """Refuse a heading that no table has, so that no column goes missing unnoticed."""
    present = {heading for table in tables for heading in table.headings if heading}
    known = set(map(bare, present))
    for name, headings in sorted(chosen.items()):
        for heading in headings:
            if bare(heading) not in known and (tables or name != "file"):
                hint = (
                    suggest(plain_name(heading), present) if tables else "Give one with --labels."
                )
                raise UserError(f"No label table has a column {heading}. {hint}")


def check_quality_scale(tables: Sequence[JoinedTable]) -> None:
    """Refuse a quality of only 0 and 1: as often as not, 1 is the good one."""
    alike: dict[tuple[str, ...], list[JoinedTable]] = defaultdict(list)
    for table in tables:
        alike[tuple(table.headings)].append(table)
    for group in alike.values():
        if {code for table in group for code in table.usual_quality_codes} == {0, 1}:
            raise UserError(
                f"{group[0].name}: {group[0].columns['quality'][0]} holds only 0 and 1, and "
                "datasets differ on which of them is good.\nSay what they mean: --recode "
                "quality:1=good,0=reject or quality:0=good,1=reject (or 1=usable)."
            )
