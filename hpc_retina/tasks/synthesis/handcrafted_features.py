"""A quick distance between two groups of images that needs no pretrained network.

An image's features hold its coarse colours and, with equal weight, where it has lines and which way
they run. Noise has no direction, so only something like a vessel tree can match the second half.
"""

import math

import numpy as np
import torch
from scipy.spatial.distance import cdist, pdist

from hpc_retina.nn.filters import fine_detail, on_grid, shrink, smooth

_SIDE = 8
_LINE_WEIGHT = 20


def handcrafted_features(pictures: np.ndarray) -> np.ndarray:
    """uint8 (N, S, S, 3) to vectors."""
    images, field = on_grid(pictures)
    detail = smooth(fine_detail(images, field), 0.6)
    down, across = torch.gradient(detail, dim=(2, 3))
    tensor = shrink(
        torch.cat([down**2 + across**2, down**2 - across**2, 2 * down * across], 1), _SIDE
    )
    lines = _LINE_WEIGHT * tensor / (tensor[:, :1] + 1e-6).sqrt()
    vectors = torch.cat([shrink(images, _SIDE), lines], dim=1).flatten(1)
    return vectors.numpy() / math.sqrt(vectors.shape[1])


def energy_distance(a: np.ndarray, b: np.ndarray) -> float:
    """2E|a - b| - E|a - a'| - E|b - b'|, unbiased: about 0 for samples of one distribution."""
    return float(2 * cdist(a, b).mean()) - _spread(a) - _spread(b)


def variety(fake: np.ndarray, real: np.ndarray) -> float:
    """The distance from a generated image to its nearest neighbour, relative to real images'.

    Near 1 for a varied set, and near 0 after a collapse to one mode or to several. Only the
    colours count, since a blurred set has not collapsed.
    """
    fake, real = (vectors[:, : 3 * _SIDE**2] for vectors in (fake, real))
    gaps = [
        np.median(np.sort(cdist(vectors, vectors))[:, 1]) for vectors in (fake[: len(real)], real)
    ]
    return float(gaps[0] / (gaps[1] or math.nan))


def _spread(vectors: np.ndarray) -> float:
    return float(pdist(vectors).mean())
