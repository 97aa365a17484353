"""Ingesting OCT scans: every B-scan is kept, at its own size."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from hpc_retina.cluster.jobs import Recipe
from hpc_retina.errors import UserError
from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.audit import audit_scans
from hpc_retina.ingest.catalogue import Catalogue, Item
from hpc_retina.ingest.config import IngestSettings
from hpc_retina.ingest.job import SHARD_BYTES, SHARD_FILES, Ingestion
from hpc_retina.ingest.oct.files import read_item
from hpc_retina.ingest.oct.frames import Reading
from hpc_retina.store.bscans import fingerprint
from hpc_retina.store.tables import UNKNOWN
from hpc_retina.store.volumes import Spacing, VolumeWriter, finish_volume_set, write_volume_shard

_STORED_PER_BYTE = {"vol": 0.55, "mat": 1.5, "png": 2.5, "jpg": 8, "jpeg": 8}


class ScanIngestion(Ingestion):
    noun = "scan"

    @staticmethod
    def divide(options: IngestSettings, items: Sequence[Item]) -> list[int]:
        counts, size = [0], 0
        for item in items:
            size += item.entry.size
            full = counts[-1] == (options.shard_size or SHARD_FILES)
            if full or (counts[-1] and not options.shard_size and size > SHARD_BYTES):
                counts, size = [*counts, 0], item.entry.size
            counts[-1] += 1
        return counts

    def settings(self) -> dict[str, Any]:
        said = [
            part.oct and part.oct.model_dump(mode="json", exclude_defaults=True)
            for part in self.recipe_parts
        ]
        facts = {name: value for own in said for name, value in (own or {}).items()}
        parts = [own or {} for own in said]
        return {
            "modality": "oct",
            "shard_size": self.options.shard_size,
            "oct": facts if all(own == facts for own in parts) else parts,
            "single_pictures": any(own is not None for own in said),
        }

    def plan(self) -> list[str]:
        return [f"{self._counts()}, as OCT scans."]

    def estimate(self) -> tuple[int, int]:
        entries = [one.entry for item in self.items for one in item.pages or [item]]
        stored = sum(entry.size * _STORED_PER_BYTE.get(entry.suffix, 1) for entry in entries)
        return round(stored), self.shard_count() + 4

    @cached_property
    def _graded(self) -> dict[str, int]:
        """The standard columns of photographs, as far as the set's first files had them."""
        first = self.layout.ledger.batches[0].records
        names = ("quality", "dr_grade")
        return {name: UNKNOWN for name in names if any(name in one["labels"] for one in first)}

    def write_part(self, index: int, path: Path) -> None:
        read = self._reading(self.layout.shards[index])
        with write_volume_shard(path) as shard:
            for item in self.layout.shards[index]:
                recipe = self.recipe_parts[item.part].oct
                try:
                    self._store(shard, index, item, read_item(item, recipe, read, shard.skip))
                except Unusable as reason:
                    shard.skip(item.entry.name, str(reason))
                    for entry in item.files()[1:]:
                        shard.skip(entry.name, "its scan was skipped")

    def _store(self, shard: VolumeWriter, index: int, item: Item, readings: list[Reading]) -> None:
        dropped = {"laterality", *Spacing._fields, *{"quality", "dr_grade"} - self._graded.keys()}
        if len({reading.header_patient for reading in readings}) > 1:
            dropped.add("patient")  # a name or a row can stand for only one of them
        labels = {name: value for name, value in item.labels.items() if name not in dropped}
        for number, (volume, patient, _) in enumerate(readings, 1):
            assert volume.bscans is not None
            row = self._row(index, replace(item, labels=labels), patient, self._graded)
            row["fingerprint"] = fingerprint(volume.bscans)
            name = item.id if len(readings) == 1 else f"{item.id}#{number}"
            if name != item.id and name in self._ids:
                raise UserError(
                    f"{name} would name a file and a scan in {item.entry.name}. Rename one."
                )
            shard.add(replace(volume, id=name, row=row))
            if person := self._person(patient):
                shard.header_patients[name] = person

    @cached_property
    def _ids(self) -> set[str]:
        return {item.id for item in self.items}

    def _conclude(self, table: pd.DataFrame, catalogue: Catalogue) -> list[str]:
        said = {item.entry.name: item.labels.get("laterality") for item in self.items}
        problems = [
            ("eye differs", str(row.source), f"{row.id} is of a {row.laterality} eye")
            for row in table.itertuples()
            if said[str(row.source)] not in (None, row.laterality)
        ]
        catalogue = replace(catalogue, problems=catalogue.problems + problems)
        return audit_scans(self.out, table, catalogue)

    def _finish_set(self, recipe: Recipe, notes: Sequence[str]) -> None:
        skipped = self.catalogue.skipped
        finish_volume_set(self.out, self.parts(), recipe, notes=notes, skipped=skipped)
