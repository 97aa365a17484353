"""Measures of a vessel mask: density, length, calibre, tortuosity, fractal dimension and branching.

A photograph does not say how many micrometres a pixel spans. So lengths are in widths of the
field of view (`_fw`) and in disc diameters (`_dd`). docs/vessel-measures.md defines each measure.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from scipy import ndimage

from hpc_retina.metrics.segmentation import as_mask
from hpc_retina.tasks.segmentation.centrelines import Segment, count_junctions, trace_centrelines

EIGHT_NEIGHBOURS = np.ones((3, 3))

_TREE_MEASURES = (
    "vessel_calibre_fw",
    "vessel_tortuosity",
    "fractal_dimension",
    "largest_tree_share",
    "disc_connected_share",
)
VESSEL_MEASURES = ("vessel_density", "vessel_length_fw", "branch_points", *_TREE_MEASURES)

# These lengths are in field widths.
_MIN_TWIG = 0.015
_MAX_HOLE = 0.008
_MIN_TORTUOUS_LENGTH = 0.03
_FRACTAL_RADII = np.geomspace(1 / 256, 1 / 16, 9)

_DISC_REACH = 1.5
"""A vessel is connected to the disc if it comes this many disc radii from the disc's centre."""


@dataclass
class Measures:
    """Named measures of one image. One that cannot be taken is NaN, and has a reason."""

    values: dict[str, float | str] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)

    def leave_empty(self, names: Iterable[str], reason: str) -> None:
        for name in names:
            self.values[name], self.reasons[name] = math.nan, reason


@dataclass(frozen=True)
class Disc:
    """The optic disc's centre and the diameter of a circle of its area, in pixels."""

    row: float
    column: float
    diameter: float


def field_width(fov: np.ndarray) -> int:
    """The longer side, in pixels, of the box around a bool field of view."""
    return max(int(np.ptp(fov.any(axis).nonzero()[0])) + 1 for axis in (0, 1))


def measure_vessels(vessels: np.ndarray, fov: np.ndarray, disc: Disc | None = None) -> Measures:
    """The `VESSEL_MEASURES` of a bool mask or of uint8 probabilities, inside the bool `fov`."""
    measures = Measures(dict.fromkeys(VESSEL_MEASURES, math.nan))
    if not fov.any():
        measures.leave_empty(VESSEL_MEASURES, "the field of view is empty")
        return measures
    mask, width = as_mask(vessels) & fov, field_width(fov)
    solid = _fill_holes(mask, (_MAX_HOLE * width) ** 2)
    segments = trace_centrelines(solid, _MIN_TWIG * width)
    measures.values |= {
        "vessel_density": np.count_nonzero(mask) / np.count_nonzero(fov),
        "vessel_length_fw": sum(segment.length for segment in segments) / width,
        "branch_points": count_junctions(segments),
    }
    if not segments:
        measures.leave_empty(_TREE_MEASURES, "no vessel was found")
        return measures

    centrelines = np.zeros_like(mask)
    centrelines[tuple(np.concatenate([segment.pixels for segment in segments]).T)] = True
    distances, nearest = ndimage.distance_transform_edt(~centrelines, return_indices=True)
    trees, _ = ndimage.label(solid, EIGHT_NEIGHBOURS)
    tree_of = np.array([trees[tuple(segment.pixels[0])] for segment in segments])
    lengths = np.bincount(tree_of, [segment.length for segment in segments], trees.max() + 1)
    # Specks too small to have a centreline belong to no vessel's width.
    areas = _areas_by_nearest_pixel(lengths[trees] > 0, nearest)
    shape = {
        "vessel_calibre_fw": _calibre(segments, areas) / width,
        "vessel_tortuosity": _tortuosity(segments, _MIN_TORTUOUS_LENGTH * width),
    }
    measures.values |= shape | {
        "fractal_dimension": _fractal_dimension(distances[fov], _FRACTAL_RADII * width),
        "largest_tree_share": lengths.max() / lengths.sum(),
    }
    undefined = [name for name, value in shape.items() if math.isnan(value)]
    measures.leave_empty(undefined, "no vessel segment is long enough")
    if disc:
        rows, columns = solid.nonzero()
        near = np.hypot(rows - disc.row, columns - disc.column) <= _DISC_REACH * disc.diameter / 2
        connected = np.unique(trees[rows[near], columns[near]])
        measures.values["disc_connected_share"] = lengths[connected].sum() / lengths.sum()
    else:
        measures.leave_empty(["disc_connected_share"], "no optic disc was found")
    return measures


def _fill_holes(mask: np.ndarray, max_area: float) -> np.ndarray:
    """The bright reflex along a vessel leaves holes, and each would make two false branches."""
    gaps, _ = ndimage.label(~mask)
    return np.asarray(mask | (np.bincount(gaps.ravel()) <= max_area)[gaps])


def _areas_by_nearest_pixel(mask: np.ndarray, nearest: np.ndarray) -> np.ndarray:
    """At each centreline pixel, how many pixels of `mask` are nearer to it than to any other."""
    owners = np.ravel_multi_index(tuple(nearest[:, mask]), mask.shape)
    return np.bincount(owners, minlength=mask.size).reshape(mask.shape)


def _calibre(segments: list[Segment], areas: np.ndarray) -> float:
    """The mean width in pixels, as area over length. Tips and junctions have no one width."""
    area = length = 0.0
    for segment in segments:
        along, (start, end) = segment.distances, 1.5 * segment.end_radii + 1
        clear = (along > start) & (along < segment.length - end)
        area += areas[tuple(segment.pixels[clear].T)].sum()
        length += np.gradient(along)[clear].sum()
    return area / length if length else math.nan


def _tortuosity(segments: list[Segment], min_length: float) -> float:
    """The segments' total length over the total of their chords."""
    long = [segment for segment in segments if segment.length >= min_length and segment.chord]
    return sum(s.length for s in long) / sum(s.chord for s in long) if long else math.nan


def _fractal_dimension(distances: np.ndarray, radii: np.ndarray) -> float:
    """The Minkowski-Bouligand dimension: the area within r of the centrelines grows as r^(2 - D).

    It is the box-counting dimension without the boxes, whose count depends on how the grid lies.
    """
    near = distances[distances < radii[-1] + 1]
    areas = [np.clip(radius + 0.5 - near, 0, 1).sum() for radius in radii]
    return float(2 - np.polyfit(np.log(radii), np.log(areas), 1)[0])
