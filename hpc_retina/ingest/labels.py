"""Giving the catalogue's items their labels, from names and tables, and saying how."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from hpc_retina.errors import UserError, suggest
from hpc_retina.ingest import names
from hpc_retina.ingest.catalogue import Catalogue, EarlierSet, Item
from hpc_retina.ingest.label_tables import JoinedTable
from hpc_retina.ingest.label_values import (
    STANDARD_COLUMNS,
    Recoder,
    Value,
    code_of,
    fill_column,
    looks_like_a_label,
)
from hpc_retina.ingest.oct.formats import SUFFIXES_WITH_PATIENT
from hpc_retina.ingest.recipes import Part
from hpc_retina.ingest.sources import Entry
from hpc_retina.metrics.leakage import SEEN_BY_ENHANCER
from hpc_retina.store.shards import RESERVED
from hpc_retina.store.tables import CODES
from hpc_retina.store.volumes import SEEN_BY_MODEL, Spacing

_RESERVED_COLUMNS = RESERVED | {
    *("id", "source", "patient_known", "circle_found", "fingerprint", "input"),
    *("degradation", "cohort", SEEN_BY_ENHANCER),
}
_RESERVED_SCAN_COLUMNS = {
    *("pattern", "drawn_by", "scans", "rows", "columns", "labelled_scans"),
    *("flagged_scans", "edited_scans", SEEN_BY_MODEL),
}
_SCAN_FACTS = {*Spacing._fields, "visit_days", "um_per_degree"}
"""Columns about a scan that are always kept."""
_MAX_CODES_SHOWN = 12

Codes = Counter[tuple[str, Value, Value | None]]


def read_name(items: Sequence[Item], part: Part, first_rules: bool) -> None:
    """Give each item the labels that its name and its part of the recipe state."""
    recoder = Recoder(part.recode)
    pattern_reads_eye = "laterality" in names.pattern_columns(part).values()
    for item in items:
        if first_rules:
            stated, guess = {}, names.read_by_first_rules(item.entry, part.pattern)
        else:
            stated = names.labels_from_pattern(item.entry, part, recoder)
            guess = names.guess_patient_and_eye(item.entry)
            if pattern_reads_eye:  # it takes the place of the usual names
                guess = guess._replace(patient="")
            has_header = item.entry.suffix in SUFFIXES_WITH_PATIENT and not item.pages
            if has_header and not names.has_plain_name(item.entry):
                item.fallback, guess = guess, names.PatientAndEye()
        known = {
            "patient": guess.patient,
            "laterality": guess.eye or part.laterality,
            "split": part.split,
        }
        item.labels = {name: value for name, value in known.items() if value} | stated
        item.patient_stated = "patient" in stated or bool(first_rules and part.pattern and guess[0])


def apply_labels(
    catalogue: Catalogue, tables: Sequence[JoinedTable], parts: Sequence[Part], earlier: EarlierSet
) -> None:
    """Add the tables' labels to the items, choose the further columns, and note what was read."""
    from_patterns = {n for part in parts for n in names.pattern_columns(part).values()}
    from_patterns &= {name for item in catalogue.items for name in item.labels}
    _check_recoded_columns_exist(tables, parts)
    _check_some_row_matches(catalogue, tables)
    chosen = from_patterns.union(*(part.headings for part in parts))
    further = _choose_further_columns(catalogue, tables, chosen, earlier.columns)
    if tables:
        _merge_rows(catalogue, tables, [*STANDARD_COLUMNS, *further], from_patterns)
        _list_files_without_a_row(catalogue, tables, parts)
    for column in further:
        filled = fill_column([item.labels.get(column) for item in catalogue.items])
        for item, value in zip(catalogue.items, filled, strict=True):
            item.labels[column] = value
    codes = sum((table.codes for table in tables), _pattern_codes(catalogue, parts, from_patterns))
    catalogue.notes += _describe_columns(catalogue, tables, from_patterns, further)
    catalogue.notes += _describe_codes(codes, {name for part in parts for name in part.recode})


