"""Finding the masks that a recipe gives each file."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate

from hpc_retina.errors import UserError
from hpc_retina.ingest.labels import FileIndex
from hpc_retina.ingest.patients import name_fields
from hpc_retina.ingest.recipes import Part
from hpc_retina.ingest.sources import Entry, fold, split_suffix


def pair_masks(
    entries: Sequence[Entry], part: Part, index: FileIndex
) -> dict[Entry, dict[str, Entry]]:
    """The photographs among `entries`, each with its masks."""
    askers: dict[tuple[str, str, str], list[Entry]] = defaultdict(list)
    for entry in entries if part.masks else ():
        fields = {"stem": entry.stem, **name_fields(entry, part.pattern)}
        for name, template in part.masks.items():
            with suppress(KeyError):  # the pattern does not fit this name
                folders, _, file = template.removesuffix(".*").format_map(fields).rpartition("/")
                askers[name, fold(folders), fold(file)].append(entry)
    offers = {}
    for (name, folders, file), own in askers.items():
        exact = tuple(re.split(r"[^/]*[*?[][^/]*", folders)[-1].split("/"))
        found = index.within(tuple(filter(None, exact)), split_suffix(file)[0])
        found = [mask for mask in found if not folders or mask.matches(f"{folders}/*")]
        selves = set(own) if set(own) <= set(found) else set()
        offers[name, folders, file] = [mask for mask in found if mask not in selves]
    drawn = {mask for found in offers.values() for mask in found}
    masks: dict[Entry, dict[str, Entry]] = {entry: {} for entry in entries if entry not in drawn}
    for key, found in offers.items():
        name, owners = key[0], dict[Entry, Entry]()
        for entry, mask in _nearest(name, [e for e in askers[key] if e in masks], found):
            if owners.setdefault(mask, entry) != entry and "{stem}" in part.masks[name]:
                raise UserError(
                    f"The mask {mask.name} could belong to {owners[mask].name} or {entry.name}.\n"
                    "Put its folder in the recipe's pattern."
                )
            masks[entry][name] = mask
    return {e: {name: own[name] for name in part.masks if name in own} for e, own in masks.items()}


def _nearest(
    name: str, photographs: Sequence[Entry], masks: Sequence[Entry]
) -> Iterator[tuple[Entry, Entry]]:
    """Pairs that share more folders with one another than either does with another file."""
    if not masks:
        return
    above = {photograph: _above(photograph) for photograph in photographs}
    occupied = {folder for folders in above.values() for folder in folders}
    offered = defaultdict(list)
    for mask in masks:
        offered[next((f for f in _above(mask) if f in occupied), "")].append(mask)
    for photograph, folders in above.items():
        found = next((offered[folder] for folder in folders if folder in offered), [])
        if len(found) > 1:
            raise UserError(
                f"The {name} mask of {photograph.name} could be {found[0].name} or "
                f"{found[1].name}.\nPut its folder in the recipe's pattern."
            )
        if found:
            yield photograph, found[0]


def _above(entry: Entry) -> list[str]:
    """The paths of the folders that hold it, innermost first."""
    return list(accumulate(entry.folders, "{}/{}".format))[::-1]
