"""Where a boundary counts as seen. Everywhere else, a segmentation holds NaN.

These checks compare the lines with the image and with anatomy, so they serve every model.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from hpc_retina.tasks.oct_layers import bruchs_membrane
from hpc_retina.tasks.oct_layers.framing import Frame

EDGE_PX = 4
"""A line so near the top or bottom of the image has probably left it."""

# Grey values are standardised: 0 is background and 1 is bright tissue.
_MIN_SIGNAL = 0.15
_MIN_ILM_CONTRAST = 0.04
_SMOOTHING_UM = 20.0
_MAX_SPREAD_UM = 40.0
_UNLABELLED_SPREAD_UM = 20.0
_VESSEL_COLUMNS = 3  # of those sought; so short a doubt is a vessel's shadow


class Lines(NamedTuple):
    """A model's answer for one scan at its own scale. Each array is (K, M), in sought columns."""

    rows: np.ndarray
    spread: np.ndarray
    """A standard deviation in rows, not yet calibrated."""
    present: np.ndarray
    """bool: false where the model itself says that the boundary is not in the image."""
    data_term: np.ndarray
    shape_term: np.ndarray
    upside_down: bool


def seen_points(
    image: np.ndarray,
    lines: Lines,
    names: Sequence[str],
    labelled: np.ndarray,
    frame: Frame,
) -> np.ndarray:
    """bool (K, M), from the standardised scan. Training covered the `labelled` columns."""
    window = max(round(_SMOOTHING_UM / frame.axial_um), 2)
    smooth = _smoothed(image, frame.step, window)
    spread_um = lines.spread * frame.axial_um
    inside = (lines.rows >= EDGE_PX) & (lines.rows <= len(image) - 1 - EDGE_PX)
    seen = lines.present & inside & _has_signal(smooth)
    seen &= spread_um < _MAX_SPREAD_UM
    if "ILM" in names:
        ilm = names.index("ILM")
        seen[ilm] &= _is_surface(smooth, lines.rows[ilm], window)
    if "BM" in names:
        bm = names.index("BM")
        if "ILM" in names:  # without a surface, there is no retina for the inner lines to divide
            seen[ilm : bm - 1] &= seen[ilm]
        if frame.scan.family != "circular":
            depth_um = lines.rows[bm] * frame.axial_um
            seen[bm] &= ~bruchs_membrane.detached(depth_um, seen[bm] & labelled, frame.pitch_um)
    sure = (seen & (spread_um < _UNLABELLED_SPREAD_UM)).all(axis=0)
    # Beyond its labels, a model is trusted only until its first long doubt, such as the optic disc.
    doubt = ndimage.binary_opening(~sure, np.ones(_VESSEL_COLUMNS + 1), border_value=1)
    return seen & ndimage.binary_propagation(labelled, mask=labelled | ~doubt)


def _smoothed(image: np.ndarray, column_step: int, window: int) -> np.ndarray:
    """(R, M): the mean of `window` rows and a few columns around each sought column."""
    reach = max(column_step, 2)
    sought = np.arange(0, image.shape[1], column_step)
    padded = np.pad(image, ((0, 0), (reach, reach)), mode="edge")
    total = sum(padded[:, shift::column_step][:, : len(sought)] for shift in range(2 * reach + 1))
    return np.asarray(ndimage.uniform_filter1d(total / (2 * reach + 1), window, axis=0))


def _has_signal(smooth: np.ndarray) -> np.ndarray:
    """bool (M,): something in the column stands out from its own background."""
    dark = smooth.max(axis=0) - np.maximum(np.median(smooth[::4], axis=0), 0) < _MIN_SIGNAL
    return ~ndimage.binary_dilation(dark)  # smoothing hides the last dark column


def _is_surface(smooth: np.ndarray, rows: np.ndarray, window: int) -> np.ndarray:
    """bool (M,): the image is brighter beneath the line than the vitreous is.

    It is false where a line bridges a macular hole.
    """
    columns = np.arange(len(rows))

    def grey(offset: float) -> np.ndarray:
        return smooth[np.rint(rows + offset * window).astype(int).clip(0, len(smooth) - 1), columns]

    beneath = np.maximum(grey(0.7), grey(1.5))
    above = np.minimum(grey(-1), grey(-3))
    return ~ndimage.binary_dilation(beneath - above < _MIN_ILM_CONTRAST)  # and its blurred rim
