"""What ingesting photographs and scans have in common: patients, splits and appending."""

import tempfile
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
from isal.isal_zlib import crc32

from hpc_retina.cluster.jobs import Recipe
from hpc_retina.cluster.outputs import SetJob
from hpc_retina.errors import UserError
from hpc_retina.ingest import source_checks
from hpc_retina.ingest.archives import Unusable, archive_stem
from hpc_retina.ingest.catalogue import Catalogue, Item
from hpc_retina.ingest.config import IngestSettings
from hpc_retina.ingest.header_patients import divided_patients, pseudonym, read_key
from hpc_retina.ingest.ledger import Layout, Ledger
from hpc_retina.ingest.recipes import Part
from hpc_retina.ingest.source_checks import SourceRecord, Stamps, TouchedFile
from hpc_retina.ingest.sources import Entry, Reader
from hpc_retina.metrics.duplicates import matches_any
from hpc_retina.store.atomic import digest
from hpc_retina.store.manifests import read_export
from hpc_retina.store.shards import open_shard, read_columns, read_header_patients, shard_paths
from hpc_retina.store.tables import settle_split

SHARD_FILES, SHARD_BYTES = 500, 256 * 10**6
_KEY = "patient key"
_PROBED_FILES = 5


@dataclass
class Ingestion(SetJob):
    """The job that makes a set from source files, or appends to one."""

    options: IngestSettings
    recipe_parts: Sequence[Part]
    catalogue: Catalogue
    """Listed once, where the command is typed."""
    layout: Layout
    key_path: Path | None

    command = "ingest"
    noun: ClassVar[str]

    @staticmethod
    @abstractmethod
    def divide(options: IngestSettings, items: Sequence[Item]) -> list[int]:
        """How many of these new items each of their shards takes."""

    @abstractmethod
    def write_part(self, index: int, path: Path) -> None:
        """Write shard `index` to `path`. Every source file must be read through `_reading`."""

    @abstractmethod
    def _conclude(self, table: pd.DataFrame, catalogue: Catalogue) -> list[str]:
        """Check the stored rows, and return sentences for the summary."""

    @abstractmethod
    def _finish_set(self, recipe: Recipe, notes: Sequence[str]) -> None:
        """Write the preview and the manifest."""

    @cached_property
    def items(self) -> list[Item]:
        return self.layout.items

    @cached_property
    def _reader(self) -> Reader:
        return Reader()

    @cached_property
    def _mask_reader(self) -> Reader:
        return Reader()

    @cached_property
    def _stamps(self) -> Stamps:
        """The change times and checksums of the files that were read for the current shard."""
        return {}

    def make(self, index: int, path: Path) -> None:
        self._stamps.clear()
        self.write_part(index, path)
        source_checks.save_stamps(self.out, path, self._stamps)

    def _reading(self, items: Sequence[Item]) -> Callable[[Entry], bytes]:
        """A function that reads any file of these items, and notes its checksum."""
        # Masks in archives are read first, or each would make the reader go back to the start.
        masks = [
            mask for item in items for page in item.pages or [item] for mask in page.masks.values()
        ]
        archived = [mask for mask in masks if mask.address is not None]
        early = dict(self._mask_reader.in_order(archived))

        def read(entry: Entry) -> bytes:
            changed_at = source_checks.change_time(entry)
            data = early[entry] if entry in early else self._reader.read(entry)
            if isinstance(data, Unusable):
                raise data
            self._stamps[entry.name] = [changed_at, crc32(data)]
            return data

        return read

    @cached_property
    def _key(self) -> bytes | None:
        if not self.key_path or (self.options.dry_run and not self.key_path.exists()):
            return None
        return read_key(self.key_path)

    @cached_property
    def _identity(self) -> dict[str, Any]:
        files = [[(entry.name, entry.size) for entry in item.files()] for item in self.items]
        identity: dict[str, Any] = {
            "files": digest(files),
            "labels": digest([item.labels for item in self.items]),
        }
        if len(batches := self.layout.ledger.batches) > 1:
            identity["batches"] = [len(batch.records) for batch in batches]
        return identity | ({_KEY: digest(self._key.hex())[:16]} if self._key else {})

    def inputs(self) -> dict[str, Any]:
        return self._identity

    def accepts_change(self, name: str, recorded: Any) -> bool:
        """Files can be added, since `lay_out` has compared every earlier one with the ledger."""
        if name in self.settings():
            return False
        other_key = name == _KEY and recorded and self._key
        return self.layout.kept_shards > 0 and not other_key

    def made_nothing(self) -> bool:
        return not (
            Ledger.read(self.out) or self.read_manifest() or any(self.out.glob("shards/*.h5"))
        )

    def finished(self) -> bool:
        """Also refuses sources that have changed, as far as a sample of them shows."""
        if self._unconfirmed_sources or not super().finished():
            return False
        manifest = self.read_manifest()
        return (
            manifest["recipe"]["inputs"] == self.inputs()
            and manifest.get("cohort", "") == self.layout.ledger.cohort
            and set(self.out.glob("shards/*.h5")) <= set(self.parts())
        )

    def _kept_shards(self) -> list[tuple[Path, list[Item]]]:
        return list(zip(self.parts(), self.layout.shards, strict=True))[: self.layout.kept_shards]

    def _touched_sources(self, record: SourceRecord) -> list[TouchedFile]:
        return [file for shard in self._kept_shards() for file in record.touched(*shard)]

    @cached_property
    def _unconfirmed_sources(self) -> int:
        """How many earlier files may have changed, and are left for the job to compare."""
        record = SourceRecord(self.out)
        touched = self._touched_sources(record)
        record.confirm(sample := source_checks.sample(touched))
        kept = self._kept_shards()
        self._probe([(s, items) for s, items in kept if s.stem not in record.shards and s.exists()])
        return len(touched) - len(sample)

    def _probe(self, shards: Sequence[tuple[Path, list[Item]]]) -> None:
        """For shards with no record of their sources, ingest a few files again and compare them."""
        files = [(shard, item) for shard, items in shards for item in items]
        small = [(s, item) for s, item in files if sum(e.size for e in item.files()) < 10**7]
        if not (probes := small[:: len(small) // _PROBED_FILES + 1]):
            return
        with tempfile.TemporaryDirectory() as scratch:
            (path,) = shard_paths(Path(scratch), 1)
            layout = Layout(self.layout.ledger, [[item for _, item in probes]], [True], 0)
            replace(self, layout=layout).write_part(0, path)
            now = _fingerprints(path)
        before = {k: v for shard in dict(probes) for k, v in _fingerprints(shard).items()}
        compared = [source for source in now if source in before]
        other = [name for name in compared if not matches_any([now[name]], [before[name]])[0]]
        if len(other) > len(compared) / 2:  # one alone may be a file that is now read differently
            raise source_checks.changed_source(self.out, other[0], certain=False)

    def prepare(self) -> None:
        super().prepare()
        kept = [shard for shard, _ in self._kept_shards()]
        if kept:  # any later shards are of an append that was given up
            for shard in set(self.out.glob("shards/*.h5")) - set(kept):
                shard.unlink()
        SourceRecord(self.out).save(kept)
        self.layout.ledger.write(self.out)

    def shard_count(self) -> int:
        return len(self.layout.shards)

    def _counts(self) -> str:
        old = sum(len(b.records) for b in self.layout.ledger.batches if b.finished)
        if 0 < old < len(self.items):
            return f"Appending {len(self.items) - old:,} files to the set's {old:,}"
        if old and self._unconfirmed_sources:
            return f"Checking {old:,} files, since some have been copied or touched after ingest"
        return f"Ingesting {len(self.items):,} files"

    def _person(self, header_patient: str) -> str:
        return pseudonym(header_patient, self._key) if self._key else ""

    def _row(
        self, shard: int, item: Item, header_patient: str, standard: Mapping[str, Any]
    ) -> dict[str, Any]:
        """An item's columns. `standard` gives the first ones, with their values if unlabelled."""
        labels: dict[str, Any] = dict(item.labels)
        patient = labels.pop("patient", "") or self._person(header_patient) or item.fallback.patient
        official = labels.pop("split", None)
        return {
            "id": item.id,
            "patient": patient or item.id,
            "split": settle_split(patient or item.id, official, self.layout.val_is_given[shard]),
            **standard,
            **labels,
            "patient_known": bool(patient),
            "source": item.entry.name,
        }

    def _synthetic_origin(self) -> dict[str, Any] | None:
        """If a source is the export of a synthetic set, or its `images` folder, what that says."""
        places = [place for path in self.options.sources for place in (path, path.parent)]
        for place in dict.fromkeys(places):
            if origin := (read_export(place) or {}).get("synthetic"):
                return {**origin, "run": "."}  # its run is unknown, and so are that run's patients
        return None

    def finish(self, recipe: Recipe) -> None:
        # Each stage frees what it read. Together they would take gigabytes for a million files.
        self._confirm_sources()
        notes = self._audit_rows()
        if notes is not None:
            for batch in self.layout.ledger.batches:
                batch.finished = True
            self.layout.ledger.write(self.out)
        self._finish_set(recipe, notes or [])

    def _confirm_sources(self) -> None:
        record = SourceRecord(self.out)
        record.confirm(self._touched_sources(record))
        record.save(self.parts())

    def _audit_rows(self) -> list[str] | None:
        """Check the stored rows, and return sentences for the summary. None if there is no row."""
        tables, people = [], {}
        for shard in self.parts():
            with open_shard(shard) as file:
                if len(table := read_columns(file)):
                    tables.append(table)
                people.update(read_header_patients(file))
        if not tables:
            return None
        table = pd.concat(tables, ignore_index=True)
        tables.clear()
        self._check_every_source_is_used(set(table["source"]))
        stated = {item.entry.name for item in self.items if item.patient_stated}
        problems = self.catalogue.problems + divided_patients(table, people, stated)
        return self._conclude(table, replace(self.catalogue, problems=problems))

    def _check_every_source_is_used(self, stored: set[str]) -> None:
        # A file that is given by name is skipped like any other.
        single = {path for path in self.options.sources if not archive_stem(path.name)}
        items = [item for item in self.items if item.entry.files[0] not in single]
        used = Counter(item.entry.source for item in items if item.entry.name in stored)
        appending = len(self.layout.ledger.batches) > 1
        for item in items:
            if not used[item.entry.source]:
                raise UserError(
                    f"No image is usable in the source that holds {item.entry.name}.\n"
                    "Ingest it alone to see the reasons, or leave it out"
                    + ("." if appending else ", into a new --out.")
                )


def _fingerprints(shard: Path) -> dict[str, str]:
    """By source file. Photographs without a circle are left out: their crop may have changed."""
    with open_shard(shard) as file:
        rows = read_columns(file).to_dict("records")
    usable = [row for row in rows if row["fingerprint"] and row.get("circle_found", True)]
    return {row["source"]: row["fingerprint"] for row in usable}
