"""One HDF5 file of images. It opens with plain h5py and no plugin."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
from isal import isal_zlib

from hpc_retina.store.atomic import atomic_write
from hpc_retina.store.formats import check_format, current_format
from hpc_retina.store.manifests import damaged

RESERVED = frozenset({"images", "mask", "annotations", "predictions", "skipped", "image", "file"})
"""Names that a column cannot have."""


def shard_paths(folder: Path, count: int) -> list[Path]:
    digits = max(5, len(str(count - 1)))
    return [folder / "shards" / f"{index:0{digits}}.h5" for index in range(count)]


def deflate(chunk: bytes) -> bytes:
    """What HDF5's gzip filter reads. ISA-L makes it seven times as fast as zlib, and 5% larger."""
    return isal_zlib.compress(chunk, 1)


class _Stack:
    """A dataset that grows by whole chunks, past h5py's slicing, which costs more than gzip."""

    def __init__(self, file: h5py.File, name: str, shape: tuple[int, ...], gzip: bool) -> None:
        self._shape, self._gzip, self._count = shape, gzip, 0
        self._dataset = file.create_dataset(
            name,
            (0, *shape),
            np.uint8,
            maxshape=(None, *shape),
            chunks=(1, *shape),
            compression=1 if gzip else None,
        ).id

    def pack(self, item: np.ndarray) -> bytes:
        assert item.shape == self._shape
        chunk = item.astype(np.uint8, copy=False).tobytes()
        return deflate(chunk) if self._gzip else chunk

    def append(self, chunk: bytes) -> None:
        self._dataset.set_extent((self._count + 1, *self._shape))
        self._dataset.write_direct_chunk((self._count, *[0] * len(self._shape)), chunk)
        self._count += 1


class ShardWriter:
    """Appends to a shard, holding no image in memory."""

    def __init__(
        self,
        file: h5py.File,
        size: int,
        annotations: Sequence[str],
        predictions: Sequence[str],
        gzip: bool,
    ) -> None:
        self._annotations, self._predictions = annotations, predictions
        masks = ["mask", *(f"annotations/{name}" for name in annotations)]
        masks += [f"predictions/{name}" for name in predictions]
        self._stacks = [
            _Stack(file, "images", (size, size, 3), gzip),
            *(_Stack(file, name, (size, size), gzip=True) for name in masks),
        ]
        self.columns: dict[str, list[Any]] = defaultdict(list)
        self.skipped: list[tuple[str, str]] = []
        self.header_patients: dict[str, str] = {}

    def add(
        self,
        image: np.ndarray,
        mask: np.ndarray,
        row: Mapping[str, Any],
        annotations: Mapping[str, np.ndarray] | None = None,
        predictions: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        """Add a uint8 (H, W, 3) image, its (H, W) field of view, its columns and its annotations.

        Every row of a set has the same columns, each always str, int, float or bool. For each of
        the shard's annotations, the column `has_<name>` records whether this image came with it.
        `predictions` are uint8 probabilities, one for each that the shard was opened with.
        """
        marks = {f"has_{name}": name in (annotations or {}) for name in self._annotations}
        self.add_packed(self.pack(image, mask, annotations, predictions), {**row, **marks})

    def pack(
        self,
        image: np.ndarray,
        mask: np.ndarray,
        annotations: Mapping[str, np.ndarray] | None = None,
        predictions: Mapping[str, np.ndarray] | None = None,
    ) -> list[bytes]:
        """The costly half of `add`, which any thread may do."""
        drawn = [(annotations or {}).get(name, np.zeros_like(mask)) for name in self._annotations]
        planes = [image, *(plane != 0 for plane in (mask, *drawn))]
        planes += [(predictions or {})[name] for name in self._predictions]
        return list(map(_Stack.pack, self._stacks, planes))

    def add_packed(self, chunks: Sequence[bytes], row: Mapping[str, Any]) -> None:
        for stack, chunk in zip(self._stacks, chunks, strict=True):
            stack.append(chunk)
        for name, value in row.items():
            self.columns[name].append(value)

    def skip(self, source: str, reason: str) -> None:
        """Record a file that could not be stored, for `skipped.csv`."""
        self.skipped.append((source, reason))


@contextmanager
def new_shard(path: Path) -> Iterator[h5py.File]:
    # One process writes and nobody reads until the rename, so HDF5's lock, which some network
    # filesystems refuse, is not needed.
    with atomic_write(path) as scratch, h5py.File(scratch, "w", locking=False) as file:
        file.attrs["format"] = current_format("shard")
        yield file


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
    with new_shard(path) as file:
        writer = ShardWriter(file, size, annotations, predictions, gzip)
        yield writer
        for name, values in writer.columns.items():
            if isinstance(values[0], str):
                file.create_dataset(name, data=values, dtype=h5py.string_dtype())
            else:
                file[name] = np.asarray(values)
        file.attrs["columns"] = json.dumps(list(writer.columns))
        if writer.skipped:
            file["skipped"] = json.dumps(writer.skipped)
        write_header_patients(file, writer.header_patients)


def write_header_patients(file: h5py.File, people: Mapping[str, str]) -> None:
    """By id, the keyed hash of the patient in its file's header."""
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
    def values(column: h5py.Dataset) -> np.ndarray:
        return column.asstr()[:] if h5py.check_string_dtype(column.dtype) else column[:]

    if "table" in file.attrs:  # a shard of volumes, where every name below the root is an id
        return pd.DataFrame(json.loads(file.attrs["table"]))
    return pd.DataFrame({name: values(file[name]) for name in json.loads(file.attrs["columns"])})


def read_skipped(file: h5py.File) -> list[list[str]]:
    if "skipped" in file.attrs:
        return json.loads(file.attrs["skipped"])
    return json.loads(file["skipped"][()]) if "skipped" in file else []
