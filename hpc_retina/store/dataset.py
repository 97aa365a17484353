"""A set as a torch `Dataset`, for users' own code."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter
from torch.utils.data import Dataset

from hpc_retina.config.placement import Where
from hpc_retina.store.sets import SHUFFLED_SHARDS, ImageSet
from hpc_retina.store.volumes import VolumeSet, open_any


class SetDataset(Dataset[dict[str, Any]]):
    """A set of photographs as a torch `Dataset`.

    Item i holds `image`, uint8 (3, H, W); `mask`, bool (H, W); `annotations`, a dict of such masks;
    `predictions`, a dict of uint8 (H, W) probabilities; and each column of row i of `table`.
    """

    def __init__(self, images: ImageSet) -> None:
        self._images = images
        images.open_shards = SHUFFLED_SHARDS // 3  # users open a train, a val and a test set
        self._positions = images.table.index.to_numpy()
        self._columns = {name: column.to_numpy() for name, column in images.table.items()}
        self.table = images.table.reset_index(drop=True)

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: int) -> dict[str, Any]:
        position = int(self._positions[index])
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


class VolumeDataset(Dataset[dict[str, Any]]):
    """A set of OCT volumes, or their segmentation, as a torch `Dataset`.

    Item i holds each column of row i of `table`, `boundary_names`, `order` and `boundaries`, of
    shape (scans, K, columns) for K boundaries. Volumes also have `second_boundaries` and `bscans`,
    float32 (scans, rows, columns) from 0 to 1. A segmentation has `uncertainty`, `quality_score`
    and `flagged`.
    """

    def __init__(self, volumes: VolumeSet) -> None:
        self._volumes = volumes
        self._positions = volumes.table.index.to_numpy()
        self.table = volumes.table.reset_index(drop=True)

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: int) -> dict[str, Any]:
        volume = self._volumes.volume(int(self._positions[index]))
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
    path: str | Path, where: str | Sequence[str] | Mapping[str, Any] | None = None
) -> SetDataset | VolumeDataset:
    """Open a set, or its rows that match `where`, such as `"quality=good,usable split=train"`."""
    filters = TypeAdapter(Where).validate_python(where or {})
    opened = open_any(Path(path).expanduser().absolute(), filters)
    opened.checks_whole_shards = False  # a DataLoader's workers would do so in each epoch
    return SetDataset(opened) if isinstance(opened, ImageSet) else VolumeDataset(opened)
