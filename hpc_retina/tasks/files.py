"""`--files`: apply a model to photographs where they lie, and write results under their names."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from itertools import chain, count
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from hpc_retina.cluster.jobs import ArrayJob, Recipe
from hpc_retina.cluster.outputs import TABLE
from hpc_retina.errors import UserError
from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.fundus.reading import read_photograph
from hpc_retina.ingest.sources import (
    SCAN_SUFFIXES,
    Entry,
    Listing,
    Reader,
    fold,
    list_sources,
    split_suffix,
)
from hpc_retina.report.wording import counted
from hpc_retina.store.atomic import digest
from hpc_retina.store.formats import read_versioned, write_versioned
from hpc_retina.store.manifests import JOB, SET
from hpc_retina.store.tables import write_csv
from hpc_retina.tasks.apply import UsesRun
from hpc_retina.tasks.source_photograph import SourceFile
from hpc_retina.training.devices import thread_map
from hpc_retina.training.models import ModelT

SKIPPED = "skipped.csv"
Row = Mapping[str, Any]

_WANTED_PARTS, _MIN_PART, _MAX_PART = 32, 4, 200
_FILES_AT_ONCE = 4


class FilesJob(UsesRun[ModelT], ArrayJob):
    """Calls `process` on each photograph of `options.files`, and writes a table of the results.

    Each part records the rows, the skipped files and the written files of some photographs.
    """

    manifest = "outputs.json"
    unit = "parts"
    table: ClassVar[str] = TABLE

    @abstractmethod
    def process(self, photo: SourceFile) -> Row:
        """Write one photograph's results, and return its columns, or raise `Unusable`.

        Several threads call this at once.
        """

    def decode_size(self) -> int | None:
        """For a job that writes no picture: the largest `crop` that it takes."""
        return None

    def output_bytes(self, entry: Entry) -> int:
        """Roughly how much is written for one photograph."""
        return 0 if self.decode_size() else entry.size

    def conclude(self) -> list[str]:
        """Write any report from `rows`, and return sentences for the summary."""
        return []

    @cached_property
    def listing(self) -> Listing:
        return _list_photographs(self.options.files, self.out)

    def __getstate__(self) -> dict[str, Any]:
        """The listing travels too, so that all tasks work on the same files."""
        listed = {"listing": self.listing} if "listing" in vars(self) else {}
        return super().__getstate__() | listed

    @cached_property
    def _identity(self) -> dict[str, str]:
        files = digest([(entry.name, entry.size) for entry in self.listing.images])
        return {"model": self.run.identity, "files": files}

    @cached_property
    def _part_size(self) -> int:
        return min(max(len(self.listing.images) // _WANTED_PARTS, _MIN_PART), _MAX_PART)

    @cached_property
    def _stems(self) -> list[str]:
        return output_stems([entry.name for entry in self.listing.images])

    def inputs(self) -> dict[str, Any]:
        self.check(self.model)
        return self._identity

    def parts(self) -> Sequence[Path]:
        # In job/, where they meet no result's name. That folder outlasts a change of settings.
        folder = self.out / JOB / f"parts-{digest([self._identity, self.settings()])[:12]}"
        total = math.ceil(len(self.listing.images) / self._part_size)
        return [folder / f"{index:05}.json" for index in range(total)]

    def plan(self) -> list[str]:
        return [f"Reading {counted(len(self.listing.images), 'file')}."]

    def estimate(self) -> tuple[int, int]:
        sizes = [self.output_bytes(entry) for entry in self.listing.images]
        return sum(sizes), len(self.parts()) + int(np.count_nonzero(sizes)) + 3

    def make(self, index: int, path: Path) -> None:
        numbers = range(len(self.listing.images))[index * self._part_size :][: self._part_size]
        files = ((number, self._read(self.listing.images[number])) for number in numbers)
        _ = self.model_on_device, self._stems  # computed once, before the threads start
        part: dict[str, list[Any]] = {"numbers": [], "rows": [], "skipped": [], "written": []}
        with closing(thread_map(lambda file: self._apply(*file), files, _FILES_AT_ONCE)) as results:
            for result in results:
                for key, values in result.items():
                    part[key] += values
        write_versioned(path, "part", part, indent=None)

    @cached_property
    def _reader(self) -> Reader:
        return Reader()

    def _read(self, entry: Entry) -> bytes | Unusable:
        try:
            return self._reader.read(entry)
        except Unusable as reason:
            return reason

    def _apply(self, number: int, data: bytes | Unusable) -> dict[str, list[Any]]:
        entry, stem = self.listing.images[number], self._stems[number]
        try:
            if isinstance(data, Unusable):
                raise data
            photograph, field = read_photograph(data, self.decode_size())
            suffix = entry.name.rpartition(".")[2]
            photo = SourceFile(photograph.image, field, self.out, stem, suffix, data)
            columns = self.process(photo)
        except Unusable as reason:
            return {"skipped": [(entry.name, str(reason))]}
        outputs = {"outputs": "; ".join(photo.written)} if photo.written else {}
        row = {"source": entry.name, **columns, **outputs, "circle_found": not field.is_fallback}
        return {"numbers": [number], "rows": [row], "written": photo.written}

    def _read_parts(self) -> Iterator[dict[str, Any]]:
        return (read_versioned(path, "part") for path in self.parts())

    def rows(self) -> Iterator[pd.DataFrame]:
        """The table, a part at a time, indexed by each file's place in `listing.images`."""
        parts = (part for part in self._read_parts() if part["rows"])
        return (pd.DataFrame(part["rows"], index=part["numbers"]) for part in parts)

    def _incomplete_parts(self) -> list[Path]:
        """The parts of which a result has been deleted since."""
        return [
            path
            for path in (self.out / JOB).glob("parts-*/*.json")
            if not all(
                (self.out / name).exists() for name in read_versioned(path, "part")["written"]
            )
        ]

    def finished(self) -> bool:
        manifest = self.read_manifest()
        tables = all((self.out / name).exists() for name in manifest.get("files", ()))
        return bool(manifest) and tables and not self._incomplete_parts()

    def prepare(self) -> None:
        for path in [*self._incomplete_parts(), self.out / self.manifest]:
            path.unlink(missing_ok=True)

    def finish(self, recipe: Recipe) -> None:
        skipped, done = list(self.listing.skipped), 0
        for part in self._read_parts():
            skipped += part["skipped"]
            done += len(part["rows"])
        if not done:
            raise UserError("No photograph is usable (first: {}: {}).".format(*skipped[0]))
        write_csv(self.out / SKIPPED, pd.DataFrame(skipped, columns=["source", "reason"]))
        write_csv(self.out / self.table, self.rows())
        summary = [
            f"{self.out}: results for {counted(done, 'photograph')}, listed in {self.table}."
        ]
        if skipped:
            summary.append(f"Files skipped: {len(skipped):,}; {SKIPPED} gives each reason.")
        summary += self.conclude()
        files = sorted(path.name for path in self.out.iterdir() if path.suffix in (".csv", ".html"))
        facts = {"kind": "files", "count": done, "skipped": len(skipped), "summary": summary}
        write_versioned(
            self.out / self.manifest, "result", {**facts, "files": files, "recipe": recipe}
        )

    def summary(self) -> list[str]:
        return list(self.read_manifest()["summary"])


