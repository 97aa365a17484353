"""A set as a torch `Dataset`, for users' own code."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from torch.utils.data import Dataset

from hpc_retina.settings.command import Where
from hpc_retina.store.sets import ImageSet


class SetDataset(Dataset[dict[str, Any]]):
    """Item i holds `image`, uint8 (3, H, W); `mask`, bool (H, W); `annotations`, a dict of such
    masks; and each column of row i of `table`.
    """

    def __init__(self, images: ImageSet) -> None:
        self._images = images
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
            **{str(name): values.item(index) for name, values in self._columns.items()},
        }


def open_set(
    path: str | Path, where: str | Sequence[str] | Mapping[str, Any] | None = None
) -> SetDataset:
    """Open a set, or its rows that match `where`, such as `"quality=good,usable split=train"`."""
    filters = TypeAdapter(Where).validate_python(where or {})
    return SetDataset(ImageSet(Path(path).expanduser().absolute(), filters))
