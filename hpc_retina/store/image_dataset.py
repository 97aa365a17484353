"""Rows of one or more sets, read at one size."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from hpc_retina.store.pictures import resize
from hpc_retina.store.sets import SHUFFLED_SHARDS, ImageSet
from hpc_retina.store.tables import UNKNOWN


@dataclass(frozen=True)
class ImageDataset:
    """The photographs that a method trains on, read by row number."""

    sets: Sequence[ImageSet]
    size: int
    table: pd.DataFrame
    """A row for each image, numbered from 0. `input` says which set it is from, counting from 1."""
    places: np.ndarray
    """(N, 2): each row's set and its position there."""

    @classmethod
    def of(cls, sets: Sequence[ImageSet], size: int) -> "ImageDataset":
        for images in sets:
            images.open_shards = max(1, SHUFFLED_SHARDS // len(sets))
        tables = [images.table.assign(input=index + 1) for index, images in enumerate(sets)]
        blanks = {
            name: _blank(column) for table in reversed(tables) for name, column in table.items()
        }
        table = pd.concat(
            table.assign(
                **{str(name): blank for name, blank in blanks.items() if name not in table}
            )
            for table in tables
        )
        places = np.column_stack([table["input"] - 1, table.index])
        return cls(sets, size, table.reset_index(drop=True), places)

    def __len__(self) -> int:
        return len(self.table)

    def subset(self, keep: np.ndarray | pd.Series) -> "ImageDataset":
        """The rows where the boolean `keep` is true."""
        keep = np.asarray(keep)
        table = self.table[keep].reset_index(drop=True)
        return ImageDataset(self.sets, self.size, table, self.places[keep])

    def spread(self, count: int, batch_size: int) -> list[np.ndarray]:
        """Up to `count` rows, evenly spaced, in batches."""
        rows = np.linspace(0, len(self) - 1, min(count, len(self))).round().astype(int)
        return [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]

    def pictures(self, rows: Iterable[int]) -> np.ndarray:
        """uint8 (N, size, size, 3)."""
        return self._stack(ImageSet.image, rows)

    def images(self, rows: Iterable[int]) -> np.ndarray:
        """The same as (N, 3, size, size), but not rearranged: the device does that faster."""
        return self.pictures(rows).transpose(0, 3, 1, 2)

    def masks(self, rows: Iterable[int]) -> np.ndarray:
        """Fields of view, bool (N, 1, size, size)."""
        return self._stack(ImageSet.mask, rows)[:, None]

    def annotations(self, name: str, rows: Iterable[int]) -> tuple[np.ndarray, np.ndarray]:
        """The masks `name` as bool (N, 1, size, size), and as bool (N,) which images have one."""

        def read(images: ImageSet, position: int) -> np.ndarray:
            if name in images.annotations:
                return images.annotation(name, position)
            return np.zeros((self.size, self.size), bool)

        rows = list(rows)
        present = np.asarray(self.table.get(f"has_{name}", np.zeros(len(self))), bool)
        return self._stack(read, rows)[:, None], present[rows]

    def patch(
        self, row: int, top: int, left: int, side: int, names: Sequence[str] = ()
    ) -> tuple[np.ndarray, np.ndarray]:
        """A square of one image, uint8 (side, side, 3), and of its masks, bool (1 + K, side, side).

        The first mask is the field of view, and the others are the K annotations `names`. Where the
        set has the dataset's size, only the square is read.
        """
        index, position = self.places[row].tolist()
        images, window = self.sets[index], (slice(top, top + side), slice(left, left + side))

        def read(dataset: str) -> np.ndarray:
            if images.size == self.size:
                return images.window(dataset, position, *window)
            whole = images.window(dataset, position, slice(None), slice(None))
            return resize(whole if dataset == "images" else whole != 0, self.size)[window]

        field = read("mask") != 0
        drawn = [
            read(f"annotations/{name}") != 0 if name in images.annotations else np.zeros_like(field)
            for name in names
        ]
        return read("images"), np.stack([field, *drawn])

    def _stack(
        self, read: Callable[[ImageSet, int], np.ndarray], rows: Iterable[int]
    ) -> np.ndarray:
        places = self.places[list(rows)].tolist()
        return np.stack([resize(read(self.sets[i], position), self.size) for i, position in places])


def _blank(column: pd.Series) -> bool | int | str:
    """What a column holds for the rows of a set that lacks it."""
    if pd.api.types.is_bool_dtype(column):
        return False
    return UNKNOWN if pd.api.types.is_numeric_dtype(column) else ""
