"""`ingest`: photographs and their labels into a set."""

import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hpc_retina.cluster.launch import launch
from hpc_retina.errors import UserError
from hpc_retina.fundus.archives import Unusable, archive_stem
from hpc_retina.fundus.audit import audit
from hpc_retina.fundus.catalogue import Catalogue, Item, make_catalogue
from hpc_retina.fundus.crop import SEARCH_SIZE, Field, crop_annotation, crop_photograph, find_field
from hpc_retina.fundus.decoding import Photograph, decode_mask, decode_photograph
from hpc_retina.fundus.patients import default_key_path, make_key, pseudonym, read_key
from hpc_retina.fundus.sources import Entry, Reader, list_sources
from hpc_retina.jobs.set_sweep import SetSweep
from hpc_retina.quality.duplicates import fingerprint
from hpc_retina.settings.dataset import load_recipe
from hpc_retina.settings.ingest import IngestSettings
from hpc_retina.store.atomic import digest
from hpc_retina.store.sets import finish_set
from hpc_retina.store.shards import ShardWriter, open_shard, read_columns, write_shard
from hpc_retina.store.splits import settle_split
from hpc_retina.store.tables import UNKNOWN

_SHARD_FILES, _SHARD_BYTES = 500, 256 * 10**6


def ingest(sources: str | Path | Sequence[str | Path], **options: Any) -> Path:
    """Make the set `out` from `sources`. Keywords are the command's flags."""
    checked = IngestSettings.check({"sources": sources, **options})
    parts = [
        part.with_flags(checked.pattern, checked.columns) for part in load_recipe(checked.dataset)
    ]
    tables = [table for path in dict.fromkeys(checked.labels) for table in _tables_at(path)]
    catalogue = make_catalogue(list_sources(checked.sources, checked.out), tables, parts)
    key_path = None
    if any(item.entry.suffix in ("", "dcm", "dicom") for item in catalogue.items):
        key_path = checked.patient_key or default_key_path()
        if not (checked.dry_run or checked.patient_key):
            make_key(key_path)
    return launch(Ingestion(checked, catalogue, key_path))


def _tables_at(path: Path) -> list[Entry]:
    if path.is_file() and not archive_stem(path.name):
        return [Entry(path.name, path.stat().st_size, 0, os.fspath(path.parent), (path,))]
    if not (tables := list_sources([path]).tables):
        raise UserError(f"{path} holds no CSV or xlsx table. Check the path.")
    return tables


