"""Kaplan's similarity assessment: five statistics of each colour channel."""

import numpy as np

STATISTICS = ("mean", "variance", "skewness", "kurtosis", "entropy")
CHANNELS = ("red", "green", "blue")
COLUMNS = tuple(f"{statistic}_{channel}" for statistic in STATISTICS for channel in CHANNELS)

_LEVELS = np.arange(256) / 255


def channel_statistics(image: np.ndarray, fov: np.ndarray) -> dict[str, float]:
    """Over the field of view, on a scale of 0 to 1. Kurtosis is not the excess; entropy is in bits.

    A flat channel has a skewness and a kurtosis of 0.
    """
    pixels = image[fov] if fov.any() else image.reshape(-1, 3)
    shares = np.stack([np.bincount(channel, minlength=256) for channel in pixels.T]) / len(pixels)
    mean = shares @ _LEVELS
    m2, m3, m4 = (np.sum(shares * (_LEVELS - mean[:, None]) ** k, axis=1) for k in (2, 3, 4))
    spread = np.where(m2 > 1e-12, m2, np.inf)
    entropy = -np.sum(shares * np.log2(np.where(shares, shares, 1)), axis=1)
    values = np.concatenate([mean, m2, m3 / spread**1.5, m4 / spread**2, entropy])
    return dict(zip(COLUMNS, values.tolist(), strict=True))


def cosine_similarities(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """(len(a), len(b)), between images' (R, G, B) values of one statistic."""
    a, b = (v / np.maximum(np.linalg.norm(v, axis=1, keepdims=True), 1e-12) for v in (a, b))
    return np.asarray(a @ b.T)
