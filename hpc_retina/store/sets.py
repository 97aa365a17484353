"""Sets: folders of shards. A set is finished once it holds `set.json`."""

import copy
import os
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import numpy as np
import pandas as pd
from isal import isal_zlib

from hpc_retina.errors import UserError
from hpc_retina.store.atomic import checksum, digest
from hpc_retina.store.formats import read_versioned, write_versioned
from hpc_retina.store.manifests import SET, damaged, lost_shards, recorded_shards, require_intact
from hpc_retina.store.pictures import captioned, write_grid
from hpc_retina.store.shards import (
    Chunk,
    ShardReader,
    open_shard,
    partial_checksums,
    read_columns,
    read_skipped,
    table_crc32,
)
from hpc_retina.store.tables import SPLITS, describe_where, matches, write_csv

MANIFEST = SET
SHUFFLED_SHARDS = 384
"""How many shards a reader in random order may keep open. The usual limit is 1,024 files."""
NOT_SCREENED = "Not screened: these images may be near-copies of patients' photographs."
_SCREENING_UNKNOWN = (
    "Perhaps not screened: the set does not record it, so treat these images as patient data."
)
_ROW_BYTES, _BOUNDARY_BYTES = 1000, 30_000
"""About what a row of the table and a B-scan's boundaries take, with HDF5's indexes."""
_PREVIEW_COUNT = 64
_PREVIEW_PX = 160
PREVIEW_BYTES = _PREVIEW_COUNT * _PREVIEW_PX**2
"""About the size of a full `preview.png`."""
_ZLIB_ERROR = cast(type[Exception], isal_zlib.error)  # isal's stubs declare it as an instance
_READ_ERRORS = (OSError, KeyError, ValueError, RuntimeError, _ZLIB_ERROR)
"""What h5py and ISA-L raise for a damaged file."""
_KINDS = {
    "images": ("fundus photographs", "every command but `train layers`"),
    "volumes": ("OCT scans", "`train layers`, `segment`, `assess` and `export`"),
    "segmentation": ("a segmentation, without its OCT scans", "`assess` and `export`"),
}
"""What each kind of set holds, and what reads it."""