@dataclass
class Ingestion(SetSweep):
    options: IngestSettings
    catalogue: Catalogue
    """Listed once, where the command is typed."""
    key_path: Path | None

    command = "ingest"

    @property
    def shard_size(self) -> int:
        fitting = _SHARD_BYTES // (3 * self.options.size**2)
        return self.options.shard_size or min(_SHARD_FILES, fitting)

    @cached_property
    def _reader(self) -> Reader:
        return Reader()

    @cached_property
    def _mask_reader(self) -> Reader:
        return Reader()

    @cached_property
    def _key(self) -> bytes | None:
        unmade = self.options.dry_run and not (self.key_path and self.key_path.exists())
        return read_key(self.key_path) if self.key_path and not unmade else None

    @cached_property
    def _mask_names(self) -> list[str]:
        return list(dict.fromkeys(name for item in self.catalogue.items for name in item.masks))

    @cached_property
    def _val_is_given(self) -> bool:
        return any(item.labels.get("split") == "val" for item in self.catalogue.items)

    def settings(self) -> dict[str, Any]:
        return {"size": self.options.size, "shard_size": self.shard_size}

    @cached_property
    def _identity(self) -> dict[str, Any]:
        items = self.catalogue.items
        files = [[(e.name, e.size) for e in (item.entry, *item.masks.values())] for item in items]
        identity = {"files": digest(files), "labels": digest([item.labels for item in items])}
        return identity | ({"patient key": digest(self._key.hex())[:16]} if self._key else {})

    def inputs(self) -> dict[str, Any]:
        return self._identity

    def shard_count(self) -> int:
        return math.ceil(len(self.catalogue.items) / self.shard_size)

    def plan(self) -> list[str]:
        return [f"Ingesting {len(self.catalogue.items):,} files at {self.options.size} px."]

    def make(self, index: int, path: Path) -> None:
        items = self.catalogue.items[index * self.shard_size : (index + 1) * self.shard_size]
        # Only an archive needs reading ahead, and a shard's loose masks can outgrow the memory.
        packed = [m for item in items for m in item.masks.values() if m.address is not None]
        masks = dict(self._mask_reader.in_order(packed))
        with write_shard(path, self.options.size, annotations=self._mask_names) as shard:
            for item in items:
                try:
                    self._store(shard, item, masks)
                except Unusable as reason:
                    shard.skip(item.entry.name, str(reason))
                    for mask in item.masks.values():
                        shard.skip(mask.name, "its photograph was skipped")

    def _store(
        self, shard: ShardWriter, item: Item, masks: Mapping[Entry, bytes | Unusable]
    ) -> None:
        size, data = self.options.size, self._reader.read(item.entry)
        photograph = decode_photograph(data, max(size, SEARCH_SIZE))
        field = find_field(photograph.image)
        if photograph.reduced and (span := field.span(photograph.image.width)) < size:
            photograph = decode_photograph(
                data, math.ceil(min(photograph.image.size) * size / span)
            )
        image, fov = crop_photograph(photograph.image, field, size)
        annotations = {}
        for name, entry in item.masks.items():
            try:
                drawn = masks[entry] if entry in masks else self._mask_reader.read(entry)
                annotations[name] = _annotation(drawn, field, size)
            except Unusable as reason:
                shard.skip(entry.name, str(reason))
        row = self._row(item, photograph)
        row |= {"circle_found": not field.is_fallback, "fingerprint": fingerprint(image, fov)}
        shard.add(image, fov, row, annotations)

    def _row(self, item: Item, photograph: Photograph) -> dict[str, Any]:
        labels: dict[str, Any] = dict(item.labels)
        patient = labels.pop("patient", "")
        if not patient and self._key:
            patient = pseudonym(photograph.header_patient, self._key)
        official = labels.pop("split", None)
        return {
            "id": item.id,
            "patient": patient or item.id,
            "split": settle_split(patient or item.id, official, self._val_is_given),
            "quality": labels.pop("quality", UNKNOWN),
            "dr_grade": labels.pop("dr_grade", UNKNOWN),
            "laterality": labels.pop("laterality", photograph.laterality),
            **labels,
            "patient_known": bool(patient),
            "source": item.entry.name,
        }

    def finish(self) -> None:
        tables = []
        for shard in self.parts():
            with open_shard(shard) as file:
                tables.append(read_columns(file))
        notes = []
        if stored := [table for table in tables if len(table)]:
            table = pd.concat(stored, ignore_index=True)
            self._check_every_source_is_used(set(table["id"]))
            notes = audit(self.out, table, self.catalogue)
        skipped = self.catalogue.skipped
        finish_set(self.out, self.parts(), self.recipe(), notes=notes, skipped=skipped)

    def _check_every_source_is_used(self, stored: set[str]) -> None:
        # A file that is given by name is skipped like any other.
        items = [i for i in self.catalogue.items if i.entry.files[0] not in self._single_files]
        used = Counter(item.entry.source for item in items if item.id in stored)
        for item in items:
            if not used[item.entry.source]:
                raise UserError(
                    f"No image is usable in the source that holds {item.entry.name}.\n"
                    "Ingest it alone to see the reasons, or leave it out, into a new --out."
                )

    @cached_property
    def _single_files(self) -> set[Path]:
        return {path for path in self.options.sources if not archive_stem(path.name)}


def _annotation(data: bytes | Unusable, field: Field, size: int) -> np.ndarray:
    if isinstance(data, Unusable):
        raise data
    mask = decode_mask(data)
    width, height = field.frame
    if not math.isclose(mask.shape[1] / mask.shape[0], width / height, rel_tol=0.015):
        raise Unusable("the mask does not have the shape of its photograph")
    return crop_annotation(mask, field, size)
