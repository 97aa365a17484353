"""`assess` of OCT boundaries: thickness tables and, where there are labels, errors."""

import base64
import heapq
import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hpc_retina.cluster.outputs import REPORT, TableJob
from hpc_retina.errors import UserError
from hpc_retina.store.atomic import digest
from hpc_retina.store.sets import unknown_patients_notes
from hpc_retina.store.shards import new_shard
from hpc_retina.store.tables import write_csv
from hpc_retina.store.volumes import SEEN_BY_MODEL, Spacing, Volume, VolumeSet, group_name
from hpc_retina.tasks.assessment.config import AssessSettings
from hpc_retina.tasks.oct_thickness import circles, etdrs
from hpc_retina.tasks.oct_thickness.cohort import ERRORS, Cohort
from hpc_retina.tasks.oct_thickness.foveas import FoveaRow, match_foveas, read_foveas
from hpc_retina.tasks.oct_thickness.measurement import (
    Row,
    measure_errors,
    measure_thickness,
    roughness,
    shared_boundaries,
)
from hpc_retina.tasks.oct_thickness.report import Exhibits, layer_summary, write_layers_report

_WHO = ("id", "patient", "eye", "split")
_THICKNESS = (
    *_WHO,
    "pattern",
    "drawn_by",
    "layer",
    "unit",
    "scans",
    "flagged_scans",
    "mean",
    "measured_share",
)
_BY_PATTERN = {
    "volume": (*etdrs.SECTORS, "fovea", "fovea_scan", "fovea_column"),
    "circle": (*circles.SECTORS, "diameter_mm"),
}
_SCANS = (
    *_WHO,
    "scan",
    "flagged",
    "reason",
    "quality_score",
    "uncertainty_px",
    "error_px",
    "largest_step_px",
)
_ERRORS = (*_WHO, "comparison", "boundary", "layer", "points", *ERRORS)
_DEGREES = [f"deg_{at}" for at in range(0, 360, circles.PROFILE_STEP)]
_NOT_REPEATED = {"laterality", "rows", "columns", "labelled_scans", "fingerprint", *Spacing._fields}
_SHOWN, _SHOWN_OF_A_VOLUME = 12, 2
_VOLUME_BYTES, _REPORT_BYTES = 400_000, 8 * 10**6


def make_job(options: AssessSettings) -> "LayerAssessment":
    foveas = read_foveas(options.fovea) if isinstance(options.fovea, Path) else []
    return LayerAssessment(options, foveas)


