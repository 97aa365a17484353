"""Deciding each item's patient from tables and names, with one spelling for each person."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from hpc_retina.ingest.catalogue import Catalogue, EarlierSet, Item
from hpc_retina.ingest.label_tables import JoinedTable
from hpc_retina.ingest.sources import Entry, fold
from hpc_retina.store.patient_ids import patient_key

Key = Callable[[str], str]
"""Gives the same text for all spellings of one patient."""


def assign_patients(
    catalogue: Catalogue,
    from_names: Mapping[Entry, str],
    tables: Sequence[JoinedTable],
    earlier: EarlierSet,
) -> None:
    """Complete the patients that tables gave with those `from_names`, which may be empty."""
    key = fold if earlier.first_rules else patient_key
    _fill_from_names(catalogue, from_names, key)
    _join_files_of_one_row(catalogue.items, tables, key)
    _unify_spellings(catalogue, key, earlier.patients)


def _fill_from_names(catalogue: Catalogue, from_names: Mapping[Entry, str], key: Key) -> None:
    """A file without a row takes the table's patient of its other eye, or else its name's."""
    named = [item for item in catalogue.items if from_names[item.entry]]
    in_tables: dict[str, set[str]] = defaultdict(set)
    for item in catalogue.items:
        if "patient" in item.labels:
            item.patient_stated = True
            in_tables[key(from_names[item.entry])].add(str(item.labels["patient"]))
    aliases = {name: min(ids) for name, ids in in_tables.items() if len(set(map(key, ids))) == 1}
    if not (rest := [item for item in named if "patient" not in item.labels]):
        return
    for item in rest:
        name = from_names[item.entry]
        item.labels["patient"] = aliases.get(key(name), name)
        item.patient_stated |= key(name) in aliases
    people = len({key(str(item.labels["patient"])) for item in rest})
    catalogue.notes.append(
        f"Patients read from file names: {people:,} ({_examples(rest)}). If that is wrong, pass "
        "--pattern."
    )


def _examples(items: Sequence[Item], most: int = 3) -> str:
    """How one name of each shape was read."""
    shapes: dict[str, Item] = {}
    for item in items:
        shapes.setdefault(re.sub(r"\d+", "0", str(item.labels["patient"])), item)
        if len(shapes) == most:
            break
    return "; ".join(
        f"{item.entry.name} is of patient {item.labels['patient']}"
        + (f", {item.labels['laterality']} eye" if "laterality" in item.labels else "")
        for item in shapes.values()
    )


def _join_files_of_one_row(items: Sequence[Item], tables: Sequence[JoinedTable], key: Key) -> None:
    """The two eyes that one row names are of one patient, whatever their names suggest."""
    by_entry = {item.entry: item for item in items}
    renamed: dict[str, str] = {}

    def current(patient: str) -> str:
        while key(patient) in renamed:
            patient = renamed[key(patient)]
        return patient

    for first_name, entries in (row for table in tables for row in table.same_row):
        row = [by_entry[entry] for entry in entries if entry in by_entry]
        known = sorted((item for item in row if "patient" in item.labels), key=_guessed)
        patient = current(str(known[0].labels["patient"])) if known else first_name
        for item in row:
            other = current(str(item.labels.setdefault("patient", patient)))
            if key(other) != key(patient):
                renamed[key(other)] = patient
    for item in items if renamed else ():
        if "patient" in item.labels:
            item.labels["patient"] = current(str(item.labels["patient"]))


def _guessed(item: Item) -> bool:
    return not item.patient_stated


def _unify_spellings(catalogue: Catalogue, key: Key, settled: Collection[str]) -> None:
    """Spell each patient in one way, since the split is a hash of the spelling."""
    spellings: dict[str, set[str]] = defaultdict(set)
    known = [item for item in catalogue.items if "patient" in item.labels]
    for item in known:
        spellings[key(str(item.labels["patient"]))].add(str(item.labels["patient"]))
    for item in known:
        variants = spellings[key(str(item.labels["patient"]))]
        item.labels["patient"] = min(
            variants, key=lambda spelling: (spelling not in settled, spelling)
        )
    if varied := [sorted(ids) for ids in spellings.values() if len(set(map(fold, ids))) > 1]:
        catalogue.notes.append(
            f"Patients whose id is spelt in several ways, each counted as one person: "
            f"{len(varied):,} (first: {' and '.join(varied[0])})."
        )
