"""Shards: the HDF5 files of a set. They open with plain h5py and no plug-in."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import pandas as pd
from isal import isal_zlib
from isal.isal_zlib import crc32

from hpc_retina.errors import UserError
from hpc_retina.store.atomic import atomic_write, checksum
from hpc_retina.store.formats import check_format, current_format
from hpc_retina.store.manifests import SET, damaged, recorded_shards

CHECKSUMS = "checksums"
"""A dataset with the CRC-32 of each row of each array. Its attribute `arrays` names its columns."""
RESERVED = frozenset(
    {"images", "mask", "annotations", "predictions", "skipped", CHECKSUMS, "image", "file"}
)
"""Names that a column cannot have."""
_SHORT_FINGERPRINT_DIGITS = 64

Masks = Mapping[str, np.ndarray]


def shard_paths(folder: Path, count: int) -> list[Path]:
    digits = max(5, len(str(count - 1)))
    return [folder / "shards" / f"{index:0{digits}}.h5" for index in range(count)]


def deflate(chunk: bytes) -> bytes:
    """Compress for HDF5's gzip filter. ISA-L is seven times as fast as zlib, and 5% larger."""
    return isal_zlib.compress(chunk, 1)


class Chunk(NamedTuple):
    """One image or mask as it is stored, and the CRC-32 of its pixels."""

    stored: bytes
    crc32: int


class _ArrayWriter:
    """A dataset that grows by whole chunks. h5py's own slicing would cost more than gzip does."""

    def __init__(self, file: h5py.File, name: str, shape: tuple[int, ...], gzip: bool) -> None:
        self.name, self._shape, self._gzip = name, shape, gzip
        self.checksums: list[int] = []
        self._dataset = file.create_dataset(
            name,
            (0, *shape),
            np.uint8,
            maxshape=(None, *shape),
            chunks=(1, *shape),
            compression=1 if gzip else None,
        ).id

    def pack(self, item: np.ndarray) -> Chunk:
        assert item.shape == self._shape
        pixels = item.astype(np.uint8, copy=False).tobytes()
        return Chunk(deflate(pixels) if self._gzip else pixels, crc32(pixels))

    def append(self, chunk: Chunk) -> None:
        row = len(self.checksums)
        self._dataset.set_extent((row + 1, *self._shape))
        self._dataset.write_direct_chunk((row, *[0] * len(self._shape)), chunk.stored)
        self.checksums.append(chunk.crc32)


