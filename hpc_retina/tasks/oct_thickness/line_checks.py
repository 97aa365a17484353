"""Checking a scanner's own ILM and BM against the image, without a model.

The ILM is the first step from dark to bright, and BM is the lower edge of the last bright band.
A stretch where a line lies on no such edge is a fault, and so is a bulge in BM. The inner lines
are too faint to check in this way.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from hpc_retina.store.bscans import intensities
from hpc_retina.store.volumes import Volume

MIN_FAULT_UM = 400
"""A shorter stretch is not a fault: the shadow of a vessel hides BM for up to about 200 um."""
MARGIN_UM = 200
"""A line leaves its boundary gradually, so this much on both sides of a fault is doubted too."""

# In units of the B-scan's contrast, from its background to its bright bands.
MIN_ILM_STEP = 0.12
MAX_VITREOUS = 0.35
MIN_BM_STEP = 0.08
MIN_BAND_OVER_BM = 0.35
MAX_BRIGHTER_BELOW_BM = 0.0
MAX_BRIGHTER_ABOVE_BM = 0.15

MAX_BM_BULGE_UM = 60
"""BM is smooth. A line that rises more than this over a short stretch follows a detached RPE."""
_BULGE_WIDTH_UM = 3000

_SMOOTHING_UM = 150
_USUAL_AXIAL_UM = 3.9
_USUAL_LENGTH_UM = 6000
"""Where a spacing is unknown, these size the windows. They enter no measurement."""


class LineCheck(NamedTuple):
    """What is wrong with the lines of one B-scan."""

    doubtful: np.ndarray
    """bool (columns,): where thickness should not be measured."""
    reason: str
    """Empty if nothing is."""


def check_lines(bscan: np.ndarray, volume: Volume, scan: int) -> LineCheck:
    """Check the lines of one B-scan of `volume`, whose pixels are `bscan`."""
    assert volume.boundaries is not None
    lines = dict(zip(volume.boundary_names, volume.boundaries[scan], strict=True))
    columns = bscan.shape[1]
    axial_um = volume.spacing.axial_um or _USUAL_AXIAL_UM
    lateral_um = volume.spacing.lateral_um or _USUAL_LENGTH_UM / columns
    sampler = _Sampler(bscan, axial_um, lateral_um)
    doubtful = np.zeros(columns, bool)
    reasons = []
    for name, misses in (("ILM", _misses_ilm), ("BM", _misses_bm)):
        if name not in lines or not np.isfinite(line := lines[name]).any():
            continue
        shortest = np.ones(max(2, round(MIN_FAULT_UM / lateral_um)), bool)
        fault = ndimage.binary_opening(misses(sampler, line) & np.isfinite(line), shortest)
        if name == "BM" and volume.pattern in ("line", "volume"):  # around the disc, BM is wavy
            fault |= _bulges(line, axial_um, lateral_um)
        if fault.any():
            doubtful |= fault
            first, last = np.flatnonzero(fault)[[0, -1]]
            reasons.append(f"{name} does not match the image between columns {first} and {last}")
    margin = max(1, round(MARGIN_UM / lateral_um))
    return LineCheck(ndimage.binary_dilation(doubtful, iterations=margin), "; ".join(reasons))


class _Sampler:
    """The brightness of a B-scan in bands that follow a line: 0 for background, 1 for bright."""

    def __init__(self, bscan: np.ndarray, axial_um: float, lateral_um: float) -> None:
        image = intensities(bscan, fill=np.nan)
        sample = image[::2, ::4][np.isfinite(image[::2, ::4])]
        dark, bright = np.quantile(sample, (0.15, 0.99)) if sample.size else (0, 1)
        levels = np.nan_to_num((image - dark) / max(bright - dark, 1e-3))
        self._sums = np.pad(np.cumsum(levels, axis=0), ((1, 0), (0, 0)))
        self._axial_um = axial_um
        self._window = max(1, round(_SMOOTHING_UM / lateral_um))

    def band(self, line: np.ndarray, top_um: int, bottom_um: int) -> np.ndarray:
        """(columns,): the mean between two depths below the line. Outside the image it is 0."""
        return self.brightest(line, [top_um], bottom_um - top_um)

    def brightest(self, line: np.ndarray, tops_um: Sequence[int], height_um: int) -> np.ndarray:
        """(columns,): the brightest of several bands of one height."""
        known = np.isfinite(line)
        columns = np.arange(len(line))
        rows = np.rint(np.interp(columns, columns[known], line[known])).astype(int)
        tops = np.rint(np.array(tops_um)[:, None] / self._axial_um).astype(int)
        bottoms = np.rint((np.array(tops_um)[:, None] + height_um) / self._axial_um).astype(int)
        bottoms = np.maximum(bottoms, tops + 1)
        upper, lower = (
            self._sums[(rows + offsets).clip(0, len(self._sums) - 1), columns]
            for offsets in (tops, bottoms)
        )
        means = ndimage.uniform_filter1d((lower - upper) / (bottoms - tops), self._window)
        return np.asarray(means.max(axis=0))


def _misses_ilm(image: _Sampler, line: np.ndarray) -> np.ndarray:
    step = image.band(line, 0, 30) - image.band(line, -35, -5)
    # Over a height that a detached hyaloid, which is thin, does not fill.
    vitreous = image.brightest(line, range(-260, -60, 20), 50)
    return (step < MIN_ILM_STEP) | (vitreous > MAX_VITREOUS)


def _misses_bm(image: _Sampler, line: np.ndarray) -> np.ndarray:
    band = image.brightest(line, range(-32, -11, 5), 16)
    step = band - image.band(line, 12, 45)
    deeper = image.brightest(line, range(12, 300, 12), 24)
    higher = image.brightest(line, range(-130, -35, 10), 20)
    return (
        (step < MIN_BM_STEP)
        | (band < MIN_BAND_OVER_BM)
        | (deeper > band + MAX_BRIGHTER_BELOW_BM)
        | (higher > band + MAX_BRIGHTER_ABOVE_BM)
    )


def _bulges(line: np.ndarray, axial_um: float, lateral_um: float) -> np.ndarray:
    """bool (columns,): where a line rises above the curve of the eye, down to the bulge's foot."""
    columns = np.flatnonzero(np.isfinite(line))
    height_um = np.zeros(len(line))
    if len(columns) > 3:
        curve = np.polynomial.Polynomial.fit(columns, line[columns], 2)
        flat = (line[columns] - curve(columns)) * axial_um
        width = max(1, round(_BULGE_WIDTH_UM / lateral_um))
        height_um[columns] = ndimage.grey_closing(flat, width) - flat
    peaks = height_um > MAX_BM_BULGE_UM
    return np.asarray(ndimage.binary_propagation(peaks, mask=height_um > MAX_BM_BULGE_UM / 4))
