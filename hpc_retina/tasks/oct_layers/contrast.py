"""Bringing B-scans from any scanner, on any day, to one grey scale."""

import numpy as np

from hpc_retina.store.bscans import intensities

_RIM_PX = 2  # registration blurs the edge of the padding
_BRIGHT_QUANTILE, _MIN_CONTRAST = 0.99, 0.02


def standardised(bscan: np.ndarray) -> np.ndarray:
    """A stored B-scan on a scale where its background and padding are 0 and bright tissue is 1."""
    grey = intensities(bscan, fill=np.nan)
    missing = np.isnan(grey)
    if not (known := grey[::2, ::2][~missing[::2, ::2]]).size:
        return np.zeros_like(grey)
    background, bright = np.quantile(known, [0.5, _BRIGHT_QUANTILE]).tolist()
    for _ in range(_RIM_PX):
        missing[1:] |= missing[:-1]
        missing[:-1] |= missing[1:]
    return np.where(missing, 0, (grey - background) / max(bright - background, _MIN_CONTRAST))