@dataclass
class LayerAssessment(TableJob):
    """A part has a row for each volume, whose `record` holds its rows of every table."""

    options: AssessSettings
    fovea_rows: Sequence[FoveaRow]

    command = "assess"
    uses_torch = False

    def upstream(self) -> Sequence[Path]:
        return [*self.options.sets, *filter(None, [self.options.reference])]

    @cached_property
    def subject(self) -> VolumeSet:
        subject = VolumeSet(self.options.sets[0], self.options.where)
        if not subject.table["labelled_scans"].any():
            raise UserError(
                f"{subject.path} has no boundaries to measure.\n"
                "Run `hpc-retina segment` on it, and assess the result."
            )
        if subject.kind == "volumes" and self.options.reference:
            raise UserError(f"{subject.path} is no segmentation. Leave out --reference.")
        return subject

    @cached_property
    def _scans(self) -> VolumeSet | None:
        """The set with the B-scans and any labels."""
        if self.subject.kind == "volumes":
            return self.subject
        named = self.options.reference
        return VolumeSet(named).require("volumes") if named else self.subject.source()

    @cached_property
    def _places(self) -> dict[int, int]:
        """For each volume that `_scans` holds too, its position there."""
        if not self._scans:
            return {}
        keys = ["id", "fingerprint", "scans", "rows", "columns"]
        ours, theirs = (
            one.table.reindex(columns=keys).reset_index() for one in (self.subject, self._scans)
        )
        pairs = ours.merge(theirs, on=keys)
        if not len(pairs):
            raise UserError(
                f"{self._scans.path} holds none of the scans of {self.subject.path}.\n"
                "Give the set that was segmented as --reference."
            )
        return dict(zip(pairs["index_x"], pairs["index_y"], strict=True))

    @cached_property
    def _foveas(self) -> dict[str, etdrs.Place]:
        if not self.fovea_rows:
            return {}
        table = VolumeSet(self.subject.path).table
        sizes = zip(table["scans"], table["columns"], strict=True)
        return match_foveas(self.fovea_rows, dict(zip(table["id"], sizes, strict=True)))

    @cached_property
    def _seen(self) -> set[str]:
        """Ids. One copy of a training scan gives away its patient, by either set's name."""
        if SEEN_BY_MODEL not in self.subject.table:
            return set()
        table = VolumeSet(self.subject.path).table
        seen = set(table["id"][table[SEEN_BY_MODEL]])
        for own in [table, *([self._scans.table] if self._scans else [])]:
            seen |= set(own["id"][own["patient"].isin(own["patient"][own["id"].isin(seen)])])
        return seen

    def sources(self) -> Sequence[VolumeSet]:
        return [self.subject]

    def settings(self) -> dict[str, Any]:
        fovea = "table" if self.fovea_rows else self.options.fovea
        return {
            "where": self.options.where,
            "fovea": fovea,
            "keep_flagged": self.options.keep_flagged,
        }

    def inputs(self) -> dict[str, Any]:
        inputs = {"set": self.subject.identity, "foveas": digest(self._foveas)}
        if self.subject.kind == "segmentation" and self._scans and self._places:
            origin = self.subject.manifest["source"]["identity"]
            inputs["reference"] = self._scans.identity if self.options.reference else origin
        return inputs

    def estimate(self) -> tuple[int, int]:
        table = self.subject.table
        rasters = int((table["pattern"] == "volume").sum())
        return _REPORT_BYTES + rasters * _VOLUME_BYTES + int(table["scans"].sum()) * 2000, len(
            self.parts()
        ) + 12

    def measure(self, source: int, shard: int) -> pd.DataFrame:
        table = self.subject.shard_table(shard)
        records = [json.dumps(self._record(position)) for position in table.index]
        return pd.DataFrame({"position": table.index, "record": records})

    def _labels(self, position: int, volume: Volume) -> Volume | None:
        if self._scans is self.subject:
            return volume
        if not self._scans or (place := self._places.get(position)) is None:
            return None
        has_lines = self._scans.table.at[place, "labelled_scans"]
        return self._scans.volume(place, bscans=False) if has_lines else None

    def _record(self, position: int) -> dict[str, Any]:
        volume = self.subject.volume(position, bscans=False)
        centre = self._foveas.get(
            volume.id, "middle" if self.options.fovea == "middle" else "detect"
        )
        measured = measure_thickness(volume, centre, self.options.keep_flagged)  # type: ignore[arg-type]
        labels, errors, scan_errors = (
            self._labels(position, volume),
            list[Row](),
            [math.nan] * volume.shape[0],
        )
        state = "unlabelled"
        if labels and volume.id in self._seen:
            state = "seen"
        elif labels and not shared_boundaries(volume, labels):
            state = "unmatched" if labels is not volume else state
        elif labels:
            errors, scan_errors = measure_errors(volume, labels)
            state = "scored" if errors else state
        return {
            "state": state,
            "thickness": measured.rows,
            "shapes": {
                layer: [shape.shape, base64.b64encode(shape.astype("<f4").tobytes()).decode()]
                for layer, shape in measured.shapes.items()
            },
            "errors": errors,
            "scans": _scan_rows(volume, scan_errors),
        }

    @cached_property
    def _table(self) -> pd.DataFrame:
        """A user's label, such as the study's `centre`, must not pass for a measure."""
        measures = {"layer", "unit", "mean", "measured_share", "empty_because"}.union(
            *_BY_PATTERN.values()
        )
        return self.subject.table.rename(columns={name: f"label_{name}" for name in measures})

    def _records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each volume's position and record, with its own columns in every row."""
        for part in self.measured():
            for position, text in zip(part["position"], part["record"], strict=True):
                own = self._table.loc[position].to_dict()
                own |= {"eye": own["laterality"], "flagged_scans": own.get("flagged_scans", 0)}
                record = json.loads(text)
                record["thickness"] = [own | row for row in record["thickness"]]
                for name in ("errors", "scans"):
                    record[name] = [{key: own[key] for key in _WHO} | row for row in record[name]]
                record["shapes"] = {
                    layer: np.frombuffer(base64.b64decode(data), "<f4").reshape(shape)
                    for layer, (shape, data) in record["shapes"].items()
                }
                yield position, record

    def _write_table(self, name: str, key: str, columns: Sequence[str]) -> None:
        def pieces() -> Iterator[pd.DataFrame]:
            for _, record in self._records():
                rows = _profile_rows(record) if key == "profiles" else record[key]
                yield pd.DataFrame(rows, columns=list(columns)).round(4)

        write_csv(self.out / name, pieces())

    def _write_maps(self) -> None:
        with new_shard(self.out / "maps.h5") as file:
            file.attrs["step_um"] = etdrs.MAP_STEP_UM
            for _, record in self._records():
                first = record["thickness"][0]
                if first["pattern"] == "volume" and record["shapes"]:
                    maps = np.stack(list(record["shapes"].values()))
                    stored = file.create_dataset(group_name(first["id"]), data=maps, compression=1)
                    stored.attrs.update({"layers": list(record["shapes"]), "unit": first["unit"]})

    def conclude(self) -> dict[str, Any]:
        cohort, counts, exhibits = (
            Cohort(),
            Counter[str](),
            Exhibits(self._scan_of, self._volume_of),
        )
        for position, record in self._records():
            first = record["thickness"][0]
            for row in record["thickness"]:
                if "layer" in row:
                    cohort.add_thickness(row, record["shapes"].get(row["layer"]))
            for row in record["errors"]:
                cohort.add_errors(row)
            counts.update(
                {
                    "volumes": 1,
                    "scans": first["scans"],
                    "flagged": first["flagged_scans"],
                    record["state"]: 1,
                }
            )
            counts["in_pixels"] += first.get("unit") == "px"
            counts["with_empty_sectors"] += first["pattern"] in _BY_PATTERN and any(
                row["empty_because"] for row in record["thickness"]
            )
            counts["without_scans"] += position not in self._places
            self._nominate(exhibits, position, record)
        table = self.subject.table
        sectors = [
            n
            for pattern, names in _BY_PATTERN.items()
            if pattern in set(table["pattern"])
            for n in names
        ]
        ours = [*_THICKNESS, *sectors, "empty_because"]
        theirs = [name for name in self._table if name not in {*ours, *_NOT_REPEATED}]
        self._write_table("thickness.csv", "thickness", [*ours, *map(str, theirs)])
        self._write_table("scans.csv", "scans", _SCANS)
        if errors := cohort.errors():
            self._write_table("errors.csv", "errors", _ERRORS)
        shaped = {group.pattern for group in cohort.shapes}
        if "circle" in shaped:
            self._write_table("profiles.csv", "profiles", [*_WHO, "layer", "unit", *_DEGREES])
        if "volume" in shaped:
            self._write_maps()
        names = (
            "volumes",
            "scans",
            "flagged",
            "scored",
            "seen",
            "unmatched",
            "in_pixels",
            "with_empty_sectors",
            "without_scans",
        )
        facts: dict[str, Any] = {
            "kind": "layers",
            "counts": {name: int(counts[name]) for name in names},
            "thickness": cohort.thickness(),
            "errors": errors,
        }
        summary = layer_summary(
            facts, self.subject.kind == "segmentation", self.options.keep_flagged
        )
        summary += unknown_patients_notes([table], "volumes") if counts["scored"] else []
        write_layers_report(self.out / REPORT, facts, summary, cohort, exhibits)
        return facts | {"summary": summary}

    def summary(self) -> list[str]:
        *lines, report = super().summary()
        return [*lines, f"Table: {self.out / 'thickness.csv'}", report]

    def _nominate(self, exhibits: Exhibits, position: int, record: dict[str, Any]) -> None:
        """Keep the worst that there are so far."""

        def keep(kept: list[Any], rank: Any, candidates: list[Row], most: int) -> None:
            own = [{**row, "position": position} for row in heapq.nlargest(most, candidates, rank)]
            kept[:] = heapq.nlargest(_SHOWN, kept + own, rank)

        def doubt(row: Row) -> tuple[Any, Any]:
            return row.get("flagged", False), row.get(
                "quality_score", row.get("largest_step_px", 0)
            )

        first = record["thickness"][0]
        if first["pattern"] == "volume" and "layer" in first:
            keep(
                exhibits.volumes,
                lambda row: (bool(row["empty_because"]), row["flagged_scans"]),
                [first],
                1,
            )
        if position in self._places:
            most = max(_SHOWN_OF_A_VOLUME, _SHOWN // len(self.subject.table))
            drawn = [row for row in record["scans"] if "largest_step_px" in row]
            keep(exhibits.doubtful, doubt, drawn, most)
            scored = [row for row in drawn if "error_px" in row]
            keep(exhibits.erring, lambda row: row["error_px"], scored, most)

    def _volume_of(self, position: int) -> Volume:
        return self.subject.volume(position, bscans=False)

    def _scan_of(self, position: int, scan: int) -> tuple[Volume, Volume]:
        assert self._scans
        return self.subject.scan(position, scan), self._scans.scan(self._places[position], scan)


def _scan_rows(volume: Volume, errors: Sequence[float]) -> list[Row]:
    rows: list[Row] = [{"scan": scan} for scan in range(volume.shape[0])]
    steps = roughness(volume) if volume.boundaries is not None else ()
    for scan, (row, step) in enumerate(zip(rows, steps, strict=False)):
        if volume.labelled[scan] or volume.flagged is not None:
            row["largest_step_px"] = float(step)
        if math.isfinite(errors[scan]):
            row["error_px"] = errors[scan]
        if volume.flagged is not None:
            row |= {"flagged": bool(volume.flagged[scan]), "reason": volume.flag_reasons[scan]}
        if volume.quality_score is not None and math.isfinite(volume.quality_score[scan]):
            row["quality_score"] = float(volume.quality_score[scan])
        if volume.uncertainty is not None and np.isfinite(volume.uncertainty[scan]).any():
            row["uncertainty_px"] = float(np.nanmean(volume.uncertainty[scan]))
    return rows


def _profile_rows(record: dict[str, Any]) -> list[Row]:
    return [
        row | dict(zip(_DEGREES, record["shapes"][row["layer"]].tolist(), strict=True))
        for row in record["thickness"]
        if row["pattern"] == "circle" and row.get("layer") in record["shapes"]
    ]
