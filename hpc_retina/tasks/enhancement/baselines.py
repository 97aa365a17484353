"""The classical enhancer that a learnt one has to beat."""

import warnings

import numpy as np
from skimage.color import lab2rgb, rgb2lab
from skimage.exposure import equalize_adapthist


def clahe(image: np.ndarray, fov: np.ndarray) -> np.ndarray:
    """Contrast-limited equalisation of CIELAB lightness: 8 x 8 tiles, clip limit 0.01."""
    lab = rgb2lab(image.astype(np.float32) / 255)
    lab[..., 0] = 100 * equalize_adapthist((lab[..., 0] / 100).clip(0, 1), clip_limit=0.01)
    with warnings.catch_warnings(action="ignore"):  # that colours were clipped
        equalised = (lab2rgb(lab) * 255).round().astype(np.uint8)
    return np.where(fov[..., None], equalised, image)
