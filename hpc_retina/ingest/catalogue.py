"""Everything that is known about the photographs or scans before one is opened."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain, count

from hpc_retina.errors import UserError
from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.label_values import Value, fill_column, looks_like_a_label
from hpc_retina.ingest.labels import STANDARD_COLUMNS, FileIndex, Joined, check_chosen, join_table
from hpc_retina.ingest.masks import pair_masks
from hpc_retina.ingest.patients import EYES, name_fields
from hpc_retina.ingest.recipes import Part
from hpc_retina.ingest.sheets import check_table_size
from hpc_retina.ingest.sources import SCAN_SUFFIXES, Entry, Listing, Reader, fold, split_suffix
from hpc_retina.metrics.leakage import SEEN_BY_ENHANCER
from hpc_retina.store.shards import RESERVED
from hpc_retina.store.volumes import SEEN_BY_MODEL, Spacing

_OWN_COLUMNS = RESERVED | {
    SEEN_BY_ENHANCER,
    "degradation",
    "id",
    "source",
    "patient_known",
    "circle_found",
    "fingerprint",
    "input",
}
_OWN_SCAN_COLUMNS = {
    *("pattern", "drawn_by", "scans", "rows", "columns", "labelled_scans"),
    *("flagged_scans", SEEN_BY_MODEL),
}


@dataclass(slots=True)
class Item:
    entry: Entry
    labels: dict[str, Value]
    """A standard column is missing where it is unknown; `split` is the official one."""
    masks: dict[str, Entry]
    id: str = ""
    part: int = 0
    """Its place among the recipe's parts."""
    pages: list["Item"] = field(default_factory=list)
    """The B-scans, if it is a folder of them."""
    patient_stated: bool = False
    """By a table or by the user's own pattern, and not guessed from the name."""

    def files(self) -> list[Entry]:
        return [self.entry, *self.masks.values(), *(e for page in self.pages for e in page.files())]


@dataclass
class Catalogue:
    items: list[Item] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)
    problems: list[tuple[str, str, str]] = field(default_factory=list)
    """With the labels: the kind of problem, the file or row, and details."""
    notes: list[str] = field(default_factory=list)
    noun: str = "photograph"
    left_out: list[str] = field(default_factory=list)
    """Columns of the tables."""


def make_catalogue(
    listing: Listing,
    given: Sequence[Entry],
    parts: Sequence[Part],
    noun: str = "photograph",
    settled: Mapping[str, bool] | None = None,
) -> Catalogue:
    """`given` are the user's own tables. A file belongs to the first part that takes it.

    `settled` says which further columns a set that is being appended to has, or left out.
    """
    catalogue = Catalogue(skipped=list(listing.skipped), noun=noun)
    everything = FileIndex(listing.images)
    unclaimed = [t for t in given if not any(_fits(t, part.labels) for part in parts)]
    items: dict[Entry, Item] = {}
    joins: list[Joined] = []
    for number, part in enumerate(parts):
        used = {entry for item in items.values() for entry in item.files()} if part.oct else items
        free = [e for e in listing.images if e not in used and _fits(e, part.images)]
        if not free:
            continue
        found = [Item(e, {}, masks) for e, masks in pair_masks(free, part, everything).items()]
        if part.oct and part.oct.by_folder:
            found = _by_folder(found)
        index = FileIndex([item.entry for item in found])
        own = [t for t in given if _fits(t, part.labels)]
        own = own or [t for t in listing.tables if _fits(t, part.labels)]
        if part.labels and not (own or unclaimed):
            catalogue.notes.append(f"No table named {part.labels[0]} was found; see --labels.")
        own_joins = _join(own, index, part)
        joins += own_joins
        for item in found:
            if not part.listed_only or any(item.entry in join.values for join in own_joins):
                item.labels, item.part = _from_name(item.entry, part), number
                items[item.entry] = item
    _account_for_the_rest(catalogue, listing, items, parts)
    joins += _join(unclaimed, FileIndex(items), parts[0])
    for part in parts:
        check_chosen(part.columns if joins or not part.labels else {}, joins)
    _note_missing_masks(catalogue, parts)
    named = {item.entry: item.labels.pop("patient", "") for item in catalogue.items}
    _label(catalogue, joins, {name for part in parts for name in part.columns}, settled or {})
    _patients_from_names(catalogue, named, parts)
    _unite_patients(catalogue.items)
    return catalogue


def _fits(entry: Entry, globs: Iterable[str]) -> bool:
    return any(glob == "*" or entry.matches(glob) for glob in globs)


def _join(tables: Sequence[Entry], index: FileIndex, part: Part) -> list[Joined]:
    for table in tables:
        check_table_size(table.name, table.size)
    joins = []
    with closing(Reader()) as reader:
        for table, data in reader.in_order(tables):
            if isinstance(data, Unusable):
                raise UserError(f"{table.name}: {data}.")
            joins += join_table(table.name, data, index, part.columns)
    return joins


