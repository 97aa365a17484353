"""Resizing stored photographs and masks so that they equal what `ingest` stores at that size."""

import numpy as np
from PIL import Image
from scipy import ndimage

from hpc_retina.config.masks import MaskKind

Box = tuple[float, float, float, float]
"""Left, top, right, bottom."""

_HALF = 127
_TRIMMED_SHARE = 0.0013
"""Of a stored square's side: about how far the lit retina reached beyond its field of view."""


def resize_photograph(image: np.ndarray, fov: np.ndarray, size: int) -> np.ndarray:
    """A stored uint8 (S, S, 3) photograph at `size` px, given its bool (S, S) field of view.

    A plain resize blurs and darkens the rim of the field, which `ingest` leaves sharp. A model
    notices that, and its answer would depend on the size at which a photograph was stored.
    """
    if len(image) == size:
        return image
    inside = resize_mask(fov, size)
    pixels = _lanczos(image, size) * inside.repeat(3).reshape(size, size, 3)
    # At ingest, rim pixels also had the light of the thin strip that was then trimmed away.
    weight = _lanczos(fov.astype(np.uint8)[..., None] * np.uint8(255), size).ravel()
    rim = np.flatnonzero(inside.ravel() & (weight < 255))
    covered = np.maximum(weight[rim, None] / 255, 0.25)
    gain = np.minimum(1, covered + _TRIMMED_SHARE * size) / covered
    flat = pixels.reshape(-1, 3)
    flat[rim] = np.minimum(255, flat[rim] * gain + 0.5)
    return pixels


def _lanczos(planes: np.ndarray, size: int) -> np.ndarray:
    """Resize uint8 (S, S, channels) with torch, which is eight times as fast as Pillow."""
    import torch

    batch = torch.tensor(planes)[None].permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(batch, size, mode="lanczos", antialias=True)
    return np.ascontiguousarray(resized[0].permute(1, 2, 0).numpy())


def resize_mask(mask: np.ndarray, size: int, kind: MaskKind = "other") -> np.ndarray:
    """A square bool mask at `size` px: set where half covered, and no lesion is lost."""
    if len(mask) == size:
        return mask
    whole = (0, 0, len(mask), len(mask))
    if kind in ("lesion", "vessels") or size > len(mask):
        return resample_mask(mask, whole, (size, size), kind)
    coverage = _coverage(mask, whole, (size, size))
    resized = coverage >= _HALF
    # Halving leaves many pixels exactly half covered. Taking them all would grow a broad shape,
    # so their neighbours decide.
    rows, columns = np.divmod(np.flatnonzero(resized & (coverage <= _HALF + 1)), size)
    padded = np.pad(coverage, 1, mode="edge")
    around = sum(padded[rows + y, columns + x].astype(int) for y in range(3) for x in range(3))
    resized[rows, columns] = around >= 9 * _HALF
    return resized


def resample_mask(mask: np.ndarray, box: Box, size: tuple[int, int], kind: MaskKind) -> np.ndarray:
    """The `box` of a bool mask, resized to `size` (width, height)."""
    coverage = _coverage(mask, box, size)
    resized = coverage >= _HALF
    if kind == "lesion" and _shrinks(box, size):
        _restore_lost_lesions(resized, coverage, mask, box)
    return resized


def _shrinks(box: Box, size: tuple[int, int]) -> bool:
    left, top, right, bottom = box
    return max(right - left, bottom - top) > max(size)


def _coverage(mask: np.ndarray, box: Box, size: tuple[int, int]) -> np.ndarray:
    """How much of each new pixel the mask covers, from 0 to 255."""
    picture = Image.fromarray(mask.astype(np.uint8) * np.uint8(255))
    factor = picture.width // size[0]
    if box == (0, 0, *picture.size) == (0, 0, factor * size[0], factor * size[1]):
        return np.asarray(picture.reduce(factor))  # the same filter, and faster
    method = Image.Resampling.BOX if _shrinks(box, size) else Image.Resampling.BILINEAR
    return np.asarray(picture.resize(size, method, box))


def _restore_lost_lesions(
    resized: np.ndarray, coverage: np.ndarray, mask: np.ndarray, box: Box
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
