"""Making the catalogue: matching the listed files to a recipe's parts, masks and tables."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from hpc_retina.errors import UserError
from hpc_retina.ingest.catalogue import Catalogue, EarlierSet, Item
from hpc_retina.ingest.file_index import FileIndex
from hpc_retina.ingest.label_tables import (
    JoinedTable,
    check_headings_exist,
    check_quality_scale,
    join_tables,
)
from hpc_retina.ingest.labels import apply_labels, read_name
from hpc_retina.ingest.masks import pair_masks
from hpc_retina.ingest.names import guess_patient_and_eye, pattern_groups, split_of_folder
from hpc_retina.ingest.oct.formats import DICOM_SUFFIXES, SCAN_SUFFIXES
from hpc_retina.ingest.patients import assign_patients
from hpc_retina.ingest.recipes import Part
from hpc_retina.ingest.sources import Entry, Listing, fold
from hpc_retina.ingest.splits import assign_splits


def make_catalogue(
    listing: Listing,
    given: Sequence[Entry],
    parts: Sequence[Part],
    noun: str = "photograph",
    earlier: EarlierSet | None = None,
) -> Catalogue:
    """Catalogue the listed files. `given` are the tables of --labels."""
    earlier = earlier or EarlierSet()
    if earlier.first_rules:
        parts = [_with_last_headings(part) for part in parts]
    catalogue = Catalogue(skipped=list(listing.skipped), noun=noun)
    tables = _match_parts(catalogue, listing, given, parts, earlier.first_rules)
    for part in parts:
        check_headings_exist(part.columns if tables or not part.labels else {}, tables)
    if not earlier.first_rules:
        check_quality_scale(tables)
    _note_missing_masks(catalogue, parts)
    from_names = {item.entry: str(item.labels.pop("patient", "")) for item in catalogue.items}
    apply_labels(catalogue, tables, parts, earlier)
    assign_patients(catalogue, from_names, tables, earlier)
    assign_splits(catalogue, parts, earlier)
    if earlier.first_rules:
        _note_what_first_rules_miss(catalogue)
    return catalogue


def _with_last_headings(part: Part) -> Part:
    """Under the first rules, the last heading that was given for a column was its only one."""
    return part.model_copy(update={"columns": {n: given[-1:] for n, given in part.columns.items()}})


def _note_what_first_rules_miss(catalogue: Catalogue) -> None:
    missed = [
        item.entry.name
        for item in catalogue.items
        if ("patient" not in item.labels and guess_patient_and_eye(item.entry).patient)
        or ("split" not in item.labels and split_of_folder(item.entry) == "test")
    ]
    if missed:
        catalogue.notes.append(
            "Files whose name gives a patient, or whose folder a split, that this set was begun "
            f"without reading: {len(missed):,} (first: {missed[0]}). To have them read, ingest "
            "into a new --out."
        )


def _match_parts(
    catalogue: Catalogue,
    listing: Listing,
    given: Sequence[Entry],
    parts: Sequence[Part],
    first_rules: bool,
) -> list[JoinedTable]:
    """Give each file to the first part that takes it, and join the tables to the files."""
    everything = FileIndex(listing.images)
    unclaimed = [table for table in given if not any(_fits(table, part.labels) for part in parts)]
    items: dict[Entry, Item] = {}
    joined: list[JoinedTable] = []

    def join(
        tables: Sequence[Entry], part: Part, item_of: Mapping[Entry, Item]
    ) -> list[JoinedTable]:
        def eye_of(entry: Entry) -> str:
            return str(item_of[entry].labels.get("laterality") or item_of[entry].fallback.eye)

        return (
            join_tables(tables, FileIndex(item_of), part, eye_of, not first_rules) if tables else []
        )

    for number, part in enumerate(parts):
        used = {entry for item in items.values() for entry in item.files()}
        taken = used if part.oct or not first_rules else items
        free = [
            entry for entry in listing.images if entry not in taken and _fits(entry, part.images)
        ]
        if not free:
            continue
        paired = pair_masks(free, part, everything).items()
        candidates = [Item(entry, {}, masks, part=number) for entry, masks in paired]
        if part.oct and part.oct.by_folder:
            candidates = _group_by_folder(candidates, number)
        read_name(candidates, part, first_rules)
        tables = [table for table in given if _fits(table, part.labels)]
        tables = tables or [table for table in listing.tables if _fits(table, part.labels)]
        if part.labels and not (tables or unclaimed):
            catalogue.notes.append(f"No table named {part.labels[0]} was found; see --labels.")
        own_tables = join(tables, part, {item.entry: item for item in candidates})
        joined += own_tables
        for item in candidates:
            if not part.listed_only or any(item.entry in table.values for table in own_tables):
                items[item.entry] = item
    _list_unused_files(catalogue, listing, items, parts)
    _check_every_source_is_used(catalogue, listing, parts)
    _check_patterns_fit(catalogue, parts)
    return joined + join(unclaimed, parts[0], items)


def _fits(entry: Entry, globs: Iterable[str]) -> bool:
    return any(glob == "*" or entry.matches(glob) for glob in globs)


def _group_by_folder(items: Sequence[Item], part: int) -> list[Item]:
    """Make one item of the pictures in each folder, with 2 before 10. Other files stay apart."""

    def natural_order(page: Item) -> list[str]:
        words = re.split(r"(\d+)", fold(page.entry.stem))
        return [word.zfill(30) if word.isdigit() else word for word in words]

    folders: dict[tuple[str, str], list[Item]] = defaultdict(list)
    grouped = []
    for item in items:
        if item.entry.suffix in SCAN_SUFFIXES | DICOM_SUFFIXES:
            grouped.append(item)
        else:
            folders[item.entry.folder, item.entry.name.rpartition("/")[0]].append(item)
    for (root, name), pages in folders.items():
        if not name:
            root, _, name = root.rpartition("/")
        size = sum(page.entry.size for page in pages)
        entry = replace(pages[0].entry, name=name, folder=root, size=size)
        grouped.append(Item(entry, {}, {}, part=part, pages=sorted(pages, key=natural_order)))
    return grouped


def _list_unused_files(
    catalogue: Catalogue, listing: Listing, items: Mapping[Entry, Item], parts: Sequence[Part]
) -> None:
    """Put the items in the listing's order, and the remaining files among the skipped."""
    by_first_file = {(item.pages or [item])[0].entry: item for item in items.values()}
    catalogue.items = [by_first_file[entry] for entry in listing.images if entry in by_first_file]
    used = {entry for item in items.values() for entry in item.files()}
    for entry in listing.images:
        if entry not in used:
            unlisted = any(_fits(entry, part.images) for part in parts)
            reason = "the recipe's tables do not list it" if unlisted else "it is not in the recipe"
            catalogue.skipped.append((entry.name, reason))


