"""How well a classifier agrees with labels. Every score takes weights, for the bootstrap."""

import math
from collections.abc import Sequence

import numpy as np


def auroc_of_counts(positives: np.ndarray, negatives: np.ndarray) -> float:
    """AUROC from the numbers of positives and negatives at each score, lowest score first.

    It is the chance that a positive outscores a negative, with ties as half; NaN without both.
    """
    pairs = positives.sum() * negatives.sum()
    return float(positives @ (negatives.cumsum() - negatives / 2) / pairs) if pairs else math.nan


def average_precision_of_counts(positives: np.ndarray, negatives: np.ndarray) -> float:
    """The area under the precision-recall curve, from the same counts; NaN without positives."""
    if not positives.any():
        return math.nan
    true, called = positives[::-1].cumsum(), (positives + negatives)[::-1].cumsum()
    precision = np.divide(true, called, out=np.zeros(len(true)), where=called > 0)
    return float(positives[::-1] @ precision / true[-1])


class Ranking:
    """AUROC of one score for one yes-or-no label, sorted once for any number of weightings."""

    def __init__(self, positive: np.ndarray, scores: np.ndarray) -> None:
        self._positive, self._ranks = positive, np.unique(scores, return_inverse=True)[1]

    def auroc(self, weights: np.ndarray | float = 1) -> float:
        positives = np.bincount(self._ranks, weights * self._positive)
        negatives = np.bincount(self._ranks, weights * ~self._positive)
        return auroc_of_counts(positives, negatives)


class Agreement:
    """`probabilities` has a column for each `learnt` class. Any other label is always missed."""

    def __init__(
        self, labels: Sequence[int | str], probabilities: np.ndarray, learnt: Sequence[int | str]
    ) -> None:
        self.classes = classes = sorted({*learnt, *labels}, key=lambda c: (isinstance(c, str), c))
        self._count, places = len(classes), {label: at for at, label in enumerate(classes)}
        truth, odds = np.array([places[c] for c in labels]), np.zeros((len(labels), len(classes)))
        odds[:, [places[label] for label in learnt]] = probabilities
        self._cells = truth * self._count + odds.argmax(axis=1)
        self._rankings = [Ranking(truth == c, odds[:, c]) for c in np.unique(truth)]
        self._penalties = {"kappa": 1 - np.eye(self._count)}
        if not any(isinstance(name, str) for name in classes):  # words have no order
            # By code, so that grades 2 and 4 are two apart even in a set that has no grade 3.
            codes = np.array(classes, float)
            self._penalties["quadratic_kappa"] = (codes - codes[:, None]) ** 2

    def confusion(self, weights: np.ndarray | None = None) -> np.ndarray:
        """Rows are labels, and columns are predictions."""
        return np.bincount(self._cells, weights, self._count**2).reshape(self._count, -1)

    def scores(self, weights: np.ndarray) -> dict[str, float]:
        """AUROC is the mean over the classes present, each against the rest."""
        seen = self.confusion(weights) / weights.sum()
        by_chance = np.outer(seen.sum(axis=1), seen.sum(axis=0))
        varied = np.count_nonzero(seen.sum(axis=1)) > 1
        scores = {"accuracy": float(seen.trace())}
        for name, penalty in self._penalties.items():
            cost, chance = np.sum(penalty * seen), np.sum(penalty * by_chance)
            scores[name] = float(1 - cost / chance) if varied else math.nan
        areas = [ranking.auroc(weights) for ranking in self._rankings]
        return scores | {"auroc": float(np.nanmean(areas)) if varied else math.nan}
