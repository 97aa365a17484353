"""Bruch's membrane follows the smooth wall of the eye, whatever the RPE above it does.

A model that is in doubt draws BM along the underside of the RPE, and so up into drusen and
detachments. Its mistakes are therefore bumps towards the vitreous, which a one-sided fit ignores.
"""

import math

import numpy as np
from scipy import linalg, ndimage

_THIRD_DIFFERENCE = np.array([-1.0, 3, -3, 1])
_ROUNDS = 4
_MIN_WEIGHT = 1e-4
_MIN_POINTS = 12
_MAX_STIFFNESS = 1e10  # beyond it, float64 cannot solve the fit
_DRUSEN_SCALE_UM, _DRUSEN_TOLERANCE_UM = 2100.0, 1.3
_MAX_MOVE_SIGMAS = 2.0
_DETACHMENT_SCALE_UM, _DETACHMENT_TOLERANCE_UM = 3500.0, 8.0
_DETACHMENT_HEIGHT_UM = 22.0


def detached(depth_um: np.ndarray, seen: np.ndarray, pitch_um: float) -> np.ndarray:
    """bool (M,): where a line for BM, in columns `pitch_um` apart, follows a detached RPE."""
    if seen.sum() < _MIN_POINTS:
        return np.zeros_like(seen)
    wall_um = _wall(depth_um, seen, _DETACHMENT_SCALE_UM / pitch_um, _DETACHMENT_TOLERANCE_UM)
    rise_um = np.where(seen, wall_um - depth_um, 0)
    peaks, slopes = rise_um > _DETACHMENT_HEIGHT_UM, rise_um > _DETACHMENT_TOLERANCE_UM
    return np.asarray(ndimage.binary_propagation(peaks, mask=slopes))


def smoothed(
    depth_um: np.ndarray, spread_um: np.ndarray, seen: np.ndarray, pitch_um: float
) -> np.ndarray:
    """A line for BM without the small bumps of drusen. No point leaves its own 95% interval."""
    if seen.sum() < _MIN_POINTS:
        return depth_um
    weights = seen * (np.median(spread_um[seen]) / spread_um) ** 2
    wall_um = _wall(depth_um, weights, _DRUSEN_SCALE_UM / pitch_um, _DRUSEN_TOLERANCE_UM)
    reach_um = _MAX_MOVE_SIGMAS * spread_um
    return np.asarray(wall_um.clip(depth_um - reach_um, depth_um + reach_um))


def _wall(
    depth: np.ndarray, weights: np.ndarray, wavelength: float, tolerance: float
) -> np.ndarray:
    """Whittaker's smoother, which keeps waves longer than `wavelength` columns.

    It is reweighted so that points more than `tolerance` above the fit lose their influence.
    """
    stiffness = min((wavelength / (2 * math.pi)) ** 6, _MAX_STIFFNESS)
    penalty = np.zeros((4, len(depth)))  # the lower diagonals of DᵀD, for third differences D
    for offset in range(4):
        products = _THIRD_DIFFERENCE[offset:] * _THIRD_DIFFERENCE[: 4 - offset]
        penalty[offset, : len(depth) - offset] = np.convolve(np.ones(len(depth) - 3), products)
    level, rise = depth.mean(), np.zeros_like(depth)
    for _ in range(_ROUNDS):
        robust = weights / (1 + (rise.clip(0) / tolerance) ** 2) + _MIN_WEIGHT
        system = stiffness * penalty
        system[0] += robust
        fit = level + linalg.solveh_banded(system, robust * (depth - level), lower=True)
        rise = fit - depth
    return np.asarray(fit)
