"""What is recorded of each assessed volume, and the tables that are written from it."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from hpc_retina.store.shards import new_shard
from hpc_retina.store.tables import write_csv
from hpc_retina.store.volumes import VISIT_DAYS, Spacing, group_name
from hpc_retina.tasks.oct_thickness import circles, etdrs
from hpc_retina.tasks.oct_thickness.agreement import ERRORS
from hpc_retina.tasks.oct_thickness.measurement import Row
from hpc_retina.tasks.oct_thickness.review import ReviewedVolume

_WHO = ("id", "patient", "eye", "split")
_OF_VOLUME = ("pattern", "drawn_by")
_OF_LAYER = ("layer", "unit", "scans", "flagged_scans", "edited_scans", "mean", "measured_share")
_BY_PATTERN = {
    "volume": (
        *etdrs.SECTORS,
        "centre_measured_share",
        *etdrs.VOLUMES,
        "fovea",
        "fovea_scan",
        "fovea_column",
    ),
    "circle": (*circles.SECTORS, "diameter_mm"),
}
_SCAN_COLUMNS = (
    *_WHO,
    "scan",
    "flagged",
    "reason",
    "quality_score",
    "uncertainty_px",
    "error_px",
    "largest_step_px",
    "measured_share",
    "edited",
    "decision",
)
_ERROR_COLUMNS = (*_WHO, "comparison", "boundary", "layer", "points", *ERRORS)
_DEGREES = [f"deg_{angle}" for angle in range(0, 360, circles.PROFILE_STEP)]
_NOT_REPEATED = {"laterality", "rows", "columns", "labelled_scans", "fingerprint", *Spacing._fields}
"""Columns of the set that `thickness.csv` does without."""
_MEASURES = {*_OF_LAYER, "empty_because"}.union(*_BY_PATTERN.values()) - {"scans", "flagged_scans"}

Scoring = Literal["scored", "unlabelled", "seen", "unmatched"]
"""Whether a volume's errors are measured or, if not, why."""


class Record(NamedTuple):
    """One volume's rows of every table."""

    position: int
    scoring: Scoring
    thickness: list[Row]
    """One for each layer, of which the first is the whole retina."""
    scans: list[Row]
    errors: list[Row]
    maps: Mapping[str, np.ndarray]
    """Each layer's map or profile."""

    def as_cells(self) -> Row:
        """A row of a job's part, where a cell holds either JSON or one array."""
        maps = np.stack(list(self.maps.values())) if self.maps else None
        return self._asdict() | {"maps": maps, "mapped_layers": list(self.maps)}

    @classmethod
    def from_cells(cls, cells: Mapping[Any, Any], set_row: Mapping[Any, Any]) -> "Record":
        """The record, with the volume's columns in the set added to its rows.

        A user's label, such as a study's `centre`, is renamed so that it cannot pass for a measure.
        """
        columns = {f"label_{n}" if n in _MEASURES else n: value for n, value in set_row.items()}
        columns["eye"] = columns["laterality"]
        who = {name: columns[name] for name in _WHO}
        layers = cells["mapped_layers"]
        return cls(
            cells["position"],
            cells["scoring"],
            [columns | row for row in cells["thickness"]],
            [who | row for row in cells["scans"]],
            [who | row for row in cells["errors"]],
            dict(zip(layers, cells["maps"], strict=True)) if layers else {},
        )


def scan_rows(
    reviewed: ReviewedVolume, errors: Sequence[float], decisions: Mapping[int, str]
) -> list[Row]:
    """The rows of `scans.csv` for one volume."""
    volume, measured = reviewed.shown, reviewed.measured
    assert volume.flagged is not None and measured.flagged is not None
    rows = []
    for scan, labelled in enumerate(volume.labelled):
        row: Row = {
            "scan": scan,
            "flagged": bool(volume.flagged[scan]),
            "reason": volume.flag_reasons[scan],
            "edited": bool(reviewed.edited[scan]),
            "decision": decisions.get(scan, ""),
        }
        if labelled or volume.drawn_by == "model":
            assert volume.boundaries is not None and measured.boundaries is not None
            steps = np.nan_to_num(np.abs(np.diff(volume.boundaries[scan])))
            row["largest_step_px"] = float(steps.max())
            share = np.isfinite(measured.boundaries[scan]).mean()
            row["measured_share"] = 0.0 if measured.flagged[scan] else float(share)
        if math.isfinite(errors[scan]):
            row["error_px"] = errors[scan]
        if volume.quality_score is not None and math.isfinite(volume.quality_score[scan]):
            row["quality_score"] = float(volume.quality_score[scan])
        if volume.uncertainty is not None and np.isfinite(volume.uncertainty[scan]).any():
            row["uncertainty_px"] = float(np.nanmean(volume.uncertainty[scan]))
        rows.append(row)
    return rows


def write_tables(
    out: Path,
    records: Callable[[], Iterator[Record]],
    set_table: pd.DataFrame,
    has_errors: bool,
    mapped_patterns: set[str],
) -> None:
    """Write the CSV files and `maps.h5`, one volume at a time. `records` is called for each."""
    thickness = (record.thickness for record in records())
    _write_rows(out / "thickness.csv", thickness, _thickness_columns(set_table))
    _write_rows(out / "scans.csv", (record.scans for record in records()), _SCAN_COLUMNS)
    if has_errors:
        _write_rows(out / "errors.csv", (record.errors for record in records()), _ERROR_COLUMNS)
    if "circle" in mapped_patterns:
        columns = [*_WHO, "layer", "unit", *_DEGREES]
        _write_rows(out / "profiles.csv", map(_profile_rows, records()), columns)
    if "volume" in mapped_patterns:
        _write_maps(out / "maps.h5", records())


def _thickness_columns(set_table: pd.DataFrame) -> list[str]:
    """Ours first, with the sectors of the patterns that occur, and then the user's labels."""
    visit = [VISIT_DAYS] if VISIT_DAYS in set_table else []
    patterns = set(set_table["pattern"])
    sectors = [name for kind, names in _BY_PATTERN.items() if kind in patterns for name in names]
    ours = [*_WHO, *visit, *_OF_VOLUME, *_OF_LAYER, *sectors, "empty_because"]
    labels = [f"label_{name}" if name in _MEASURES else str(name) for name in set_table]
    return ours + [name for name in labels if name not in {*ours, *_NOT_REPEATED}]


def _write_rows(path: Path, volumes: Iterable[list[Row]], columns: Sequence[str]) -> None:
    write_csv(path, (pd.DataFrame(rows, columns=list(columns)).round(4) for rows in volumes))


def _profile_rows(record: Record) -> list[Row]:
    return [
        row | dict(zip(_DEGREES, record.maps[row["layer"]].tolist(), strict=True))
        for row in record.thickness
        if row["pattern"] == "circle" and row.get("layer") in record.maps
    ]


def _write_maps(path: Path, records: Iterable[Record]) -> None:
    with new_shard(path) as file:
        file.attrs["step_um"] = etdrs.MAP_STEP_UM
        for record in records:
            retina = record.thickness[0]
            if retina["pattern"] == "volume" and record.maps:
                maps = np.stack(list(record.maps.values()))
                stored = file.create_dataset(group_name(retina["id"]), data=maps, compression=1)
                stored.attrs.update({"layers": list(record.maps), "unit": retina["unit"]})
