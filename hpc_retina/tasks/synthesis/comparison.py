"""Comparing sets with real images. Each metric has a real-against-real floor beside it.

In each round the reference is halved by patient. The other half and a sample of each set, all
equally large, are then measured against the first half.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import wasserstein_distance

from hpc_retina.metrics.bootstrap import Estimate
from hpc_retina.metrics.distributions import (
    NEIGHBOUR,
    frechet_distance,
    kernel_distance,
    neighbourhoods,
)
from hpc_retina.tasks.synthesis.vessels import SHAPE_MEASURES, TREE_MEASURES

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


ROUNDS = 20
MIN_SAMPLE, LARGEST_SAMPLE = NEIGHBOUR + 1, 2500
FLOOR = "real"


@dataclass(frozen=True)
class Sample:
    """The measures, and the DINOv2 features if there are any, of some images of one set."""

    rows: pd.DataFrame
    features: np.ndarray | None

    def take(self, places: np.ndarray) -> "Sample":
        return Sample(
            self.rows.iloc[places], None if self.features is None else self.features[places]
        )

    def of_class(self, column: str, label: str) -> "Sample":
        return self.take(np.flatnonzero(self.rows[column] == label))

    def colours(self, statistic: str) -> np.ndarray:
        """(N, 3)."""
        return self.rows[[f"{statistic}_{channel}" for channel in CHANNELS]].to_numpy()


def halves(patients: pd.Series, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Shuffled places in two groups that share no patient and are as equal as that allows."""
    codes = pd.factorize(patients)[0]
    sizes, side, totals = np.bincount(codes), np.zeros(codes.max() + 1, int), [0, 0]
    order = rng.permutation(len(sizes))
    for patient in order[np.argsort(-sizes[order], stable=True)]:
        side[patient] = smaller = int(totals[1] < totals[0])
        totals[smaller] += sizes[patient]
    first, second = (rng.permutation(np.flatnonzero(side[codes] == half)) for half in (0, 1))
    return first, second


def sample_size(reference_patients: pd.Series, *counts: int) -> int:
    return min(
        *map(len, halves(reference_patients, np.random.default_rng(0))), *counts, LARGEST_SAMPLE
    )


def compare(sets: Mapping[str, Sample], reference: Sample) -> dict[str, Any]:
    """For `FLOOR` and each set, each figure's mean over the rounds and its range of 90% of them."""
    patients = reference.rows["patient"]
    count = sample_size(patients, *(len(sample.rows) for sample in sets.values()))
    rounds: dict[str, list[dict[str, float]]] = defaultdict(list)
    for number in range(ROUNDS):
        yardstick, floor = (
            reference.take(half[:count]) for half in halves(patients, np.random.default_rng(number))
        )
        rounds[FLOOR].append(_figures(floor, yardstick))
        for name, sample in sets.items():
            chosen = np.random.default_rng([1, number]).permutation(len(sample.rows))[:count]
            rounds[name].append(_figures(sample.take(chosen), yardstick))
    tables = {name: pd.DataFrame(figures) for name, figures in rounds.items()}
    figures = {
        name: {figure: _over_rounds(values.dropna()) for figure, values in table.items()}
        for name, table in tables.items()
    }
    return {"sample_size": count, "rounds": ROUNDS, "figures": figures}


def compare_classes(sets: Mapping[str, Sample], reference: Sample, column: str) -> dict[str, Any]:
    """`compare` within each class of `column`. A class with too few images has None."""
    results: dict[str, Any] = {}
    labels = pd.concat([sample.rows[column] for sample in sets.values()]).unique()
    for label in labels:
        real = reference.of_class(column, label)
        parts = {name: sample.of_class(column, label) for name, sample in sets.items()}
        parts = {name: part for name, part in parts.items() if len(part.rows) >= MIN_SAMPLE}
        enough = parts and len(real.rows) and sample_size(real.rows["patient"]) >= MIN_SAMPLE
        results[label] = compare(parts, real) if enough else None
    return results


def standardised_gaps(sample: Sample, reference: Sample, names: Sequence[str]) -> dict[str, float]:
    """Each measure's mean less that of real images, in standard deviations of real images."""
    ours, real = (side.rows[list(names)].astype(float) for side in (sample, reference))
    gaps = (ours.mean() - real.mean()) / real.std()
    return {str(name): float(gap) for name, gap in gaps.items() if np.isfinite(gap)}


def _over_rounds(values: pd.Series) -> Estimate:
    if not len(values):
        return Estimate(value=None, low=None, high=None)
    low, high = values.quantile([0.05, 0.95]).tolist()
    return Estimate(value=float(values.mean()), low=low, high=high)


def _figures(sample: Sample, yardstick: Sample) -> dict[str, float]:
    figures: dict[str, float] = {}
    if sample.features is not None and yardstick.features is not None:
        pair = sample.features, yardstick.features
        figures |= {"kid": kernel_distance(*pair), "frechet_distance": frechet_distance(*pair)}
        figures |= neighbourhoods(*pair)
    vessels = sample.rows.filter(items=[*TREE_MEASURES, *SHAPE_MEASURES]).astype(float)
    figures |= {str(name): float(values.mean()) for name, values in vessels.items()}
    for statistic in STATISTICS:
        ours, theirs = sample.colours(statistic), yardstick.colours(statistic)
        gaps = map(wasserstein_distance, ours.T, theirs.T)
        figures[f"{statistic}_similarity"] = float(cosine_similarities(ours, theirs).mean())
        figures[f"{statistic}_distance"] = float(np.mean(list(gaps)))
    return figures