def _from_name(entry: Entry, part: Part) -> dict[str, Value]:
    usual = name_fields(entry, None)
    fields = name_fields(entry, part.pattern) if part.pattern else usual
    eye = EYES.get((usual | fields).get("eye", "").casefold())
    known = {
        "patient": fields.get("patient"),
        "laterality": eye or part.laterality,
        "split": part.split,
    }
    return {name: value for name, value in known.items() if value}


def _by_folder(items: Sequence[Item]) -> list[Item]:
    """The pictures of each folder as one item, with 2 before 10. Other files stay as they are."""

    def natural(page: Item) -> list[str]:
        return [
            word.zfill(30) if word.isdigit() else word
            for word in re.split(r"(\d+)", fold(page.entry.stem))
        ]

    folders: dict[tuple[str, str], list[Item]] = defaultdict(list)
    found = []
    for item in items:
        if item.entry.suffix in SCAN_SUFFIXES | {"", "dcm", "dicom"}:
            found.append(item)
        else:
            folders[item.entry.folder, item.entry.name.rpartition("/")[0]].append(item)
    for (root, name), pages in folders.items():
        if not name:
            root, _, name = root.rpartition("/")
        size = sum(page.entry.size for page in pages)
        entry = replace(pages[0].entry, name=name, folder=root, size=size)
        found.append(Item(entry, {}, {}, pages=sorted(pages, key=natural)))
    return found


def _account_for_the_rest(
    catalogue: Catalogue, listing: Listing, items: Mapping[Entry, Item], parts: Sequence[Part]
) -> None:
    firsts = {(item.pages or [item])[0].entry: item for item in items.values()}
    catalogue.items = [firsts[entry] for entry in listing.images if entry in firsts]
    used = {entry for item in items.values() for entry in item.files()}
    for entry in listing.images:
        if entry not in used:
            unlisted = any(_fits(entry, part.images) for part in parts)
            reason = "the recipe's tables do not list it" if unlisted else "it is not in the recipe"
            catalogue.skipped.append((entry.name, reason))
    useful = {entry.source for entry in (*used, *listing.tables)} if items else set()
    for number, source in enumerate(listing.sources):
        if number in useful:
            continue
        if any(entry.source == number for entry in listing.images):
            wanted = dict.fromkeys(
                f"those listed in {part.labels[0]}" if part.listed_only else part.images[0]
                for part in parts
            )
            raise UserError(
                f"{source} holds none of the recipe's {catalogue.noun}s: {'; '.join(wanted)}.\n"
                "Give the dataset's top folder, and with --labels any table that lies elsewhere."
            )
        first = " (first skipped: {}: {})".format(*listing.skipped[0]) if listing.skipped else ""
        raise UserError(f"{source} holds no usable image{first}.\nCheck the path.")
    for part in parts:
        if part.pattern and not any(name_fields(entry, part.pattern) for entry in items):
            raise UserError(
                f"The pattern {part.pattern} fits no file's name, such as "
                f"{catalogue.items[0].entry.stem}.\nA pattern sees folders only if it has a slash."
            )


def name_items(items: Sequence[Item], earlier: Iterable[str]) -> None:
    """An id is the stem, with as many folders, and at last the suffix, as tell it from the others
    and from the `earlier` ids."""

    def candidate(entry: Entry, level: int) -> str:
        steps = split_suffix(entry.name)[0].split("/")
        return "/".join(steps[-level - 1 :]) if level < len(steps) else entry.name

    level, waiting, taken = 0, list(items), set(map(fold, earlier))
    deepest = max(item.entry.name.count("/") for item in items) + 1
    while waiting:
        for item in waiting:
            item.id = candidate(item.entry, level)
        # In any letter case, because an export may land on a disk that ignores it.
        counts = Counter(fold(item.id) for item in waiting) + Counter(taken)
        if level > deepest:
            for item in waiting:
                numbered = (f"{item.id}~{number}" for number in count(2))
                item.id = next(n for n in chain([item.id], numbered) if fold(n) not in taken)
                taken.add(fold(item.id))
            return
        taken |= {fold(item.id) for item in waiting if counts[fold(item.id)] == 1}
        waiting = [item for item in waiting if counts[fold(item.id)] > 1]
        level += 1


