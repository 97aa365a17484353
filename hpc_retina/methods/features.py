"""DINOv2's class token, as the features in which sets are compared (Stein et al. 2023)."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from hpc_retina.methods.devices import pick_device, to_unit
from hpc_retina.methods.dinov2 import PATCH, Dinov2, published_shape
from hpc_retina.store.atomic import checksum, digest
from hpc_retina.store.formats import FORMAT
from hpc_retina.store.pretrained import WEIGHTS
from hpc_retina.store.tensors import DamagedFile, read_tensors, write_tensors

SIDE = 224
_BATCH = {"cpu": 4, "cuda": 64}


def default_cache() -> Path:
    return (
        Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hpc-retina" / "features"
    )


class Features:
    """Remembers each shard's features in `cache`, which only its owner can enter."""

    def __init__(self, backbone: Path, cache: Path) -> None:
        self._backbone, self._cache = backbone, cache
        self._shape = published_shape(backbone)
        self.identity = checksum(backbone / WEIGHTS)

    @cached_property
    def _network(self) -> Dinov2:
        network = Dinov2(*self._shape, SIDE // PATCH)
        network.load_published(self._backbone)
        return network.eval().to(pick_device(exact=True))

    def of(
        self, shard: object, rows: Sequence[int], read: Callable[[int], np.ndarray]
    ) -> np.ndarray:
        """(len(rows), F). `shard` identifies the pictures that `read` gives for each row."""
        path = self._cache / f"{digest([FORMAT, self.identity, SIDE, shard])}.safetensors"
        try:
            saved = read_tensors(path)[0]
            known = dict(zip(saved["rows"].tolist(), saved["features"], strict=True))
        except (FileNotFoundError, DamagedFile):
            known = {}
        if missing := [row for row in rows if row not in known]:
            size = _BATCH[self._network.mean.device.type]
            for batch in (missing[start : start + size] for start in range(0, len(missing), size)):
                known |= zip(batch, self._compute([read(row) for row in batch]), strict=True)
            self._cache.mkdir(mode=0o700, parents=True, exist_ok=True)
            tensors = {
                "rows": torch.tensor(list(known)),
                "features": torch.stack([*known.values()]),
            }
            write_tensors(path, tensors, {})
        return torch.stack([known[row] for row in rows]).numpy()

    @torch.no_grad()
    def _compute(self, pictures: Sequence[np.ndarray]) -> torch.Tensor:
        images = to_unit(np.stack(pictures), self._network.mean.device).permute(0, 3, 1, 2)
        features: torch.Tensor = self._network.norm(self._network(images)[-1][:, 0])
        return features.cpu()
