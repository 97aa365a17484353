"""The classical enhancers that a learnt one has to beat.

Each takes a uint8 (S, S, 3) photograph, and changes it only inside its bool (S, S) field of view.
"""

import warnings

import numpy as np
import torch
from skimage.color import lab2rgb, rgb2lab
from skimage.exposure import equalize_adapthist

from hpc_retina.nn.filters import field_smooth, resample, shrink_field
from hpc_retina.tasks.enhancement.degradation import field_mean
from hpc_retina.tasks.enhancement.inference import as_batch
from hpc_retina.training.devices import to_pictures

_LIGHT_GRID = 64
_LIGHT_SIGMA = _LIGHT_GRID / 12
_DARK_LEVEL = 0.02


def clahe(image: np.ndarray, fov: np.ndarray) -> np.ndarray:
    """Contrast-limited equalisation of CIELAB lightness: 8 x 8 tiles, clip limit 0.01."""
    lab = rgb2lab(image.astype(np.float32) / 255)
    lab[..., 0] = 100 * equalize_adapthist((lab[..., 0] / 100).clip(0, 1), clip_limit=0.01)
    with warnings.catch_warnings(action="ignore"):  # that colours were clipped
        equalised = (lab2rgb(lab) * 255).round().astype(np.uint8)
    return np.where(fov[..., None], equalised, image)


def flat_field(image: np.ndarray, fov: np.ndarray) -> np.ndarray:
    """Illumination correction: divide each colour by its wide blur, and keep its mean."""
    images, mask = as_batch(image, fov)
    small, small_mask = shrink_field(images, mask, _LIGHT_GRID)
    light = field_smooth(small, small_mask, _LIGHT_SIGMA)
    gain = (field_mean(small, small_mask) + _DARK_LEVEL) / (light + _DARK_LEVEL)
    corrected = to_pictures(torch.mul(images, resample(gain, len(image))))[0]
    return np.where(fov[..., None], corrected, image)


BASELINES = {"clahe": clahe, "flat_field": flat_field}