def _label(
    catalogue: Catalogue, joins: Sequence[Joined], chosen: set[str], settled: Mapping[str, bool]
) -> None:
    if not joins:
        return
    if not any(join.values for join in joins):
        first = next((f"first row: {t}; " for join in joins for t in join.strays.values()), "")
        raise UserError(
            f"No row of {', '.join(join.table for join in joins)} names one of the "
            f"{catalogue.noun}s ({first}first {catalogue.noun}: "
            f"{catalogue.items[0].entry.name}).\n"
            "Check that the table belongs to these files, or choose a column: --columns file=NAME."
        )
    further = _further_columns(catalogue, joins, chosen, settled)
    rows_of = defaultdict(list)
    for join in joins:
        for entry, row in join.values.items():
            rows_of[entry].append((join.table, row))
        if not (join.values or join.strays):
            catalogue.notes.append(f"No row of {join.table} names one of the {catalogue.noun}s.")
    for item in catalogue.items:
        if not (rows := rows_of[item.entry]):
            catalogue.problems.append(("image without a row", item.entry.name, ""))
        for column in (*STANDARD_COLUMNS, *further):
            said = [(table, row[column]) for table, row in rows if column in row]
            if len({str(value).casefold() for _, value in said}) == 1:
                item.labels[column] = said[0][1]
            elif said:
                detail = f"{column}: " + "; ".join(f"{value} in {table}" for table, value in said)
                if column in ("patient", "split"):
                    raise UserError(f"The tables disagree on {item.entry.name}, {detail}.")
                catalogue.problems.append(("tables disagree", item.entry.name, detail))
    for column in further:
        filled = fill_column([item.labels.get(column) for item in catalogue.items])
        for item, value in zip(catalogue.items, filled, strict=True):
            item.labels[column] = value
    for join in joins:
        for number, text in join.strays.items():
            catalogue.problems.append(("row without an image", text, f"{join.table}, row {number}"))


def _further_columns(
    catalogue: Catalogue, joins: Sequence[Joined], chosen: set[str], settled: Mapping[str, bool]
) -> list[str]:
    values: dict[str, list[Value]] = defaultdict(list)
    for row in (row for join in joins for row in join.values.values()):
        for column in row.keys() - STANDARD_COLUMNS:
            values[column].append(row[column])
    ours = {name for name in values if name in _OWN_COLUMNS or name.startswith("has_")}
    if catalogue.noun != "photograph":
        ours |= values.keys() & _OWN_SCAN_COLUMNS
        chosen = chosen | set(Spacing._fields)
    for name in ours & chosen:
        raise UserError(f"A set has its own column {name}. Rename it: --columns my_{name}=HEADING.")
    kept = {
        name
        for name in values.keys() - ours
        if name in chosen or settled.get(name, looks_like_a_label(name, values[name]))
    }
    if left_out := sorted(values.keys() - kept):
        catalogue.left_out = left_out
        catalogue.notes.append(
            "Columns left out, as they may identify someone, mix text with numbers or have a "
            "reserved name: "
            f"{', '.join(left_out)}. To keep one, pass --columns NAME=HEADING."
        )
    return sorted(kept)


def _note_missing_masks(catalogue: Catalogue, parts: Sequence[Part]) -> None:
    found = {name for item in catalogue.items for one in (item, *item.pages) for name in one.masks}
    wanted = dict.fromkeys(name for part in parts for name in part.masks)
    if missing := [name for name in wanted if name not in found]:
        catalogue.notes.append(f"No file fits the recipe's masks: {', '.join(missing)}.")


def _patients_from_names(
    catalogue: Catalogue, named: Mapping[Entry, Value], parts: Sequence[Part]
) -> None:
    """Where the tables give no patient: the one they give the other eye, or else the name's."""
    aliases: dict[str, set[str]] = defaultdict(set)
    for item in catalogue.items:
        if named[item.entry] and "patient" in item.labels:
            aliases[fold(str(named[item.entry]))].add(str(item.labels["patient"]))
    alias = {name: min(own) for name, own in aliases.items() if len(set(map(fold, own))) == 1}
    for item in catalogue.items:
        name = fold(str(named[item.entry]))
        by_name = name in alias or bool(name and parts[item.part].pattern)
        item.patient_stated = "patient" in item.labels or by_name
    rest = [i for i in catalogue.items if named[i.entry] and "patient" not in i.labels]
    for item in rest:
        item.labels["patient"] = alias.get(fold(str(named[item.entry])), named[item.entry])
    if rest:
        people = len({fold(str(item.labels["patient"])) for item in rest})
        catalogue.notes.append(
            f"Patients read from file names: {people:,} ({rest[0].entry.name} is of patient "
            f"{rest[0].labels['patient']}). If that is wrong, pass --pattern."
        )


def _unite_patients(items: Sequence[Item]) -> None:
    """Give all of a patient's photographs one spelling of the patient, and one official split."""
    patients: dict[str, list[Item]] = defaultdict(list)
    for item in items:
        if "patient" in item.labels:
            patients[fold(str(item.labels["patient"]))].append(item)
    for own in patients.values():
        shared: dict[str, Value] = {"patient": min(str(item.labels["patient"]) for item in own)}
        splits = {item.labels["split"]: item for item in own if "split" in item.labels}
        if len(splits) > 1:
            places = " and ".join(f"{item.entry.name} is in {s}" for s, item in splits.items())
            raise UserError(
                f"Patient {shared['patient']} would be in two splits: {places}.\n"
                "Give them one split, or give none, so that the set is split by patient."
            )
        if splits:
            shared["split"] = next(iter(splits))
        for item in own:
            item.labels |= shared
