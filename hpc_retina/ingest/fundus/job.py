"""Ingesting fundus photographs: each is cropped to its circle and resized."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hpc_retina.cluster.jobs import Recipe
from hpc_retina.errors import UserError
from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.audit import audit
from hpc_retina.ingest.catalogue import Catalogue, Item
from hpc_retina.ingest.config import IngestSettings
from hpc_retina.ingest.fundus.crop import (
    SEARCH_SIZE,
    Field,
    crop_annotation,
    crop_photograph,
    find_field,
)
from hpc_retina.ingest.fundus.decoding import decode_mask, decode_photograph
from hpc_retina.ingest.job import SHARD_BYTES, SHARD_FILES, Ingestion
from hpc_retina.ingest.sources import Entry
from hpc_retina.metrics.fingerprints import fingerprint
from hpc_retina.store.sets import finish_set
from hpc_retina.store.shards import ShardWriter, write_shard
from hpc_retina.store.tables import UNKNOWN


def _shard_size(options: IngestSettings) -> int:
    return options.shard_size or min(SHARD_FILES, SHARD_BYTES // (3 * options.size**2))


class PhotographIngestion(Ingestion):
    noun = "photograph"

    @staticmethod
    def divide(options: IngestSettings, items: Sequence[Item]) -> list[int]:
        size = _shard_size(options)
        return [min(size, len(items) - start) for start in range(0, len(items), size)]

    @cached_property
    def _mask_names(self) -> list[str]:
        first = len(self.layout.ledger.batches[0].records)
        names = list(dict.fromkeys(name for item in self.items[:first] for name in item.masks))
        for item in self.items[first:]:
            for name in item.masks.keys() - names:
                raise UserError(
                    f"{item.entry.name} has a {name} mask, and {self.out} began without any.\n"
                    "Ingest everything into a new --out."
                )
        return names

    def settings(self) -> dict[str, Any]:
        return {"size": self.options.size, "shard_size": _shard_size(self.options)}

    def plan(self) -> list[str]:
        masks = f", with masks of {', '.join(self._mask_names)}" if self._mask_names else ""
        return [f"{self._counts()} at {self.options.size} px{masks}."]

    def estimate(self) -> tuple[int, int]:
        return len(self.items) * 3 * self.options.size**2, self.shard_count() + 4

    def write_part(self, index: int, path: Path) -> None:
        items = self.layout.shards[index]
        read = self._reading(items)
        with write_shard(path, self.options.size, annotations=self._mask_names) as shard:
            for item in items:
                try:
                    self._store(shard, index, item, read)
                except Unusable as reason:
                    shard.skip(item.entry.name, str(reason))
                    for mask in item.masks.values():
                        shard.skip(mask.name, "its photograph was skipped")

    def _store(
        self, shard: ShardWriter, index: int, item: Item, read: Callable[[Entry], bytes]
    ) -> None:
        size, data = self.options.size, read(item.entry)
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
                annotations[name] = _annotation(read(entry), field, size)
            except Unusable as reason:
                shard.skip(entry.name, str(reason))
        standard = {"quality": UNKNOWN, "dr_grade": UNKNOWN, "laterality": photograph.laterality}
        row = self._row(index, item, photograph.header_patient, standard)
        row |= {"circle_found": not field.is_fallback, "fingerprint": fingerprint(image, fov)}
        shard.add(image, fov, row, annotations)
        if person := self._person(photograph.header_patient):
            shard.header_patients[item.id] = person

    def _conclude(self, table: pd.DataFrame, catalogue: Catalogue) -> list[str]:
        return audit(self.out, table, catalogue)

    def _finish_set(self, recipe: Recipe, notes: Sequence[str]) -> None:
        skipped = self.catalogue.skipped
        finish_set(self.out, self.parts(), recipe, notes=notes, skipped=skipped)


def _annotation(data: bytes, field: Field, size: int) -> np.ndarray:
    mask = decode_mask(data)
    width, height = field.frame
    if not math.isclose(mask.shape[1] / mask.shape[0], width / height, rel_tol=0.015):
        raise Unusable("the mask does not have the shape of its photograph")
    return crop_annotation(mask, field, size)
