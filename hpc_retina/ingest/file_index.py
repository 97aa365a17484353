"""Finding the files that a name in a table or a recipe refers to."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from hpc_retina.ingest.sources import Entry, fold, split_suffix

Folders = tuple[str, ...]


class Match(NamedTuple):
    """The files that a name can mean, and how much of its path they share."""

    entries: list[Entry]
    root: Folders
    """The name's leading folders, which the files' paths lack."""
    shared: Folders
    """The name's other folders, in which the files' paths end."""


class FileIndex:
    """An index of files by stem and folder.

    A look-up takes no longer when every patient's folder holds the same names.
    """

    def __init__(self, entries: Collection[Entry]) -> None:
        self._by_stem: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            self._by_stem[name_key(entry.stem)].append(entry)
        self._folders = {entry.folders[-1] for entry in entries}
        self._by_parent: dict[tuple[str, Folders], dict[str, list[Entry]]] = {}
        self._spelt: dict[tuple[Folders, str, str], list[Entry]] = {}

    def within(self, folders: Folders, stem: str) -> list[Entry]:
        """The files with this stem whose folders end in `folders`."""
        key = name_key(stem)
        entries = self._by_stem.get(key, [])
        for depth, folder in enumerate(reversed(folders)):
            if len(entries) < 2:
                return [e for e in entries if tuple(e.folders[-len(folders) :]) == folders]
            place = key, folders[len(folders) - depth :]
            if place not in self._by_parent:
                parents = self._by_parent[place] = defaultdict(list[Entry])
                for entry in entries:
                    parents["".join(entry.folders[-depth - 1 : -depth or None])].append(entry)
            entries = self._by_parent[place].get(folder, [])
        return entries

    def find(self, text: str) -> Match:
        """The files with the stem of `text`, narrowed by its folders, suffix and letter case."""
        path, suffix = split_suffix(text.replace("\\", "/"))
        *steps, stem = path.split("/")
        folders = tuple(fold(step) for step in steps if step not in ("", ".", ".."))
        cut, entries = len(folders), self.within((), stem)
        while cut and (nearer := self.within(folders[cut - 1 :], stem)):
            cut, entries = cut - 1, nearer
        root, shared = folders[:cut], folders[cut:]
        if root and not shared and root[-1] in self._folders:
            return Match([], root, shared)
        if len(entries) > 1:
            if (shared, stem, suffix) not in self._spelt:
                entries = [entry for entry in entries if fold(entry.stem) == fold(stem)] or entries
                entries = [entry for entry in entries if entry.suffix == suffix] or entries
                entries = [entry for entry in entries if entry.stem == stem] or entries
                self._spelt[shared, stem, suffix] = entries
            entries = self._spelt[shared, stem, suffix]
        return Match(entries, root, shared)

    def find_column(self, texts: Sequence[str]) -> list[list[Entry]]:
        """The files that each cell of a column can mean.

        Paths may come from another machine, and the rows that match show where they begin. So the
        row of a missing folder is not matched to the same name in another folder.
        """
        matches = [self.find(text) for text in texts]
        roots = {match.root for match in matches if match.shared}
        return [
            [] if any(match.root[:n] in roots for n in range(len(match.root))) else match.entries
            for match in matches
        ]


def name_key(stem: str) -> str:
    """A stem for comparison: spreadsheets turn 007 into 7 or 7.0, and pasted spaces vary."""
    return re.sub(r"^0*(\d+)(\.0)?$", r"\1", " ".join(fold(stem).split()))
