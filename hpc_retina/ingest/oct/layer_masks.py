"""Boundaries from a mask in which each retinal layer has its own grey level or colour."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.oct import medical_images, pictures
from hpc_retina.ingest.oct.config import Region
from hpc_retina.ingest.oct.formats import format_of
from hpc_retina.ingest.oct.frames import ScanFile

MAX_UNLISTED_SHARE = 0.02
MAX_GAP_PX = 2
"""Two layers count as touching if no more than this lies between them."""

_BACKGROUND = -1
_IGNORED = -2


def mask_pages(file: ScanFile, suffix: str, shape: tuple[int, int, int]) -> list[Image.Image]:
    """A mask for each B-scan of a volume of this shape, from a picture, stack or label image."""
    kind = format_of(suffix).name
    if kind in medical_images.LOADERS:
        labels = medical_images.LOADERS[kind](file).as_bscans(shape)
        pages = [Image.fromarray(np.rint(page).astype(np.int32)) for page in labels]
    else:
        pages = list(pictures.pages(file.data))
    if len(pages) != shape[0] or any(page.size != (shape[2], shape[1]) for page in pages):
        raise Unusable("the mask does not have the size of its scan")
    return pages


def mask_boundaries(
    page: Image.Image, regions: Sequence[Region], ignored: Sequence[Region]
) -> np.ndarray:
    """float32 (len(regions) + 1, columns): the first row of each layer, and the row below the last.

    A layer that is missing between two that touch has no thickness. A boundary is NaN where it
    meets an ignored region, a gap in the drawing or the edge of the picture.
    """
    layer = _layer_numbers(page, regions, ignored)
    height, count = len(layer), len(regions)
    depth = np.arange(height)[:, None]
    tops = np.stack([np.where(layer == k, depth, np.inf).min(axis=0) for k in range(count)])
    ends = np.stack([np.where(layer == k, depth + 1, -np.inf).max(axis=0) for k in range(count)])
    below = np.minimum.accumulate(tops[::-1])[::-1]  # the top of this layer or any below it
    above = np.maximum.accumulate(ends)  # the end of this layer or any above it
    present = np.isfinite(tops)

    def is_background(rows: np.ndarray) -> np.ndarray:
        inside = (rows >= 0) & (rows < height)
        beside = np.take_along_axis(layer, np.where(inside, rows, 0).astype(int), axis=0)
        return np.asarray(inside & (beside == _BACKGROUND))

    lines = np.full((count + 1, layer.shape[1]), np.nan, np.float32)
    nothing_above = ~np.isfinite(np.vstack([above[:1] - np.inf, above[:-1]]))
    surface = nothing_above & is_background(below - 1)
    # The inner layers end at the fovea, but a few layers alone are the ragged end of a drawing.
    surface &= present[0] | (present.sum(axis=0) >= count / 2)
    lines[:-1][surface] = below[surface]
    nothing_below = ~np.isfinite(np.vstack([below[1:], below[:1] + np.inf]))
    floor = present & nothing_below & is_background(above)
    lines[1:][floor] = above[floor]
    touching = np.abs(below[1:] - above[:-1]) <= MAX_GAP_PX
    lines[1:-1][touching] = below[1:][touching]
    return lines


def _layer_numbers(
    page: Image.Image, regions: Sequence[Region], ignored: Sequence[Region]
) -> np.ndarray:
    """Each pixel's index in `regions`, or `_BACKGROUND` or `_IGNORED`."""
    if isinstance(regions[0], tuple):
        colour = np.asarray(page.convert("RGBA"))
        values = colour[..., :3] * (colour[..., 3:] > 0)
    elif page.mode == "P" and np.isin(np.asarray(page), regions).any():
        values = np.asarray(page)[..., None]
    else:
        deep = page.mode.startswith(("I", "F"))
        values = np.asarray(page if deep else page.convert("L"))[..., None]
    layer = np.where(values.any(axis=2), _IGNORED, _BACKGROUND)
    unlisted = layer == _IGNORED
    for number, region in [*enumerate(regions), *((_IGNORED, region) for region in ignored)]:
        inside = (values == region).all(axis=2)
        layer[inside] = number
        unlisted[inside] = False
    if unlisted.sum() > MAX_UNLISTED_SHARE * (layer != _BACKGROUND).sum():
        colours, counts = np.unique(values[unlisted], axis=0, return_counts=True)
        commonest = ", ".join(map(str, colours[counts.argmax()]))
        raise Unusable(f"the mask has values that the recipe does not list, such as {commonest}")
    return layer
