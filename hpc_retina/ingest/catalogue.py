"""The catalogue: everything that is known about the photographs or scans before one is opened."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, count

from hpc_retina.ingest.label_values import Value
from hpc_retina.ingest.names import PatientAndEye
from hpc_retina.ingest.sources import Entry, fold, split_suffix


@dataclass(slots=True)
class Item:
    """One photograph or scan to ingest, with its labels and masks."""

    entry: Entry
    labels: dict[str, Value]
    """A standard column is missing where it is unknown. `split` is a split that was given."""
    masks: dict[str, Entry]
    id: str = ""
    part: int = 0
    """The index of its part in the recipe."""
    pages: list["Item"] = field(default_factory=list)
    """The B-scans, if it is a folder of them."""
    patient_stated: bool = False
    """Whether a table or the user's own pattern gives its patient, and not a guess."""
    fallback: PatientAndEye = field(default_factory=PatientAndEye)
    """What its name suggests, for use if the file's header says nothing."""

    def files(self) -> list[Entry]:
        pages = (entry for page in self.pages for entry in page.files())
        return [self.entry, *self.entry.companions, *self.masks.values(), *pages]


@dataclass
class Catalogue:
    """The items to ingest, and what the summary must say about them."""

    items: list[Item] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)
    problems: list[tuple[str, str, str]] = field(default_factory=list)
    """Problems with labels: their kind, the file or row, and details."""
    notes: list[str] = field(default_factory=list)
    noun: str = "photograph"
    left_out: list[str] = field(default_factory=list)
    """The columns of the tables that the set does not keep."""


@dataclass(frozen=True)
class EarlierSet:
    """What a set that is being repeated or appended to has settled. The default is a new set."""

    columns: Mapping[str, bool] = field(default_factory=dict)
    """For each further column that it has met, whether it keeps it."""
    patients: Collection[str] = ()
    """Its patients, as it spells them."""
    began_without_splits: bool = False
    first_rules: bool = False
    """Whether it was made when only names such as `17_left` gave a patient. Its files are still
    read in that way, so that no id or split changes."""
    folders: Collection[str] = ()
    """Names of folders that it holds files of, to be listed even if they are runs or exports."""


def name_items(items: Sequence[Item], earlier: Iterable[str]) -> None:
    """Give each item an id that differs from the others and from the `earlier` ids.

    An id is the file's stem, with as many folders as it takes, and then the suffix or a number.
    """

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
