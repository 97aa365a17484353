"""Find the camera's field of view in a photograph and cut it out as a square.

The field is a circle, often cut flat on some sides by the sensor or the camera's mask. It is
found from edges rather than from a brightness threshold, because no threshold separates a
near-black retina from a grey border, or a blown-out one from its own halo.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from hpc_retina.config.masks import MaskKind
from hpc_retina.store.resampling import Box, resample_mask

Floats = NDArray[np.float64]

SEARCH_SIZE = 256
"""The field is looked for on a thumbnail of this long side. Lengths below are in its pixels."""

_RAYS = 180
_ANGLES = (np.arange(_RAYS) + 0.5) * 2 * np.pi / _RAYS
_DIRECTIONS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1)
_TOLERANCE = 1.0
_MIN_CONTRAST = 0.2
_SURELY_LIT = 12
"""A grey level that is not black, however bright the rest of the picture is."""
_ENDLESS = 1e9
_RIM = 0.4
"""Trimmed from every edge found: pixels on the edge itself are half border."""


@dataclass(frozen=True)
class Field:
    """A field of view: the part of a circle inside a box, in the pixels of `frame`."""

    frame: tuple[int, int]
    """Width and height of the image in which the field was found."""
    box: Box
    circle: tuple[float, float, float] | None
    """Centre x, centre y and radius; None where no circle was found and the box is the field."""
    text: tuple[Box, ...] = ()
    """Areas of burnt-in text, which are not part of the field."""

    @property
    def is_fallback(self) -> bool:
        return self.circle is None

    def contains(self, xs: Floats, ys: Floats) -> NDArray[np.bool_]:
        """Which points of a grid lie in the field: (len(ys), len(xs))."""
        x, y, radius = self.circle or (0.0, 0.0, _ENDLESS)
        in_columns, in_rows = _in_box(self.box, xs, ys)
        across = np.where(in_columns, (xs - x) ** 2, np.inf)
        inside = across <= np.where(in_rows, radius**2 - (ys - y) ** 2, -1)[:, None]
        for box in self.text:
            in_columns, in_rows = _in_box(box, xs, ys)
            inside[np.ix_(in_rows, in_columns)] = False
        return inside

    @cached_property
    def pixels(self) -> NDArray[np.bool_]:
        """Which pixels of the frame lie in the field: (height, width)."""
        return self.contains(*(np.arange(0.5, side, dtype=np.float64) for side in self.frame))

    def span(self, width: int) -> float:
        """The box's longer side, in the pixels of a copy of the frame that is `width` wide."""
        left, top, right, bottom = self.box
        return max(right - left, bottom - top) * width / self.frame[0]


def _in_box(box: Box, xs: Floats, ys: Floats) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    left, top, right, bottom = box
    return (xs > left) & (xs < right), (ys > top) & (ys < bottom)


def grey_thumbnail(image: Image.Image) -> Floats:
    """An RGB picture in grey levels, with a long side of at most `SEARCH_SIZE`."""
    scale = min(1.0, SEARCH_SIZE / max(image.size))
    width, height = (max(1, round(side * scale)) for side in image.size)
    # Equal channel weights: a dark retina is mostly red, which luma would discount.
    grey = image.convert("L", (1 / 3, 1 / 3, 1 / 3, 0))
    return np.asarray(grey.resize((width, height), Image.Resampling.BOX), dtype=np.float64)


def find_field(image: Image.Image) -> Field:
    """Locate the retina in an RGB photograph; without a circle, fall back to what is lit."""
    return find_field_in(grey_thumbnail(image))


def find_field_in(grey: Floats) -> Field:
    """`find_field` for a photograph's `grey_thumbnail`."""
    field = _circular_field(grey)
    if field is not None and _is_whole_retina(field, grey):
        return field
    return Field((grey.shape[1], grey.shape[0]), _lit_box(grey), None)


def crop_photograph(
    image: Image.Image, field: Field, size: int, oversampling: float = 3.0
) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    """The field as a (size, size, 3) square, black outside it, and its (size, size) mask.

    `image` is the RGB photograph in which the field was found, at any resolution. It is first
    averaged over blocks of pixels, to no less than `oversampling` times `size`, which is quicker.
    """
    x, y, width, height = placement(field, size)
    box = _box_in(field, image.size)
    square = Image.new("RGB", (size, size))
    square.paste(image.resize((width, height), Image.Resampling.LANCZOS, box, oversampling), (x, y))
    fov = field_mask(field, size)
    return np.asarray(square) * fov.repeat(3).reshape(size, size, 3), fov


