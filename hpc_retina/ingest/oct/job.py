"""Ingesting OCT scans: every B-scan is kept, at its own size."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from hpc_retina.cluster.jobs import Recipe
from hpc_retina.config.base import flag
from hpc_retina.errors import UserError
from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.audit import audit_scans
from hpc_retina.ingest.catalogue import Catalogue, Item
from hpc_retina.ingest.config import IngestSettings
from hpc_retina.ingest.job import SHARD_BYTES, SHARD_FILES, Ingestion
from hpc_retina.ingest.oct.files import read_item, require_libraries
from hpc_retina.ingest.oct.formats import format_of
from hpc_retina.ingest.oct.frames import Reading
from hpc_retina.ingest.oct.scan_facts import check_table_facts, flag_holds
from hpc_retina.store.bscans import fingerprint
from hpc_retina.store.patient_ids import patient_key
from hpc_retina.store.shards import open_shard
from hpc_retina.store.tables import UNKNOWN
from hpc_retina.store.volumes import (
    VISIT_DAYS,
    Spacing,
    VolumeWriter,
    finish_volume_set,
    read_flag_counts,
    write_volume_shard,
)

_GRADE_COLUMNS = ("quality", "dr_grade")
_DATE_SHIFTS = 10**9


def check_scan_files(options: IngestSettings, items: Sequence[Item]) -> None:
    """Refuse, before any work starts, what shows without opening a file."""
    require_libraries(items)
    check_table_facts(items)
    if options.by_folder and not any(item.pages for item in items):
        raise UserError(
            "--by-folder stacks the pictures in each folder, and the sources hold none.\n"
            "Leave it out."
        )


class ScanIngestion(Ingestion):
    """Makes a set of OCT volumes. A file can give several, such as the series of an E2E."""

    noun = "scan"

    @staticmethod
    def divide(options: IngestSettings, items: Sequence[Item]) -> list[int]:
        counts = [0]
        shard_bytes = 0
        for item in items:
            item_bytes = _size_of(item)
            too_large = not options.shard_size and shard_bytes + item_bytes > SHARD_BYTES
            if counts[-1] == (options.shard_size or SHARD_FILES) or (counts[-1] and too_large):
                counts.append(0)
                shard_bytes = 0
            counts[-1] += 1
            shard_bytes += item_bytes
        return counts

    def settings(self) -> dict[str, Any]:
        tables = [
            part.oct.model_dump(mode="json", exclude_defaults=True) if part.oct else {}
            for part in self.recipe_parts
        ]
        return {
            "modality": "oct",
            "shard_size": self.options.shard_size,
            "oct": tables[0] if all(table == tables[0] for table in tables) else tables,
            "single_pictures": any(part.oct for part in self.recipe_parts),
        }

    def plan(self) -> list[str]:
        return [f"{self._counts()}, as OCT scans."]

    def estimate(self) -> tuple[int, int]:
        stored = sum(
            _size_of(item) * format_of((item.pages or [item])[0].entry.suffix).stored_per_byte
            for item in self.items
        )
        return round(stored), self.shard_count() + 4

    @cached_property
    def _grade_columns(self) -> dict[str, int]:
        """The standard columns of photographs that the set's first files had, each as unknown."""
        first = self.layout.ledger.batches[0].records
        present = {name for record in first for name in record["labels"]}
        return {name: UNKNOWN for name in _GRADE_COLUMNS if name in present}

    @property
    def _has_first_layout(self) -> bool:
        """Whether the set's shards hold no visits. A repaired shard must be as it was."""
        return self.layout.ledger.rules == 1

    @cached_property
    def _flags(self) -> dict[str, object]:
        """The flags that describe the scans, except those that a table's column can replace."""
        if self._has_first_layout:
            return {}
        columns = self.items[0].labels.keys()
        facts = self.options.scan_facts()
        return {name: facts[name] for name in facts if name not in {"by_folder", *columns}}

    def write_part(self, index: int, path: Path) -> None:
        items = self.layout.shards[index]
        read = self._reading(items)
        with write_volume_shard(path) as shard:
            shard.flag_counts = dict.fromkeys(self._flags, 0)
            for item in items:
                try:
                    readings = read_item(item, self.recipe_parts[item.part].oct, read, shard.skip)
                except Unusable as reason:
                    shard.skip(item.entry.name, str(reason))
                    for entry in item.files()[1:]:
                        shard.skip(entry.name, "its scan was skipped")
                else:
                    self._store(shard, index, item, readings)
            if self.shard_count() == 1 and shard.table:  # now, so that --out can be used again
                self._refuse_unused_flags(shard.flag_counts, "Leave it out.")

    def _store(
        self, shard: VolumeWriter, index: int, item: Item, readings: dict[str, Reading]
    ) -> None:
        dropped = {"laterality", *Spacing._fields, *_GRADE_COLUMNS} - self._grade_columns.keys()
        if len({reading.header_patient for reading in readings.values()}) > 1:
            dropped.add("patient")  # a name or a row can stand for only one of them
        labels = {name: value for name, value in item.labels.items() if name not in dropped}
        if labels.get(VISIT_DAYS) == UNKNOWN and not self._has_first_layout:
            labels[VISIT_DAYS] = math.nan
        for name, reading in readings.items():
            if name != item.id and name in self._ids:
                raise UserError(
                    f"{name} would name a file and a scan in {item.entry.name}. Rename one."
                )
            volume, patient = reading.volume, reading.header_patient
            assert volume.bscans is not None
            row = self._row(index, replace(item, labels=labels), patient, self._grade_columns)
            row["fingerprint"] = fingerprint(volume.bscans)
            shard.add(replace(volume, id=name, row=row))
            if person := self._person(patient):
                shard.header_patients[name] = person
            if reading.scan_date and VISIT_DAYS not in labels and not self._has_first_layout:
                shard.shifted_days[name] = self._shifted(reading.scan_date, row["patient"])
            for setting, value in self._flags.items():
                shard.flag_counts[setting] += flag_holds(setting, value, reading)

    def _shifted(self, day: date, patient: str) -> int:
        """A day's number plus a secret offset for the patient, so that only intervals remain."""
        offset = int(self._person(f"date shift of {patient_key(patient)}"), 16) % _DATE_SHIFTS
        return day.toordinal() + offset

    @cached_property
    def _ids(self) -> set[str]:
        return {item.id for item in self.items}

    def _conclude(self, table: pd.DataFrame, catalogue: Catalogue) -> list[str]:
        listed_eyes = {item.entry.name: item.labels.get("laterality") for item in self.items}
        problems = [
            ("eye differs", str(row.source), f"{row.id} is of a {row.laterality} eye")
            for row in table.itertuples()
            if listed_eyes[str(row.source)] not in (None, row.laterality)
        ]
        flag_notes = self._check_flags(len(table))
        catalogue = replace(catalogue, problems=catalogue.problems + problems)
        return audit_scans(self.out, table, catalogue) + flag_notes

    def _check_flags(self, volumes: int) -> list[str]:
        """Refuse a flag that holds for no volume, and say which hold for only some."""
        totals = Counter[str]()
        for path in self.parts() if self._flags else ():
            with open_shard(path) as file:
                totals.update(read_flag_counts(file))
        self._refuse_unused_flags(totals, "Leave it out, and choose a new --out.")
        return [
            f"{flag(name)} {value} holds for {totals[name]:,} of the {volumes:,} volumes. The "
            "others state another value, or have no use for one."
            for name, value in self._flags.items()
            if totals[name] < volumes
        ]

    def _refuse_unused_flags(self, counts: Mapping[str, int], advice: str) -> None:
        for name, value in self._flags.items():
            if not counts[name]:
                raise UserError(
                    f"{flag(name)} {value} holds for none of the scans: their files state another "
                    f"value, or they have no use for one.\n{advice} To correct a file's own "
                    "spacing, give it in a column of --labels."
                )

    def _finish_set(self, recipe: Recipe, notes: Sequence[str]) -> None:
        skipped = self.catalogue.skipped
        finish_volume_set(
            self.out,
            self.parts(),
            recipe,
            notes=notes,
            skipped=skipped,
            cohort=self.layout.ledger.cohort,
        )


def _size_of(item: Item) -> int:
    """The bytes of its B-scans' files."""
    return item.entry.size + sum(companion.size for companion in item.entry.companions)
