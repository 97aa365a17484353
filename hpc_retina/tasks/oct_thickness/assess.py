"""`assess` for OCT: thickness tables, change over time and, where there are labels, errors."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from hpc_retina.cluster.outputs import REPORT, TableJob
from hpc_retina.errors import UserError
from hpc_retina.store.atomic import digest
from hpc_retina.store.sets import unknown_patients_notes
from hpc_retina.store.tables import write_csv
from hpc_retina.store.volumes import Volume, VolumeSet
from hpc_retina.tasks.assessment.config import AssessSettings
from hpc_retina.tasks.oct_thickness import user_tables
from hpc_retina.tasks.oct_thickness.agreement import measure_errors, shared_boundaries
from hpc_retina.tasks.oct_thickness.assessed_set import AssessedSet
from hpc_retina.tasks.oct_thickness.change import FollowUp, cohort_change
from hpc_retina.tasks.oct_thickness.cohort import Cohort
from hpc_retina.tasks.oct_thickness.edits import EditedFiles
from hpc_retina.tasks.oct_thickness.etdrs import Place
from hpc_retina.tasks.oct_thickness.measurement import Centre, Row, measure_thickness
from hpc_retina.tasks.oct_thickness.report import WorstCases, summary_lines, write_report
from hpc_retina.tasks.oct_thickness.review import ReviewedVolume, review_volume
from hpc_retina.tasks.oct_thickness.tables import Record, Scoring, scan_rows, write_tables

_REPORT_BYTES = 8 * 10**6
_RASTER_BYTES = 400_000
_SCAN_BYTES = 2000


def make_job(options: AssessSettings) -> "LayerAssessment":
    """The user's tables are read here, once, so that a queued job keeps them as they were."""
    return LayerAssessment(
        options,
        user_tables.read_foveas(options.fovea) if isinstance(options.fovea, Path) else [],
        user_tables.read_review(options.review) if options.review else [],
        EditedFiles.find(options.edits) if options.edits else None,
    )


