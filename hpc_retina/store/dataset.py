"""A set as a torch `Dataset`, for users' own code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from hpc_retina.config.base import Location, Settings
from hpc_retina.config.placement import Where
from hpc_retina.errors import UserError
from hpc_retina.store.sets import SHUFFLED_SHARDS, ImageSet, ShardedSet
from hpc_retina.store.volumes import VolumeSet, open_any

Item = dict[str, Any]
Transform = Callable[[Item], Any]


class _Arguments(Settings):
    path: Location
    where: Where


class _RowDataset(Dataset[Any], ABC):
    """The rows of a set, each as a dict, which `transform` may then change."""

    def __init__(self, rows: ShardedSet, transform: Transform | None) -> None:
        self._positions = rows.table.index.to_numpy()
        self.table = rows.table.reset_index(drop=True)
        """Every column, with row i for item i."""
        self.transform = transform

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: int) -> Any:
        item = self._read(index, int(self._positions[index]))
        if self.transform is None:
            return item
        try:
            changed = self.transform(item)
        except (TypeError, AttributeError) as error:
            error.add_note("A transform is given the whole item, a dict: take the pixels from it.")
            raise
        if changed is None:
            raise UserError("The transform returned None. It must return the item, or a part.")
        return changed

    @abstractmethod
    def _read(self, index: int, position: int) -> Item:
        """Row `index` of `table`, which is at `position` in the whole set."""


class SetDataset(_RowDataset):
    """A set of photographs as a torch `Dataset`.

    Item i holds `image`, uint8 (3, H, W); `mask`, bool (H, W); `annotations`, a dict of such masks;
    `predictions`, a dict of uint8 (H, W) probabilities; and each column of row i of `table`.
    """

    def __init__(self, images: ImageSet, transform: Transform | None = None) -> None:
        super().__init__(images, transform)
        self._images = images
        images.open_shards = SHUFFLED_SHARDS // 3  # users open a train, a val and a test set
        self._columns = {name: column.to_numpy() for name, column in images.table.items()}

    def _read(self, index: int, position: int) -> Item:
        return {
            "image": torch.from_numpy(self._images.image(position)).permute(2, 0, 1),
            "mask": torch.from_numpy(self._images.mask(position)),
            "annotations": {
                name: torch.from_numpy(self._images.annotation(name, position))
                for name in self._images.annotations
            },
            "predictions": {
                name: torch.from_numpy(self._images.prediction(name, position))
                for name in self._images.predictions
            },
            **{str(name): values.item(index) for name, values in self._columns.items()},
        }


class VolumeDataset(_RowDataset):
    """A set of OCT volumes, or their segmentation, as a torch `Dataset`.

    Item i holds each column of row i of `table`, `boundary_names`, `order` and `boundaries`, of
    shape (scans, K, columns) for K boundaries. Volumes also have `second_boundaries` and `bscans`,
    float32 (scans, rows, columns) from 0 to 1. A segmentation has `uncertainty`, `quality_score`
    and `flagged`.
    """

    def __init__(self, volumes: VolumeSet, transform: Transform | None = None) -> None:
        super().__init__(volumes, transform)
        self._volumes = volumes

    def _read(self, index: int, position: int) -> Item:
        volume = self._volumes.volume(position)
        scans, _, columns = volume.shape
        absent = np.full((scans, len(volume.boundary_names), columns), np.nan, np.float32)
        arrays = {"boundaries": volume.boundaries}
        if volume.bscans is None:
            arrays |= {n: getattr(volume, n) for n in ("uncertainty", "quality_score", "flagged")}
        else:
            arrays["bscans"] = volume.bscans.astype(np.float32) / np.iinfo(volume.bscans.dtype).max
            arrays["second_boundaries"] = volume.second_boundaries
        tensors = {
            n: torch.from_numpy(absent.copy() if a is None else a) for n, a in arrays.items()
        }
        facts = {"boundary_names": list(volume.boundary_names), "order": volume.order}
        return {**volume.row, **facts, **tensors}


def open_set(
    path: str | Path,
    where: str | Sequence[str] | dict[str, Any] | None = None,
    transform: Transform | None = None,
) -> SetDataset | VolumeDataset:
    """Open a set of photographs or of OCT scans as a torch `Dataset`, whose items are dicts.

    Args:
        path: The set's folder.
        where: Use only matching rows, such as "quality=good,usable split=train".
        transform: A function from an item to what the dataset should give instead. It gets the
            whole dict, so that it can change an image and its masks alike.
    """
    arguments = _Arguments.check({"path": path, "where": where or {}}, "open_set")
    if not (transform is None or callable(transform)):
        raise UserError(f"The transform must be a function, not {type(transform).__name__}.")
    rows = open_any(arguments.path, arguments.where)
    rows.checks_whole_shards = False  # a DataLoader's workers would do so in each epoch
    if isinstance(rows, ImageSet):
        return SetDataset(rows, transform)
    return VolumeDataset(rows, transform)
