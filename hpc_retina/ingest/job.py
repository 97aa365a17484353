"""What ingesting photographs and scans have in common: patients, splits and appending."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from hpc_retina.cluster.jobs import Recipe
from hpc_retina.cluster.outputs import SetJob
from hpc_retina.errors import UserError
from hpc_retina.ingest.archives import Unusable, archive_stem
from hpc_retina.ingest.catalogue import Catalogue, Item
from hpc_retina.ingest.config import IngestSettings
from hpc_retina.ingest.ledger import Layout, Ledger
from hpc_retina.ingest.patients import divided_patients, pseudonym, read_key
from hpc_retina.ingest.recipes import Part
from hpc_retina.ingest.sources import Entry, Reader
from hpc_retina.store.atomic import digest
from hpc_retina.store.shards import open_shard, read_columns, read_header_patients
from hpc_retina.store.tables import settle_split

SHARD_FILES, SHARD_BYTES = 500, 256 * 10**6
_KEY = "patient key"


@dataclass
class Ingestion(SetJob):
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
    def _conclude(self, table: pd.DataFrame, catalogue: Catalogue) -> list[str]:
        """Check the stored rows, and return sentences for the summary."""

    @abstractmethod
    def _finish_set(self, recipe: Recipe, notes: Sequence[str]) -> None: ...

    @cached_property
    def items(self) -> list[Item]:
        return self.layout.items

    @cached_property
    def _reader(self) -> Reader:
        return Reader()

    @cached_property
    def _mask_reader(self) -> Reader:
        return Reader()

    def _reading(self, items: Sequence[Item]) -> Callable[[Entry], bytes]:
        """Masks in archives are read first, or each would make a reader go back to the start."""
        masks = [
            mask for item in items for one in item.pages or [item] for mask in one.masks.values()
        ]
        early = dict(self._mask_reader.in_order([one for one in masks if one.address is not None]))

        def read(entry: Entry) -> bytes:
            data = early[entry] if entry in early else self._reader.read(entry)
            if isinstance(data, Unusable):
                raise data
            return data

        return read

    @cached_property
    def _key(self) -> bytes | None:
        unmade = self.options.dry_run and not (self.key_path and self.key_path.exists())
        return read_key(self.key_path) if self.key_path and not unmade else None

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
        """The layout has compared every earlier file, if the folder has a ledger of them."""
        if name in self.settings():
            return False
        other_key = name == _KEY and recorded and self._key
        return self.layout.kept_shards > 0 and not other_key

    def made_nothing(self) -> bool:
        return not (
            Ledger.read(self.out) or self.read_manifest() or any(self.out.glob("shards/*.h5"))
        )

    def finished(self) -> bool:
        same = super().finished() and self.read_manifest()["recipe"]["inputs"] == self.inputs()
        return same and set(self.out.glob("shards/*.h5")) <= set(self.parts())

    def prepare(self) -> None:
        super().prepare()
        if self.layout.kept_shards:  # any later ones are of an append that was given up
            kept = set(self.parts()[: self.layout.kept_shards])
            for shard in set(self.out.glob("shards/*.h5")) - kept:
                shard.unlink()
        self.layout.ledger.write(self.out)

    def shard_count(self) -> int:
        return len(self.layout.shards)

    def _counts(self) -> str:
        old = sum(len(b.records) for b in self.layout.ledger.batches if b.finished)
        if 0 < old < len(self.items):
            return f"Appending {len(self.items) - old:,} files to the set's {old:,}"
        return f"Ingesting {len(self.items):,} files"

    def _person(self, header_patient: str) -> str:
        return pseudonym(header_patient, self._key) if self._key else ""

    def _row(
        self, shard: int, item: Item, header_patient: str, standard: Mapping[str, Any]
    ) -> dict[str, Any]:
        """`standard` holds the columns that come first, each with what an unlabelled item gets."""
        labels: dict[str, Any] = dict(item.labels)
        patient = labels.pop("patient", "") or self._person(header_patient)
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

    def finish(self, recipe: Recipe) -> None:
        tables, people = [], {}
        for shard in self.parts():
            with open_shard(shard) as file:
                tables.append(read_columns(file))
                people.update(read_header_patients(file))
        notes = []
        if stored := [table for table in tables if len(table)]:
            table = pd.concat(stored, ignore_index=True)
            self._check_every_source_is_used(set(table["source"]))
            stated = {item.entry.name for item in self.items if item.patient_stated}
            problems = self.catalogue.problems + divided_patients(table, people, stated)
            notes = self._conclude(table, replace(self.catalogue, problems=problems))
            for batch in self.layout.ledger.batches:
                batch.finished = True
            self.layout.ledger.write(self.out)
        self._finish_set(recipe, notes)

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
