"""Finding text that a camera or viewer has burnt into a photograph.

Text is a row of small, thin marks of one height on one baseline. Vessels are thin too, but long
and connected, and lesions do not line up.
"""

from collections.abc import Iterator

import numpy as np
from PIL import Image
from scipy import ndimage
from scipy.sparse.csgraph import connected_components

from hpc_retina.ingest.fundus.crop import Field
from hpc_retina.store.resampling import Box

TEXT_SEARCH_SIZE = 1600
"""The long side at which text is looked for. Smaller text is illegible in most sets."""

_CONTRASTS: tuple[int, ...] = (30, 60, 110, 170)
"""Grey levels between a stroke and its background. Letters that touch come apart at the higher."""
_BLACK_LEVEL = 24
_MIN_STROKE_PIXELS = 8
_MAX_MARKS = 3000
_EDGE_SHARE = 0.2
"""Cameras write within this share of the frame from its edge."""


def may_hold_text(image: Image.Image, field: Field) -> bool:
    """A quick test for thin bright strokes inside a circular field, near its top or bottom."""
    band = round(_EDGE_SHARE * image.height)
    scale = field.frame[0] / image.width
    xs = (np.arange(2, image.width - 2, dtype=np.float64) + 0.5) * scale
    strokes = 0
    for top in (0, image.height - band):
        strip = image.crop((0, top, image.width, top + band))
        green = np.asarray(strip.getchannel("G")).astype(np.int16)
        ridge = green[:, 2:-2] - np.maximum(green[:, :-4], green[:, 4:]) > 40
        if np.count_nonzero(ridge) >= _MIN_STROKE_PIXELS:
            ys = (np.arange(top, top + band, dtype=np.float64) + 0.5) * scale
            strokes += int(np.count_nonzero(ridge & field.contains(xs, ys)))
    return strokes >= _MIN_STROKE_PIXELS


def find_text(image: Image.Image, field: Field) -> tuple[Box, ...]:
    """Boxes that cover each block of text in an RGB photograph, in the pixels of `field.frame`."""
    image = image.copy()
    image.thumbnail((TEXT_SEARCH_SIZE, TEXT_SEARCH_SIZE), Image.Resampling.BOX)
    boxes = []
    for strokes in _thin_strokes(image, field):
        marks = _letter_sized_marks(strokes)
        for line in _lines(marks):
            if _aligned_letters(line, strokes) >= _letters_needed(line, field, image):
                boxes.append(_block_around(line, marks, strokes))
    scale = np.divide(field.frame, image.size).tolist() * 2
    return tuple(tuple(np.multiply(box, scale).tolist()) for box in dict.fromkeys(boxes))


