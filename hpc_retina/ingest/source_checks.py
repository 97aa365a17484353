"""Noticing that a source file holds other pixels than it did, under the same name and size.

Workers record each file's change time and CRC-32 as they read it. A later command reads again only
the files whose change time differs.
"""

import shutil
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from isal.isal_zlib import crc32

from hpc_retina.errors import UserError
from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.catalogue import Item
from hpc_retina.ingest.sources import Entry, Reader
from hpc_retina.store.formats import read_versioned, write_versioned
from hpc_retina.store.manifests import JOB

SOURCE_CHECKSUMS = "source_checksums.json"
_MAX_SAMPLE_FILES = 200
_MAX_SAMPLE_BYTES = 50 * 10**6

Stamps = dict[str, list[int]]
"""By a file's name: its change time in nanoseconds, and the CRC-32 of its content."""


def change_time(entry: Entry) -> int:
    """Unlike the modification time, this is renewed by every way of copying or replacing a file."""
    return max(file.stat().st_ctime_ns for file in entry.files)


def files_of(items: Iterable[Item]) -> list[Entry]:
    return list(dict.fromkeys(entry for item in items for entry in item.files()))


def save_stamps(out: Path, shard: Path, stamps: Stamps) -> None:
    """Leave a worker's record of one shard's sources for `SourceRecord` to collect."""
    write_versioned(_pending(out) / f"{shard.stem}.json", "sources", {"files": stamps}, indent=None)


def changed_source(out: Path, name: str, certain: bool = True) -> UserError:
    doubt = "" if certain else ", or an earlier release misread it"
    return UserError(
        f"{out} was made in another way: {name} has the same name and size as before, but other "
        f"content{doubt}.\nFiles can only be added to a set. Put it back, or choose a new --out."
    )


@dataclass(frozen=True)
class TouchedFile:
    """A source file that may have changed since it was read, and its record."""

    entry: Entry
    stamp: list[int]


class SourceRecord:
    """What the source files of each shard of the set `out` held when the shard was made."""

    def __init__(self, out: Path) -> None:
        self._out, file = out, out / SOURCE_CHECKSUMS
        self.shards: dict[str, Stamps] = {}
        if file.exists():
            self.shards = read_versioned(file, "sources")["shards"]
        for part in _pending(out).glob("[0-9]*.json"):
            self.shards[part.stem] = read_versioned(part, "sources")["files"]

    def touched(self, shard: Path, items: Sequence[Item]) -> list[TouchedFile]:
        """The shard's files that have been written, copied or moved since they were read."""
        stamps = self.shards.get(shard.stem, {})
        return [
            TouchedFile(entry, stamps[entry.name])
            for entry in files_of(items)
            if entry.name in stamps and change_time(entry) != stamps[entry.name][0]
        ]

    def confirm(self, files: Sequence[TouchedFile]) -> None:
        """Read these files, and refuse one that has changed."""
        with closing(Reader()) as reader:
            for file in sorted(files, key=lambda file: (file.entry.files, file.entry.address or 0)):
                changed_at = change_time(file.entry)
                try:
                    same = crc32(reader.read(file.entry)) == file.stamp[1]
                except Unusable as reason:
                    raise UserError(f"{file.entry.name} can no longer be read: {reason}.") from None
                if not same:
                    raise changed_source(self._out, file.entry.name)
                file.stamp[0] = changed_at

    def save(self, shards: Sequence[Path]) -> None:
        content = {path.stem: self.shards[path.stem] for path in shards if path.stem in self.shards}
        write_versioned(self._out / SOURCE_CHECKSUMS, "sources", {"shards": content}, indent=None)
        shutil.rmtree(_pending(self._out), ignore_errors=True)


def sample(files: Sequence[TouchedFile]) -> list[TouchedFile]:
    """Evenly spaced files, few and small enough to read on a login node."""
    mean_bytes = sum(file.entry.size for file in files) // max(len(files), 1) + 1
    count = min(len(files), _MAX_SAMPLE_FILES, _MAX_SAMPLE_BYTES // mean_bytes)
    return [files[number * len(files) // count] for number in range(count)]


def _pending(out: Path) -> Path:
    return out / JOB / "sources"
