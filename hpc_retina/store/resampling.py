"""Resizing stored photographs and masks so that they equal what `ingest` stores at that size."""

import numpy as np
from PIL import Image
from scipy import ndimage

from hpc_retina.config.masks import MaskKind


def resize_photograph(image: np.ndarray, fov: np.ndarray, size: int) -> np.ndarray:
    """A stored uint8 (S, S, 3) photograph at `size` px, given its bool (S, S) field of view.

    A plain resize blurs the rim of the field, which `ingest` leaves sharp. A model notices that,
    and its answer would depend on the size at which a photograph was stored.
    """
    if len(image) == size:
        return image
    pixels = np.asarray(Image.fromarray(image).resize((size, size), Image.Resampling.LANCZOS))
    return pixels * resize_mask(fov, size)[..., None]


def resize_mask(mask: np.ndarray, size: int, kind: MaskKind = "other") -> np.ndarray:
    """A square bool mask at `size` px: set where half covered, and no lesion is lost."""
    if len(mask) == size:
        return mask
    return resample_mask(mask, (0, 0, len(mask), len(mask)), (size, size), kind)


def resample_mask(
    mask: np.ndarray, box: tuple[float, float, float, float], size: tuple[int, int], kind: MaskKind
) -> np.ndarray:
    """The `box` (left, top, right, bottom) of a bool mask, resized to `size` (width, height)."""
    left, top, right, bottom = box
    shrinking = max(right - left, bottom - top) > max(size)
    method = Image.Resampling.BOX if shrinking else Image.Resampling.BILINEAR
    coverage = np.asarray(Image.fromarray(mask.astype(np.uint8) * 255).resize(size, method, box))
    resized = coverage >= 127
    if kind == "lesion" and shrinking:
        _restore_lost_lesions(resized, coverage, mask, box)
    return resized


def _restore_lost_lesions(
    resized: np.ndarray, coverage: np.ndarray, mask: np.ndarray, box: tuple[float, ...]
) -> None:
    """Give each lesion that covers no pixel by half the one pixel that it covers most."""
    left, top, right, bottom = box
    height, width = resized.shape
    y, x = np.nonzero(mask)
    row = np.floor((y + 0.5 - top) * height / (bottom - top)).astype(int)
    column = np.floor((x + 0.5 - left) * width / (right - left)).astype(int)
    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    lesion = ndimage.label(mask, np.ones((3, 3)))[0][y, x][inside]
    row, column = row[inside], column[inside]
    lost = ~np.isin(lesion, lesion[resized[row, column]])
    lesion, row, column = lesion[lost], row[lost], column[lost]
    best_first = np.argsort(255 - coverage[row, column], kind="stable")
    best = best_first[np.unique(lesion[best_first], return_index=True)[1]]
    resized[row[best], column[best]] = True
