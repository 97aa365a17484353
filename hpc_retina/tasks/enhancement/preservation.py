"""Whether vessels and lesions can still be seen. Each measure reads the green channel."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import ndimage
from skimage.filters import sato

from hpc_retina.metrics.classification import Ranking

RING_PX = 3
_VESSEL_SIGMAS = (1, 2, 3)
_VESSEL_SIDE = 512
"""The side at which those sigmas are pixels."""


class Lesions:
    """The lesions of one kind in one photograph, each with the ring around it."""

    def __init__(self, mask: np.ndarray, background: np.ndarray) -> None:
        """`background` is the field of view less every lesion of any kind."""
        self._labels, count = ndimage.label(mask, np.ones((3, 3)))
        distance, nearest = ndimage.distance_transform_edt(~mask, return_indices=True)
        self._rings = self._labels[tuple(nearest)] * ((distance <= RING_PX) & background & ~mask)
        self._numbers = np.intersect1d(self._rings, np.arange(1, count + 1))

    def contrast(self, image: np.ndarray) -> float:
        """The mean of lesion less ring, in grey levels of green; NaN without a lesion."""
        if not len(self._numbers):
            return math.nan
        inside, around = (
            ndimage.mean(image[..., 1], labels, self._numbers)
            for labels in (self._labels, self._rings)
        )
        return float(np.mean(inside - around))


def vessel_auroc(images: Sequence[np.ndarray], vessels: np.ndarray, fov: np.ndarray) -> list[float]:
    """How well Sato's filter for dark ridges finds `vessels` in each version of a photograph."""
    scale = len(fov) / _VESSEL_SIDE
    sigmas = sorted({max(0.7, sigma * scale) for sigma in _VESSEL_SIGMAS})
    # The rim is the strongest ridge of all: fill the outside from within, and score short of it.
    nearest = tuple(ndimage.distance_transform_edt(~fov, return_indices=True)[1])
    inner = ndimage.distance_transform_edt(np.pad(fov, 1))[1:-1, 1:-1] > sigmas[-1]
    ridges = (sato(image[..., 1][nearest].astype(np.float32), sigmas) for image in images)
    return [Ranking(vessels[inner], ridge[inner]).auroc() for ridge in ridges]