def crop_annotation(
    mask: NDArray[np.bool_], field: Field, size: int, kind: MaskKind = "other"
) -> NDArray[np.bool_]:
    """A mask of the whole frame, cropped and resized as its photograph was."""
    x, y, width, height = placement(field, size)
    box = _box_in(field, (mask.shape[1], mask.shape[0]))
    square = np.zeros((size, size), dtype=bool)
    square[y : y + height, x : x + width] = resample_mask(mask, box, (width, height), kind)
    return square & field_mask(field, size)


def placement(field: Field, size: int) -> tuple[int, int, int, int]:
    """Left, top, width and height of the field's box, centred in the square."""
    left, top, right, bottom = field.box
    scale = size / max(right - left, bottom - top)
    width, height = max(1, round((right - left) * scale)), max(1, round((bottom - top) * scale))
    return (size - width) // 2, (size - height) // 2, width, height


def _box_in(field: Field, frame: tuple[int, int]) -> Box:
    """The field's box in a copy of its frame that has this width and height."""
    left, top, right, bottom = np.divide(field.box, field.frame * 2) * (frame * 2)
    return left, top, right, bottom


def field_mask(field: Field, size: int) -> NDArray[np.bool_]:
    """The field of view of the cropped square: (size, size)."""
    x, y, width, height = placement(field, size)
    left, top, right, bottom = field.box
    mask = np.zeros((size, size), dtype=bool)
    mask[y : y + height, x : x + width] = field.contains(
        left + (np.arange(width) + 0.5) * (right - left) / width,
        top + (np.arange(height) + 0.5) * (bottom - top) / height,
    )
    return mask


def _is_whole_retina(field: Field, grey: Floats) -> bool:
    """Whether the retina ends at this circle. Vessels and lesions line up in circles too."""
    inside = field.pixels
    if inside.all():
        return False
    outside = grey[~inside]
    border, *middle = _quantiles(outside, 0.1, 0.4, 0.5, 0.6)
    darker, typical, brighter = np.log(np.add(middle, 3))
    retina = _quantiles(grey[inside], 0.5)[0]
    contrast = np.log(retina + 3) - typical
    plain_border = brighter - darker < 0.01
    if not (contrast > 0.55 or (plain_border and abs(contrast) > _MIN_CONTRAST)):
        return False
    lit_level = border + max(6, 0.15 * (retina - border))
    if np.count_nonzero(outside > lit_level) <= 0.15 * np.count_nonzero(inside):
        return True
    return _share_of_rim_crossed(field, grey, grey > lit_level) <= 0.3


def _share_of_rim_crossed(field: Field, grey: Floats, lit: NDArray[np.bool_]) -> float:
    """The share of the circle at which the picture is lit, and about as bright, on both sides."""
    assert field.circle
    x, y, radius = field.circle

    def ring(picture: Floats, offset: float) -> Floats:
        columns, rows = ((x, y) + _DIRECTIONS * (radius + offset) - 0.5).T
        return ndimage.map_coordinates(picture, [rows, columns], order=0, cval=np.nan)

    inner, outer = (np.median([ring(grey, side * n) for n in range(2, 8)], 0) for side in (-1, 1))
    crossed = (outer > 0.5 * inner) & (outer < 2 * inner) & (ring(lit.astype(float), 5) > 0)
    return int(crossed.sum()) / max(1, int(np.isfinite(outer).sum()))


def _quantiles(levels: Floats, *shares: float) -> NDArray[np.intp]:
    """Quantiles of whole grey levels, by counting, which is far quicker than sorting."""
    counts = np.bincount(levels.astype(np.intp)).cumsum()
    return np.searchsorted(counts, np.multiply(shares, len(levels)))


def _circular_field(grey: Floats) -> Field | None:
    height, width = grey.shape
    if min(width, height) < 16:
        return None
    origin = _lit_centre(grey)
    points, contrast, rays = _edges(grey, origin)
    circle = _fit_circle(points, contrast, width, height)
    if circle is None:
        return None
    centre, radius = circle[:2], circle[2]
    low, high = _uncut_part(grey, circle)
    low, high = np.maximum(low, centre - radius + _RIM), np.minimum(high, centre + radius - _RIM)
    rim = _ray_exits(circle, origin)

    # Believe the circle only if an edge runs along much of the arc that the box leaves in view.
    in_view = np.all((rim > low - 1) & (rim < high + 1), axis=1)
    in_view &= np.all((rim > 2) & (rim < (width - 2, height - 2)), axis=1)
    seen = np.zeros(_RAYS, dtype=bool)
    seen[rays[_distance_to(circle, points) < 1.5 * _TOLERANCE]] = True
    seen &= in_view
    lopsided = np.linalg.norm(_DIRECTIONS[seen].sum(axis=0)) > 0.9 * seen.sum()
    if seen.sum() < max(8, 0.4 * in_view.sum()) or lopsided or np.any(high - low < radius / 2):
        return None
    left, top, right, bottom = (float(value) for value in (*low, *high))
    shape = float(centre[0]), float(centre[1]), float(radius - _RIM)
    return Field((width, height), (left, top, right, bottom), shape)


