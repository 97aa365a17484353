"""The fovea of a raster of B-scans, and the ETDRS grid around it: rings of 1, 3 and 6 mm."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from hpc_retina.ingest.oct.geometry import raster_step
from hpc_retina.store.volumes import Volume
from hpc_retina.tasks.oct_thickness.thickness import (
    INNER_RETINA,
    NERVE_FIBRES,
    NO_EYE,
    Layer,
    Sector,
    ThicknessMap,
    sector_mean,
)

RADII_UM = (500, 1500, 3000)
SIDES = ("superior", "nasal", "inferior", "temporal")
SECTORS = (
    "centre",
    *(f"{ring}_{side}" for ring in ("inner", "outer") for side in SIDES),
    "inner_ring",
    "outer_ring",
)
MAX_GAP_UM = 400
"""Thickness is interpolated between B-scans up to this far apart."""
MAP_STEP_UM = 100
VOLUMES = (*(f"{name}_mm3" for name in SECTORS[:-2]), "volume_mm3")
"""The columns for the nine sectors' volumes, and for that of the whole grid."""

# In the centre, what cannot be measured is often the very lesion that would change the mean. With
# these limits, a hole that is left out or interpolated over moves it by no more than about 15 um.
MIN_CENTRE_COVERAGE = 0.95
MAX_CENTRE_INTERPOLATED = 0.28

_FINE_UM = 20
_SEARCH_UM = 2500
_SEARCH_STEP_UM = 40
_PIT_UM = 200
_RIM_UM = 800
# How deep a pit must be, as a share of the thickness on its rim.
_MIN_INNER_RETINA_DEPTH = 0.25
_MIN_WHOLE_RETINA_DEPTH = 0.06
_MAX_NERVE_FIBRES = 0.18
"""Of the whole retina on the rim: about 0.07 around a fovea, and 0.3 around an optic cup."""
_ARCUATE_RING_UM = (1400, 2000)
_MAX_VERTICAL_EXCESS = 1.06
"""On that ring, the retina above and below a pit over that beside it: about 1 around a fovea, and
1.1 or more around an optic disc, where the arcuate bundles leave."""


class Place(NamedTuple):
    """A point in a raster, counted from 0. It can lie between B-scans and between columns."""

    scan: float
    column: float


@dataclass(frozen=True)
class Raster:
    """Where the B-scans and columns of an even raster lie on the fundus."""

    axes: np.ndarray
    """(2, 2): the columns are the steps to the next B-scan and the next column, in micrometres to
    the right and downwards."""
    shape: tuple[int, int]
    laterality: str
    upright: bool
    """Whether it is known which way is superior."""

    @classmethod
    def of(cls, volume: Volume) -> "Raster | None":
        """None unless both spacings across the fundus are known."""
        (scans, _, columns), (_, lateral_um, between_um) = volume.shape, volume.spacing
        if not (lateral_um and between_um):
            return None
        if (places := volume.positions) is not None:
            along = (places[:, -1] - places[:, 0]).mean(axis=0) / (columns - 1)
            axes = np.column_stack([raster_step(places), along]).astype(float)
        else:
            downwards = -1 if volume.order == "inferior-first" else 1
            axes = np.array([[0, lateral_um], [downwards * between_um, 0]], float)
        return cls(
            axes, (scans, columns), volume.laterality, places is not None or bool(volume.order)
        )

    @property
    def middle(self) -> Place:
        return Place((self.shape[0] - 1) / 2, (self.shape[1] - 1) / 2)

    @property
    def between_um(self) -> float:
        return float(np.linalg.norm(self.axes[:, 0]))

    def indices(self, origin: Place, right_um: np.ndarray, down_um: np.ndarray) -> np.ndarray:
        """(2, ...): the scan and column at these distances from `origin`."""
        offsets = np.tensordot(np.linalg.inv(self.axes), np.stack([right_um, down_um]), axes=1)
        return np.asarray(offsets + np.reshape(origin, (2, *[1] * right_um.ndim)))

    def around(self, values: np.ndarray, origin: Place, offsets_um: np.ndarray) -> np.ndarray:
        """(scans, columns) values on a square grid, as a right eye is seen: nasal on the right.

        NaN outside the scan, and where the nearest value is NaN.
        """
        absent = np.isnan(values)
        at = self._grid_indices(origin, offsets_um)
        inside = self._is_measured(absent, at)
        steps_um = np.linalg.norm(self.axes, axis=0)
        nearest = ndimage.distance_transform_edt(absent, steps_um, False, return_indices=True)
        plane = np.full(inside.shape, np.nan)
        # Cubic, since straight lines between sparse B-scans would fill in the foveal pit.
        plane[inside] = ndimage.map_coordinates(values[*nearest], at[:, inside], mode="nearest")
        return plane.clip(0)

    def measured_around(
        self, values: np.ndarray, origin: Place, offsets_um: np.ndarray
    ) -> np.ndarray:
        """bool: where `around` would give a value."""
        return self._is_measured(np.isnan(values), self._grid_indices(origin, offsets_um))

    def _grid_indices(self, origin: Place, offsets_um: np.ndarray) -> np.ndarray:
        nasal, inferior = np.meshgrid(offsets_um, offsets_um)
        return self.indices(origin, -nasal if self.laterality == "left" else nasal, inferior)

    def _is_measured(self, absent: np.ndarray, at: np.ndarray) -> np.ndarray:
        last = np.reshape(self.shape, (2, 1, 1)) - 1
        inside = ((at >= -0.5) & (at <= last + 0.5)).all(axis=0)
        return inside & (ndimage.map_coordinates(absent, at, order=0, mode="nearest") == 0)

    def filled(self, thickness: ThicknessMap) -> np.ndarray:
        """The thickness, with left-out B-scans interpolated where the gap is narrow enough."""
        values = thickness.values
        scans, known = np.arange(len(values))[:, None], np.isfinite(values)
        before = np.maximum.accumulate(np.where(known, scans, 0))
        after = np.minimum.accumulate(np.where(known, scans, len(values) - 1)[::-1])[::-1]
        padded = np.pad(values, ((1, 1), (0, 0)), constant_values=np.nan)
        ends = (before - 1, before, after, after + 1)
        earlier, first, second, later = (np.take_along_axis(padded, at + 1, axis=0) for at in ends)
        slope = (second - first) / np.maximum(after - before, 1)
        # A parabola, bent as the B-scans on either side of the gap suggest.
        bend = np.nan_to_num((later - second) - (first - earlier)) / (2 * (after - before + 1))
        between = first + (scans - before) * (slope - bend * (after - scans))
        narrow = (after - before) * self.between_um < MAX_GAP_UM + 1
        return np.where(thickness.fillable & narrow, between, values)


