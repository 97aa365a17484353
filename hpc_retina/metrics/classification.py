"""How well a classifier agrees with labels. Every score takes weights, for the bootstrap."""

import math
from collections.abc import Collection, Sequence

import numpy as np

REFERABLE_GRADES = (2, 3, 4)
"""Moderate non-proliferative DR or worse, on the international scale."""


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

    def counts(self, weights: np.ndarray | float = 1) -> tuple[np.ndarray, np.ndarray]:
        """The positives and the negatives at each score, lowest score first."""
        positives = np.bincount(self._ranks, weights * self._positive)
        negatives = np.bincount(self._ranks, weights * ~self._positive)
        return positives, negatives

    def auroc(self, weights: np.ndarray | float = 1) -> float:
        return auroc_of_counts(*self.counts(weights))


class Agreement:
    """Compares labels with predicted probabilities, which have a column for each `learnt` class.

    A label that is not among those classes always counts as an error.
    """

    def __init__(
        self, labels: Sequence[int | str], probabilities: np.ndarray, learnt: Sequence[int | str]
    ) -> None:
        self.classes = classes = sorted({*learnt, *labels}, key=lambda c: (isinstance(c, str), c))
        self._count, places = len(classes), {label: at for at, label in enumerate(classes)}
        self.truth = np.array([places[label] for label in labels])
        """Each label's place in `classes`."""
        self.probabilities = np.zeros((len(labels), len(classes)))
        self.probabilities[:, [places[label] for label in learnt]] = probabilities
        self.predicted = self.probabilities.argmax(axis=1)
        self._cells = self.truth * self._count + self.predicted
        self._rankings = [
            Ranking(self.truth == place, self.probabilities[:, place])
            for place in np.unique(self.truth)
        ]
        self._penalties = {"kappa": 1 - np.eye(self._count)}
        if not any(isinstance(name, str) for name in classes):  # words have no order
            # By code, so that grades 2 and 4 are two apart even in a set that has no grade 3.
            codes = np.array(classes, float)
            self._penalties["quadratic_kappa"] = (codes - codes[:, None]) ** 2

    def confusion(self, weights: np.ndarray | None = None) -> np.ndarray:
        """The confusion matrix. Rows are labels, and columns are predictions."""
        return np.bincount(self._cells, weights, self._count**2).reshape(self._count, -1)

    def scores(self, weights: np.ndarray) -> dict[str, float]:
        """Accuracy, Cohen's kappa, and the mean AUROC of the classes, each against the rest."""
        observed = self.confusion(weights) / weights.sum()
        by_chance = np.outer(observed.sum(axis=1), observed.sum(axis=0))
        several_classes = np.count_nonzero(observed.sum(axis=1)) > 1
        scores = {"accuracy": float(observed.trace())}
        for name, penalty in self._penalties.items():
            cost, chance = np.sum(penalty * observed), np.sum(penalty * by_chance)
            scores[name] = float(1 - cost / chance) if several_classes else math.nan
        areas = [ranking.auroc(weights) for ranking in self._rankings]
        return scores | {"auroc": float(np.nanmean(areas)) if several_classes else math.nan}

    def detection(self, classes: Collection[int | str]) -> "Detection":
        """The yes-or-no question of whether an image is of one of `classes`."""
        chosen = np.array([label in classes for label in self.classes])
        probabilities = self.probabilities[:, chosen].sum(axis=1)
        return Detection(chosen[self.truth], chosen[self.predicted], probabilities)


class Detection:
    """Compares yes-or-no labels with a model's decisions and its probabilities of yes."""

    def __init__(self, positive: np.ndarray, called: np.ndarray, probabilities: np.ndarray) -> None:
        self.positive, self.probabilities = positive, probabilities
        self._cells, self._ranking = 2 * positive + called, Ranking(positive, probabilities)

    def scores(self, weights: np.ndarray) -> dict[str, float]:
        true_no, false_yes, false_no, true_yes = np.bincount(self._cells, weights, 4)
        return {
            "sensitivity": ratio(true_yes, true_yes + false_no),
            "specificity": ratio(true_no, true_no + false_yes),
            "precision": ratio(true_yes, true_yes + false_yes),
            "f1": ratio(2 * true_yes, 2 * true_yes + false_yes + false_no),
            "auroc": self._ranking.auroc(weights),
        }

    def roc_curve(self) -> tuple[np.ndarray, np.ndarray]:
        """The false and the true positive rate at each threshold. It needs both kinds of label."""
        positives, negatives = (
            np.append(0, counts[::-1].cumsum()) for counts in self._ranking.counts()
        )
        return negatives / negatives[-1], positives / positives[-1]

    def calibration_curve(self, bins: int, min_count: int) -> tuple[np.ndarray, np.ndarray]:
        """The mean probability and the share of positives, in each bin that has enough images."""
        places = np.minimum((self.probabilities * bins).astype(int), bins - 1)
        counts = np.bincount(places)
        kept = counts >= min_count
        predicted, observed = (
            np.bincount(places, x)[kept] for x in (self.probabilities, self.positive)
        )
        return predicted / counts[kept], observed / counts[kept]


def ratio(part: float | np.integer, whole: float | np.integer) -> float:
    """A share, which is NaN if the whole is zero."""
    return float(part / whole) if whole else math.nan
