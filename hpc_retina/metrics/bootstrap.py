"""Confidence intervals that resample patients, since two eyes of one person are not independent."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import TypedDict

import numpy as np

RESAMPLES = 1000
MIN_PATIENTS = 5

Statistics = Callable[[np.ndarray], Mapping[str, float]]
"""Computes named figures, given how many times each image is in a resample."""


class Estimate(TypedDict):
    """A figure and its 95% percentile interval; None where undefined."""

    value: float | None
    low: float | None
    high: float | None


def by_patient(patients: Iterable[str], statistics: Statistics) -> dict[str, Estimate]:
    """Bootstrap `statistics` over each image's patient. An interval needs five patients.

    All figures use the same resamples, so a difference of two of them is a paired difference.
    """
    names, patient_of = np.unique(np.array(list(patients)), return_inverse=True)
    count, rng = len(names), np.random.default_rng(0)
    resamples = [
        statistics(np.bincount(rng.integers(count, size=count), minlength=count)[patient_of])
        for _ in range(RESAMPLES if count >= MIN_PATIENTS else 0)
    ]
    estimates = {}
    for name, value in statistics(np.ones(len(patient_of), int)).items():
        values = [resample[name] for resample in resamples if math.isfinite(resample[name])]
        low, high = np.percentile(values, (2.5, 97.5)).tolist() if values else (None, None)
        estimates[name] = Estimate(
            value=value if math.isfinite(value) else None, low=low, high=high
        )
    return estimates
