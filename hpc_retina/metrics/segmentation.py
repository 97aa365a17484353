"""How well a predicted mask agrees with a drawn one: Dice, centreline Dice, AUROC and AUPR.

The pooled scores are computed from counts, which add up over images. So a bootstrap needs only
a weighted sum of each image's counts, and never the pixels again.
"""

import math

import numpy as np
from skimage.morphology import skeletonize

from hpc_retina.metrics.classification import auroc_of_counts, average_precision_of_counts, ratio

LEVELS = 256
POSITIVE_FROM = 128
"""The lowest uint8 probability that counts as inside a mask."""


def as_mask(prediction: np.ndarray) -> np.ndarray:
    """A bool mask from uint8 probabilities. A bool mask is returned as it is."""
    return prediction if prediction.dtype == bool else prediction >= POSITIVE_FROM


def skeleton_of(mask: np.ndarray) -> np.ndarray:
    """The centrelines of a bool mask. scikit-image's default method can erase a diagonal vessel."""
    return np.asarray(skeletonize(mask, method="lee"))


def dice(first: np.ndarray, second: np.ndarray) -> float:
    """The Dice coefficient of two bool masks, or NaN if both are empty."""
    total = np.count_nonzero(first) + np.count_nonzero(second)
    return ratio(2 * np.count_nonzero(first & second), total)


def centreline_dice(first: np.ndarray, second: np.ndarray) -> float:
    """clDice (Shit et al. 2021) of two bool masks, or NaN if both are empty.

    It is the harmonic mean of the share of each mask's centreline that lies in the other mask,
    so a thin vessel counts as much as a thick one.
    """
    return pooled_centreline_dice(centreline_counts(first, second))


def centreline_counts(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(2, 2): for each mask, its centreline's pixels in the other mask, and all of them."""
    counts = []
    for mask, other in ((first, second), (second, first)):
        centreline = skeleton_of(mask)
        counts.append([np.count_nonzero(centreline & other), np.count_nonzero(centreline)])
    return np.array(counts)


def pooled_centreline_dice(counts: np.ndarray) -> float:
    """clDice from a sum of `centreline_counts`."""
    covered, lengths = counts.T
    if not covered.all():
        return 0.0 if lengths.any() else math.nan
    return float(2 / np.sum(lengths / covered))


def level_counts(probabilities: np.ndarray, drawn: np.ndarray, fov: np.ndarray) -> np.ndarray:
    """(2, LEVELS): the field's pixels at each uint8 probability, outside `drawn` and inside it."""
    cells = probabilities[fov] + LEVELS * drawn[fov].astype(np.uint16)
    return np.bincount(cells, minlength=2 * LEVELS).reshape(2, LEVELS)


def pooled_overlap(counts: np.ndarray) -> dict[str, float]:
    """Dice, sensitivity and precision from a sum of `level_counts`."""
    false, true = counts[:, POSITIVE_FROM:].sum(axis=1)
    drawn = counts[1].sum()
    return {
        "dice": ratio(2 * true, true + false + drawn),
        "sensitivity": ratio(true, drawn),
        "precision": ratio(true, true + false),
    }


def pooled_ranking(counts: np.ndarray) -> dict[str, float]:
    """AUROC and AUPR (as average precision) from a sum of `level_counts`."""
    negatives, positives = counts.astype(float)
    return {
        "auroc": auroc_of_counts(positives, negatives),
        "aupr": average_precision_of_counts(positives, negatives),
    }
