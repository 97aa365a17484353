"""`assess` for segmented photographs: measures of every image, and scores against drawn masks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from hpc_retina.cluster.outputs import REPORT, TABLE, TableJob, write_rows
from hpc_retina.config.masks import SECOND_OBSERVER, MaskKind, kind_by_name, mask_kinds
from hpc_retina.metrics import segmentation
from hpc_retina.metrics.bootstrap import Statistics, by_patient
from hpc_retina.metrics.leakage import SEEN_BY_ENHANCER
from hpc_retina.report.wording import interval, title
from hpc_retina.store.sets import ImageSet, unknown_patients_notes
from hpc_retina.store.tables import write_csv
from hpc_retina.tasks.assessment.config import AssessSettings
from hpc_retina.tasks.comparison.results import SCORED
from hpc_retina.tasks.segmentation.config import SEEN_BY_SEGMENTER
from hpc_retina.tasks.segmentation.image_measures import measure_masks
from hpc_retina.tasks.segmentation.report import write_segmentation_report
from hpc_retina.tasks.segmentation.vessel_measures import EMPTY_REASONS

_IDENTIFYING = ("id", "source", "patient", "patient_known", "split", "laterality")
COUNTS = "counts:"
"""Begins the names of the columns of arrays, which the pooled scores are computed from."""
_MIN_SIZE = 512


@dataclass
class SegmentationAssessment(TableJob):
    """Measures the predicted masks of one set, and scores those that were also drawn."""

    options: AssessSettings

    command = "assess"
    uses_torch = False

    @cached_property
    def images(self) -> ImageSet:
        return ImageSet(self.options.sets[0], self.options.where)

    @cached_property
    def kinds(self) -> dict[str, MaskKind]:
        """The kind of each predicted mask."""
        drawn = mask_kinds(self.images.manifest)
        return {name: drawn.get(name) or kind_by_name(name) for name in self.images.predictions}

    @property
    def _scored_masks(self) -> list[str]:
        return [name for name in self.images.predictions if name in self.images.annotations]

    def settings(self) -> dict[str, Any]:
        return {"where": self.options.where}

    def inputs(self) -> dict[str, Any]:
        return {"segmented": self.images.identity}

    def sources(self) -> list[ImageSet]:
        return [self.images]

    def measure(self, source: int, shard: int) -> pd.DataFrame:
        table = self.images.shard_table(shard)
        seen = table.filter(items=[SEEN_BY_SEGMENTER, SEEN_BY_ENHANCER]).any(axis=1)
        table = table.assign(**{SEEN_BY_SEGMENTER: seen})
        measured = pd.DataFrame(map(self._measure_image, table.index, table.to_dict("records")))
        known = table.filter(items=[*_IDENTIFYING, SEEN_BY_SEGMENTER])
        return known.reset_index(names="position").join(measured)

    def _measure_image(self, position: int, row: dict[Any, Any]) -> dict[str, Any]:
        fov = self.images.mask(position)
        predicted = {name: self.images.prediction(name, position) for name in self.kinds}
        measures, counts = measure_masks(predicted, self.kinds, fov), {}
        for name in self._scored_masks:
            is_vessels = self.kinds[name] == "vessels"
            columns = [f"{name}_dice", *([f"{name}_centreline_dice"] if is_vessels else [])]
            if not row[f"has_{name}"]:
                measures.leave_empty(columns, "no mask was drawn")
                continue
            if row[SEEN_BY_SEGMENTER]:
                measures.leave_empty(columns, "a model was trained or validated on this patient")
                continue
            drawn = self.images.annotation(name, position) & fov
            counts[COUNTS + name] = _count(predicted[name], drawn, fov, is_vessels)
            scores = _scores(counts[COUNTS + name])
            measures.values |= {
                column: scores[column.removeprefix(f"{name}_")] for column in columns
            }
            undefined = [column for column in columns if pd.isna(measures.values[column])]
            measures.leave_empty(undefined, "both masks are empty")
            if row.get(f"has_{SECOND_OBSERVER}{name}"):
                second = self.images.annotation(SECOND_OBSERVER + name, position) * np.uint8(255)
                counts[COUNTS + SECOND_OBSERVER + name] = _count(second, drawn, fov, is_vessels)
        return measures.row() | counts

    def conclude(self) -> dict[str, Any]:
        parts = []

        def pieces() -> Iterator[pd.DataFrame]:
            for rows in self.measured():
                parts.append(rows.drop(columns=["source", EMPTY_REASONS], errors="ignore"))
                internal = [name for name in rows if str(name).startswith(COUNTS)]
                yield rows.drop(columns=["position", *internal])

        write_csv(self.out / TABLE, pieces())
        table = pd.concat(parts, ignore_index=True)
        masks = {n: _score_mask(table, n) for n in self._scored_masks if COUNTS + n in table}
        if counts := [COUNTS + name for name in masks]:
            scored = table[["id", "patient", *counts]].dropna(how="all", subset=counts)
            write_rows(self.out / SCORED, scored)
        facts: dict[str, Any] = {
            "kind": "segmentation",
            "count": len(table),
            "masks": masks,
            "notes": self._notes(table),
        }
        write_segmentation_report(self.out / REPORT, self.images, self.kinds, table, facts)
        summary = [f"{self.out / TABLE}: measures of {len(table):,} images.", *facts["notes"]]
        return {**facts, "summary": summary + [_describe(*item) for item in masks.items()]}

    def _notes(self, table: pd.DataFrame) -> list[str]:
        notes = []
        if not self._scored_masks:
            notes.append("None of these masks was also drawn, so nothing is scored.")
        elif seen := int(table[SEEN_BY_SEGMENTER].sum()):
            notes.append(
                f"{seen:,} images may be of training or validation patients. They are measured, "
                "and excluded from the scores."
            )
        if self._scored_masks:
            if self.images.manifest["recipe"]["settings"].get("other_cohort"):
                notes.append("The user stated that none of these patients is one of the model's.")
            notes += unknown_patients_notes([table[~table[SEEN_BY_SEGMENTER]]])
        if any(
            kind == "lesion" and name not in self._scored_masks for name, kind in self.kinds.items()
        ):
            notes.append(
                "Lesion counts include the model's false marks, which can be dozens in a poor or "
                "small photograph. Check the overlays before you use them."
            )
        if self.images.size < _MIN_SIZE:
            notes.append(
                f"At {self.images.size} px, thin vessels and small lesions are lost, and calibres "
                f"are too wide. For measures to publish, ingest with --size {_MIN_SIZE} or more."
            )
        return notes


def _count(
    predicted: np.ndarray, drawn: np.ndarray, fov: np.ndarray, centrelines: bool
) -> np.ndarray:
    """One image's `level_counts` and, as two more columns, any `centreline_counts`."""
    counts = [segmentation.level_counts(predicted, drawn, fov)]
    if centrelines:
        counts.append(segmentation.centreline_counts(segmentation.as_mask(predicted) & fov, drawn))
    return np.hstack(counts).astype(np.int32)


