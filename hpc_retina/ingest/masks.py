"""Finding the masks that a recipe gives each file."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate

from hpc_retina.errors import UserError
from hpc_retina.ingest.file_index import FileIndex
from hpc_retina.ingest.names import pattern_groups
from hpc_retina.ingest.recipes import Part
from hpc_retina.ingest.sources import Entry, fold, split_suffix


def pair_masks(
    entries: Sequence[Entry], part: Part, index: FileIndex
) -> dict[Entry, dict[str, Entry]]:
    """The photographs among `entries`, each with its masks."""
    seekers: dict[tuple[str, str, str], list[Entry]] = defaultdict(list)
    for entry in entries if part.masks else ():
        fields = {"stem": entry.stem, **pattern_groups(entry, part.pattern)}
        for name, template in part.masks.items():
            with suppress(KeyError):  # the pattern does not fit this name
                path = template.file.removesuffix(".*").format_map(fields)
                folders, _, file = path.rpartition("/")
                seekers[name, fold(folders), fold(file)].append(entry)
    candidates = {}
    for (name, folders, file), photographs in seekers.items():
        exact = tuple(re.split(r"[^/]*[*?[][^/]*", folders)[-1].split("/"))
        fitting = index.within(tuple(filter(None, exact)), split_suffix(file)[0])
        fitting = [other for other in fitting if not folders or other.matches(f"{folders}/*")]
        selves = set(photographs) if set(photographs) <= set(fitting) else set()
        candidates[name, folders, file] = [other for other in fitting if other not in selves]
    drawn = {other for offered in candidates.values() for other in offered}
    masks: dict[Entry, dict[str, Entry]] = {entry: {} for entry in entries if entry not in drawn}
    for key, offered in candidates.items():
        name, owners = key[0], dict[Entry, Entry]()
        for entry, mask in _nearest(name, [e for e in seekers[key] if e in masks], offered):
            if owners.setdefault(mask, entry) != entry and "{stem}" in part.masks[name].file:
                raise UserError(
                    f"The mask {mask.name} could belong to {owners[mask].name} or {entry.name}.\n"
                    "Put its folder in the recipe's pattern."
                )
            masks[entry][name] = mask
    return {
        e: {name: paired[name] for name in part.masks if name in paired}
        for e, paired in masks.items()
    }


def _nearest(
    name: str, photographs: Sequence[Entry], masks: Sequence[Entry]
) -> Iterator[tuple[Entry, Entry]]:
    """Pair each photograph with the mask with which it shares the most folders."""
    if not masks:
        return
    above = {photograph: _above(photograph) for photograph in photographs}
    occupied = {folder for folders in above.values() for folder in folders}
    offered = defaultdict(list)
    for mask in masks:
        offered[next((f for f in _above(mask) if f in occupied), "")].append(mask)
    for photograph, folders in above.items():
        nearest = next((offered[folder] for folder in folders if folder in offered), [])
        if len(nearest) > 1:
            raise UserError(
                f"The {name} mask of {photograph.name} could be {nearest[0].name} or "
                f"{nearest[1].name}.\nPut its folder in the recipe's pattern."
            )
        if nearest:
            yield photograph, nearest[0]


def _above(entry: Entry) -> list[str]:
    """The paths of the folders that hold it, innermost first."""
    return list(accumulate(entry.folders, "{}/{}".format))[::-1]