class ShardWriter:
    """Appends images to a shard, and keeps none of them in memory."""

    def __init__(
        self,
        file: h5py.File,
        size: int,
        annotations: Sequence[str],
        predictions: Sequence[str],
        gzip: bool,
    ) -> None:
        self._file, self._annotations, self._predictions = file, annotations, predictions
        masks = mask_arrays(annotations, predictions)
        self._arrays = [
            _ArrayWriter(file, "images", (size, size, 3), gzip),
            *(_ArrayWriter(file, name, (size, size), gzip=True) for name in masks),
        ]
        self.columns: dict[str, list[Any]] = defaultdict(list)
        self.skipped: list[tuple[str, str]] = []
        self.header_patients: dict[str, str] = {}

    def add(
        self,
        image: np.ndarray,
        mask: np.ndarray,
        row: Mapping[str, Any],
        annotations: Masks | None = None,
        predictions: Masks | None = None,
    ) -> None:
        """Add a uint8 (H, W, 3) image, its (H, W) field of view, its columns and its masks.

        Every row of a set has the same columns, each always str, int, float or bool. For each of
        the shard's annotations, the column `has_<name>` records whether this image came with it.
        Every image needs all of the shard's predictions, as uint8 probabilities.
        """
        present = {f"has_{name}": name in (annotations or {}) for name in self._annotations}
        self.add_packed(self.pack(image, mask, annotations, predictions), {**row, **present})

    def pack(
        self,
        image: np.ndarray,
        mask: np.ndarray,
        annotations: Masks | None = None,
        predictions: Masks | None = None,
    ) -> list[Chunk]:
        """The costly half of `add`, which any thread may do."""
        drawn = [(annotations or {}).get(name, np.zeros_like(mask)) for name in self._annotations]
        predicted = [(predictions or {})[name] for name in self._predictions]
        planes = [image, *(plane != 0 for plane in (mask, *drawn)), *predicted]
        return list(map(_ArrayWriter.pack, self._arrays, planes))

    def add_packed(self, chunks: Sequence[Chunk], row: Mapping[str, Any]) -> None:
        for array, chunk in zip(self._arrays, chunks, strict=True):
            array.append(chunk)
        for name, value in row.items():
            self.columns[name].append(value)

    def skip(self, source: str, reason: str) -> None:
        """Record a file that could not be stored, for `skipped.csv`."""
        self.skipped.append((source, reason))

    def write_table(self) -> None:
        for name, values in self.columns.items():
            if isinstance(values[0], str):
                self._file.create_dataset(name, data=values, dtype=h5py.string_dtype())
            else:
                self._file[name] = np.asarray(values)
        self._file.attrs["columns"] = json.dumps(list(self.columns))
        if self.skipped:
            self._file["skipped"] = json.dumps(self.skipped)
        write_header_patients(self._file, self.header_patients)

    def write_checksums(self) -> None:
        self._file[CHECKSUMS] = np.array([array.checksums for array in self._arrays], "<u4").T
        self._file[CHECKSUMS].attrs["arrays"] = json.dumps([array.name for array in self._arrays])


def mask_arrays(annotations: Sequence[str], predictions: Sequence[str]) -> list[str]:
    """The names of a shard's datasets of masks."""
    drawn = [f"annotations/{name}" for name in annotations]
    return ["mask", *drawn, *(f"predictions/{name}" for name in predictions)]


@contextmanager
def new_shard(path: Path) -> Iterator[h5py.File]:
    """Write a shard atomically. If it replaces a lost one, it must match that one's checksum."""
    with atomic_write(path) as scratch:
        # One process writes and nobody reads until the rename, so HDF5's lock, which some network
        # filesystems refuse, is not needed.
        with h5py.File(scratch, "w", locking=False) as file:
            file.attrs["format"] = current_format("shard")
            yield file
        recorded = recorded_shards(path.parents[1]).get(path.name)
        if recorded and checksum(scratch) != recorded["sha256"]:
            raise UserError(
                f"{path} was made again, and does not match its checksum in {SET}. Its source "
                "files, the software or the kind of device must have changed.\n"
                "Restore the shard from a backup, or make the whole set again in a new --out."
            )


@contextmanager
def write_shard(
    path: Path,
    size: int,
    *,
    annotations: Sequence[str] = (),
    predictions: Sequence[str] = (),
    gzip: bool = False,
) -> Iterator[ShardWriter]:
    """Write a shard of `size` px images, whole or not at all."""
    recorded = recorded_shards(path.parents[1]).get(path.name)
    # The first release wrote no row checksums and shorter fingerprints. A repair must do likewise.
    first_release = recorded is not None and "checksums_crc32" not in recorded
    with new_shard(path) as file:
        writer = ShardWriter(file, size, annotations, predictions, gzip)
        yield writer
        if first_release and (codes := writer.columns.get("fingerprint")):
            writer.columns["fingerprint"] = [code[:_SHORT_FINGERPRINT_DIGITS] for code in codes]
        writer.write_table()
        if not first_release:
            writer.write_checksums()


def write_header_patients(file: h5py.File, people: Mapping[str, str]) -> None:
    """Store, for each id, the keyed hash of the patient in its file's header."""
    if people:
        file.attrs["header_patients"] = json.dumps(people)


def read_header_patients(file: h5py.File) -> dict[str, str]:
    return dict(json.loads(file.attrs.get("header_patients", "{}")))