def _scores(counts: np.ndarray, ranking: bool = False) -> dict[str, float]:
    """From one result of `_count`, or a sum of them."""
    levels, centrelines = np.hsplit(counts, [segmentation.LEVELS])
    scores = segmentation.pooled_overlap(levels)
    if centrelines.size:
        scores["centreline_dice"] = segmentation.pooled_centreline_dice(centrelines)
    return scores | (segmentation.pooled_ranking(levels) if ranking else {})


def pooled_statistics(image_counts: pd.Series, ranking: bool) -> Statistics:
    """The scores of some images together, from each one's counts."""
    counts = np.stack(image_counts.tolist()).astype(float)
    dices = np.array([_scores(of_image)["dice"] for of_image in counts])
    defined = np.isfinite(dices)

    def statistics(weights: np.ndarray) -> dict[str, float]:
        mean = (
            np.average(dices[defined], weights=weights[defined])
            if weights[defined].any()
            else math.nan
        )
        return _scores(np.tensordot(weights, counts, 1), ranking) | {"mean_dice": float(mean)}

    return statistics


def _pooled(table: pd.DataFrame, name: str, ranking: bool) -> dict[str, Any]:
    """The scores of the images that have counts for the mask `name`, with intervals by patient."""
    rows = table[table[COUNTS + name].notna()]
    scores = by_patient(rows["patient"], pooled_statistics(rows[COUNTS + name], ranking))
    return {"images": len(rows), "patients": rows["patient"].nunique(), "scores": scores}


def _score_mask(table: pd.DataFrame, name: str) -> dict[str, Any]:
    result = _pooled(table, name, ranking=True)
    if COUNTS + SECOND_OBSERVER + name in table:
        result["second_observer"] = _pooled(table, SECOND_OBSERVER + name, ranking=False)
    return result


def _describe(name: str, result: dict[str, Any]) -> str:
    shown = [key for key in ("dice", "centreline_dice", "auroc", "aupr") if key in result["scores"]]
    figures = ", ".join(f"{title(key)} {interval(result['scores'][key])}" for key in shown)
    line = f"{name}, on {result['images']:,} images: {figures}."
    if second := result.get("second_observer"):
        line += f" The second observer's Dice is {interval(second['scores']['dice'])}."
    return line
