"""Tables of float16 rows that stay on disk, because they grow with the training set.

A saved one is an ordinary file of `store/tensors.py` with one tensor, written and read in pieces.
"""

import hashlib
import json
import math
import os
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from hpc_retina.store.atomic import atomic_write
from hpc_retina.store.formats import current_format, migrate
from hpc_retina.store.tensors import METADATA_KEY, open_tensors, require_checksum

_LENGTH_BYTES = 8
"""A safetensors file starts with the length of its JSON header, and the data follows that."""
_PIECE_BYTES = 2**22


class RowFile:
    """A float16 array in an open file. Any thread may read it."""

    def __init__(self, file: IO[bytes], row_shape: Sequence[int], start: int, count: int) -> None:
        self._file, self._start, self._count = file, start, count
        self._row_shape, self._row_bytes = tuple(row_shape), 2 * math.prod(row_shape)
        weakref.finalize(self, file.close)

    @classmethod
    def temporary(cls, row_shape: Sequence[int], folder: Path | None = None) -> "RowFile":
        """An empty one in a nameless file, which goes when the process does."""
        return cls(tempfile.TemporaryFile(dir=folder), row_shape, 0, 0)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, rows: Tensor) -> Tensor:
        pieces = (self._read(row, 1) for row in rows.flatten().tolist())
        return self._as_rows(b"".join(pieces)).unflatten(0, rows.shape)

    def pieces(self) -> Iterator[Tensor]:
        """All rows, a few megabytes at a time."""
        step = max(1, _PIECE_BYTES // self._row_bytes)
        for row in range(0, self._count, step):
            yield self._as_rows(self._read(row, min(step, self._count - row)))

    def append(self, rows: Tensor) -> None:
        self._file.write(rows.half().numpy().tobytes())
        self._file.flush()
        self._count += len(rows)

    def _read(self, row: int, count: int) -> bytes:
        # Not a memory map, whose pages would count as the job's memory once they were read.
        start = self._start + row * self._row_bytes
        return os.pread(self._file.fileno(), count * self._row_bytes, start)

    def _as_rows(self, data: bytes) -> Tensor:
        return torch.tensor(np.frombuffer(data, "<f2").reshape(-1, *self._row_shape))

    def _checksum(self, name: str) -> str:
        sha256 = hashlib.sha256(name.encode())
        for rows in self.pieces():
            sha256.update(rows.numpy().data)
        return sha256.hexdigest()

    def save(self, path: Path, kind: str, name: str, header: Mapping[str, Any]) -> None:
        """Write the file that `write_tensors` would write for one tensor called `name`."""
        stamped = {**header, "format": current_format(kind), "sha256": self._checksum(name)}
        layout = {
            "__metadata__": {METADATA_KEY: json.dumps(stamped)},
            name: {
                "dtype": "F16",
                "shape": [self._count, *self._row_shape],
                "data_offsets": [0, self._count * self._row_bytes],
            },
        }
        text = json.dumps(layout, separators=(",", ":")).encode()
        text += b" " * (-len(text) % _LENGTH_BYTES)
        with atomic_write(path) as scratch, scratch.open("wb") as file:
            file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
            file.writelines(rows.numpy().data for rows in self.pieces())

    @classmethod
    def load(cls, path: Path, kind: str, name: str) -> tuple["RowFile", dict[str, Any]]:
        """The rows of a saved file, checked against their checksum, and its header."""
        with open_tensors(path, kind) as (tensors, header):
            count, *row_shape = tensors.get_slice(name).get_shape()
        file = path.open("rb")
        start = _LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little")
        rows = cls(file, row_shape, start, count)
        require_checksum(path, header, rows._checksum(name))
        return rows, migrate(path, kind, header)
