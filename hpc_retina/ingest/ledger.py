"""The ledger, `files.json`: the files that a set was made from, for appending and for repairs.

Files come in batches, one for each command that brought new ones. A batch has shards of its own,
and keeps the names, ids and labels that it was first given.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hpc_retina.errors import UserError
from hpc_retina.ingest.catalogue import Catalogue, Item, name_items
from hpc_retina.ingest.label_values import STANDARD_COLUMNS, Value
from hpc_retina.ingest.sources import fold
from hpc_retina.store.formats import read_versioned, write_versioned
from hpc_retina.store.patient_ids import patient_key
from hpc_retina.store.tables import UNKNOWN

LEDGER = "files.json"
RULES = 2
"""The version of the rules by which names, folders and tables are read. A set keeps its own."""
_PROBES = 20

Record = dict[str, Any]
Divide = Callable[[Sequence[Item]], list[int]]
"""Given new items, says how many of them each new shard takes."""


@dataclass
class Batch:
    """The files that one `ingest` command added to a set."""

    root: str
    """The name of the folder that its files' names are relative to."""
    records: list[Record]
    shards: list[int]
    """How many of the records each of its shards holds."""
    val_is_given: bool
    """Whether the given splits have a val part. If not, one is taken out of train."""
    finished: bool = False


@dataclass
class Ledger:
    """The batches of a set, and what was settled when its first batch was read."""

    modality: str
    batches: list[Batch] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """Columns of the label tables that the set does not have."""
    rules: int = RULES
    cohort: str = ""

    @classmethod
    def read(cls, folder: Path) -> "Ledger | None":
        """None if the folder has no ledger, or no shard has been made from it yet."""
        if not (folder / LEDGER).is_file():
            return None
        stored = read_versioned(folder / LEDGER, "ledger")
        stored["batches"] = [Batch(**batch) for batch in stored["batches"]]
        ledger = cls(**stored)
        return ledger if ledger.batches[0].finished or any(folder.glob("shards/*.h5")) else None

    def write(self, folder: Path) -> None:
        content = vars(self) | {"batches": [vars(batch) for batch in self.batches]}
        write_versioned(folder / LEDGER, "ledger", content, indent=None)

    def name_cohort(self, stated: str | None, default: str | None, out: Path) -> None:
        """Take the cohort that the user `stated`, or else the recipe's. A set's cohort is final."""
        if stated and self.cohort and patient_key(stated) != patient_key(self.cohort):
            raise UserError(
                f"{out} is of the cohort {self.cohort}, and models may have recorded that.\n"
                f"Leave out --cohort, or ingest the files of {stated} into a new --out."
            )
        self.cohort = self.cohort or stated or default or ""

    def columns(self) -> dict[str, bool]:
        """For each non-standard column of the label tables so far, whether the set keeps it."""
        kept = self.batches[0].records[0]["labels"].keys() - STANDARD_COLUMNS
        return dict.fromkeys(self.left_out, False) | dict.fromkeys(kept, True)


@dataclass
class Layout:
    """A catalogue's items in the order of their shards."""

    ledger: Ledger
    shards: list[list[Item]]
    val_is_given: list[bool]
    """For each shard."""
    kept_shards: int
    """How many of the shards belong to batches that were in the ledger before this command."""

    @property
    def items(self) -> list[Item]:
        return [item for shard in self.shards for item in shard]


def lay_out(
    catalogue: Catalogue, earlier: Ledger | None, modality: str, divide: Divide, out: Path
) -> Layout:
    """Keep the files of `earlier` in their shards, and put the others into a new batch.

    A change to an earlier file is refused, unless the file is of an append that never finished.
    """
    free = {id(item): item for item in catalogue.items}
    batches: list[tuple[Batch, list[Item]]] = []
    for batch in earlier.batches if earlier else ():
        try:
            pairs = list(_recognise(batch, list(free.values())))
        except _Changed as change:
            if batches and not batch.finished:
                break
            raise UserError(
                f"{out} was made in another way: {change}.\nFiles can only be added to a set. "
                "Put that back as it was, or choose a new --out."
            ) from None
        batches.append(
            (batch, [_as_recorded(free.pop(id(item)), record) for item, record in pairs])
        )
    kept_shards = sum(len(batch.shards) for batch, _ in batches)
    if fresh := list(free.values()):
        old = [item for _, items in batches for item in items]
        name_items(fresh, [item.id for item in old])
        if old:
            _conform(fresh, old, catalogue, out)
        given = any(item.labels.get("split") == "val" for item in fresh)
        for batch, items in reversed(batches):
            if any(item.labels.get("split") == "train" for item in items):
                given = batch.val_is_given  # or a patient's new files could join another split
        root = fresh[0].entry.folder.rpartition("/")[2]
        batches.append((Batch(root, [*map(_record, fresh)], divide(fresh), given), fresh))
    ledger = replace(
        earlier or Ledger(modality),
        batches=[batch for batch, _ in batches],
        left_out=catalogue.left_out,
    )
    layout = Layout(ledger, [], [], kept_shards)
    for batch, items in batches:
        rest = iter(items)
        layout.shards += [[next(rest) for _ in range(count)] for count in batch.shards]
        layout.val_is_given += [batch.val_is_given] * len(batch.shards)
    return layout


class _Changed(Exception):
    """How the files of a batch differ from the recorded ones."""