def _offsets(reach_um: float, step_um: float) -> np.ndarray:
    return np.arange(-round(reach_um / step_um), round(reach_um / step_um) + 1) * step_um


def find_fovea(raster: Raster, maps: Mapping[Layer, ThicknessMap], whole: Layer) -> Place | None:
    """The deepest pit within 2.5 mm of the middle, if it has a rim all round and is no optic cup.

    It is sought in the inner retina if that is segmented, whose pit survives most oedema.
    """
    offsets = _offsets(_SEARCH_UM + 2 * _RIM_UM, _SEARCH_STEP_UM)
    right, down = np.meshgrid(offsets, offsets)

    def plane_of(layer: Layer) -> np.ndarray:
        return raster.around(raster.filled(maps[layer]), raster.middle, offsets)

    if INNER_RETINA in maps:
        plane, min_depth = plane_of(INNER_RETINA), _MIN_INNER_RETINA_DEPTH
    else:
        plane, min_depth = plane_of(whole), _MIN_WHOLE_RETINA_DEPTH
    (floor, measured), (level, _) = (_blurred(plane, um) for um in (_PIT_UM, _RIM_UM))
    allowed = (np.hypot(right, down) <= _SEARCH_UM) & (measured > 0.8)
    depth = np.where(allowed, level - floor, -np.inf)
    peak = np.unravel_index(depth.argmax(), depth.shape)
    nearby = depth[peak[0] - 1 : peak[0] + 2, peak[1] - 1 : peak[1] + 2]
    if not allowed.any() or not np.isfinite(nearby).all():
        return None
    x, y = right - right[peak], down - down[peak]
    rim = np.abs(np.hypot(x, y) - 1.25 * _RIM_UM) < _PIT_UM
    heights = _quadrant_means(plane, rim, x, y)
    heights = heights[np.isfinite(heights)]
    if len(heights) < 2 or floor[peak] > (1 - min_depth) * min(heights):
        return None
    if NERVE_FIBRES in maps and whole != NERVE_FIBRES:
        fibres, retina = plane_of(NERVE_FIBRES)[rim], plane_of(whole)[rim]
        if np.nansum(fibres) > _MAX_NERVE_FIBRES * np.nansum(retina):
            return None
    elif _has_arcuate_bundles(plane_of(whole), x, y):
        return None
    nasal, inferior = (
        grid[peak] + _SEARCH_STEP_UM * _vertex(*line)
        for grid, line in ((right, nearby[1]), (down, nearby[:, 1]))
    )
    mirror = -1 if raster.laterality == "left" else 1
    return Place(
        *raster.indices(raster.middle, np.array(mirror * nasal), np.array(inferior)).tolist()
    )


def _quadrant_means(
    plane: np.ndarray, ring: np.ndarray, x: np.ndarray, y: np.ndarray
) -> np.ndarray:
    """The ring's mean to the right, left, below and above; NaN where nothing is measured."""
    sides = (x > abs(y), -x > abs(y), y > abs(x), -y > abs(x))
    values = [plane[ring & side & np.isfinite(plane)] for side in sides]
    return np.array([side.mean() if side.size else np.nan for side in values])


