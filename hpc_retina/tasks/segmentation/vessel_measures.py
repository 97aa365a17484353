"""Measures of a vessel mask: density, length, calibre, tortuosity, fractal dimension and branching.

A photograph does not say how many micrometres a pixel spans. So lengths are in widths of the
field of view (`_fw`) and in disc diameters (`_dd`). docs/vessel-measures.md defines each measure.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from PIL import Image
from scipy import ndimage
from skimage import draw

from hpc_retina.metrics.segmentation import as_mask
from hpc_retina.tasks.segmentation.centrelines import Centrelines, trace_centrelines

EMPTY_REASONS = "empty_reasons"
EIGHT_NEIGHBOURS = np.ones((3, 3))

_AMOUNTS = ("vessel_density", "vessel_length_fw", "branch_points")
_SHAPES = ("vessel_calibre_fw", "vessel_tortuosity", "fractal_dimension")
_CONNECTIONS = ("largest_tree_share", "disc_connected_share")
VESSEL_MEASURES = (*_AMOUNTS, *_SHAPES, *_CONNECTIONS)

# These lengths are in field widths.
_MIN_TWIG = 0.015
_MAX_HOLE = 0.008
_MIN_TORTUOUS_LENGTH = 0.03
_FRACTAL_RADII = np.geomspace(1 / 128, 1 / 16, 7)
_SMOOTHING = 1 / 512

_LEVELS = (40, 62, 84, 106, 128)
"""Branching and connection are averaged over these thresholds of the probabilities. At any one
threshold, a faint branch comes or goes with the noise, and the count changes by a tenth."""
_TOPOLOGY_WIDTH = 512
"""That is done at no more than this field width in pixels, since smoothing hides finer detail."""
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

    def row(self) -> dict[str, float | str]:
        """The values and then, as `EMPTY_REASONS`, the reasons in one text."""
        names = defaultdict(list)
        for name, reason in self.reasons.items():
            names[reason].append(name)
        text = "; ".join(f"{', '.join(group)}: {reason}" for reason, group in names.items())
        return {**self.values, EMPTY_REASONS: text}


@dataclass(frozen=True)
class Disc:
    """The optic disc's centre and the diameter of a circle of its area, in pixels."""

    row: float
    column: float
    diameter: float


def field_width(fov: np.ndarray) -> int:
    """The longer side, in pixels, of the box around a bool field of view."""
    return max(len(np.trim_zeros(np.count_nonzero(fov, axis))) for axis in (0, 1))


def measure_vessels(vessels: np.ndarray, fov: np.ndarray, disc: Disc | None = None) -> Measures:
    """The `VESSEL_MEASURES` of a bool mask or of uint8 probabilities, inside the bool `fov`."""
    measures = Measures(dict.fromkeys(VESSEL_MEASURES, math.nan))
    if not fov.any():
        measures.leave_empty(VESSEL_MEASURES, "the field of view is empty")
        return measures
    mask, width = as_mask(vessels) & fov, field_width(fov)
    solid = _fill_holes(mask, width)
    measures.values["vessel_density"] = np.count_nonzero(mask) / np.count_nonzero(fov)
    if not (lines := trace_centrelines(solid, _MIN_TWIG * width)):
        measures.values |= {"vessel_length_fw": 0.0, "branch_points": 0.0}
        measures.leave_empty([*_SHAPES, *_CONNECTIONS], "no vessel was found")
        return measures

    off_centreline = np.ones_like(mask)
    off_centreline[tuple(lines.pixels.T)] = False
    distances, nearest = ndimage.distance_transform_edt(off_centreline, return_indices=True)
    if vessels.dtype == bool:
        topology = _topology(lines, solid, disc)
    else:
        topology = _mean_topology(vessels * fov, width, disc) or _topology(lines, solid, disc)
    values = {
        "vessel_length_fw": lines.lengths.sum() / width,
        "vessel_calibre_fw": _calibre(lines, solid, nearest) / width,
        "vessel_tortuosity": _tortuosity(lines, _MIN_TORTUOUS_LENGTH * width),
        "fractal_dimension": _fractal_dimension(distances[fov], _FRACTAL_RADII * width),
        **dict(zip(("branch_points", *_CONNECTIONS), topology, strict=True)),
    }
    measures.values |= {name: float(value) for name, value in values.items()}
    undefined = [name for name in _SHAPES if math.isnan(values[name])]
    measures.leave_empty(undefined, "no vessel segment is long enough")
    if not disc:
        measures.leave_empty(["disc_connected_share"], "no optic disc was found")
    return measures