def open_shard(path: Path) -> h5py.File:
    try:
        file = h5py.File(path, "r", locking=False, rdcc_nbytes=0)
    except OSError as error:
        raise damaged(path, error) from None
    check_format(path, "shard", file.attrs.get("format"))
    return file


def read_columns(file: h5py.File) -> pd.DataFrame:
    """A shard's table, with a row for each image or volume."""

    def values(column: h5py.Dataset) -> np.ndarray:
        return column.asstr()[:] if h5py.check_string_dtype(column.dtype) else column[:]

    if "table" in file.attrs:  # a shard of volumes, where every name below the root is an id
        return pd.DataFrame(json.loads(file.attrs["table"]))
    return pd.DataFrame({name: values(file[name]) for name in json.loads(file.attrs["columns"])})


def read_skipped(file: h5py.File) -> list[list[str]]:
    if "skipped" in file.attrs:
        return json.loads(file.attrs["skipped"])
    return json.loads(file["skipped"][()]) if "skipped" in file else []


def table_crc32(table: pd.DataFrame) -> int:
    """A checksum of the names and values in an image shard's table."""
    return crc32(json.dumps([[name, column.tolist()] for name, column in table.items()]).encode())


def partial_checksums(path: Path) -> dict[str, int]:
    """What `set.json` records so that a part of a shard can be checked without reading the rest."""
    with open_shard(path) as file:
        if not isinstance(file.get(CHECKSUMS), h5py.Dataset):
            return {}
        return {
            "table_crc32": table_crc32(read_columns(file)),
            "checksums_crc32": crc32(file[CHECKSUMS][:].tobytes()),
        }


class ShardReader:
    """An open shard of images. It checks each image or mask against its checksum as it reads it.

    `recorded` is the shard's entry in `set.json`, which vouches for those checksums.
    """

    def __init__(self, path: Path, recorded: Mapping[str, Any]) -> None:
        self._path, self._file = path, open_shard(path)
        self._arrays: dict[str, _ArrayReader] = {}
        self._checksums: dict[str, np.ndarray] = {}
        if "checksums_crc32" in recorded:
            checksums = self._file[CHECKSUMS]
            values = checksums[:]
            if crc32(values.tobytes()) != recorded["checksums_crc32"]:
                raise damaged(path, f"its checksums are not those that {SET} records")
            self._checksums = dict(
                zip(json.loads(checksums.attrs["arrays"]), values.T, strict=True)
            )

    def read(self, array: str, row: int) -> np.ndarray:
        pixels = self._array(array).read(row)
        if self._checksums and crc32(pixels.data) != self._checksums[array][row]:
            raise damaged(self._path, f"row {row} of {array} does not match its checksum")
        return pixels

    def chunk(self, array: str, row: int) -> Chunk:
        """A row as it is stored, unchecked, and its recorded checksum (0 if there is none)."""
        recorded = int(self._checksums[array][row]) if self._checksums else 0
        return Chunk(self._array(array).stored(row), recorded)

    def _array(self, name: str) -> "_ArrayReader":
        if name not in self._arrays:
            self._arrays[name] = _ArrayReader(self._file[name])
        return self._arrays[name]


class _ArrayReader:
    """Reads a dataset's chunks directly, since HDF5's own gzip filter is eight times as slow."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self._dataset, self._shape = dataset.id, dataset.shape[1:]
        self._gzip = dataset.compression is not None

    def read(self, row: int) -> np.ndarray:
        pixels = np.empty(self._shape, np.uint8)
        flat = pixels.reshape(-1)
        if self._gzip:
            inflated = isal_zlib.decompress(self.stored(row), bufsize=flat.size)
            flat[:] = np.frombuffer(inflated, np.uint8)
        else:
            self._dataset.read_direct_chunk(self._corner(row), out=flat)
        return pixels

    def stored(self, row: int) -> bytes:
        return bytes(self._dataset.read_direct_chunk(self._corner(row))[1])

    def _corner(self, row: int) -> tuple[int, ...]:
        return row, *[0] * len(self._shape)
