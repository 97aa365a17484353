"""A set is a folder of shards. It is finished once it holds `set.json`."""

import os
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import h5py
import numpy as np
import pandas as pd

from hpc_retina.errors import UserError
from hpc_retina.store.atomic import checksum, digest
from hpc_retina.store.formats import read_versioned, write_versioned
from hpc_retina.store.manifests import SET, damaged, lost_shards, require_intact
from hpc_retina.store.pictures import thumbnail, write_grid
from hpc_retina.store.shards import open_shard, read_columns, read_skipped
from hpc_retina.store.tables import SPLITS, describe_where, matches, write_csv

MANIFEST = SET
SHUFFLED_SHARDS = 384
"""How many a reader in random order may keep open, of the usual limit of 1,024 files."""
_PREVIEW_COUNT, _PREVIEW_PX = 64, 128
_KINDS = {
    "images": ("fundus photographs", "every command but `train layers` and `segment`"),
    "volumes": ("OCT scans", "`train layers`, `segment`, `assess` and `export`"),
    "segmentation": ("a segmentation, without its OCT scans", "`assess` and `export`"),
}
"""What each kind of set holds, and what reads it."""


class ShardedSet(ABC):
    """The rows of a finished set that match `where`. Safe to use after a fork and to pickle."""

    kinds: ClassVar[tuple[str, ...]]
    noun: ClassVar[str]
    checks_shards = True
    """Whether a shard's checksum is compared before its pixels or boundaries are first read."""
    open_shards = 16
    """How many stay open. HDF5 keeps half a megabyte and more for each."""

    def __init__(self, path: Path, where: Mapping[str, Sequence[str]] | None = None) -> None:
        self.path, self.where = path, dict(where or {})
        self.manifest = read_manifest(path)
        self.kind: str = self.manifest["kind"]
        self.require(*self.kinds)
        self.shards = [path / "shards" / shard["name"] for shard in self.manifest["shards"]]
        self._starts = np.cumsum([0, *(shard["count"] for shard in self.manifest["shards"])])
        self._files: OrderedDict[int, Any] = OrderedDict()
        self._pid = os.getpid()
        if lost := lost_shards(path, self.manifest):
            raise damaged(lost[0], "it is missing, or not of the size that set.json records")

    def require(self, *kinds: str) -> Self:
        """Refuse a set of any other kind."""
        if self.kind not in kinds:
            held, commands = _KINDS.get(self.kind, (self.kind, "a newer hpc-retina"))
            raise UserError(
                f"{self.path} holds {held}, and this needs {_KINDS[kinds[0]][0]}.\n"
                f"Check the path. That set is for {commands}."
            )
        return self

    @property
    def identity(self) -> str:
        """Depends on what the whole set holds, not on where it lies."""
        return self.identity_of_first(len(self.shards))

    def identity_of_first(self, shards: int) -> str:
        """The identity that the set had before any later shards were appended."""
        return digest([shard["sha256"] for shard in self.manifest["shards"][:shards]])

    def go_back_to(self, identity: str) -> None:
        """Forget the shards appended since the set had `identity`, if ever. Call it first."""
        counts = range(len(self.shards), 0, -1)
        if count := next((n for n in counts if self.identity_of_first(n) == identity), None):
            self.shards, self._starts = self.shards[:count], self._starts[: count + 1]

    def shard_start(self, shard: int) -> int:
        return int(self._starts[shard])

    def all_rows(self, shard: int) -> pd.DataFrame:
        """One shard's table, indexed by position in the whole set."""
        with open_shard(self.shards[shard]) as file:
            table = read_columns(file)
        table.index += self.shard_start(shard)
        return table

    def shard_table(self, shard: int) -> pd.DataFrame:
        """Those that match."""
        table = self.all_rows(shard)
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

    def matching_bytes(self) -> int:
        """About how much of the shards the matching rows take."""
        listed = self.manifest["shards"]
        return sum(
            listed[n]["bytes"] * used // listed[n]["count"] for n, used in self.shard_counts.items()
        )

    def describe(self) -> str:
        used = sum(self.shard_counts.values())
        return f"Reading {used:,} of the {self.manifest['count']:,} {self.noun} of {self.path}."

    @abstractmethod
    def _open(self, shard: int) -> Any:
        """Whatever is worth keeping of an open shard."""

    @contextmanager
    def _at(self, position: int) -> Iterator[tuple[Any, int]]:
        """The open shard that holds a row, and the row's number there."""
        if self._pid != os.getpid():  # HDF5 handles do not survive a fork
            self._files, self._pid = OrderedDict(), os.getpid()
        shard = int(np.searchsorted(self._starts, position, side="right")) - 1
        if self.checks_shards:
            require_intact(self.shards[shard], self.manifest["shards"][shard]["sha256"])
        opened = self._files.pop(shard, None) or self._open(shard)
        self._files[shard] = opened
        if len(self._files) > self.open_shards:
            self._files.popitem(last=False)
        try:
            yield opened, position - self.shard_start(shard)
        except OSError as error:
            raise damaged(self.shards[shard], error) from None

    def _no_match(self) -> UserError:
        return UserError(
            f"{self.path}: none of its {self.manifest['count']:,} {self.noun} matches "
            f"{describe_where(self.where)}.\nLoosen the filter, or check that the set has labels."
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_files": OrderedDict()}


class ImageSet(ShardedSet):
    kinds = ("images",)
    noun = "images"

    def __init__(self, path: Path, where: Mapping[str, Sequence[str]] | None = None) -> None:
        super().__init__(path, where)
        self.size: int = self.manifest["size"]
        self.annotations: list[str] = self.manifest["annotations"]
        self.predictions: list[str] = self.manifest["predictions"]

    def image(self, position: int) -> np.ndarray:
        """uint8 (H, W, 3)."""
        return self._read("images", position)

    def mask(self, position: int) -> np.ndarray:
        """The field of view, bool (H, W)."""
        return self._read("mask", position) != 0

    def annotation(self, name: str, position: int) -> np.ndarray:
        """bool (H, W); it means nothing where the column `has_<name>` is false."""
        return self._read(f"annotations/{name}", position) != 0

    def prediction(self, name: str, position: int) -> np.ndarray:
        """A segmenter's probabilities as uint8 (H, W). From 128 on, a pixel is positive."""
        return self._read(f"predictions/{name}", position)

    def _read(self, name: str, position: int) -> np.ndarray:
        with self._at(position) as (stacks, row):
            return stacks[name][row]

    def window(self, name: str, position: int, rows: slice, columns: slice) -> np.ndarray:
        """A part of one plane of the dataset `name`, such as `images` or `annotations/vessels`."""
        with self._at(position) as (stacks, row):
            return stacks[name][row, rows, columns]

    def _open(self, shard: int) -> dict[str, h5py.Dataset]:
        file = open_shard(self.shards[shard])
        names = ["images", "mask", *(f"annotations/{name}" for name in self.annotations)]
        names += [f"predictions/{name}" for name in self.predictions]
        return {name: file[name] for name in names}


def read_manifest(path: Path) -> dict[str, Any]:
    if not (path / MANIFEST).is_file():
        if not path.exists():
            raise UserError(f"{path} does not exist. Check the path of the set.")
        raise UserError(
            f"{path} is not a finished set: it has no {MANIFEST}.\nRepeat the command that was "
            "making it or, if it holds your files, make a set of them with `hpc-retina ingest`."
        )
    return read_versioned(path / MANIFEST, "set")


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
    counts, facts = take_stock(path, shards, skipped, "image")
    with open_shard(shards[-1]) as file:
        size, annotations = file["images"].shape[1], list(file.get("annotations", ()))
        facts["predictions"] = list(file.get("predictions", ()))
    _write_preview(path / "preview.png", shards, counts)
    facts |= {"size": size, "synthetic": synthetic, "annotations": annotations}
    write_manifest(path, "images", {**facts, "notes": list(notes)}, recipe, shards, counts)


def take_stock(
    path: Path, shards: Sequence[Path], skipped: Sequence[Sequence[str]], noun: str
) -> tuple[list[int], dict[str, Any]]:
    """Write `skipped.csv`. Returns each shard's count, and the facts that every set records."""
    counts, skips = [], list(skipped)
    splits: Counter[str] = Counter()
    unknown_patients = 0
    for shard in shards:
        with open_shard(shard) as file:
            table = read_columns(file)
            skips += read_skipped(file)
        counts.append(len(table))
        splits.update(table.get("split", []))
        unknown_patients += list(table.get("patient_known", [])).count(False)
    write_csv(path / "skipped.csv", pd.DataFrame(skips, columns=["source", "reason"]))
    if not any(counts):
        first = f" (first: {skips[0][0]}: {skips[0][1]})" if skips else ""
        raise UserError(
            f"{path}: no {noun} is usable{first}.\nskipped.csv there gives each reason."
        )
    return counts, {
        "count": sum(counts),
        "splits": {split: splits[split] for split in SPLITS},
        "skipped": len(skips),
        "unknown_patients": unknown_patients,
    }


def write_manifest(
    path: Path,
    kind: str,
    facts: Mapping[str, Any],
    recipe: Mapping[str, Any],
    shards: Sequence[Path],
    counts: Sequence[int],
) -> None:
    with ThreadPoolExecutor(4) as pool:
        checksums = list(pool.map(checksum, shards))
    listed = [
        {"name": shard.name, "count": count, "bytes": shard.stat().st_size, "sha256": sha256}
        for shard, count, sha256 in zip(shards, counts, checksums, strict=True)
    ]
    manifest = {"kind": kind, **facts, "recipe": recipe, "shards": listed}
    write_versioned(path / MANIFEST, "set", manifest)


def _write_preview(path: Path, shards: Sequence[Path], counts: Sequence[int]) -> None:
    starts = np.cumsum([0, *counts])
    images = []
    for position in np.unique(np.linspace(0, starts[-1] - 1, _PREVIEW_COUNT).astype(int)):
        shard = int(np.searchsorted(starts, position, side="right")) - 1
        with open_shard(shards[shard]) as file:
            image = file["images"][position - starts[shard]]
        images.append(thumbnail(image, _PREVIEW_PX))
    write_grid(path, images)


def summarise_set(path: Path) -> list[str]:
    manifest = read_manifest(path)
    splits = ", ".join(f"{count:,} {split}" for split, count in manifest["splits"].items())
    if manifest["kind"] == "images":
        held = f"images of {manifest['size']} px"
    else:
        held = f"volumes with {manifest['scans']:,} B-scans"
    lines = [f"{path}: {manifest['count']:,} {held} ({splits})."]
    if manifest["skipped"]:
        lines.append(f"Files skipped: {manifest['skipped']:,}; skipped.csv gives each reason.")
    noun = "images" if manifest["kind"] == "images" else "volumes"
    lines += _unknown_patients(manifest["unknown_patients"], noun)
    return [*lines, *manifest["notes"], f"Preview: {path / 'preview.png'}"]


def unknown_patients_notes(tables: Iterable[pd.DataFrame], noun: str = "images") -> list[str]:
    """What a summary or a report must say if these rows include any without a known patient."""
    count = sum(list(table.get("patient_known", ())).count(False) for table in tables)
    return _unknown_patients(count, noun)


def _unknown_patients(count: int, noun: str) -> list[str]:
    note = (
        f"The patient is unknown for {count:,} of the {noun}. Each counts as its own patient, "
        "so one person may be in two splits."
    )
    return [note] if count else []
