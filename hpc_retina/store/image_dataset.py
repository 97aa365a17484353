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
