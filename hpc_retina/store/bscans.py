"""What a stored B-scan's values mean.

B-scans are stored as displayed. Where a Spectralis has no signal, its 8-bit exports are white, and
raw exports are stored in the same way.
"""

from itertools import pairwise

import numpy as np
from PIL import Image
from scipy import fft, ndimage

_WHITE = np.iinfo(np.uint16).max
_MAX_RAW = 1e10
"""A Spectralis marks a missing value with the largest float."""
_MIN_PADDING_PX = 16
_FINGERPRINT_PX = 128
_FINGERPRINT_BAND = np.s_[24:40, 48:64]


def from_raw(raw: np.ndarray) -> np.ndarray:
    """A Spectralis's linear floats as uint16: their fourth root, and white where invalid."""
    valid = np.abs(raw) < _MAX_RAW
    shown = np.sqrt(np.sqrt(np.where(valid, raw, 0).clip(0, 1), dtype=np.float32))
    return np.where(valid, np.minimum(np.rint(shown * _WHITE), _WHITE - 1), _WHITE).astype(
        np.uint16
    )


def padding(bscan: np.ndarray) -> np.ndarray:
    """bool (rows, columns): the white areas that touch the edge, where there is no signal."""
    white = bscan == np.iinfo(bscan.dtype).max
    if not white.any():
        return white
    areas, count = ndimage.label(white)
    wedge = np.zeros(count + 1, bool)
    wedge[np.concatenate([areas[0], areas[-1], areas[:, 0], areas[:, -1]])] = True
    wedge &= np.bincount(areas.ravel()) >= _MIN_PADDING_PX
    return np.asarray(wedge[areas] & white)


def intensities(bscan: np.ndarray, fill: float = 0.2) -> np.ndarray:
    """A stored B-scan as float32 (rows, columns) in [0, 1], with `fill` for its padding."""
    scaled = bscan.astype(np.float32) / np.iinfo(bscan.dtype).max
    scaled[padding(bscan)] = fill
    return scaled


def fingerprint(bscans: np.ndarray) -> str:
    """64 hex digits by which duplicates are recognised; empty for a featureless scan.

    They are the signs of DCT coefficients that depend on the middle B-scan's speckle. So they
    survive a change of format or brightness, and differ between two scans of one eye.
    """
    middle = Image.fromarray(intensities(bscans[len(bscans) // 2]))
    small = np.asarray(middle.resize((_FINGERPRINT_PX, _FINGERPRINT_PX), Image.Resampling.HAMMING))
    across = small - ndimage.gaussian_filter1d(small, 2, axis=1)
    if np.abs(across).mean() < 1e-4:
        return ""
    # Equalise the contrast, or the layers' edges, which all eyes share, would decide the signs.
    levelled = across / (np.sqrt(ndimage.gaussian_filter(across**2, 1.5)) + 1e-3)
    return np.packbits(fft.dctn(levelled)[_FINGERPRINT_BAND] > 0).tobytes().hex()


def layer_mask(lines: np.ndarray, rows: int) -> np.ndarray:
    """Each pixel's layer, counted from 1 at the top; 0 outside them, or where a line is absent."""
    mask, depth = np.zeros((rows, lines.shape[1]), np.uint8), np.arange(rows)[:, None]
    for number, (upper, lower) in enumerate(pairwise(np.rint(lines)), 1):
        mask[(depth >= upper) & (depth < lower)] = number
    return mask
