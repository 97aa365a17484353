"""Splits that the user gives, by table, recipe or folder, made to hold for whole patients."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from hpc_retina.errors import UserError
from hpc_retina.ingest.catalogue import Catalogue, EarlierSet, Item
from hpc_retina.ingest.names import split_of_folder
from hpc_retina.ingest.recipes import Part
from hpc_retina.store.tables import SPLITS


def assign_splits(catalogue: Catalogue, parts: Sequence[Part], earlier: EarlierSet) -> None:
    """Give all of a patient's items the split that one of them was given. The rest are hashed."""
    patients: dict[object, list[Item]] = defaultdict(list)
    for item in catalogue.items:
        patients[item.labels.get("patient") or item.fallback.patient or item.entry].append(item)
    for items in patients.values():
        _share_stated_split(items)
    by_folder = all(part.split_by_folder and not part.split for part in parts)
    rest = [items for items in patients.values() if not any("split" in i.labels for i in items)]
    if by_folder and rest:
        _split_by_folder(catalogue, rest, earlier.began_without_splits)


def _share_stated_split(items: Sequence[Item]) -> None:
    splits = {item.labels["split"]: item for item in items if "split" in item.labels}
    if len(splits) > 1 and "patient" not in items[0].labels:
        return  # the files' headers may tell them apart
    if len(splits) > 1:
        places = " and ".join(f"{item.entry.name} is in {split}" for split, item in splits.items())
        raise UserError(
            f"Patient {items[0].labels['patient']} would be in two splits: {places}.\n"
            "Give them one split, or give none, so that the set is split by patient."
        )
    for item in items if splits else ():
        item.labels["split"] = next(iter(splits))


def _split_by_folder(
    catalogue: Catalogue, patients: Sequence[Sequence[Item]], hash_train: bool
) -> None:
    """A patient in several folders goes to the most held-out one, so that nothing leaks.

    With `hash_train`, the set was hashed when `train` was its only folder, and stays so.
    """
    folders = {item.entry: split_of_folder(item.entry) for item in catalogue.items}
    counts = Counter(folders.values())
    if len(counts) == 1 or not (counts["val"] or counts["test"]):
        return
    moved = []
    for items in patients:
        named = {folders[item.entry] for item in items} - {"", "train" if hash_train else ""}
        for item in items if named else ():
            item.labels["split"] = max(named, key=SPLITS.index)
            if folders[item.entry] not in ("", item.labels["split"]):
                moved.append(item)
    sizes = ", ".join(f"{counts[split]:,} {split}" for split in SPLITS if counts[split])
    catalogue.notes.append(
        f"Splits read from folders: {sizes}. To ignore the folders, pass --no-split-by-folder."
    )
    for item in moved:
        detail = f"moved from {folders[item.entry]} to {item.labels['split']}"
        catalogue.problems.append(("patient in two folders", item.entry.name, detail))