def _has_arcuate_bundles(retina: np.ndarray, x: np.ndarray, y: np.ndarray) -> bool:
    """Whether the retina is thicker both above and below a pit than beside it."""
    radius = np.hypot(x, y)
    means = _quadrant_means(
        retina, (radius > _ARCUATE_RING_UM[0]) & (radius < _ARCUATE_RING_UM[1]), x, y
    )
    beside, vertical = means[:2].mean(), means[2:]
    return bool(vertical.min() > beside and vertical.mean() > _MAX_VERTICAL_EXCESS * beside)


def _blurred(plane: np.ndarray, sigma_um: float) -> tuple[np.ndarray, np.ndarray]:
    """The local mean of what is measured, and the share that is."""
    total, weight = (
        ndimage.gaussian_filter(values, sigma_um / _SEARCH_STEP_UM, mode="constant")
        for values in (np.nan_to_num(plane), np.isfinite(plane).astype(float))
    )
    return total / weight.clip(1e-9), weight


def _vertex(before: float, top: float, after: float) -> float:
    """How far the vertex of the parabola through three samples lies from the middle one."""
    return 0.5 * (after - before) / max(2 * top - before - after, 1e-12)


@cache
def _sector_masks() -> dict[str, np.ndarray]:
    nasal, inferior = np.meshgrid(*[_fine_offsets()] * 2)
    radius = np.hypot(nasal, inferior)
    # A sample on a diagonal belongs to both its sectors, so that none is favoured.
    towards = dict(zip(SIDES, (-inferior, nasal, inferior, -nasal), strict=True))
    farthest = np.maximum(abs(nasal), abs(inferior))
    masks = {"centre": radius < RADII_UM[0]}
    for ring, near, far in zip(("inner", "outer"), RADII_UM, RADII_UM[1:], strict=False):
        masks[f"{ring}_ring"] = (radius >= near) & (radius < far)
        masks |= {f"{ring}_{s}": masks[f"{ring}_ring"] & (towards[s] == farthest) for s in SIDES}
    return masks


def _fine_offsets() -> np.ndarray:
    return _offsets(RADII_UM[-1], _FINE_UM)


class GridMeasures(NamedTuple):
    """One layer's thickness on the ETDRS grid."""

    sectors: dict[str, Sector]
    map: np.ndarray | None
    """(61, 61), with superior at the top and nasal on the right; None if the sides are unknown."""
    centre_measured_share: float
    """The share of the central millimetre that is measured, and not interpolated."""


def measure_grid(raster: Raster, fovea: Place, thickness: ThicknessMap) -> GridMeasures:
    """Measure one layer on the grid around `fovea`."""
    plane = raster.around(raster.filled(thickness), fovea, _fine_offsets())
    masks = _sector_masks()
    sectors = {name: sector_mean(plane[masks[name]]) for name in SECTORS}
    sectors["centre"] = sector_mean(plane[masks["centre"]], MIN_CENTRE_COVERAGE)
    central = _offsets(RADII_UM[0], _FINE_UM)
    in_centre = np.hypot(*np.meshgrid(central, central)) < RADII_UM[0]
    share = float(raster.measured_around(thickness.values, fovea, central)[in_centre].mean())
    if share < 1 - MAX_CENTRE_INTERPOLATED:
        sectors["centre"] = Sector(reason=f"only {math.floor(100 * share)}% is measured")
    for name in SECTORS:
        if name.endswith(("nasal", "temporal")) and not raster.laterality:
            sectors[name] = Sector(reason=NO_EYE)
        if name.endswith(("superior", "inferior")) and not raster.upright:
            sectors[name] = Sector(reason="the order of the B-scans is not stated")
    step = MAP_STEP_UM // _FINE_UM
    sides_known = raster.laterality and raster.upright
    return GridMeasures(sectors, plane[::step, ::step] if sides_known else None, share)


def sector_volumes(sectors: Mapping[str, Sector]) -> dict[str, float]:
    """The columns `VOLUMES`, in cubic millimetres, from mean thicknesses in micrometres."""
    centre, inner, outer = np.diff(np.pi * (np.array([0, *RADII_UM]) / 1000) ** 2).tolist()
    areas_mm2 = {"centre": centre, "inner_ring": inner, "outer_ring": outer}
    total = sum(area * sectors[name].value / 1000 for name, area in areas_mm2.items())
    volumes = {"centre_mm3": centre * sectors["centre"].value / 1000, "volume_mm3": total}
    for ring, area in (("inner", inner), ("outer", outer)):
        for side in SIDES:
            volumes[f"{ring}_{side}_mm3"] = area / 4 * sectors[f"{ring}_{side}"].value / 1000
    return volumes