def _record(item: Item) -> Record:
    labels = {name: value if value == value else None for name, value in item.labels.items()}
    return {"name": item.entry.name, "id": item.id, "labels": labels, "files": _files(item)}


def _files(item: Item) -> list[list[Any]]:
    return [[entry.name, entry.size] for entry in item.files()]


def _recognise(batch: Batch, items: Sequence[Item]) -> Iterator[tuple[Item, Record]]:
    by_name: dict[str, list[Item]] = defaultdict(list)
    for item in items:
        by_name[item.entry.name].append(item)
    prefix = _prefix(batch, by_name)
    for record in batch.records:
        name = record["name"]
        if not (candidates := by_name[prefix + name] or by_name[name]):
            raise _Changed(f"{name} is no longer among the sources")
        item = candidates.pop(0)
        _require_same_files(name, record["files"], _files(item))
        for column in sorted({*record["labels"], *item.labels}):
            was, value = (_known(labels.get(column)) for labels in (record["labels"], item.labels))
            if was != value:
                raise _Changed(
                    f"the {column} of {name} was {was or 'unknown'} and is now {value or 'unknown'}"
                )
        yield item, record


def _require_same_files(name: str, recorded: Sequence[Any], listed: Sequence[Any]) -> None:
    """Compare an item's file, masks and pages by their last names and their sizes."""
    before = [(path.rpartition("/")[2], size) for path, size in recorded]
    now = [(path.rpartition("/")[2], size) for path, size in listed]
    if before == now:
        return
    if len(before) == len(now) == 1:
        raise _Changed(f"{name} has changed in size")
    differing = [file for file in [*before, *now] if file not in before or file not in now]
    file_name = (differing or before)[0][0]
    raise _Changed(f"{file_name}, which belongs to {name}, has changed, come or gone")


def _prefix(batch: Batch, by_name: Mapping[str, Sequence[Item]]) -> str:
    """The folders that now stand in front of the batch's recorded names.

    There are some if a second source has been added, or the source is now a folder further up.
    """
    probes = {f"/{record['name']}" for record in batch.records[:_PROBES]}
    ends = tuple(probes)
    candidates = {""} | {
        name[: 1 - len(probe)]
        for name in by_name
        if name.endswith(ends)
        for probe in probes
        if name.endswith(probe)
    }
    sizes = {name: [item.entry.size for item in items] for name, items in by_name.items()}
    recorded = [(record["name"], record["files"][0][1]) for record in batch.records]
    # Only the folder's name tells two sources apart whose files agree in name and size.
    named = {prefix for prefix in candidates if f"/{prefix}".endswith(f"/{batch.root}/")}
    if any(
        item.entry.folders[-1 - name.count("/")] == fold(batch.root)
        for name, _ in recorded[:_PROBES]
        for item in by_name.get(name, ())
    ):
        named.add("")
    fits = {
        prefix: sum(size in sizes.get(prefix + name, ()) for name, size in recorded)
        for prefix in named or candidates
    }
    best = sorted(prefix for prefix, fit in fits.items() if fit == max(fits.values()))
    if len(best) > 1 and best[0] and fits[best[0]]:
        raise _Changed(f"its file {recorded[0][0]} could be the one in {best[0]} or in {best[1]}")
    return best[0]


def _known(value: Value | None) -> str:
    if value is None or value != value or value == UNKNOWN:
        return ""
    return fold(str(int(value) if isinstance(value, float) and value.is_integer() else value))


def _as_recorded(item: Item, record: Record) -> Item:
    names = dict(zip(item.files(), (name for name, _ in record["files"]), strict=True))

    def renamed(part: Item) -> Item:
        return replace(
            part,
            entry=replace(part.entry, name=names[part.entry]),
            masks={kind: replace(mask, name=names[mask]) for kind, mask in part.masks.items()},
            pages=[renamed(page) for page in part.pages],
        )

    labels = {
        name: math.nan if value is None else value for name, value in record["labels"].items()
    }
    return replace(renamed(item), id=record["id"], labels=labels)


def _conform(fresh: Sequence[Item], old: Sequence[Item], catalogue: Catalogue, out: Path) -> None:
    """Give new items the columns and types of the old ones, and their spelling of each patient."""
    model = {name: value for name, value in old[0].labels.items() if name not in STANDARD_COLUMNS}
    patients = [str(item.labels["patient"]) for item in old if "patient" in item.labels]
    spellings = {patient_key(patient): patient for patient in patients}
    # The first release kept 0017 and 17 apart. In such a set, each spelling keeps its own split.
    exact_spellings = {fold(patient): patient for patient in patients}
    if added := sorted(fresh[0].labels.keys() - model.keys() - set(STANDARD_COLUMNS)):
        catalogue.left_out += added
        catalogue.notes.append(
            f"Columns left out, as the set began without them: {', '.join(added)}."
        )
    for item in fresh:
        standard = {name: value for name, value in item.labels.items() if name in STANDARD_COLUMNS}
        if "patient" in standard:
            patient = str(standard["patient"])
            spelling = exact_spellings.get(fold(patient)) or spellings.get(patient_key(patient))
            standard["patient"] = spelling or patient
        for name, value in model.items():
            if type(item.labels.get(name)) is not type(value):
                held = "whole numbers from -1 up" if isinstance(value, int) else "numbers"
                raise UserError(
                    f"{out} holds {held} in its column {name}, and the new rows do not.\n"
                    "Correct them, or ingest everything into a new --out."
                )
        item.labels = standard | {name: item.labels[name] for name in model}