def _list_photographs(sources: Sequence[Path], out: Path) -> Listing:
    for source in sources:
        if (source / SET).is_file():
            raise UserError(f"{source} is a set. Give it as --data, not as --files.")
    listing = list_sources(sources, out)
    scans = [entry for entry in listing.images if entry.suffix in SCAN_SUFFIXES]
    listing.skipped += [
        (entry.name, "it is an OCT file: ingest it, and use --data") for entry in scans
    ]
    listing.images = [entry for entry in listing.images if entry.suffix not in SCAN_SUFFIXES]
    listing.tables = []
    if empty := set(range(len(listing.sources))) - {entry.source for entry in listing.images}:
        first = " (first skipped: {}: {})".format(*listing.skipped[0]) if listing.skipped else ""
        raise UserError(
            f"{listing.sources[min(empty)]} holds no photograph{first}.\nCheck the path."
        )
    return listing


def output_stems(names: Sequence[str]) -> list[str]:
    """For each file, its results' path without a suffix. No two are equal, in any letter case.

    Where two files differ only in their suffix, both keep it. Any further clash gets `~2`.
    """
    stems = [split_suffix(name)[0] for name in names]
    uses, taken = Counter(map(fold, stems)), set[str]()
    for index, (name, stem) in enumerate(zip(names, stems, strict=True)):
        wanted = stem if uses[fold(stem)] == 1 else name
        if fold(wanted).startswith(f"{JOB}/"):  # the job's own folder
            wanted = wanted.replace("/", "~2/", 1)
        candidates = chain([wanted], (f"{wanted}~{number}" for number in count(2)))
        stems[index] = next(candidate for candidate in candidates if fold(candidate) not in taken)
        taken.add(fold(stems[index]))
    return stems