def _lit_centre(grey: Floats) -> Floats:
    """A point inside the field: the centroid of whatever differs from the corners."""
    border = np.median(grey[[0, 0, -1, -1], [0, -1, 0, -1]])
    weight = np.clip(np.abs(grey - border) - 2, 0, 40) + 1e-6
    x = np.average(np.arange(grey.shape[1]), weights=weight.sum(axis=0))
    y = np.average(np.arange(grey.shape[0]), weights=weight.sum(axis=1))
    return np.array([x, y]) + 0.5


def _edges(grey: Floats, origin: Floats) -> tuple[Floats, Floats, NDArray[np.intp]]:
    """Steps in brightness along rays from `origin`: (n, 2) points, their contrast, their ray."""
    far = np.maximum(origin, grey.shape[::-1] - origin)
    steps = np.arange(int(np.hypot(*far)) + 6)
    x, y = origin[:, None, None] + _DIRECTIONS.T[:, :, None] * steps - 0.5
    profile = ndimage.map_coordinates(grey, [y, x], order=1, mode="nearest")

    # Contrast is a ratio, so that the rim of a dark retina counts like that of a bright one.
    level = np.log(profile + 3)
    contrast = np.zeros_like(level)
    contrast[:, 2:-2] = np.abs(level[:, :-4] - level[:, 4:])
    slope = np.zeros_like(level)
    slope[:, 1:-1] = np.abs(profile[:, :-2] - profile[:, 2:])
    peak = (slope[:, 1:-1] > slope[:, :-2]) & (slope[:, 1:-1] >= slope[:, 2:])
    rays, at = np.nonzero(peak & (contrast[:, 1:-1] > _MIN_CONTRAST))
    at += 1
    before, top, after = slope[rays, at - 1], slope[rays, at], slope[rays, at + 1]
    distance = at + 0.5 * (before - after) / (before - 2 * top + after)
    points = origin + _DIRECTIONS[rays] * distance[:, None]
    within = np.all((points > 0) & (points < grey.shape[::-1]), axis=1)
    # A step of a grey level or two is as likely to be a compression block as an edge.
    strength = contrast[rays, at] * top / (top + 3)
    return points[within], strength[within], rays[within]


def _fit_circle(points: Floats, contrast: Floats, width: int, height: int) -> Floats | None:
    """The (x, y, radius) through the most contrast, by RANSAC; notches and cuts are outliers."""
    weight = contrast * ~_on_straight_side(points)
    if np.count_nonzero(weight) < 8:
        return None
    odds = weight**2 / np.sum(weight**2)
    triples = points[np.random.default_rng(0).choice(len(points), (200, 3), p=odds)]
    design = np.concatenate([2 * triples, np.ones((len(triples), 3, 1))], axis=2)
    solvable = np.abs(np.linalg.det(design)) > 1
    squares = np.sum(triples[solvable] ** 2, axis=2, keepdims=True)
    circles = _from_coefficients(np.linalg.solve(design[solvable], squares)[..., 0])
    circles = circles[_plausible(circles, width, height)]
    if not len(circles):
        return None
    gaps = _distance_to(circles.astype(np.float32), points[weight > 0].astype(np.float32))
    closeness = np.maximum(0, 1 - (gaps / (1.5 * _TOLERANCE)) ** 2)
    circle: Floats = circles[np.argmax(closeness @ weight[weight > 0].astype(np.float32))]
    for _ in range(3):
        near = np.sqrt(weight * (_distance_to(circle, points) < 1.5 * _TOLERANCE))
        design = np.column_stack([2 * points, np.ones(len(points))]) * near[:, None]
        circle = _from_coefficients(np.linalg.lstsq(design, np.sum(points**2, axis=1) * near)[0])
    return circle if _plausible(circle, width, height) else None


