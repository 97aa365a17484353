"""Means and intervals for a whole cohort, gathered one volume at a time."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from hpc_retina.metrics.bootstrap import by_patient
from hpc_retina.store.patient_ids import patient_key
from hpc_retina.tasks.oct_thickness.agreement import ERRORS
from hpc_retina.tasks.oct_thickness.measurement import SECTORS, Row

_COLUMNS = ("mean", *SECTORS, "volume_mm3")
_USUAL_CIRCLE_MM = 3.5
_CIRCLE_STEP_MM = 0.6


class Moments:
    """The running count, mean and standard deviation of arrays, leaving out NaNs."""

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
    """A kind of scan whose thicknesses may be averaged."""

    pattern: str
    drawn_by: str
    unit: str
    diameter_mm: float | None
    """A circle's rounded diameter, since the nerve fibre layer thins away from the disc."""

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
    """The running statistics of thickness and of errors."""

    def __init__(self) -> None:
        self._sectors: dict[Group, dict[str, Moments]] = defaultdict(lambda: defaultdict(Moments))
        self.maps: dict[Group, dict[str, Moments]] = defaultdict(lambda: defaultdict(Moments))
        """Each layer's maps or profiles."""
        self._errors: dict[str, dict[str, dict[tuple[str, str], Moments]]] = defaultdict(dict)
        """By comparison and patient, and then by boundary or layer."""

    def add_thickness(self, row: Row, layer_map: np.ndarray | None) -> None:
        values = np.array([row.get(name) for name in _COLUMNS], float)
        self._sectors[Group.of(row)][row["layer"]].add(values)
        if layer_map is not None:
            self.maps[Group.of(row)][row["layer"]].add(layer_map)

    def add_errors(self, row: Row) -> None:
        patients = self._errors[row["comparison"]]
        moments = patients.setdefault(patient_key(row["patient"]), defaultdict(Moments))
        subject = ("layers", row["layer"]) if "layer" in row else ("boundaries", row["boundary"])
        moments[subject].add(np.array([row.get(name) for name in ERRORS], float))

    def thickness(self) -> list[dict[str, Any]]:
        """For each group, the count, mean and standard deviation of every layer and sector."""

        def described(moments: Moments) -> dict[str, Any]:
            figures = zip(_COLUMNS, moments.count, moments.mean, moments.sd, strict=True)
            return {
                name: {"volumes": int(count), "mean": _number(mean), "sd": _number(sd)}
                for name, count, mean, sd in figures
                if count
            }

        return [
            {**group._asdict(), "layers": {name: described(layers[name]) for name in layers}}
            for group, layers in self._sectors.items()
        ]

    def errors(self) -> dict[str, Any]:
        """Means over volumes, with intervals from resampled patients."""
        return {comparison: _estimates(patients) for comparison, patients in self._errors.items()}


def _estimates(patients: Mapping[str, Mapping[tuple[str, str], Moments]]) -> dict[str, Any]:
    subjects = list(dict.fromkeys(subject for patient in patients.values() for subject in patient))
    counts, sums = np.zeros((2, len(patients), len(subjects), len(ERRORS)))
    for number, patient in enumerate(patients.values()):
        for subject, moments in patient.items():
            at = number, subjects.index(subject)
            counts[at], sums[at] = moments.count, np.nan_to_num(moments.mean) * moments.count
    # A figure that some volumes lack, such as micrometres, would describe another cohort.
    totals = counts.sum(axis=0)
    complete = totals == totals.max(axis=1, keepdims=True)
    in_um = np.array([name.endswith("_um") for name in ERRORS])
    wanted = np.argwhere((complete | ~in_um) & (totals > 0))

    def means(weights: np.ndarray) -> dict[str, float]:
        total, count = np.tensordot(weights, sums, axes=1), np.tensordot(weights, counts, axes=1)
        return {
            f"{s},{e}": float(total[s, e] / count[s, e]) if count[s, e] else math.nan
            for s, e in wanted
        }

    estimates = by_patient(patients, means)
    volumes = int(totals.max())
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
