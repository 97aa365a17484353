"""Where B-scans lie on the fundus, seen from the front: x to the right and y downwards."""

import numpy as np

from hpc_retina.store.volumes import Pattern, Volume

MAX_RASTER_OFFSET = 0.25
"""How far, in steps, a B-scan may lie from its place in an even raster."""
MIN_RASTER_SCANS = 3

_CIRCLE_ORDERS = {"TSNIT": (0, 1), "TINST": (0, -1), "NSTIN": (180, -1), "NITSN": (180, 1)}
"""The angle at which each order of quadrants starts, and the direction in which it runs."""


def line_path(start: np.ndarray, end: np.ndarray, columns: int) -> np.ndarray | None:
    """(columns, 2): the middle of each column. None if the ends are placeholders."""
    if not (np.abs([start, end]) < 1e6).all() or np.allclose(start, end):
        return None
    return np.asarray(start + (np.arange(columns)[:, None] + 0.5) / columns * (end - start))


def circle_path(
    start: np.ndarray,
    centre: np.ndarray,
    columns: int,
    laterality: str,
    clockwise: bool | None = None,
) -> np.ndarray | None:
    """(columns, 2): the columns of a Spectralis circle. None if the points are placeholders.

    Unless the file says otherwise, it runs upwards from its temporal start, which is clockwise in
    a right eye.
    """
    if not (np.abs([start, centre]) < 1e6).all() or np.allclose(start, centre):
        return None
    if clockwise is None:
        clockwise = laterality == "right" if laterality else start[0] < centre[0]
    turn = np.exp((1j if clockwise else -1j) * 2 * np.pi * np.arange(columns) / columns)
    points = complex(*centre) + complex(*(start - centre)) * turn
    return np.column_stack([points.real, points.imag])


def is_circle(path: np.ndarray) -> bool:
    """Whether (points, 2) lie at about one distance from their mean."""
    radii = np.linalg.norm(path - path.mean(axis=0), axis=1)
    return bool(np.ptp(radii) < 0.1 * radii.mean())


def column_step(positions: np.ndarray) -> float:
    """The mean distance between neighbouring columns."""
    return float(np.linalg.norm(np.diff(positions, axis=1), axis=2).mean())


def raster_step(positions: np.ndarray) -> np.ndarray:
    """(2,): the mean step from one B-scan to the next."""
    return np.asarray((positions[-1] - positions[0]).mean(axis=0) / (len(positions) - 1))


def pattern_of(positions: np.ndarray, resolution: float = 0) -> Pattern:
    """The pattern of straight B-scans at (scans, columns, 2) positions, rounded to `resolution`."""
    if len(positions) < MIN_RASTER_SCANS:
        return "line"
    step = raster_step(positions)
    even = positions[0] + np.arange(len(positions))[:, None, None] * step
    along = positions[:, -1] - positions[:, 0]
    length, distance = np.linalg.norm(along[0]), np.linalg.norm(step)
    square = abs(step @ along[0]) < 0.1 * distance * length
    if square and np.abs(positions - even).max() < max(MAX_RASTER_OFFSET * distance, resolution):
        return "volume"
    crossing = np.ptp(positions.mean(axis=1), axis=0).max() < 0.05 * length
    return "radial" if crossing and np.ptp(along, axis=0).max() > 0.5 * length else "line"


def degrees_of(volume: Volume) -> np.ndarray | None:
    """The angle of each column of a circle, from temporal (0) through superior (90).

    An eye that is not stated is taken for a right one. None if the circle's course is unknown.
    """
    if volume.positions is not None:
        right, down = (volume.positions[0] - volume.positions[0].mean(axis=0, dtype=float)).T
        return np.asarray(
            np.degrees(np.arctan2(-down, right if volume.laterality == "left" else -right)) % 360
        )
    if volume.order not in _CIRCLE_ORDERS:
        return None
    start, direction = _CIRCLE_ORDERS[volume.order]
    return (start + direction * 360 * np.arange(volume.shape[2]) / volume.shape[2]) % 360


def order_of(volume: Volume) -> str:
    """A circle's quadrants in turn, such as TSNIT; empty if the eye or the start is unknown."""
    if (degrees := degrees_of(volume)) is None or not volume.laterality:
        return ""
    direction = 1 if (degrees[len(degrees) // 4] - degrees[0]) % 360 < 180 else -1
    course = 90 * round(degrees[0] / 90) % 360, direction
    return next((order for order, usual in _CIRCLE_ORDERS.items() if usual == course), "")