def _mean_topology(probabilities: np.ndarray, width: int, disc: Disc | None) -> list[float]:
    """`_topology` as a mean over the `_LEVELS` that have any centreline. Empty if none has."""
    scale, picture = min(1, _TOPOLOGY_WIDTH / width), Image.fromarray(probabilities)
    size = (round(picture.width * scale), round(picture.height * scale))
    reduced = np.asarray(picture.resize(size, Image.Resampling.BOX))
    smooth = ndimage.gaussian_filter(reduced, _SMOOTHING * width * scale, output=np.float32)
    disc = disc and Disc(disc.row * scale, disc.column * scale, disc.diameter * scale)
    results = []
    for level in _LEVELS:
        mask = _fill_holes(smooth >= level, width * scale)
        if lines := trace_centrelines(mask, _MIN_TWIG * width * scale):
            results.append(_topology(lines, mask, disc))
    return list(np.mean(results, axis=0)) if results else []


def _fill_holes(mask: np.ndarray, width: float) -> np.ndarray:
    """The bright reflex along a vessel leaves holes, and each would make two false branches."""
    gaps, _ = ndimage.label(~mask)
    return np.asarray(mask | (np.bincount(gaps.ravel()) <= (_MAX_HOLE * width) ** 2)[gaps])


def _topology(lines: Centrelines, mask: np.ndarray, disc: Disc | None) -> list[float]:
    """The branch points, and the shares of the length in the largest tree and at the disc."""
    trees, count = ndimage.label(mask, EIGHT_NEIGHBOURS)
    shares = np.bincount(trees[tuple(lines.pixels.T)], lines.steps, count + 1) / lines.steps.sum()
    connected = math.nan
    if disc:
        near = draw.disk((disc.row, disc.column), _DISC_REACH * disc.diameter / 2, shape=mask.shape)
        connected = shares[np.unique(trees[near])].sum()
    return [lines.count_junctions(), shares.max(), connected]


def _calibre(lines: Centrelines, mask: np.ndarray, nearest: np.ndarray) -> float:
    """The mean width in pixels, as area over length, away from the tips and junctions.

    Each pixel of `mask` belongs to the `nearest` centreline pixel, if they are connected.
    """
    trees, _ = ndimage.label(mask, EIGHT_NEIGHBOURS)
    owners = nearest[:, mask]
    owners = owners[:, trees[tuple(owners)] == trees[mask]]
    areas = np.bincount(np.ravel_multi_index(tuple(owners), mask.shape), minlength=mask.size)
    ends, radii = lines.ends[lines.segment_of], lines.radii[lines.segment_of]
    along = lines.steps.cumsum()
    clear = np.all(np.abs(along[ends] - along[:, None]) > 1.5 * radii + 1, axis=1)
    area = areas.reshape(mask.shape)[tuple(lines.pixels[clear].T)].sum()
    return area / lines.steps[clear].sum() if clear.any() else math.nan


def _tortuosity(lines: Centrelines, min_length: float) -> float:
    """The segments' total length over the total of their chords."""
    long = (lines.lengths >= min_length) & (lines.chords > 0)
    return lines.lengths[long].sum() / lines.chords[long].sum() if long.any() else math.nan


def _fractal_dimension(distances: np.ndarray, radii: np.ndarray) -> float:
    """The Minkowski-Bouligand dimension: the area within r of the centrelines grows as r^(2 - D).

    It is the box-counting dimension without the boxes, whose count depends on how the grid lies.
    """
    near = distances[distances < radii[-1] + 1]
    areas = [np.clip(radius + 0.5 - near, 0, 1).sum() for radius in radii]
    return float(2 - np.polyfit(np.log(radii), np.log(areas), 1)[0])
