"""Coarse comparisons of two groups of images: outline, colour and lighting, but no vessels."""

import math

import numpy as np
from scipy.spatial.distance import cdist, pdist

from hpc_retina.store.pictures import resize

_SIDE = 16


def thumbnails(images: np.ndarray) -> np.ndarray:
    """uint8 (N, H, W, 3) to vectors whose distances are RMS differences on a 0-1 scale."""
    small = np.stack([resize(image, _SIDE) for image in images]).reshape(len(images), -1)
    return small / 255 / math.sqrt(small.shape[1])


def energy_distance(a: np.ndarray, b: np.ndarray) -> float:
    """2E|a - b| - E|a - a'| - E|b - b'|, unbiased: about 0 for samples of one distribution."""
    return float(2 * cdist(a, b).mean()) - _spread(a) - _spread(b)


def variety(fake: np.ndarray, real: np.ndarray) -> float:
    """Mean distance among `fake` over that among `real`: near 1, or near 0 after mode collapse."""
    return _spread(fake) / (_spread(real) or math.nan)


def _spread(vectors: np.ndarray) -> float:
    return float(pdist(vectors).mean()) if len(vectors) > 1 else math.nan
