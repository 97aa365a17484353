"""The appearance model of Rathke, Schmidt and Schnörr (2014): a Gaussian for each class of patch.

K boundaries make 2K + 1 classes: the K + 1 regions from the top down, then the boundaries.
"""

import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

SIDE, COMPONENTS = 15, 20

_PENALTY = 0.01  # of the graphical lasso, for grey values that span about 1
_CPU_PIXELS = 4096  # whose quadratic features stay in the cache


class Patches(NamedTuple):
    """A fitted appearance model: a PCA of patches, and a Gaussian for each class."""

    basis: np.ndarray
    """V, (SIDE, SIDE, COMPONENTS)."""
    mean_patch: np.ndarray
    """(SIDE, SIDE), of patches that have each had their own mean taken off."""
    means: np.ndarray
    """(classes, COMPONENTS)."""
    precisions: np.ndarray
    """(classes, COMPONENTS, COMPONENTS)."""


def draw_patches(
    bscan: np.ndarray, boundaries: np.ndarray, count: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """For each class, up to `count` patches from where it is drawn, (n, SIDE, SIDE).

    They are centred on the boundary, or halfway down the region.
    """
    edge = np.zeros((1, bscan.shape[1]))
    limits = np.concatenate([edge, boundaries, edge + len(bscan) - 1])
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(bscan, SIDE // 2, mode="edge"), (SIDE, SIDE)
    )
    drawn = []
    for rows in np.concatenate([(limits[1:] + limits[:-1]) / 2, boundaries]).round():
        columns = rng.permutation(np.flatnonzero((rows >= 0) & (rows < len(bscan))))[:count]
        drawn.append(windows[rows[columns].astype(int), columns])
    return drawn


def fit_patches(classes: list[np.ndarray]) -> Patches:
    """One PCA of all classes' patches, then a Gaussian with a sparse precision for each class."""
    flat = [patches.reshape(len(patches), SIDE**2).astype(float) for patches in classes]
    flat = [patches - patches.mean(axis=1, keepdims=True) for patches in flat]
    total = sum(map(len, flat))
    mean_patch = np.sum([patches.sum(axis=0) for patches in flat], axis=0) / total
    scatter = np.sum([(patches - mean_patch).T @ (patches - mean_patch) for patches in flat], 0)
    basis = np.linalg.eigh(scatter)[1][:, : -COMPONENTS - 1 : -1]
    means, precisions = [], []
    for patches in flat:
        z = (patches - mean_patch) @ basis
        precisions.append(_sparse_precision(np.cov(z, rowvar=False, bias=True)))
        means.append(z.mean(axis=0))
    shape = SIDE, SIDE
    return Patches(
        basis.reshape(*shape, -1), mean_patch.reshape(shape), np.array(means), np.array(precisions)
    )


def _sparse_precision(covariance: np.ndarray) -> np.ndarray:
    from sklearn.covariance import graphical_lasso  # slow to import, and only training needs it
    from sklearn.exceptions import ConvergenceWarning

    # The paper penalises the diagonal too, which scikit-learn does not.
    ridged = covariance + _PENALTY * np.eye(len(covariance))
    try:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return np.asarray(graphical_lasso(ridged, _PENALTY)[1])
    except FloatingPointError:
        # Its solver fails on very clean scans. Its answer would be within the penalty of this.
        return np.linalg.inv(ridged)


def folded(patches: Patches) -> tuple[np.ndarray, np.ndarray]:
    """The model as zero-mean filters (COMPONENTS, 1, SIDE, SIDE) and (classes, features) weights.

    With y the filters' responses and a 1 after them, the features are y_i y_j for i <= j.
    """
    filters = (patches.basis - patches.basis.mean(axis=(0, 1))).transpose(2, 0, 1)[:, None]
    centres = patches.means + np.tensordot(patches.mean_patch, patches.basis, axes=2)
    upper, weights = np.triu_indices(COMPONENTS + 1), []
    for centre, precision in zip(centres, patches.precisions, strict=True):
        less_centre = np.column_stack([np.eye(COMPONENTS), -centre])
        form = -0.5 * less_centre.T @ precision @ less_centre
        form[-1, -1] += 0.5 * np.linalg.slogdet(precision)[1]
        weights.append((form + form.T - np.diag(np.diag(form)))[upper])
    return filters, np.array(weights)


def patch_terms(bscan: Tensor, filters: Tensor, weights: Tensor, column_step: int) -> Tensor:
    """φ, (K, R, M): each boundary's log-probability among all classes, from an (R, C) scan."""
    padded = F.pad((bscan - bscan.mean())[None, None], (SIDE // 2,) * 4, mode="replicate")
    responses = F.conv2d(padded, filters, stride=(1, column_step))[0]
    y = F.pad(responses.flatten(1), (0, 0, 0, 1), value=1.0)
    terms = []
    for part in y.split(_CPU_PIXELS if y.is_cpu else y.shape[1], dim=1):
        features, start = part.new_empty(weights.shape[1], part.shape[1]), 0
        for index, response in enumerate(part):
            torch.mul(response, part[index:], out=features[start : start + len(part) - index])
            start += len(part) - index
        terms.append((weights @ features).log_softmax(dim=0)[len(weights) // 2 + 1 :])
    return torch.cat(terms, dim=1).unflatten(1, responses.shape[1:])
