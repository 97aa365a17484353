"""The shape prior: a Gaussian over all boundaries of a B-scan, with covariance W Wᵀ + σ² I.

It is the probabilistic PCA of Rathke, Schmidt and Schnörr (2014), fitted here to partly drawn
scans too, with further modes that move the whole retina and that change it locally.
"""

from typing import NamedTuple

import numpy as np
from scipy import interpolate, ndimage

_MIN_VARIANCE = 0.25  # px²: rows are whole numbers, however alike the training scans are
_MIN_LOCAL_VARIANCE = 1.0  # smooth labels must not rule out a lesion narrower than a window
_BETWEEN_EYES = 0.1  # the standard deviation of a layer's thickness, as a share of it
_SWELLING, _SWELLING_PX = 0.25, 1.0  # by which any layer may differ, even if trained on health


class Prior(NamedTuple):
    """A Gaussian over the rows of K boundaries in M columns."""

    mean: np.ndarray
    """μ, (K, M) rows."""
    modes: np.ndarray
    """W, (K, M, q)."""
    variance: float
    """σ²."""


def fit_prior(shapes: np.ndarray, modes: int) -> Prior:
    """Probabilistic PCA of (n, K, M) shapes with NaN where nothing was drawn.

    Modes that n scans cannot support are zero.
    """
    filled = completed(shapes).reshape(len(shapes), -1)
    size, degrees = filled.shape[1], max(len(shapes) - 1, 1)
    count = min(modes, (len(shapes) - 1) * 2 // 3, size - 1)
    mean = filled.mean(axis=0)
    centred = filled - mean
    _, singular, directions = np.linalg.svd(centred, full_matrices=False)
    kept = directions[:count].T
    # σ² is measured where the shapes were drawn, since what was filled in is too smooth.
    missed = (centred - centred @ kept @ kept.T)[np.isfinite(shapes).reshape(filled.shape)]
    variance = float(np.mean(missed**2)) * len(shapes) / degrees * size / (size - count)
    variance = max(variance, _MIN_VARIANCE)
    basis = kept * np.sqrt((singular[:count] ** 2 / degrees - variance).clip(0))
    basis = np.pad(basis, ((0, 0), (0, modes - count)))
    return Prior(mean.reshape(shapes.shape[1:]), basis.reshape(*shapes.shape[1:], modes), variance)


def completed(shapes: np.ndarray) -> np.ndarray:
    """Gaps filled with the usual thicknesses, at the depth of the scan's nearest drawn columns."""
    thickness = [_mean_profile(layer) for layer in np.diff(shapes, axis=1).transpose(1, 0, 2)]
    template = np.cumsum([np.zeros(shapes.shape[2]), *thickness], axis=0)
    filled = np.empty_like(shapes)
    for shape, lines in zip(filled, shapes - template, strict=True):
        depth = _bridged(_mean_of_drawn(lines), sloping=True)
        shape[:] = template + depth + [_bridged(line - depth) for line in lines]
    return np.where(np.isfinite(shapes), shapes, np.maximum.accumulate(filled, axis=1))


def _mean_of_drawn(values: np.ndarray) -> np.ndarray:
    counts = np.isfinite(values).sum(axis=0)
    return np.where(counts, np.nansum(values, axis=0) / counts.clip(1), np.nan)


def _mean_profile(values: np.ndarray) -> np.ndarray:
    """The mean of (n, M) values, leaving out the columns that few scans reach."""
    counts = np.isfinite(values).sum(axis=0)
    profile = _bridged(np.where(counts >= counts.max() / 4, _mean_of_drawn(values), np.nan))
    return np.asarray(ndimage.gaussian_filter1d(profile, len(profile) / 100))


def _bridged(line: np.ndarray, sloping: bool = False) -> np.ndarray:
    """Straight across each gap. Beyond the ends it is level, or keeps the slope of each end."""
    (known,) = np.nonzero(np.isfinite(line))
    if not len(known):
        return np.zeros_like(line)
    columns = np.arange(len(line))
    bridged: np.ndarray = np.interp(columns, known, line[known])
    if sloping and (reach := (known[-1] - known[0]) // 6) >= 2:
        for end, inwards in ((known[0], reach), (known[-1], -reach)):
            beyond = ((columns - end) / inwards).clip(max=0)
            bridged = bridged + beyond * (bridged[end + inwards] - bridged[end])
    return bridged


def with_broad_modes(prior: Prior, rows: int) -> Prior:
    """Add modes for what a few training eyes cannot show.

    Three move the retina's depth, tilt and bend, which are the operator's doing. One for each
    layer makes it thicker throughout.
    """
    along = np.linspace(-1, 1, prior.mean.shape[1])
    moves = rows * np.column_stack([along**0 / 6, along / 12, (along**2 - 1 / 3) / 12])
    moves = np.broadcast_to(moves, (*prior.mean.shape, 3))
    lifted = np.triu(np.ones((len(prior.mean), len(prior.mean) - 1)))
    thicker = _BETWEEN_EYES * np.einsum("kl,lj->kjl", lifted, np.diff(prior.mean, axis=0))
    return prior._replace(modes=np.concatenate([prior.modes, moves, thicker], axis=2))


def with_local_modes(prior: Prior, shapes: np.ndarray, windows: int, strength: float) -> Prior:
    """Add K modes for each of `windows` overlapping stretches, so that disease need not be usual.

    Rathke, Desana and Schnörr (2017) search for the windows in which to add hand-made modes. Here
    every window has modes: smooth bumps in which the boundaries move as they differ between the
    (n, K, M) training shapes, times `strength`. σ² becomes what those bumps cannot follow.
    """
    count, columns = prior.mean.shape
    knots = np.arange(-3, windows + 1) * (columns - 1 + 1e-6) / (windows - 3)
    bumps = interpolate.BSpline.design_matrix(np.arange(columns), knots, 3).toarray()
    centred, drawn = completed(shapes) - prior.mean, np.isfinite(shapes)
    moves = centred.transpose(1, 0, 2)[:, drawn.any(axis=1)]
    # A swollen layer lifts all that is above it.
    thickness = np.append(np.diff(prior.mean, axis=0).mean(axis=1).clip(0), 0)
    swellings = np.triu(np.ones((count, count))) * (_SWELLING_PX + _SWELLING * thickness)
    covariance = moves @ moves.T / moves.shape[1] + swellings @ swellings.T
    local = strength * np.einsum("kl,jw->kjlw", np.linalg.cholesky(covariance), bumps)
    missed = (centred - centred @ np.linalg.pinv(bumps).T @ bumps.T)[drawn]
    modes = np.concatenate([prior.modes, local.reshape(count, columns, -1)], axis=2)
    return Prior(prior.mean, modes, max(float(np.mean(missed**2)), _MIN_LOCAL_VARIANCE))
