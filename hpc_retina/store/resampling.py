"""Resizing stored photographs and masks so that they equal what `ingest` stores at that size."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from hpc_retina.config.masks import MaskKind

Box = tuple[float, float, float, float]
"""Left, top, right, bottom."""

KEPT_FIELDS = 256
_HALF = 127
_NEIGHBOURS = np.indices((3, 3)).reshape(2, 9, 1) - 1
_TRIMMED_SHARE = 0.0013
"""Of a stored square's side: about how far the lit retina reached beyond its field of view."""


def resize_photograph(image: np.ndarray, fov: np.ndarray, size: int) -> np.ndarray:
    """A stored uint8 (S, S, 3) photograph at `size` px, given its bool (S, S) field of view.

    A plain resize blurs and darkens the rim of the field, which `ingest` leaves sharp. A model
    notices that, and its answer would depend on the size at which a photograph was stored.
    """
    return image if len(image) == size else resized_field(fov, size).resize(image)


class ResizedField(NamedTuple):
    """A field of view at another size, and the correction of its rim."""

    inside: np.ndarray
    """bool (size, size). It is shared, so copy it before changing it."""
    rim: np.ndarray
    """(3, N) positions in the flattened picture."""
    gains: np.ndarray

    def resize(self, image: np.ndarray) -> np.ndarray:
        """A photograph with this field, at the field's size."""
        pixels = _lanczos(image, len(self.inside))
        pixels.view("V3")[..., 0][~self.inside] = bytes(3)
        pixels.put(self.rim, np.minimum(255, pixels.take(self.rim) * self.gains + 0.5))
        return pixels


def resized_field(fov: np.ndarray, size: int) -> ResizedField:
    return _resized_field(np.packbits(fov).tobytes(), len(fov), size)


@lru_cache(maxsize=KEPT_FIELDS)
def _resized_field(packed_fov: bytes, side: int, size: int) -> ResizedField:
    """Kept, since it costs twice as much as resizing a picture, and a camera gives few fields."""
    fov = np.unpackbits(np.frombuffer(packed_fov, np.uint8), count=side**2).reshape(side, side)
    inside = resize_mask(fov.view(bool), size)
    # At ingest, rim pixels also had the light of the thin strip that was then trimmed away.
    weight = _lanczos(fov[..., None] * np.uint8(255), size).ravel()
    rim = np.flatnonzero(inside.ravel() & (weight < 255))
    covered = np.maximum(weight[rim] / 255, 0.25)
    gains = np.minimum(1, covered + _TRIMMED_SHARE * size) / covered
    return ResizedField(inside, 3 * rim + np.arange(3)[:, None], gains)


def _lanczos(planes: np.ndarray, size: int) -> np.ndarray:
    """Resize uint8 (S, S, channels) with torch, which is eight times as fast as Pillow."""
    import torch

    batch = torch.from_numpy(np.require(planes, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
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
    near_rows, near_columns = (_NEIGHBOURS + np.stack([rows, columns])[:, None]).clip(0, size - 1)
    resized[rows, columns] = coverage[near_rows, near_columns].sum(0) >= 9 * _HALF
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
    if box == (0, 0, *mask.shape[::-1]) == (0, 0, 2 * size[0], 2 * size[1]):
        return _halved_coverage(mask)
    picture = Image.fromarray(mask.astype(np.uint8) * np.uint8(255))
    factor = picture.width // size[0]
    if box == (0, 0, *picture.size) == (0, 0, factor * size[0], factor * size[1]):
        return np.asarray(picture.reduce(factor))  # the same filter, and faster
    method = Image.Resampling.BOX if _shrinks(box, size) else Image.Resampling.BILINEAR
    return np.asarray(picture.resize(size, method, box))


def _halved_coverage(mask: np.ndarray) -> np.ndarray:
    """What Pillow's `reduce(2)` gives, several times as fast: training does it for every image."""
    ones = np.ascontiguousarray(mask, bool).view(np.uint8)
    pairs = (ones[::2] + ones[1::2]).view(np.uint16)
    counts = (pairs & 255) + (pairs >> 8)
    return np.asarray((counts * 255 + 2) >> 2, np.uint8)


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
