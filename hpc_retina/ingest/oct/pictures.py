"""B-scans as pictures, one to a file or as the pages of a TIFF, and masks of their layers."""

import re
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image, ImageOps

from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.fundus.decoding import open_picture
from hpc_retina.ingest.oct.config import Region
from hpc_retina.ingest.oct.frames import check_shape

_SUBFILE_TYPE, _REDUCED, _DESCRIPTION = 254, 1, 270
_MAX_CHROMA = 12
"""Mean difference between a pixel's colour channels; a burnt-in line or icon stays far below."""
_MAX_STRAYS = 0.02
_LARGEST_GAP = 2
_BACKGROUND, _IGNORED = -1, -2


def pages(data: bytes) -> Iterator[Image.Image]:
    """Every page but the thumbnails."""
    image = open_picture(data)
    with warnings.catch_warnings(record=True, action="always") as complaints:
        count = getattr(image, "n_frames", 1) if image.format != "MPO" else 1
    # Pillow only warns when the list of pages breaks off, and then counts too few.
    if any("orrupt" in str(one.message) or "runcated" in str(one.message) for one in complaints):
        raise Unusable("it is damaged or cut short")
    _refuse_a_hyperstack(str(getattr(image, "tag_v2", {}).get(_DESCRIPTION, "")))
    check_shape(count, image.height, image.width)
    for number in range(count):
        image.seek(number)
        if not getattr(image, "tag_v2", {}).get(_SUBFILE_TYPE, 0) & _REDUCED:
            yield ImageOps.exif_transpose(image)


def _refuse_a_hyperstack(description: str) -> None:
    """ImageJ interleaves channels, slices and times as the pages of one file."""
    sizes = re.findall(r"^(?:channels|slices|frames)=(\d+)", description, re.MULTILINE)
    if description.startswith("ImageJ") and sum(int(size) > 1 for size in sizes) > 1:
        raise Unusable("it is an ImageJ hyperstack: save each channel and time as a stack")


def is_stack(data: bytes) -> bool:
    found = pages(data)
    first, second = next(found), next(found, None)
    return second is not None and second.size == first.size


def grey(page: Image.Image) -> np.ndarray:
    """(rows, columns), at the depth of the file."""
    if page.mode == "L" or page.mode.startswith(("I", "F")):
        return np.asarray(page)
    colour = page.convert("RGB")
    if np.ptp(np.asarray(colour), axis=2).mean() > _MAX_CHROMA:
        raise Unusable("it is in colour: a photograph, or a B-scan in false colour")
    return np.asarray(colour.convert("L"))


def mask_boundaries(
    page: Image.Image, regions: Sequence[Region], ignored: Sequence[Region]
) -> np.ndarray:
    """float32 (len(regions) + 1, columns): the first row of each layer, and the row below the last.

    A layer that is missing between two that touch has no thickness. A boundary is NaN where it
    meets an ignored region, a gap in the drawing or the edge of the picture.
    """
    layer = _layers(page, regions, ignored)
    height, count = len(layer), len(regions)
    depth = np.arange(height)[:, None]
    tops = np.stack([np.where(layer == k, depth, np.inf).min(axis=0) for k in range(count)])
    ends = np.stack([np.where(layer == k, depth + 1, -np.inf).max(axis=0) for k in range(count)])
    below = np.minimum.accumulate(tops[::-1])[::-1]
    above = np.maximum.accumulate(ends)
    present = np.isfinite(tops)

    def open_at(rows: np.ndarray) -> np.ndarray:
        inside = (rows >= 0) & (rows < height)
        beside = np.take_along_axis(layer, np.where(inside, rows, 0).astype(int), axis=0)
        return np.asarray(inside & (beside == _BACKGROUND))

    lines = np.full((count + 1, layer.shape[1]), np.nan, np.float32)
    # The inner layers end at the fovea; a few layers alone are the ragged end of a drawing.
    surface = ~np.isfinite(np.vstack([above[:1] - np.inf, above[:-1]])) & open_at(below - 1)
    surface &= present[0] | (present.sum(axis=0) >= count / 2)
    lines[:-1][surface] = below[surface]
    floor = present & ~np.isfinite(np.vstack([below[1:], below[:1] + np.inf])) & open_at(above)
    lines[1:][floor] = above[floor]
    touching = np.abs(below[1:] - above[:-1]) <= _LARGEST_GAP
    lines[1:-1][touching] = below[1:][touching]
    return lines


def _layers(page: Image.Image, regions: Sequence[Region], ignored: Sequence[Region]) -> np.ndarray:
    """Each pixel's place in `regions`."""
    if isinstance(regions[0], tuple):
        colour = np.asarray(page.convert("RGBA"))
        values = colour[..., :3] * (colour[..., 3:] > 0)
    elif page.mode == "P" and np.isin(np.asarray(page), regions).any():
        values = np.asarray(page)[..., None]
    else:
        deep = page.mode.startswith(("I", "F"))
        values = np.asarray(page if deep else page.convert("L"))[..., None]
    layer = np.where(values.any(axis=2), _IGNORED, _BACKGROUND)
    strays = layer == _IGNORED
    for number, region in [*enumerate(regions), *((_IGNORED, region) for region in ignored)]:
        own = (values == region).all(axis=2)
        layer[own], strays[own] = number, False
    if strays.sum() > _MAX_STRAYS * (layer != _BACKGROUND).sum():
        found, counts = np.unique(values[strays], axis=0, return_counts=True)
        commonest = ", ".join(map(str, found[counts.argmax()]))
        raise Unusable(f"the mask has values that the recipe does not list, such as {commonest}")
    return layer
