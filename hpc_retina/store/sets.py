"""A set is a folder of shards. It is finished once it holds `set.json`."""

import os
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd

from hpc_retina.errors import UserError
from hpc_retina.store.atomic import checksum, digest, write_json
from hpc_retina.store.formats import FORMAT, read_versioned
from hpc_retina.store.pictures import resize, write_grid
from hpc_retina.store.shards import damaged, open_shard, read_columns, read_skipped
from hpc_retina.store.splits import SPLITS
from hpc_retina.store.tables import describe_where, matches, write_csv

MANIFEST = "set.json"
_OPEN_SHARDS = 128  # well under the usual limit of 1,024 open files
_PREVIEW_COUNT, _PREVIEW_PX = 64, 128


class ImageSet:
    """The rows of a finished set that match `where`. Safe to use after a fork and to pickle."""

    def __init__(self, path: Path, where: Mapping[str, Sequence[str]] | None = None) -> None:
        self.path, self.where = path, dict(where or {})
        self.manifest = read_manifest(path)
        self.size: int = self.manifest["size"]
        self.annotations: list[str] = self.manifest["annotations"]
        self.shards = [path / "shards" / shard["name"] for shard in self.manifest["shards"]]
        self._starts = np.cumsum([0, *(shard["count"] for shard in self.manifest["shards"])])
        self._files: OrderedDict[int, dict[str, h5py.Dataset]] = OrderedDict()
        self._pid = os.getpid()
        if lost := lost_shards(path, self.manifest):
            raise damaged(lost[0], "it is missing, or not of the size that set.json records")

    @property
    def identity(self) -> str:
        """Depends on what the whole set holds, not on where it lies."""
        return digest([shard["sha256"] for shard in self.manifest["shards"]])

    def shard_start(self, shard: int) -> int:
        return int(self._starts[shard])

    def shard_table(self, shard: int) -> pd.DataFrame:
        """The matching rows of one shard, indexed by their position in the whole set."""
        with open_shard(self.shards[shard]) as file:
            table = read_columns(file)
        table.index += self.shard_start(shard)
        return table[matches(table, self.where)] if len(table) else table

    @cached_property
    def table(self) -> pd.DataFrame:
        """All matching rows, indexed by their position in the whole set."""
        tables = [table for table in map(self.shard_table, range(len(self.shards))) if len(table)]
        if not tables:
            raise self._no_match()
        return pd.concat(tables)

    @cached_property
    def shard_counts(self) -> dict[int, int]:
        """The shards that hold matching rows, and how many, without keeping their tables."""
        counts = (
            [len(self.shard_table(shard)) for shard in range(len(self.shards))]
            if self.where
            else np.diff(self._starts).tolist()
        )
        if not any(counts):
            raise self._no_match()
        return {shard: count for shard, count in enumerate(counts) if count}

    def describe(self) -> str:
        used = sum(self.shard_counts.values())
        return f"Reading {used:,} of the {self.manifest['count']:,} images of {self.path}."

    def image(self, position: int) -> np.ndarray:
        """uint8 (H, W, 3)."""
        return self._read("images", position)

    def mask(self, position: int) -> np.ndarray:
        """The field of view, bool (H, W)."""
        return self._read("mask", position) != 0

    def annotation(self, name: str, position: int) -> np.ndarray:
        """bool (H, W); it means nothing where the column `has_<name>` is false."""
        return self._read(f"annotations/{name}", position) != 0

    def _read(self, name: str, position: int) -> np.ndarray:
        if self._pid != os.getpid():  # HDF5 handles do not survive a fork
            self._files, self._pid = OrderedDict(), os.getpid()
        shard = int(np.searchsorted(self._starts, position, side="right")) - 1
        stacks = self._files.pop(shard, None) or self._open(shard)
        self._files[shard] = stacks
        if len(self._files) > _OPEN_SHARDS:
            self._files.popitem(last=False)
        try:
            return stacks[name][position - self.shard_start(shard)]
        except OSError as error:
            raise damaged(self.shards[shard], error) from None

    def _open(self, shard: int) -> dict[str, h5py.Dataset]:
        file = open_shard(self.shards[shard])
        names = ["images", "mask", *(f"annotations/{name}" for name in self.annotations)]
        return {name: file[name] for name in names}

    def _no_match(self) -> UserError:
        return UserError(
            f"{self.path}: none of its {self.manifest['count']:,} images matches "
            f"{describe_where(self.where)}.\nLoosen the filter, or check that the set has labels."
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_files": OrderedDict()}


def read_manifest(path: Path) -> dict[str, Any]:
    if not (path / MANIFEST).is_file():
        if not path.exists():
            raise UserError(f"{path} does not exist. Check the path of the set.")
        raise UserError(
            f"{path} is not a finished set: it has no {MANIFEST}.\nRepeat the command that was "
            "making it or, if it holds photographs, make a set of them with `hpc-retina ingest`."
        )
    return read_versioned(path / MANIFEST)


def lost_shards(path: Path, manifest: Mapping[str, Any]) -> list[Path]:
    """The shards that are missing or have changed size since the set was finished."""
    sizes = {path / "shards" / shard["name"]: shard["bytes"] for shard in manifest["shards"]}
    return [
        shard for shard, size in sizes.items() if not shard.exists() or shard.stat().st_size != size
    ]


def finish_set(
    path: Path,
    shards: Sequence[Path],
    recipe: Mapping[str, Any],
    *,
    synthetic: Mapping[str, Any] | None = None,
    notes: Sequence[str] = (),
    skipped: Sequence[Sequence[str]] = (),
) -> None:
    """Write `skipped.csv`, `preview.png` and, last, `set.json`.

    `synthetic` says how a generated set was drawn; `notes` are sentences for its summary;
    `skipped` adds (source, reason) rows to those that the shards hold.
    """
    counts, skips = [], list(skipped)
    splits: Counter[str] = Counter()
    unknown_patients = 0
    for shard in shards:
        with open_shard(shard) as file:
            table = read_columns(file)
            skips += read_skipped(file)
            size, annotations = file["images"].shape[1], list(file.get("annotations", ()))
        counts.append(len(table))
        splits.update(table.get("split", []))
        unknown_patients += list(table.get("patient_known", [])).count(False)
    write_csv(path / "skipped.csv", pd.DataFrame(skips, columns=["source", "reason"]))
    if not any(counts):
        first = f" (first: {skips[0][0]}: {skips[0][1]})" if skips else ""
        raise UserError(f"{path}: no image is usable{first}.\nskipped.csv there gives each reason.")
    _write_preview(path / "preview.png", shards, counts)
    with ThreadPoolExecutor(4) as pool:
        checksums = list(pool.map(checksum, shards))
    manifest = {
        "format": FORMAT,
        "kind": "images",
        "count": sum(counts),
        "size": size,
        "synthetic": synthetic,
        "annotations": annotations,
        "splits": {split: splits[split] for split in SPLITS},
        "skipped": len(skips),
        "unknown_patients": unknown_patients,
        "notes": list(notes),
        "recipe": recipe,
        "shards": [
            {"name": shard.name, "count": count, "bytes": shard.stat().st_size, "sha256": sha256}
            for shard, count, sha256 in zip(shards, counts, checksums, strict=True)
        ],
    }
    write_json(path / MANIFEST, manifest)


def _write_preview(path: Path, shards: Sequence[Path], counts: Sequence[int]) -> None:
    starts = np.cumsum([0, *counts])
    images = []
    for position in np.unique(np.linspace(0, starts[-1] - 1, _PREVIEW_COUNT).astype(int)):
        shard = int(np.searchsorted(starts, position, side="right")) - 1
        with open_shard(shards[shard]) as file:
            image = file["images"][position - starts[shard]]
        images.append(resize(image, min(len(image), _PREVIEW_PX)))
    write_grid(path, images)


def summarise_set(path: Path) -> list[str]:
    manifest = read_manifest(path)
    splits = ", ".join(f"{count:,} {split}" for split, count in manifest["splits"].items())
    lines = [f"{path}: {manifest['count']:,} images of {manifest['size']} px ({splits})."]
    if manifest["skipped"]:
        lines.append(f"Files skipped: {manifest['skipped']:,}; skipped.csv gives each reason.")
    lines += _unknown_patients(manifest["unknown_patients"])
    return [*lines, *manifest["notes"], f"Preview: {path / 'preview.png'}"]


def unknown_patients_notes(tables: Iterable[pd.DataFrame]) -> list[str]:
    """What a summary or a report must say if these rows include any without a known patient."""
    return _unknown_patients(sum(list(t.get("patient_known", ())).count(False) for t in tables))


def _unknown_patients(count: int) -> list[str]:
    note = (
        f"The patient is unknown for {count:,} of the images. Each counts as its own patient, "
        "so one person may be in two splits."
    )
    return [note] if count else []