def _check_recoded_columns_exist(tables: Sequence[JoinedTable], parts: Sequence[Part]) -> None:
    known = {name for table in tables for name in table.columns}
    for part in parts:
        known |= {*part.headings, *names.pattern_columns(part).values()}
    if missing := sorted({name for part in parts for name in part.recode} - known):
        hint = suggest(missing[0], known) if known else "Give its table with --labels."
        raise UserError(f"There is no column {missing[0]} to recode; see --columns. {hint}")


def _check_some_row_matches(catalogue: Catalogue, tables: Sequence[JoinedTable]) -> None:
    if tables and not any(table.values for table in tables):
        first = next((f"first row: {text}; " for table in tables for _, text in table.strays), "")
        raise UserError(
            f"No row of {', '.join(table.name for table in tables)} names one of the "
            f"{catalogue.noun}s ({first}first {catalogue.noun}: "
            f"{catalogue.items[0].entry.name}).\n"
            "Check that the table belongs to these files, or choose a column: --columns file=NAME."
        )


def _choose_further_columns(
    catalogue: Catalogue,
    tables: Sequence[JoinedTable],
    chosen: set[str],
    settled: Mapping[str, bool],
) -> list[str]:
    """The columns to keep beside the standard ones: the chosen, and those that look like labels."""
    values: dict[str, list[Value]] = defaultdict(list)
    rows = [row for table in tables for row in table.values.values()]
    for row in (*rows, *(item.labels for item in catalogue.items)):
        for column in row.keys() - STANDARD_COLUMNS:
            values[column].append(row[column])
    reserved = {name for name in values if name in _RESERVED_COLUMNS or name.startswith("has_")}
    if catalogue.noun != "photograph":
        reserved |= values.keys() & _RESERVED_SCAN_COLUMNS
        chosen = chosen | _SCAN_FACTS
    if clashes := sorted(reserved & chosen):
        raise UserError(
            f"A set has its own column {clashes[0]}. Choose another name, as in --columns "
            f"my_{clashes[0]}=HEADING."
        )
    kept = {
        name
        for name in values.keys() - reserved
        if name in chosen or settled.get(name, looks_like_a_label(name, values[name]))
    }
    catalogue.left_out = sorted(values.keys() - kept)
    return sorted(kept)


def _merge_rows(
    catalogue: Catalogue,
    tables: Sequence[JoinedTable],
    columns: Sequence[str],
    from_patterns: set[str],
) -> None:
    """Give each item the labels on which its rows agree, and list what does not fit."""
    rows_of: dict[Entry, list[tuple[str, dict[str, Value]]]] = defaultdict(list)
    for table in tables:
        for entry, row in table.values.items():
            rows_of[entry].append((table.name, row))
        if not (table.values or table.strays):
            catalogue.notes.append(f"No row of {table.name} names one of the {catalogue.noun}s.")
    for item in catalogue.items:
        rows = rows_of[item.entry]
        for column in columns:
            said = [(table, row[column]) for table, row in rows if column in row]
            if said and column in from_patterns - {"laterality"} and column in item.labels:
                said.append(("its name", item.labels.pop(column)))
            if len({str(value).casefold() for _, value in said}) == 1:
                item.labels[column] = said[0][1]
            elif said:
                detail = f"{column}: " + "; ".join(f"{value} in {table}" for table, value in said)
                if column in ("patient", "split"):
                    raise UserError(f"The tables disagree on {item.entry.name}, {detail}.")
                catalogue.problems.append(("tables disagree", item.entry.name, detail))
    for table in tables:
        for number, text in table.strays:
            catalogue.problems.append(("row without an image", text, f"{table.name}, row {number}"))
        for entry, column in table.other_eye:
            catalogue.problems.append(("other eye", entry.name, f"{column} in {table.name}"))


def _list_files_without_a_row(
    catalogue: Catalogue, tables: Sequence[JoinedTable], parts: Sequence[Part]
) -> None:
    """Where a recipe gives tables to only some parts, the others are not expected to have rows."""
    with_row = {entry for table in tables for entry in table.values}
    labelled = {item.part for item in catalogue.items if item.entry in with_row}
    for item in catalogue.items:
        if item.entry not in with_row and (item.part in labelled or parts[item.part].labels):
            catalogue.problems.append(("image without a row", item.entry.name, ""))


