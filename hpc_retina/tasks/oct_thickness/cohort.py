"""Figures for a whole cohort, gathered a volume at a time."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from hpc_retina.metrics.bootstrap import by_patient
from hpc_retina.tasks.oct_thickness.measurement import SECTORS, Row

ERRORS = ("unsigned_px", "signed_px", "unsigned_um", "signed_um", "missed", "dice")
_COLUMNS = ("mean", *SECTORS)
_USUAL_CIRCLE_MM, _CIRCLE_STEP_MM = 3.5, 0.6


class Moments:
    """The running count, mean and standard deviation of arrays, less their NaNs."""

    def __init__(self) -> None:
        self._sums: Any = 0

    def add(self, values: np.ndarray) -> None:
        known = np.nan_to_num(values).astype(np.float64)
        self._sums = self._sums + np.stack([np.isfinite(values), known, known**2])

    @property
    def count(self) -> np.ndarray:
        return np.asarray(self._sums[0])

    @property
    def mean(self) -> np.ndarray:
        return np.asarray(self._sums[1] / np.where(self.count, self.count, np.nan))

    @property
    def sd(self) -> np.ndarray:
        squares = (self._sums[2] - self.count * self.mean**2).clip(0)
        return np.asarray(np.sqrt(squares / np.where(self.count > 1, self.count - 1, np.nan)))


class Group(NamedTuple):
    """Scans whose thickness may be averaged."""

    pattern: str
    drawn_by: str
    unit: str
    diameter_mm: float | None
    """Of a circle, roughly: the nerve fibres thin with distance from the disc."""

    @classmethod
    def of(cls, row: Row) -> "Group":
        diameter = row.get("diameter_mm")
        if diameter:
            steps = round((diameter - _USUAL_CIRCLE_MM) / _CIRCLE_STEP_MM)
            diameter = round(_USUAL_CIRCLE_MM + steps * _CIRCLE_STEP_MM, 1)
        return cls(row["pattern"], row["drawn_by"], row["unit"], diameter)


def _number(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


class Cohort:
    def __init__(self) -> None:
        self._sectors: dict[Group, dict[str, Moments]] = defaultdict(lambda: defaultdict(Moments))
        self.shapes: dict[Group, dict[str, Moments]] = defaultdict(lambda: defaultdict(Moments))
        """Each layer's maps or profiles."""
        self._errors: dict[str, dict[str, dict[tuple[str, str], Moments]]] = defaultdict(dict)
        """By comparison and patient, and then by boundary or layer."""

    def add_thickness(self, row: Row, shape: np.ndarray | None) -> None:
        values = np.array([row.get(name) for name in _COLUMNS], float)
        self._sectors[Group.of(row)][row["layer"]].add(values)
        if shape is not None:
            self.shapes[Group.of(row)][row["layer"]].add(shape)

    def add_errors(self, row: Row) -> None:
        own = self._errors[row["comparison"]].setdefault(
            row["patient"].casefold(), defaultdict(Moments)
        )
        subject = ("layers", row["layer"]) if "layer" in row else ("boundaries", row["boundary"])
        own[subject].add(np.array([row.get(name) for name in ERRORS], float))

    def thickness(self) -> list[dict[str, Any]]:
        def described(moments: Moments) -> dict[str, Any]:
            figures = zip(_COLUMNS, moments.count, moments.mean, moments.sd, strict=True)
            return {
                name: {"volumes": int(count), "mean": _number(mean), "sd": _number(sd)}
                for name, count, mean, sd in figures
                if count
            }

        return [
            {**group._asdict(), "layers": {name: described(one) for name, one in layers.items()}}
            for group, layers in self._sectors.items()
        ]

    def errors(self) -> dict[str, Any]:
        """Means over volumes, with intervals from resampled patients."""
        return {comparison: _estimates(patients) for comparison, patients in self._errors.items()}


def _estimates(patients: Mapping[str, Mapping[tuple[str, str], Moments]]) -> dict[str, Any]:
    subjects = list(dict.fromkeys(subject for own in patients.values() for subject in own))
    counts, sums = np.zeros((2, len(patients), len(subjects), len(ERRORS)))
    for number, own in enumerate(patients.values()):
        for subject, moments in own.items():
            at = number, subjects.index(subject)
            counts[at], sums[at] = moments.count, np.nan_to_num(moments.mean) * moments.count
    # A figure that some volumes lack, such as micrometres, would describe another cohort.
    whole = (counts.sum(axis=0) == counts.sum(axis=0).max(axis=1, keepdims=True)) | np.array(
        [not name.endswith("_um") for name in ERRORS]
    )
    wanted = np.argwhere(whole & counts.any(axis=0))

    def means(weights: np.ndarray) -> dict[str, float]:
        total, count = (np.tensordot(weights, one, axes=1) for one in (sums, counts))
        return {
            f"{s},{e}": float(total[s, e] / count[s, e]) if count[s, e] else math.nan
            for s, e in wanted
        }

    estimates = by_patient(patients, means)
    volumes = int(counts.sum(axis=0).max())
    result: dict[str, Any] = {
        "volumes": volumes,
        "patients": len(patients),
        "boundaries": {},
        "layers": {},
    }
    for s, e in wanted:
        kind, name = subjects[s]
        result[kind].setdefault(name, {})[ERRORS[e]] = estimates[f"{s},{e}"]
    return result