class ShardedSet(ABC):
    """The rows of a finished set that match `where`. Safe to use after a fork and to pickle."""

    kinds: ClassVar[tuple[str, ...]]
    noun: ClassVar[str]
    checks_whole_shards = True
    """Whether a shard without row checksums is checked in full before it is first read from."""
    open_shards = 16
    """How many shards stay open. HDF5 keeps half a megabyte or more for each."""
    _table_stride = 1

    def __init__(self, path: Path, where: Mapping[str, Sequence[str]] | None = None) -> None:
        self.path, self.where = path, dict(where or {})
        self.manifest = read_manifest(path)
        self.kind: str = self.manifest["kind"]
        self.require(*self.kinds)
        self.cohort: str = self.manifest.get("cohort", "")
        """Whose numbering its patient ids use. Empty if that was not stated."""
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
        """A checksum of what the whole set holds, whatever its path and filter."""
        return self.identity_of_first(len(self.shards))

    def identity_of_first(self, shards: int) -> str:
        """The identity that the set had before any later shards were appended."""
        return digest([shard["sha256"] for shard in self.manifest["shards"][:shards]])

    def go_back_to(self, identity: str) -> None:
        """Ignore the shards appended since the set had `identity`. Call it before any reading."""
        counts = range(len(self.shards), 0, -1)
        if count := next((n for n in counts if self.identity_of_first(n) == identity), None):
            self.shards, self._starts = self.shards[:count], self._starts[: count + 1]

    @property
    def label_bytes(self) -> int:
        """Roughly how much is read to check all of the set's labels."""
        return _ROW_BYTES * int(self._starts[-1]) + _BOUNDARY_BYTES * self.manifest.get("scans", 0)

    def sample(self, stride: int) -> Self:
        """This set, with only one shard in every `stride` in its `table`.

        The last is one of them, since a folder named val is listed last.
        """
        sample = copy.copy(self)
        sample.__dict__.pop("table", None)
        sample._table_stride = stride
        return sample

    def shard_start(self, shard: int) -> int:
        return int(self._starts[shard])

    def all_rows(self, shard: int) -> pd.DataFrame:
        """One shard's table, indexed by position in the whole set."""
        try:
            with open_shard(self.shards[shard]) as file:
                table = read_columns(file)
        except _READ_ERRORS as error:
            raise damaged(self.shards[shard], error) from None
        recorded = self.manifest["shards"][shard].get("table_crc32")
        if recorded is not None and table_crc32(table) != recorded:
            raise damaged(self.shards[shard], f"its columns do not match their checksum in {SET}")
        table.index += self.shard_start(shard)
        return table

    def shard_table(self, shard: int) -> pd.DataFrame:
        """The rows of one shard that match the filter."""
        table = self.all_rows(shard)
        return table[matches(table, self.where)] if len(table) else table

    @cached_property
    def table(self) -> pd.DataFrame:
        """All matching rows, indexed by their position in the whole set."""
        shards = range(len(self.shards))[:: -self._table_stride][::-1]
        tables = [table for table in map(self.shard_table, shards) if len(table)]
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
        """Roughly how many bytes the matching rows take."""
        listed = self.manifest["shards"]
        return sum(
            listed[n]["bytes"] * used // listed[n]["count"] for n, used in self.shard_counts.items()
        )

    def describe(self) -> str:
        used, count = sum(self.shard_counts.values()), self.manifest["count"]
        part = f"{used:,} of " if used < count else ""
        return f"Reading {part}the {count:,} {self.noun} of {self.path}."

    @abstractmethod
    def _open(self, shard: int) -> Any:
        """Open a shard. What this returns is kept for later reads."""

    @contextmanager
    def _at(self, position: int) -> Iterator[tuple[Any, int]]:
        """The open shard that holds a row, and the row's number there."""
        if self._pid != os.getpid():  # HDF5 handles do not survive a fork
            self._files, self._pid = OrderedDict(), os.getpid()
        shard = int(np.searchsorted(self._starts, position, side="right")) - 1
        recorded = self.manifest["shards"][shard]
        if self.checks_whole_shards and "checksums_crc32" not in recorded:
            require_intact(self.shards[shard], recorded["sha256"])
        try:
            opened = self._files.pop(shard, None) or self._open(shard)
            self._files[shard] = opened
            if len(self._files) > self.open_shards:
                self._files.popitem(last=False)
            yield opened, position - self.shard_start(shard)
        except _READ_ERRORS as error:
            raise damaged(self.shards[shard], error) from None

    def _no_match(self) -> UserError:
        return UserError(
            f"{self.path}: none of its {self.manifest['count']:,} {self.noun} matches "
            f"{describe_where(self.where)}.\nLoosen the filter, or check that the set has labels."
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_files": OrderedDict()}


class ImageSet(ShardedSet):
    """A set of square fundus photographs. A position is an index of `table` or `shard_table`."""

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

    def stored_mask(self, position: int) -> Chunk:
        """The field of view, still compressed: a quick key for what is derived from it."""
        with self._at(position) as (reader, row):
            return reader.chunk("mask", row)

    def annotation(self, name: str, position: int) -> np.ndarray:
        """A drawn mask, bool (H, W). It means nothing where the column `has_<name>` is false."""
        return self._read(f"annotations/{name}", position) != 0

    def prediction(self, name: str, position: int) -> np.ndarray:
        """A predicted mask, as uint8 (H, W) probabilities. A pixel is positive from 128."""
        return self._read(f"predictions/{name}", position)

    def _read(self, array: str, position: int) -> np.ndarray:
        with self._at(position) as (reader, row):
            return reader.read(array, row)

    def _open(self, shard: int) -> ShardReader:
        return ShardReader(self.shards[shard], self.manifest["shards"][shard])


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
    cohort: str = "",
    synthetic: Mapping[str, Any] | None = None,
    mask_kinds: Mapping[str, str] | None = None,
    notes: Sequence[str] = (),
    skipped: Sequence[Sequence[str]] = (),
) -> None:
    """Write `skipped.csv`, `preview.png` and, last, `set.json`.

    `synthetic` says how a generated set was drawn. `notes` are sentences for the summary.
    `skipped` adds (source, reason) rows to those that the shards hold.
    """
    counts, facts = take_stock(path, shards, skipped, "image")
    with open_shard(shards[-1]) as file:
        facts["size"] = file["images"].shape[1]
        facts |= {group: list(file.get(group, ())) for group in ("annotations", "predictions")}
    _write_preview(path / "preview.png", shards, counts)
    facts |= {"cohort": cohort, "synthetic": synthetic, "mask_kinds": dict(mask_kinds or {})}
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
    """Write `set.json`. A shard that it already lists keeps its checksum, so damage still shows."""
    recorded = recorded_shards(path)
    new = [shard for shard in shards if shard.name not in recorded]
    with ThreadPoolExecutor(4) as pool:
        checksums = dict(zip(new, pool.map(checksum, new), strict=True))
    listed = [
        recorded.get(shard.name)
        or {
            "name": shard.name,
            "count": count,
            "bytes": shard.stat().st_size,
            "sha256": checksums[shard],
            **partial_checksums(shard),
        }
        for shard, count in zip(shards, counts, strict=True)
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
            name = file["id"].asstr()[position - starts[shard]]
        images.append(captioned(image, name, _PREVIEW_PX))
    write_grid(path, images)


def synthetic_origin(manifest: Mapping[str, Any]) -> dict[str, Any] | None:
    """How a set's images were generated, or None if they are real.

    `screened` says whether near-copies of training photographs were removed. It is None for a set
    that the first release derived from a generated one, since that did not record it.
    """
    if not manifest.get("synthetic"):
        return None
    return {"screened": manifest["recipe"]["settings"].get("screen"), **manifest["synthetic"]}


def synthetic_notes(origin: Mapping[str, Any] | None) -> list[str]:
    """What every summary of these images, and of anything made from them, must say."""
    if not origin:
        return []
    screening = {True: [], False: [NOT_SCREENED], None: [_SCREENING_UNKNOWN]}
    return ["Synthetic: a model generated these images.", *screening[origin["screened"]]]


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
    if manifest.get("cohort"):
        lines.append(f"Cohort: {manifest['cohort']}.")
    lines += dict.fromkeys([*synthetic_notes(synthetic_origin(manifest)), *manifest["notes"]])
    return [*lines, f"Preview: {path / 'preview.png'}"]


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
