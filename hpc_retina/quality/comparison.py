"""Sets against a real reference, each figure beside a real-against-real floor of the same size.

In each round the reference is halved by patient. One half is the yardstick; the other half and a
sample of each set, all equally large, are measured against it.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import wasserstein_distance

from hpc_retina.quality.distances import (
    NEIGHBOUR,
    frechet_distance,
    kernel_distance,
    neighbourhoods,
)
from hpc_retina.quality.statistics import CHANNELS, STATISTICS, cosine_similarities
from hpc_retina.quality.vessels import VESSEL_MEASURES

ROUNDS = 20
LEAST_SAMPLE, LARGEST_SAMPLE = NEIGHBOUR + 1, 2500
FLOOR = "real"


@dataclass(frozen=True)
class Sample:
    rows: pd.DataFrame
    features: np.ndarray | None

    def take(self, places: np.ndarray) -> "Sample":
        return Sample(
            self.rows.iloc[places], None if self.features is None else self.features[places]
        )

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
        name: {
            figure: {
                "value": values.mean(),
                "low": values.quantile(0.05),
                "high": values.quantile(0.95),
            }
            for figure, values in table.items()
        }
        for name, table in tables.items()
    }
    return {"sample_size": count, "rounds": ROUNDS, "figures": figures}


def _figures(sample: Sample, yardstick: Sample) -> dict[str, float]:
    figures: dict[str, float] = {}
    if sample.features is not None and yardstick.features is not None:
        pair = sample.features, yardstick.features
        figures |= {"kid": kernel_distance(*pair), "frechet_distance": frechet_distance(*pair)}
        figures |= neighbourhoods(*pair)
    figures |= {name: float(sample.rows[name].mean()) for name in VESSEL_MEASURES}
    for statistic in STATISTICS:
        ours, theirs = sample.colours(statistic), yardstick.colours(statistic)
        gaps = map(wasserstein_distance, ours.T, theirs.T)
        figures[f"{statistic}_similarity"] = float(cosine_similarities(ours, theirs).mean())
        figures[f"{statistic}_distance"] = float(np.mean(list(gaps)))
    return figures