def _check_every_source_is_used(
    catalogue: Catalogue, listing: Listing, parts: Sequence[Part]
) -> None:
    in_recipe = [glob for part in parts for glob in part.labels]
    tables = [t for t in listing.tables if t.suffix != "txt" or _fits(t, in_recipe)]
    files = [entry for item in catalogue.items for entry in item.files()]
    used = {entry.source for entry in (*files, *tables)} if files else set()
    for number, source in enumerate(listing.sources):
        if number in used:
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


def _check_patterns_fit(catalogue: Catalogue, parts: Sequence[Part]) -> None:
    for pattern in {parts[item.part].pattern for item in catalogue.items}:
        if pattern and not any(pattern_groups(item.entry, pattern) for item in catalogue.items):
            raise UserError(
                f"The pattern {pattern} fits no file's name, such as "
                f"{catalogue.items[0].entry.stem}.\nA pattern sees folders only if it has a slash."
            )


def _note_missing_masks(catalogue: Catalogue, parts: Sequence[Part]) -> None:
    present = {
        name for item in catalogue.items for page in (item, *item.pages) for name in page.masks
    }
    wanted = dict.fromkeys(name for part in parts for name in part.masks)
    if missing := [name for name in wanted if name not in present]:
        catalogue.notes.append(f"No file fits the recipe's masks: {', '.join(missing)}.")
