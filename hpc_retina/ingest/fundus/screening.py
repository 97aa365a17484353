"""Recognising pictures that are not one fundus photograph: masks, blanks, pairs and reports."""

import numpy as np
from PIL import Image
from scipy import ndimage

from hpc_retina.ingest.fundus.crop import SEARCH_SIZE, Field, Floats

_MASK_COLOURS = 8
_EDGE_STEP = 24
"""Grey levels between neighbouring pixels that make an edge."""
_PAPER_LEVEL = 200


def is_mask(image: Image.Image, grey: Floats, field: Field) -> bool:
    """Whether an RGB picture is a few flat colours, apart from blur and JPEG noise at their edges.

    A retina is shaded, so most of its pixels are neither flat nor at an edge.
    """
    if not field.is_fallback:  # most photographs end here
        levels = np.sort(np.bincount(grey[::4, ::4][field.pixels[::4, ::4]].astype(np.intp)))
        if levels[-_MASK_COLOURS:].sum() < 0.6 * levels.sum():
            return False
    small = sampled(image, SEARCH_SIZE)
    share, commonest = _commonest_colours(small)
    if share < 0.6:
        return False
    if share == 1:
        return True
    pixels = np.asarray(small).astype(np.int16)
    # JPEG noise spreads through the 8 px block of an edge, and further in colour.
    window = 2 * round(12 * small.width / image.width) + 3
    at_edge = ndimage.morphological_gradient(pixels, (window, window, 1)).max(axis=2) > _EDGE_STEP
    distance = np.min([np.abs(pixels - colour).max(axis=2) for colour in commonest], axis=0)
    shaded = (distance > 0) & ~at_edge
    from_pure_colour = np.minimum(pixels, 255 - pixels).max(axis=2)
    broad_and_uneven = ndimage.minimum_filter(np.minimum(distance, from_pure_colour), 5) > 16
    return bool(at_edge.any() and shaded.mean() < 0.01 and broad_and_uneven.mean() < 0.01)


def sampled(image: Image.Image, long_side: int) -> Image.Image:
    """Some of a picture's pixels, with no new colours mixed from them."""
    scale = min(1, long_side / max(image.size))
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, Image.Resampling.NEAREST)


def _commonest_colours(image: Image.Image) -> tuple[float, np.ndarray]:
    """The share of an RGB picture that its few commonest colours fill, and those colours."""
    codes, counts = np.unique(np.asarray(image.convert("RGBX")).view(np.uint32), return_counts=True)
    top = np.argsort(-counts, kind="stable")[:_MASK_COLOURS]
    return counts[top].sum() / counts.sum(), codes[top].view(np.uint8).reshape(-1, 4)[:, :3]


def is_blank(grey: Floats, field: Field) -> bool:
    """Whether a thumbnail without a circle shows nothing but noise, specks and text."""
    levels = ndimage.median_filter(grey, 5)[field.pixels]
    return len(levels) == 0 or bool(np.ptp(np.quantile(levels, [0.01, 0.99])) <= 3)


def has_several_fields(grey: Floats, field: Field) -> bool:
    """Whether a thumbnail holds two large round areas on a plain black or white background."""
    if not field.is_fallback:
        outside = grey[::4, ::4][~field.pixels[::4, ::4]]
        if np.count_nonzero(np.abs(outside - grey[0, 0]) > 6) < 0.05 * grey[::4, ::4].size:
            return False
    levels = grey.astype(np.intp)
    counts = np.convolve(np.bincount(levels.ravel(), minlength=256), np.ones(3), "same")
    inside = field.pixels
    for background in (np.argmax(counts[:48]), 230 + np.argmax(counts[230:])):
        corners = np.abs(levels[[0, 0, -1, -1], [0, -1, 0, -1]] - background) <= 3
        if counts[background] < 0.06 * grey.size or corners.sum() < 2:
            continue
        lit = np.abs(levels - background) > 6
        if field.is_fallback or np.count_nonzero(lit & ~inside) > 0.25 * np.count_nonzero(inside):
            lit = ndimage.binary_opening(ndimage.binary_closing(lit), iterations=2)
            if _has_two_round_areas(lit, None if field.is_fallback else inside):
                return True
    return False


def _has_two_round_areas(lit: np.ndarray, circle: np.ndarray | None) -> bool:
    """Whether the two largest discs that fit in `lit` stand free, and not both in `circle`."""
    depth = ndimage.distance_transform_edt(np.pad(lit, 1))[1:-1, 1:-1]
    rows, columns = np.indices(depth.shape)
    remaining, centres, radii = depth, [], []
    for _ in range(2):
        row, column = np.unravel_index(np.argmax(remaining), depth.shape)
        radius = remaining[row, column]
        if radius < 0.1 * min(depth.shape):
            return False
        distance = np.hypot(rows - row, columns - column)
        around = lit[(distance > 1.15 * radius) & (distance < 1.5 * radius)]
        if around.sum() > 0.65 * len(around):
            return False
        remaining = remaining * (distance > 1.6 * radius)
        centres.append((row, column))
        radii.append(radius)
    if radii[1] < 0.5 * radii[0] or (circle is not None and all(circle[at] for at in centres)):
        return False
    between = np.linspace(centres[0], centres[1], 200).round().astype(int)
    return bool(depth[tuple(between.T)].min() < 0.7 * radii[1])


def is_mostly_paper(grey: Floats, field: Field) -> bool:
    """Whether much of a thumbnail is white, not counting a circular field."""
    white = grey > _PAPER_LEVEL
    return bool((white if field.is_fallback else white & ~field.pixels).mean() > 0.3)


def is_report_page(image: Image.Image, field: Field) -> bool:
    """Whether the white part of a picture carries more print than a caption."""
    darkest = np.minimum.reduce(np.moveaxis(np.asarray(image), 2, 0))
    window = max(9, max(image.size) // 60)
    on_paper = ndimage.uniform_filter((darkest > _PAPER_LEVEL).astype(np.float32), window) > 0.4
    ink = on_paper & (ndimage.black_tophat(darkest, size=window) > 80)
    marks = ndimage.label(ink, np.ones((3, 3)))[1]
    return bool(marks >= (15 if field.is_fallback else 50))
