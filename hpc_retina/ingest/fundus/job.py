"""Ingesting fundus photographs: each is cropped to its circle and resized."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hpc_retina.cluster.jobs import Recipe
from hpc_retina.config.masks import MaskKind, kind_by_name
from hpc_retina.errors import UserError
from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.audit import audit
from hpc_retina.ingest.catalogue import Catalogue, Item
from hpc_retina.ingest.config import IngestSettings
from hpc_retina.ingest.fundus.crop import Field, crop_annotation, crop_photograph, field_mask
from hpc_retina.ingest.fundus.decoding import decode_mask
from hpc_retina.ingest.fundus.reading import read_photograph
from hpc_retina.ingest.job import SHARD_BYTES, SHARD_FILES, Ingestion
from hpc_retina.ingest.recipes import Mask
from hpc_retina.ingest.sources import Entry, Reader
from hpc_retina.metrics.fingerprints import fingerprint
from hpc_retina.store.sets import finish_set
from hpc_retina.store.shards import ShardWriter, write_shard
from hpc_retina.store.tables import UNKNOWN

_MAX_MASK_SHARE = 0.6
"""Of the field. A mask that fills more is probably drawn on white."""
_LESION_SIZE = 1024
"""The size at which microaneurysms keep their shape."""


class _MaskFillsField(Unusable):
    """A mask whose background seems to have been read as its inside."""


def _shard_size(options: IngestSettings) -> int:
    return options.shard_size or min(SHARD_FILES, SHARD_BYTES // (3 * options.size**2))


class PhotographIngestion(Ingestion):
    """The array job that writes a set of photographs, one shard at a time."""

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

    @cached_property
    def _mask_kinds(self) -> dict[str, MaskKind]:
        stated = {n: mask.kind for part in self.recipe_parts for n, mask in part.masks.items()}
        return {name: stated[name] or kind_by_name(name) for name in self._mask_names}

    @cached_property
    def _parts_with_masks(self) -> set[int]:
        return {item.part for item in self.items if item.masks}

    @property
    def _first_rules(self) -> bool:
        """Whether masks are resized as in the first release, where small lesions could vanish."""
        return self.layout.ledger.rules == 1

    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"size": self.options.size}
        settings["shard_size"] = _shard_size(self.options)
        readings = [
            {
                name: mask.model_dump(mode="json", exclude={"file"}, exclude_defaults=True)
                for name, mask in part.masks.items()
                if mask != Mask(file=mask.file)
            }
            for part in self.recipe_parts
        ]
        return settings | {"masks": [reading for reading in readings if reading] or None}

    def check_first_masks(self) -> None:
        """Refuse a recipe that misreads its masks before the job is queued."""
        firsts = {(i.part, name): i for i in reversed(self.items) for name in i.masks}
        if self.layout.kept_shards:
            return
        with closing(Reader()) as reader:
            for (_, name), item in firsts.items():
                with suppress(Unusable):
                    _, field = read_photograph(reader.read(item.entry), 16)
                    try:
                        self._annotation(item, name, reader.read(item.masks[name]), field)
                    except _MaskFillsField as reason:
                        raise UserError(f"{item.masks[name].name}: {reason}.") from None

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
        size = self.options.size
        photograph, field = read_photograph(read(item.entry), size)
        image, fov = crop_photograph(photograph.image, field, size)
        annotations = {}
        for name, mask in self.recipe_parts[item.part].masks.items():
            if name in item.masks:
                try:
                    annotations[name] = self._annotation(item, name, read(item.masks[name]), field)
                except Unusable as reason:
                    shard.skip(item.masks[name].name, str(reason))
            elif mask.missing == "empty" and item.part in self._parts_with_masks:
                annotations[name] = np.zeros_like(fov)
        eye = photograph.laterality or item.fallback.eye
        standard = {"quality": UNKNOWN, "dr_grade": UNKNOWN, "laterality": eye}
        row = self._row(index, item, photograph.header_patient, standard)
        row |= {"circle_found": not field.is_fallback, "fingerprint": fingerprint(image, fov)}
        shard.add(image, fov, row, annotations)
        if person := self._person(photograph.header_patient):
            shard.header_patients[item.id] = person

    def _annotation(self, item: Item, name: str, data: bytes, field: Field) -> np.ndarray:
        """An item's mask of this name, cropped as its photograph was."""
        values, kind = self.recipe_parts[item.part].masks[name].values, self._mask_kinds[name]
        mask = decode_mask(data, values)
        width, height = field.frame
        if not math.isclose(mask.shape[1] / mask.shape[0], width / height, rel_tol=0.015):
            raise Unusable("the mask does not have the shape of its photograph")
        if self._first_rules:
            return crop_annotation(mask, field, self.options.size)
        cropped = crop_annotation(mask, field, self.options.size, kind)
        share = np.count_nonzero(cropped) / max(1, field_mask(field, len(cropped)).sum())
        if share > _MAX_MASK_SHARE and not values and kind != "field":
            raise _MaskFillsField(
                f"as the mask {name}, it fills {share:.0%} of the field of view. In the recipe, "
                f'say which values are inside: {name} = {{ file = "...", values = [0, 128] }}'
            )
        return cropped

    def _conclude(self, table: pd.DataFrame, catalogue: Catalogue) -> list[str]:
        return self._mask_notes(table) + audit(self.out, table, catalogue)

    def _mask_notes(self, table: pd.DataFrame) -> list[str]:
        kinds = self._mask_kinds
        counts = (f"{table[f'has_{name}'].sum():,} {name} ({kind})" for name, kind in kinds.items())
        notes = [f"Masks, with their kinds: {', '.join(counts)}."] if kinds else []
        if "other" in kinds.values():
            notes.append(
                'To have a mask scored as a lesion, give it kind = "lesion" in the recipe.'
            )
        if "lesion" in kinds.values() and self.options.size < _LESION_SIZE:
            notes.append(f"Small lesions are single pixels below --size {_LESION_SIZE}.")
        return notes

    def _finish_set(self, recipe: Recipe, notes: Sequence[str]) -> None:
        finish_set(
            self.out,
            self.parts(),
            recipe,
            cohort=self.layout.ledger.cohort,
            synthetic=self._synthetic_origin(),
            mask_kinds=self._mask_kinds,
            notes=notes,
            skipped=self.catalogue.skipped,
        )