@dataclass
class LayerAssessment(TableJob):
    """Measures the layers of an OCT set. A part holds a `Record` for each volume of a shard."""

    options: AssessSettings
    fovea_rows: Sequence[user_tables.FoveaRow]
    review_rows: Sequence[user_tables.ReviewRow]
    edits: EditedFiles | None

    command = "assess"
    uses_torch = False

    @cached_property
    def data(self) -> AssessedSet:
        return AssessedSet(self.options.sets[0], self.options.where, self.options.reference)

    @cached_property
    def _sizes(self) -> user_tables.Sizes:
        table = self.data.unfiltered.table
        sizes = zip(table["scans"], table["columns"], strict=True)
        return dict(zip(table["id"], sizes, strict=True))

    @cached_property
    def _foveas(self) -> dict[str, Place]:
        if self.options.fovea == "detect":
            return {}
        foveas = user_tables.match_foveas(self.fovea_rows, self._sizes)
        table = self.data.unfiltered.table
        rasters = set(table["id"][table["pattern"] == "volume"])
        if others := sorted(foveas.keys() - rasters):
            raise UserError(
                f"--fovea: {others[0]} is not a raster, so it has no ETDRS grid. Remove its row."
            )
        if not rasters:
            raise UserError(
                f"{self.data.lines.path} holds no raster, so there is no ETDRS grid to centre.\n"
                "Leave out --fovea."
            )
        return foveas

    @cached_property
    def _decisions(self) -> dict[str, dict[int, str]]:
        return user_tables.match_review(self.review_rows, self._sizes) if self.review_rows else {}

    @cached_property
    def _edited_files(self) -> dict[str, list[Path]]:
        if not self.edits:
            return {}
        self.edits.require_export_of(self.data.unfiltered)
        return self.edits.by_volume(self.data.unfiltered)

    def upstream(self) -> Sequence[Path]:
        return [*self.options.sets, *filter(None, [self.options.reference])]

    def sources(self) -> Sequence[VolumeSet]:
        return [self.data.lines]

    def settings(self) -> dict[str, Any]:
        return {
            "where": self.options.where,
            "fovea": "table" if self.fovea_rows else self.options.fovea,
            "keep_flagged": self.options.keep_flagged,
        }

    def inputs(self) -> dict[str, Any]:
        lines, scans = self.data.lines, self.data.scans
        inputs = {"set": lines.identity, "foveas": digest(self._foveas)}
        if lines.kind == "segmentation" and scans and self.data.scan_positions:
            segmented = lines.manifest["source"]["identity"]
            inputs["reference"] = scans.identity if self.options.reference else segmented
        if self._decisions:
            inputs["review"] = digest(self._decisions)
        if self.edits and self._edited_files:
            inputs["edits"] = digest(self.edits.checksums)
        return inputs

    def estimate(self) -> tuple[int, int]:
        table = self.data.lines.table
        rasters = int((table["pattern"] == "volume").sum())
        size = _REPORT_BYTES + rasters * _RASTER_BYTES + int(table["scans"].sum()) * _SCAN_BYTES
        return size, len(self.parts()) + 12

    def measure(self, source: int, shard: int) -> pd.DataFrame:
        positions = self.data.lines.shard_table(shard).index
        return pd.DataFrame([self._measure_volume(position).as_cells() for position in positions])

    def _review(self, volume: Volume) -> ReviewedVolume:
        files = self._edited_files.get(volume.id, ())
        return review_volume(
            volume, files, self._decisions.get(volume.id), self.options.keep_flagged
        )

    def _measure_volume(self, position: int) -> Record:
        volume = self.data.volume(position)
        reviewed = self._review(volume)
        default: Centre = "middle" if self.options.fovea == "middle" else "detect"
        measured = measure_thickness(reviewed.measured, self._foveas.get(volume.id, default))
        counts = {
            "flagged_scans": sum(map(bool, reviewed.shown.flag_reasons)),
            "edited_scans": int(reviewed.edited.sum()),
        }
        scoring, errors, scan_errors = self._score(position, volume)
        scans = scan_rows(reviewed, scan_errors, self._decisions.get(volume.id, {}))
        thickness = [row | counts for row in measured.rows]
        return Record(position, scoring, thickness, scans, errors, measured.maps)

    def _score(self, position: int, volume: Volume) -> tuple[Scoring, list[Row], list[float]]:
        """Errors are those of the lines as they are stored, without the user's edits."""
        labels = self.data.labels(position, volume)
        unscored = [math.nan] * volume.shape[0]
        if not labels:
            return "unlabelled", [], unscored
        if volume.id in self.data.seen_ids:
            return "seen", [], unscored
        if labels is not volume and not shared_boundaries(volume, labels):
            return "unmatched", [], unscored
        errors, scan_errors = measure_errors(volume, labels)
        return "scored" if errors else "unlabelled", errors, scan_errors

    def _records(self) -> Iterator[Record]:
        for part in self.measured():
            set_rows = self.data.lines.table.loc[part["position"]].to_dict("records")
            yield from map(Record.from_cells, part.to_dict("records"), set_rows)

    def conclude(self) -> dict[str, Any]:
        table = self.data.lines.table
        cohort = Cohort()
        follow_up = FollowUp()
        worst = WorstCases(self.data, lambda volume: self._review(volume).shown)
        counts = Counter[str]()
        for record in self._records():
            for row in record.thickness:
                if "layer" in row:
                    cohort.add_thickness(row, record.maps.get(row["layer"]))
                    follow_up.add(row)
            for row in record.errors:
                cohort.add_errors(row)
            counts.update(self._counts(record))
            worst.consider(record)
        errors = cohort.errors()
        mapped_patterns = {group.pattern for group in cohort.maps}
        write_tables(self.out, self._records, table, bool(errors), mapped_patterns)
        if not (changes := follow_up.table()).empty:
            write_csv(self.out / "change.csv", changes.round(4))
            counts["followed_eyes"] = len(changes[["patient", "eye"]].drop_duplicates())
        facts: dict[str, Any] = {
            "kind": "layers",
            "counts": dict(counts),
            "thickness": cohort.thickness(),
            "change": cohort_change(changes),
            "errors": errors,
        }
        summary = summary_lines(facts, set(table["drawn_by"]), self.options.keep_flagged)
        if self.edits and not counts["edited"]:
            summary.append(f"No line in {self.edits.folder.name} differs from the set's.")
        summary += unknown_patients_notes([table], "volumes") if counts["scored"] else []
        write_report(self.out / REPORT, facts, summary, cohort, worst)
        return facts | {"summary": summary}

    def _counts(self, record: Record) -> dict[str, int]:
        retina = record.thickness[0]
        has_sectors = retina["pattern"] in ("volume", "circle")
        any_empty = any(row["empty_because"] for row in record.thickness)
        return {
            "volumes": 1,
            "scans": retina["scans"],
            "flagged": retina["flagged_scans"],
            "edited": retina["edited_scans"],
            "reviewed": sum(bool(row["decision"]) for row in record.scans),
            **{name: int(record.scoring == name) for name in ("scored", "seen", "unmatched")},
            "in_pixels": int(retina.get("unit") == "px"),
            "with_empty_sectors": int(has_sectors and any_empty),
            "without_scans": int(record.position not in self.data.scan_positions),
            "followed_eyes": 0,
        }

    def summary(self) -> list[str]:
        *lines, report = super().summary()
        return [*lines, f"Table: {self.out / 'thickness.csv'}", report]
