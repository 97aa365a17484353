"""Using a raster's neighbouring B-scans, in which the same layers are seen a little further on."""

import math

import numpy as np
from scipy import ndimage

_REACH_UM = 260.0
_MAX_NEIGHBOURS = 3  # on each side
_SLOPE = 0.15  # the standard deviation of a boundary's real change, per distance between scans
_MAX_SIGMAS = 4.0
_ALIGNMENT_SHARE = 1 / 8  # of the width, over which the shift between two scans is a median


def fuse_neighbours(
    boundaries: np.ndarray,
    uncertainty: np.ndarray,
    seen: np.ndarray,
    between_scans_um: float,
    axial_um: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The boundaries after comparing neighbouring scans, and the points that contradict theirs.

    All arrays are (scans, K, columns), and only the points that are `seen` have a say.
    A point becomes the precision-weighted mean of its own and its neighbours' rows, so a doubtful
    line follows sure neighbours and a sure one hardly moves.
    Neighbours share their mistakes, so the uncertainty does not shrink.
    """
    reach = min(math.floor(_REACH_UM / between_scans_um), _MAX_NEIGHBOURS, (len(seen) - 1) // 2)
    if reach < 1:
        return boundaries, np.zeros_like(seen)
    window = 2 * round(_ALIGNMENT_SHARE * boundaries.shape[2] / 2) + 1
    weights, pulls, squares = (np.zeros_like(boundaries) for _ in range(3))
    sides = np.zeros((2, *seen.shape), bool)
    for gap in range(1, reach + 1):
        change = boundaries[gap:] - boundaries[:-gap]
        # The eye moves between B-scans, which shifts all boundaries of a column alike.
        shifts = [
            ndimage.median_filter(shift, window, mode="reflect")
            for shift in np.median(change, axis=1)
        ]
        change -= np.array(shifts)[:, None]
        real_variance = (_SLOPE * gap * between_scans_um / axial_um) ** 2
        for side, own, other, pull in (
            (0, np.s_[:-gap], np.s_[gap:], change),
            (1, np.s_[gap:], np.s_[:-gap], -change),
        ):
            weight = seen[other] / (uncertainty[other] ** 2 + real_variance)
            weights[own] += weight
            pulls[own] += weight * pull
            squares[own] += weight * pull**2
            sides[side, own] |= seen[other]

    # With neighbours on one side only, a real slope would be taken for a mistake.
    flanked = sides.all(axis=0)
    weights = np.where(flanked, weights, 1)
    pull = np.where(flanked, pulls / weights, 0)
    scatter = (squares / weights - pull**2).clip(0)
    variance = np.where(flanked, 2 / weights + scatter, np.inf)
    own_variance = uncertainty**2
    share = own_variance / (own_variance + variance)
    contradicted = pull**2 > _MAX_SIGMAS**2 * (own_variance + variance)
    fused = np.maximum.accumulate(boundaries + share * pull, axis=1)
    return fused.astype(np.float32), contradicted