def _on_straight_side(points: Floats) -> NDArray[np.bool_]:
    """Points that share a row or a column with more others than a circle's flat top explains."""
    straight = np.zeros(len(points), dtype=bool)
    for values in points.T:
        ordered = np.sort(values)
        company = np.searchsorted(ordered, values + 0.3) - np.searchsorted(ordered, values - 0.3)
        straight |= company > 12
    return straight


def _from_coefficients(solution: Floats) -> Floats:
    """Turn (a, b, c) of x² + y² = 2ax + 2by + c into (x, y, radius)."""
    centre = solution[..., :2]
    radius = np.sqrt(np.maximum(solution[..., 2:] + np.sum(centre**2, axis=-1, keepdims=True), 0))
    return np.concatenate([centre, radius], axis=-1)


def _plausible(circles: Floats, width: int, height: int) -> NDArray[np.bool_]:
    """Larger than an optic disc, smaller than the frame's corners allow, centred well inside."""
    x, y, radius = np.moveaxis(circles, -1, 0)
    margin = np.minimum(np.minimum(x, width - x), np.minimum(y, height - y))
    sized = (radius > 0.2 * min(width, height)) & (radius < 0.55 * np.hypot(width, height))
    return np.asarray(sized & (margin > 0.3 * radius))


def _distance_to(circles: NDArray[np.floating], points: NDArray[np.floating]) -> Floats:
    x, y, radius = np.moveaxis(circles, -1, 0)[..., None]
    return np.asarray(np.abs(np.sqrt((points[:, 0] - x) ** 2 + (points[:, 1] - y) ** 2) - radius))


def _ray_exits(circle: Floats, origin: Floats) -> Floats:
    """Where each ray leaves the circle: (rays, 2)."""
    offset = circle[:2] - origin
    along = _DIRECTIONS @ offset
    reach = along + np.sqrt(np.maximum(circle[2] ** 2 - offset @ offset + along**2, 0))
    return np.asarray(origin + _DIRECTIONS * reach[:, None])


def _uncut_part(grey: Floats, circle: Floats) -> tuple[Floats, Floats]:
    """Opposite corners of the frame, moved in where a straight edge cuts the circle."""
    height, width = grey.shape
    x, y, radius = circle
    squares = (np.arange(width) + 0.5 - x) ** 2 + (np.arange(height)[:, None] + 0.5 - y) ** 2
    inside = squares < (radius - 1) ** 2
    outside = (squares > (radius + 2) ** 2) & (squares < (radius + 8) ** 2)
    border = np.median(grey[outside]) if outside.any() else 0.0
    lit = (grey - border) * inside
    lit *= np.sign(lit.sum())  # The border may be the brighter of the two.
    columns, rows = (lit.sum(axis) / np.maximum(inside.sum(axis), 1) for axis in (0, 1))
    left, right = _margins(columns, x, radius)
    top, bottom = _margins(rows, y, radius)
    return np.array([left, top]), np.array([width - right, height - bottom])


def _margins(profile: Floats, centre: float, radius: float) -> tuple[float, float]:
    """How far from each end a profile of the circle's brightness steps up from border level."""
    margins = []
    for levels, middle in ((profile, centre), (profile[::-1], len(profile) - centre)):
        levels = np.concatenate([np.full(4, levels[0]), levels[: int(middle - 0.35 * radius) + 4]])
        outer, inner = np.maximum.accumulate(levels)[:-4], levels[4:]
        step = (inner - outer) * ((inner > 2) & (outer < 0.4 * inner))
        if not step.any():
            margins.append(0.0)
            continue
        start = int(np.argmax(step))
        rise = np.maximum.accumulate(levels[start : start + 5])
        half_way = start - 3.5 + float(np.interp((rise[0] + rise[-1]) / 2, rise, np.arange(5)))
        at_circle = half_way < middle - radius + 1.5 * _TOLERANCE
        margins.append(0.0 if at_circle else half_way + _RIM)
    return margins[0], margins[1]


def _lit_box(grey: Floats) -> Box:
    """The bounding box of the largest lit region, or the whole frame if that is a small part."""
    height, width = grey.shape
    level = grey.min() + (grey.mean() - grey.min()) / 4
    regions, count = ndimage.label(grey > min(level, _SURELY_LIT))
    if count:
        largest = int(np.argmax(np.bincount(regions.ravel())[1:]))
        rows, columns = ndimage.find_objects(regions)[largest]
        if (rows.stop - rows.start) * (columns.stop - columns.start) > 0.15 * grey.size:
            return columns.start, rows.start, columns.stop, rows.stop
    return 0, 0, width, height
