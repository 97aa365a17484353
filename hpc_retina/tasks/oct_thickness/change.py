"""Change of thickness over time: a straight line through the visits of each eye."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hpc_retina.metrics.bootstrap import by_patient
from hpc_retina.store.patient_ids import patient_key
from hpc_retina.store.volumes import VISIT_DAYS
from hpc_retina.tasks.oct_thickness.cohort import Group
from hpc_retina.tasks.oct_thickness.measurement import SECTORS, Row

DAYS_PER_YEAR = 365.25
MIN_FOLLOW_UP_DAYS = 7
MIN_COHORT_FOLLOW_UP_DAYS = 180
"""Over a shorter time, noise would dominate a mean of changes per year."""


class Eye(NamedTuple):
    """One eye's scans that may be compared with each other."""

    patient: str
    side: str
    group: Group


class FollowUp:
    """Each eye's sectors by visit, gathered from the rows of `thickness.csv`."""

    def __init__(self) -> None:
        self._visits: dict[Eye, dict[str, list[np.ndarray]]] = defaultdict(dict)
        """By layer, each volume's day followed by its sectors."""
        self._spellings: dict[str, str] = {}

    def add(self, row: Row) -> None:
        """Take one layer of one volume, if its eye and its visit are known."""
        values = np.array([row.get(name) for name in (VISIT_DAYS, *SECTORS)], float)
        if row["eye"] and values[0] >= 0 and np.isfinite(values[1:]).any():
            patient = self._spellings.setdefault(patient_key(row["patient"]), row["patient"])
            layers = self._visits[Eye(patient, row["eye"], Group.of(row))]
            layers.setdefault(row["layer"], []).append(values)

    def table(self) -> pd.DataFrame:
        """A row for each eye, layer and sector that was measured at two visits or more."""
        return pd.DataFrame(self._rows())

    def _rows(self) -> Iterator[Row]:
        for eye, layers in self._visits.items():
            who = {"patient": eye.patient, "eye": eye.side, **eye.group._asdict()}
            for layer, volumes in layers.items():
                days, *sectors = np.transpose(volumes)
                for sector, values in zip(SECTORS, sectors, strict=True):
                    if trend := fit_trend(days, values):
                        yield who | {"layer": layer, "sector": sector} | trend


def fit_trend(days: np.ndarray, values: np.ndarray) -> Row | None:
    """The least-squares line through the visits. Scans of one day are averaged first."""
    measured = np.isfinite(values)
    if measured.sum() < 2 or np.ptp(days[measured]) < MIN_FOLLOW_UP_DAYS:
        return None
    visit_days, visit = np.unique(days[measured], return_inverse=True)
    means = np.bincount(visit, values[measured]) / np.bincount(visit)
    years = (visit_days - visit_days.mean()) / DAYS_PER_YEAR
    slope = years @ means / (years @ years)
    residuals = means - means.mean() - slope * years
    freedom = len(years) - 2
    error = math.sqrt(residuals @ residuals / freedom / (years @ years)) if freedom else math.nan
    return {
        "visits": len(visit_days),
        "follow_up_days": np.ptp(visit_days),
        "first": means[0],
        "last": means[-1],
        "change_per_year": slope,
        "standard_error": error,
    }


def cohort_change(table: pd.DataFrame) -> list[dict[str, Any]]:
    """For each group of scans, the mean change per year of its eyes, by layer and sector."""
    if table.empty:
        return []
    followed = table[table["follow_up_days"] >= MIN_COHORT_FOLLOW_UP_DAYS]
    return [
        _group_change(rows)
        for _, rows in followed.groupby(list(Group._fields), dropna=False, sort=False)
    ]


def _group_change(rows: pd.DataFrame) -> dict[str, Any]:
    slopes = rows.pivot(
        index=["patient", "eye"], columns=["layer", "sector"], values="change_per_year"
    )
    known, filled = slopes.notna().to_numpy(float), slopes.fillna(0).to_numpy()

    def means(weights: np.ndarray) -> dict[str, float]:
        counts = weights @ known
        values = weights @ filled / np.where(counts, counts, np.nan)
        return {str(index): value for index, value in enumerate(values.tolist())}

    estimates = by_patient(slopes.index.get_level_values("patient"), means)
    layers: dict[str, dict[str, Any]] = defaultdict(dict)
    for index, (layer, sector) in enumerate(slopes.columns.to_frame().itertuples(index=False)):
        layers[layer][sector] = {"eyes": int(known[:, index].sum()), **estimates[str(index)]}
    group = {
        name: None if pd.isna(rows[name].iloc[0]) else rows[name].iloc[0] for name in Group._fields
    }
    return group | {"eyes": len(slopes), "layers": dict(layers)}
