"""Distances between two samples of feature vectors, each (N, F)."""

import numpy as np
from scipy.linalg import qr, svdvals

NEIGHBOUR = 5


def frechet_distance(a: np.ndarray, b: np.ndarray) -> float:
    """The Fréchet distance, as in FID, of Gaussians fitted to each. Small samples inflate it."""
    shift = a.mean(axis=0, dtype=float) - b.mean(axis=0, dtype=float)
    # With covariance R'R, the trace of the root of the product is the nuclear norm of Ra Rb'.
    ra, rb = (qr((x - x.mean(0, float)) / np.sqrt(len(x) - 1), mode="economic")[1] for x in (a, b))
    return float(shift @ shift + np.sum(ra**2) + np.sum(rb**2) - 2 * svdvals(ra @ rb.T).sum())


def kernel_distance(a: np.ndarray, b: np.ndarray) -> float:
    """KID: the unbiased squared MMD under the kernel (x.y / F + 1)^3."""

    def mean_kernel(x: np.ndarray, y: np.ndarray) -> float:
        base = x.astype(float) @ y.T.astype(float) / x.shape[1] + 1
        kernel = base * base * base
        if x is not y:
            return float(kernel.mean())
        return float((kernel.sum() - kernel.trace()) / (len(x) * (len(x) - 1)))

    return mean_kernel(a, a) + mean_kernel(b, b) - 2 * mean_kernel(a, b.copy())


def neighbourhoods(fake: np.ndarray, real: np.ndarray) -> dict[str, float]:
    """Precision, recall and coverage of a generator's samples, by k nearest neighbours.

    Each point has a ball that reaches its fifth neighbour in its own sample. Precision is
    the share of fakes inside some real ball, recall the reverse, and coverage the share of real
    balls that hold a fake.
    """
    fake_reach, real_reach = (
        np.partition(_squared_distances(x, x), NEIGHBOUR)[:, NEIGHBOUR] for x in (fake, real)
    )
    between = _squared_distances(fake, real)
    in_real_ball = between < real_reach
    return {
        "precision": float(in_real_ball.any(axis=1).mean()),
        "recall": float((between < fake_reach[:, None]).any(axis=0).mean()),
        "coverage": float(in_real_ball.any(axis=0).mean()),
    }


def _squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray(np.sum(a**2, axis=1)[:, None] + np.sum(b**2, axis=1) - 2 * a @ b.T)