def _pattern_codes(catalogue: Catalogue, parts: Sequence[Part], columns: set[str]) -> Codes:
    codes: Codes = Counter()
    coded = columns & {"quality", "dr_grade"}.union(*(part.recode for part in parts))
    readers = [(names.pattern_columns(part), Recoder(part.recode)) for part in parts]
    for item in catalogue.items if coded else ():
        column_of, recoder = readers[item.part]
        for group, text in names.pattern_groups(item.entry, parts[item.part].pattern).items():
            if (column := column_of.get(group, "")) in coded:
                codes[column, code_of(text), recoder.read(column, text)] += 1
    return codes


def _describe_columns(
    catalogue: Catalogue,
    tables: Sequence[JoinedTable],
    from_patterns: set[str],
    further: Sequence[str],
) -> list[str]:
    """Which standard columns were found and where, which were not, and which others are kept."""
    origins: dict[str, dict[str, None]] = {name: {} for name in STANDARD_COLUMNS}
    for name, found_in in origins.items():
        headings = (h for table in tables if table.values for h in table.columns.get(name, ()))
        found_in |= dict.fromkeys(f"column {heading}" for heading in headings)
        if name in from_patterns:
            found_in["the pattern"] = None
    notes = []
    if described := [f"{name} ({' and '.join(used)})" for name, used in origins.items() if used]:
        notes.append(f"Standard columns found: {', '.join(described)}.")
    elsewhere = {name for item in catalogue.items for name in item.labels}
    missing = [name for name, used in origins.items() if not used and name not in elsewhere]
    if catalogue.noun != "photograph":
        missing = []
    if missing and tables:
        example = "dr_grade" if "dr_grade" in missing else missing[0]
        notes.append(
            f"Standard columns not in the tables: {', '.join(missing)}. To read one under another "
            f"heading, pass it as in --columns {example}=HEADING."
        )
    elif {"quality", "dr_grade"} <= set(missing):
        notes.append(
            "No quality or dr_grade: give them in a table (--labels), or read them from folders "
            "or names (--pattern)."
        )
    if further:
        notes.append(f"Further columns kept: {', '.join(further)}.")
    if catalogue.left_out:
        notes.append(
            "Columns left out, as they may identify someone, mix text with numbers or have a "
            f"reserved name: {', '.join(catalogue.left_out)}. To keep one, pass --columns "
            "NAME=HEADING."
        )
    return notes


def _describe_codes(codes: Codes, recoded: set[str]) -> list[str]:
    """A sentence for each coded column, on what each of its codes was read as."""
    readings: dict[str, dict[Value, Value | None]] = defaultdict(dict)
    for (column, code, value), _ in codes.most_common():
        readings[column].setdefault(code, value)
    notes = []
    for column, reading in sorted(readings.items()):
        if column in ("laterality", "split") and column not in recoded:
            continue
        if all(str(code) == _meaning(column, value) for code, value in reading.items()):
            continue  # such as "good as good"
        if column not in recoded and set(reading.values()) == {None}:
            continue  # an empty column
        shown = sorted(list(reading)[:_MAX_CODES_SHOWN], key=str)
        pairs = ", ".join(f"{code} as {_meaning(column, reading[code])}" for code in shown)
        more = f" and {len(reading) - len(shown)} rarer codes" if len(reading) > len(shown) else ""
        advice = "" if column in recoded else " If that is wrong, pass --recode."
        if column == "dr_grade" and advice and set(reading) == {0, 1, 2, 3}:
            advice = (
                " None is 4: if the scale is not the international one, pass --recode, or keep it "
                "apart with --columns my_grade=HEADING."
            )
        notes.append(f"Codes of {column} were read: {pairs}{more}.{advice}")
    return notes


def _meaning(column: str, value: Value | None) -> str:
    if value is None:
        return "unknown"
    if column == "dr_grade":
        return ("no DR", "mild", "moderate", "severe", "proliferative")[int(value)]
    return CODES[column][int(value)] if column in CODES else str(value)
