"""Measures that tell a connected vessel tree from vessel-like texture.

Large images are segmented by `builtin:vessels`. Small ones get a ridge filter, whose figures are
proxies for comparing sets at one size, and not clinical measures.
"""

from functools import cache, cached_property

import numpy as np
from scipy import fft, ndimage
from skimage.filters import apply_hysteresis_threshold
from skimage.morphology import skeletonize

from hpc_retina.builtin import locate
from hpc_retina.metrics.segmentation import as_mask
from hpc_retina.store.pictures import resize
from hpc_retina.store.runs import Run
from hpc_retina.tasks.segmentation.model import Segmenter
from hpc_retina.tasks.segmentation.vessel_measures import measure_vessels
from hpc_retina.training.devices import pick_device
from hpc_retina.training.models import model_of

SEGMENTER, MIN_SEGMENTED_SIZE = "builtin:vessels", 256
TREE_MEASURES = ("vessel_density", "branch_length", "branch_points")
SHAPE_MEASURES = ("vessel_calibre_fw", "vessel_tortuosity", "fractal_dimension")
"""These need the segmenter."""

GRID = 128
_ACROSS_PX, _ALONG_PX, _FLANK_PX, _DIRECTIONS = 0.8, 3.0, 2.5, 8
_SHADING_PX = 8
_RIM_PX = 5
_MIN_CONTRAST, _STRONG, _WEAK = 0.003, 4.5, 2.3
"""Thresholds are multiples of the image's median response, or of this least one."""
_MIN_BRANCH = 0.25
"""A piece counts as connected once it spans this share of the image's width."""
_EIGHT = np.ones((3, 3))


class VesselMeter:
    """Measures the vessels of `size` px images, in the best way that their size allows."""

    def __init__(self, size: int) -> None:
        self._segments = size >= MIN_SEGMENTED_SIZE
        self.method = SEGMENTER if self._segments else "a ridge filter"
        self.names = (*TREE_MEASURES, *SHAPE_MEASURES) if self._segments else TREE_MEASURES
        self.run = Run(locate(SEGMENTER)) if self._segments else None

    @cached_property
    def _segmenter(self) -> Segmenter:
        assert self.run
        return model_of(self.run, Segmenter).to(pick_device(exact=True))

    def measure(self, image: np.ndarray, fov: np.ndarray) -> dict[str, float]:
        """A shape measure is NaN for an image without vessels."""
        if not self._segments:
            return tree_measures(segment_vessels(image, fov), fov)
        vessels = as_mask(self._segmenter.predict(image[None], fov[None])["vessels"][0])
        values = {
            name: float(value) for name, value in measure_vessels(vessels, fov).values.items()
        }
        connected = values["vessel_length_fw"] * values["largest_tree_share"]
        values["branch_length"] = float(np.nan_to_num(connected))
        return {name: values[name] for name in self.names}


@cache
def _line_filters() -> np.ndarray:
    """(2, directions) spectra: the rise to either flank, after smoothing along that direction."""
    y, x = 2 * np.pi * fft.fftfreq(GRID)[:, None], 2 * np.pi * fft.rfftfreq(GRID)
    angles = np.pi * np.arange(_DIRECTIONS)[:, None, None] / _DIRECTIONS
    across, along = x * np.cos(angles) + y * np.sin(angles), y * np.cos(angles) - x * np.sin(angles)
    bell = np.exp(-((_ACROSS_PX * across) ** 2 + (_ALONG_PX * along) ** 2) / 2)
    flanks = [bell * (np.exp(1j * side * _FLANK_PX * across) - 1) for side in (-1, 1)]
    return np.array(flanks, np.complex64)


def segment_vessels(image: np.ndarray, fov: np.ndarray) -> np.ndarray:
    """Dark lines in green that stand out from the image's own grain: bool (GRID, GRID)."""
    inside = ndimage.binary_erosion(fov, iterations=max(1, len(fov) // 64))
    # A generator can light the corners, and what it draws there is no vessel.
    circle = np.hypot(*(np.indices((GRID, GRID)) - (GRID - 1) / 2)) <= GRID / 2
    inner = ndimage.binary_erosion(resize(fov, GRID) & circle, iterations=_RIM_PX)
    if not (inside.any() and inner.any()):
        return np.zeros_like(inner)
    nearest = ndimage.distance_transform_edt(~inside, return_distances=False, return_indices=True)
    level = np.log(resize(image[..., 1][tuple(nearest)].astype(np.float32), GRID).clip(0) + 10)
    level -= ndimage.gaussian_filter(level, _SHADING_PX)
    left, right = fft.irfft2(fft.rfft2(level) * _line_filters())
    grain = max(_MIN_CONTRAST, float(np.median(np.abs(left + right)[::2, inner])) / 2)
    # An edge, such as the disc's, rises on one side only; a spot rises in every direction.
    valleys = np.minimum(left, right)
    lines = (valleys.max(axis=0) - valleys.min(axis=0).clip(0)) * inner / grain
    return np.asarray(apply_hysteresis_threshold(lines, _WEAK, _STRONG))


def tree_measures(vessels: np.ndarray, fov: np.ndarray) -> dict[str, float]:
    """The share of the field that is vessel; and, of the long connected pieces, their length in
    image widths and their branch points.
    """
    skeleton = skeletonize(vessels)
    pieces, _ = ndimage.label(skeleton, _EIGHT)
    spans = [np.hypot(*pieces[box].shape) for box in ndimage.find_objects(pieces)]
    tree = (np.array([0, *spans]) >= _MIN_BRANCH * len(vessels))[pieces]
    junctions = tree & (ndimage.convolve(tree.astype(int), _EIGHT, mode="constant") > 3)
    values = (
        vessels.mean() / fov.mean() if fov.any() else 0,
        tree.sum() / len(vessels),
        ndimage.label(junctions, _EIGHT)[1],
    )
    return dict(zip(TREE_MEASURES, map(float, values), strict=True))