def _thin_strokes(image: Image.Image, field: Field) -> Iterator[np.ndarray]:
    """Masks of the thin strokes that stand out, one for each colour plane and contrast.

    A mistake would hide a lesion, so inside a circle only strokes that are bright in green count.
    """
    red, green, blue = (np.asarray(channel) for channel in image.split())
    window = max(7, min(image.size) // 50)
    planes, levels = [green], _CONTRASTS[1:]
    if field.is_fallback:
        brightest = np.maximum.reduce([red, green, blue])
        # Dark text is nearly black, which the gaps between bright vessels are not.
        yield (ndimage.black_tophat(brightest, window) > _CONTRASTS[1]) & (brightest < _BLACK_LEVEL)
        saturation = brightest - np.minimum.reduce([red, green, blue])
        levels = _CONTRASTS
        if saturation.any():
            planes += [red, blue, saturation]
    for plane in planes:
        contrast = ndimage.white_tophat(plane, window)
        yield from (contrast > level for level in levels if level < contrast.max())


def _letters_needed(line: np.ndarray, field: Field, image: Image.Image) -> int:
    """It takes more evidence the further a line lies from where cameras write."""
    low, high = line[:, :2].min(axis=0), line[:, 2:].max(axis=0)
    on_black = np.quantile(np.asarray(image.crop((*low, *high))).max(axis=2), 0.25) < _BLACK_LEVEL
    low, high = low / image.size, high / image.size
    at_side, at_top_or_bottom = (low < _EDGE_SHARE) | (high > 1 - _EDGE_SHARE)
    if (field.is_fallback or on_black) and at_side and at_top_or_bottom:
        return 3
    if (field.is_fallback or on_black) and (at_side or at_top_or_bottom):
        return 4
    return 6 if at_top_or_bottom else 8


def _letter_sized_marks(strokes: np.ndarray) -> np.ndarray:
    """The boxes (N, 4) of the connected marks that are the size of a letter or a word."""
    slices = ndimage.find_objects(ndimage.label(strokes, np.ones((3, 3)))[0])
    boxes = np.array([(x.start, y.start, x.stop, y.stop) for y, x in slices], int).reshape(-1, 4)
    width, height = (boxes[:, 2:] - boxes[:, :2]).T
    sized = (height >= 5) & (height <= max(16, 0.08 * max(strokes.shape))) & (width <= 8 * height)
    return boxes[sized][np.argsort(-height[sized], kind="stable")[:_MAX_MARKS]]


def _lines(marks: np.ndarray) -> Iterator[np.ndarray]:
    """Each group of marks of similar height that follow one another closely on a baseline."""
    left, top, right, bottom = marks.T.astype(np.float32)
    height = bottom - top
    taller = np.maximum(height, height[:, None])
    gap = np.maximum(left - right[:, None], left[:, None] - right)
    neighbours = (
        (np.minimum(height, height[:, None]) >= 0.6 * taller)
        & (np.abs(bottom - bottom[:, None]) <= np.maximum(1, 0.3 * taller))
        & (gap <= 1.5 * taller)
        & (gap >= -0.2 * taller)
    )
    _, group = connected_components(neighbours, directed=False)
    for number in np.flatnonzero(np.bincount(group) >= 2):
        yield marks[group == number]


def _aligned_letters(line: np.ndarray, strokes: np.ndarray) -> float:
    """About how many letters stand exactly on one baseline; 0 if the marks are scattered."""
    width, height = (line[:, 2:] - line[:, :2]).T
    tolerance = 0.06 * np.median(height)
    same_base = np.abs(line[:, 3] - line[:, 3, None]) <= tolerance
    same_top = np.abs(line[:, 1] - line[:, 1, None]) <= tolerance
    filled = width.sum() / (line[:, 2].max() - line[:, 0].min())
    if filled < 0.5 or same_base.sum(axis=1).max() < max(2, 0.6 * len(line)):
        return 0
    # Letters that touch make one wide mark, with many stems. A level vessel has one.
    middles = (strokes[(top + bottom) // 2, left:right] for left, top, right, bottom in line)
    stems = [ndimage.label(middle)[1] for middle in middles]
    letters = np.maximum(1, np.minimum(np.floor(width / (0.8 * height)), stems))
    return float(max((same_base @ letters).max() - 1, ((same_base & same_top) @ letters).max()))


def _block_around(line: np.ndarray, marks: np.ndarray, strokes: np.ndarray) -> Box:
    """A line's box, grown over the words and short lines beside it, with a margin."""
    height = np.median(line[:, 3] - line[:, 1])
    low, high = line[:, :2].min(axis=0), line[:, 2:].max(axis=0)
    # Letters that touch a vessel are no marks of their own, but still fill the line's columns.
    inked = strokes[low[1] : high[1]].max(axis=0)
    inked[low[0] : high[0]] = True
    stretches = ndimage.label(ndimage.uniform_filter1d(inked * 1.0, round(3 * height)) > 0.3)[0]
    columns = np.flatnonzero(np.isin(stretches, stretches[low[0] : high[0]]))
    low[0], high[0] = columns[0], columns[-1] + 1
    heights = marks[:, 3] - marks[:, 1]
    similar = marks[(heights >= 0.6 * height) & (heights <= 1.6 * height)]
    reach = np.array([2.5, 1.2]) * height
    for _ in range(4):
        near = np.all((similar[:, 2:] > low - reach) & (similar[:, :2] < high + reach), axis=1)
        block = np.vstack([[*low, *high], similar[near]])
        low, high = block[:, :2].min(axis=0), block[:, 2:].max(axis=0)
    margin, size = np.array([1.5, 0.6]) * height + 2, np.array(strokes.shape[::-1])
    low, high = low - margin, high + margin
    left, top = np.where(low < 2 * height, -1, low).tolist()
    right, bottom = np.where(high > size - 2 * height, size + 1, high).tolist()
    return left, top, right, bottom
