"""Rows of one or more sets, read at one size."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from hpc_retina.config.masks import MaskKind, kind_by_name, mask_kinds
from hpc_retina.store.resampling import KEPT_FIELDS, ResizedField, resize_mask, resized_field
from hpc_retina.store.sets import SHUFFLED_SHARDS, ImageSet
from hpc_retina.store.shards import Chunk
from hpc_retina.store.tables import UNKNOWN

PREDICTED = "predicted_"


@dataclass(frozen=True)
class ImageDataset:
    """The photographs that a method trains on, read by row number."""

    sets: Sequence[ImageSet]
    size: int
    table: pd.DataFrame
    """A row for each image, numbered from 0. `input` says which set it is from, counting from 1."""
    places: np.ndarray
    """(N, 2): each row's set and its position there."""
    _resized_fields: dict[Chunk, ResizedField] = field(default_factory=dict, init=False)
    """By their stored bytes, so that a field that many images share is decompressed once."""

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
        """The photographs, uint8 (N, size, size, 3)."""
        return self._stack(self._picture, rows)

    def images(self, rows: Iterable[int]) -> np.ndarray:
        """The photographs as an (N, 3, size, size) view. The device rearranges them faster."""
        return self.pictures(rows).transpose(0, 3, 1, 2)

    def masks(self, rows: Iterable[int]) -> np.ndarray:
        """Fields of view, bool (N, 1, size, size)."""
        return self._stack(self._field, rows)[:, None]

    def has_annotation(self, name: str) -> np.ndarray:
        """For each row, whether it has the mask `name`.

        The mask `predicted_vessels` is the drawn one where there is one, and else a segmenter's.
        """
        drawn_name = name.removeprefix(PREDICTED)
        drawn = np.asarray(self.table.get(f"has_{drawn_name}", np.zeros(len(self))), bool)
        if name == drawn_name:
            return drawn
        predicted = np.array([drawn_name in images.predictions for images in self.sets])
        return np.asarray(drawn | predicted[self.places[:, 0]])

    def annotations(self, name: str, rows: Iterable[int]) -> tuple[np.ndarray, np.ndarray]:
        """The masks `name` as bool (N, 1, size, size), and as bool (N,) which images have one."""
        rows, drawn_name = list(rows), name.removeprefix(PREDICTED)
        drawn, present = self.has_annotation(drawn_name)[rows], self.has_annotation(name)[rows]
        masks = np.zeros((len(rows), 1, self.size, self.size), bool)
        for number in np.flatnonzero(present):
            index, position = self.places[rows[number]].tolist()
            images = self.sets[index]
            if drawn[number]:
                mask = images.annotation(drawn_name, position)
            else:
                mask = images.prediction(drawn_name, position) >= 128
            kind = self.mask_kinds()[drawn_name if drawn[number] else name]
            masks[number, 0] = resize_mask(mask, self.size, kind)
        return masks, present

    def mask_kinds(self) -> dict[str, MaskKind]:
        """The kind of each mask that some set has, by its name."""
        drawn = {n: kind for one in self.sets for n, kind in mask_kinds(one.manifest).items()}
        predicted = [name for images in self.sets for name in images.predictions]
        return drawn | {PREDICTED + n: drawn.get(n) or kind_by_name(n) for n in predicted}

    def _picture(self, images: ImageSet, position: int) -> np.ndarray:
        if images.size == self.size:
            return images.image(position)
        return self._resized_field(images, position).resize(images.image(position))

    def _field(self, images: ImageSet, position: int) -> np.ndarray:
        if images.size == self.size:
            return images.mask(position)
        return self._resized_field(images, position).inside

    def _resized_field(self, images: ImageSet, position: int) -> ResizedField:
        stored = images.stored_mask(position)
        if (resized := self._resized_fields.get(stored)) is None:
            if len(self._resized_fields) >= KEPT_FIELDS:
                self._resized_fields.clear()
            resized = self._resized_fields[stored] = resized_field(images.mask(position), self.size)
        return resized

    def _stack(
        self, read: Callable[[ImageSet, int], np.ndarray], rows: Iterable[int]
    ) -> np.ndarray:
        places = self.places[list(rows)].tolist()
        return np.stack([read(self.sets[index], position) for index, position in places])


def _blank(column: pd.Series) -> bool | int | str:
    """What a column holds for the rows of a set that lacks it."""
    if pd.api.types.is_bool_dtype(column):
        return False
    return UNKNOWN if pd.api.types.is_numeric_dtype(column) else ""
