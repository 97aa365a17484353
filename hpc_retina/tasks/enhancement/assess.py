"""`assess --input`: an enhanced set, beside its input and beside two classical enhancers."""

from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from hpc_retina import builtin
from hpc_retina.cluster.outputs import REPORT, TABLE, TableJob
from hpc_retina.config.base import flag
from hpc_retina.config.masks import SECOND_OBSERVER, mask_kinds
from hpc_retina.errors import UserError
from hpc_retina.metrics.leakage import SEEN_BY_ENHANCER, SeenPatients
from hpc_retina.store.runs import Run
from hpc_retina.store.sets import ImageSet, unknown_patients_notes
from hpc_retina.store.tables import write_csv
from hpc_retina.tasks.assessment.config import AssessSettings
from hpc_retina.tasks.enhancement.baselines import BASELINES
from hpc_retina.tasks.enhancement.measures import GOOD, Photograph
from hpc_retina.tasks.enhancement.report import write_enhancement_report
from hpc_retina.tasks.enhancement.summary import summarise
from hpc_retina.tasks.enhancement.verdicts import enhancement_verdicts, grade_moves
from hpc_retina.tasks.grading.grade import check_size
from hpc_retina.tasks.grading.networks import Grader
from hpc_retina.tasks.segmentation.model import Segmenter
from hpc_retina.training.devices import pick_device
from hpc_retina.training.models import model_of

_GRADER_TARGETS = {"quality_grader": "quality", "dr_grader": "dr_grade"}
_DEFAULT_SEGMENTERS = ("builtin:vessels", "builtin:lesions")
_MIN_SEGMENTED_SIDE = 256
_CROPS_CHECKED = 100


@dataclass
class EnhancementAssessment(TableJob):
    """Measures what an enhancer did to each photograph, and reports whether it helped."""

    options: AssessSettings

    command = "assess"

    @cached_property
    def source(self) -> ImageSet:
        """The enhanced set."""
        return ImageSet(self.options.sets[0], self.options.where)

    @cached_property
    def partners(self) -> dict[str, ImageSet]:
        """The `input` set, and the clean `reference` if it is given."""
        paths = {"input": self.options.input, "reference": self.options.reference}
        return {name: ImageSet(path) for name, path in paths.items() if path}

    @cached_property
    def grader_runs(self) -> dict[str, Run]:
        paths = {name: getattr(self.options, name) for name in _GRADER_TARGETS}
        return {name: Run(path) for name, path in paths.items() if path}

    @cached_property
    def graders(self) -> dict[str, Grader]:
        return {name: model_of(run, Grader) for name, run in self.grader_runs.items()}

    @cached_property
    def segmenter_runs(self) -> list[Run]:
        paths = self.options.segmenters
        if not paths and self.options.segment and self.source.size >= _MIN_SEGMENTED_SIDE:
            paths = [builtin.locate(name) for name in _DEFAULT_SEGMENTERS]
        return [Run(path) for path in paths]

    @cached_property
    def segmenters(self) -> list[Segmenter]:
        return [model_of(run, Segmenter) for run in self.segmenter_runs]

    @cached_property
    def _positions(self) -> dict[str, dict[str, int]]:
        """Where each id lies in each set."""
        sets = {**self.partners, "enhanced": self.source}
        return {
            name: dict(zip(images.table["id"], images.table.index, strict=True))
            for name, images in sets.items()
        }

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self.options, name) for name in ("where", "other_cohort", "segment")}

    def inputs(self) -> dict[str, Any]:
        if self.options.segmenters and not self.options.segment:
            raise UserError("--segmenters has no effect with --no-segment. Leave one of them out.")
        for name, run in self.grader_runs.items():
            target = self.graders[name].target
            check_size(run, self.source)
            if target != _GRADER_TARGETS[name]:
                raise UserError(
                    f"{run.path} grades {target}, and {flag(name)} needs one that was trained "
                    f"with --target {_GRADER_TARGETS[name]}."
                )
        self._check_segmenters()
        child = self.source
        for name, partner in self.partners.items():
            self._check_pairing(name, partner, child)
            child = partner
        given: dict[str, ImageSet | Run] = {"set": self.source, **self.partners, **self.grader_runs}
        identities: dict[str, Any] = {name: each.identity for name, each in given.items()}
        if self.options.segmenters:
            identities["segmenters"] = [run.identity for run in self.segmenter_runs]
        return identities

    def _check_segmenters(self) -> None:
        kinds = [set(segmenter.kinds.values()) for segmenter in self.segmenters]
        for run, found in zip(self.segmenter_runs, kinds, strict=True):
            if not found & {"vessels", "lesion"}:
                raise UserError(f"--segmenters {run.path} finds neither vessels nor lesions.")
        for kind in ("vessels", "lesion"):
            if sum(kind in found for found in kinds) > 1:
                raise UserError(f"Two of --segmenters find masks of the kind {kind}. Give one.")

    def _check_pairing(self, name: str, partner: ImageSet, child: ImageSet) -> None:
        """Two sets can share their ids and still not be the pair, such as two degradations."""
        recipe = child.manifest["recipe"]
        made_from = recipe["inputs"].get("data")
        # A tool that changed no pixel gives a set that equals its input, and that can be assessed.
        is_copy = name == "input" and not partner.path.samefile(child.path)
        if partner.identity == child.identity and not is_copy:
            raise UserError(f"{flag(name)} {partner.path} is the same set as {child.path}.")
        if made_from and made_from != partner.identity:
            raise UserError(
                f"{child.path} was not made from {flag(name)} {partner.path}.\n"
                f"Give the set that was the --data of its `{recipe['command']}` command."
            )
        if partner.size != child.size:
            raise UserError(
                f"{partner.path} holds {partner.size} px images and {child.path} {child.size} px "
                "ones. Ingest them at one --size."
            )
        lacking = (
            [] if made_from else sorted(self._positions["enhanced"].keys() - self._positions[name])
        )
        if lacking:
            raise UserError(
                f"{partner.path} lacks {len(lacking):,} of the ids of {self.source.path} (first: "
                f"{lacking[0]}).\nImages are paired by id, so their files need the same stems."
            )
        if not made_from and name == "input":
            self._check_same_crop(partner)

    def _check_same_crop(self, before: ImageSet) -> None:
        """Files that were cropped again no longer match their input pixel for pixel."""
        for image_id, position in islice(self._positions["enhanced"].items(), _CROPS_CHECKED):
            fov = before.mask(self._positions["input"][image_id])
            if not np.array_equal(self.source.mask(position), fov):
                raise UserError(
                    f"{image_id} has another field of view in {self.source.path} than in "
                    f"{before.path}, so the two were cropped differently.\nIngest the enhanced "
                    f"files with --like {before.path}, which keeps their pixels."
                )

    def _photograph(self, image_id: str) -> Photograph:
        """Masks are the input's, since a set that another tool enhanced may have none."""
        sets = {**self.partners, "enhanced": self.source}
        versions = {name: sets[name].image(self._positions[name][image_id]) for name in sets}
        before, position = sets["input"], self._positions["input"][image_id]
        fov = before.mask(position)
        versions |= {name: enhance(versions["input"], fov) for name, enhance in BASELINES.items()}

        def drawn(wanted_kind: str) -> dict[str, np.ndarray]:
            return {
                name: before.annotation(name, position)
                for name, kind in mask_kinds(before.manifest).items()
                if kind == wanted_kind
                and before.table.at[position, f"has_{name}"]
                and not name.startswith(SECOND_OBSERVER)
            }

        vessels = list(drawn("vessels").values())
        return Photograph(versions, fov, np.any(vessels, 0) if vessels else None, drawn("lesion"))

    @cached_property
    def _seen_patients(self) -> list[tuple[SeenPatients, pd.DataFrame]]:
        """The enhanced set knows the enhancer's patients, and the input knows the graders'."""
        before, other_cohort = self.partners["input"], self.options.other_cohort
        assessed = before.table[before.table["id"].isin(self._positions["enhanced"])]
        return [
            (SeenPatients(self.source, [], other_cohort), self.source.table),
            (SeenPatients(before, self.grader_runs.values(), other_cohort), assessed),
        ]

    @cached_property
    def _left_out_ids(self) -> set[str]:
        return {name for seen, rows in self._seen_patients for name in rows["id"][seen.among(rows)]}

    @cached_property
    def _ids_seen_by_segmenters(self) -> list[set[str]]:
        """These are left out of that segmenter's measures only."""
        before, other_cohort = self.partners["input"], self.options.other_cohort
        return [
            set(before.table["id"][SeenPatients(before, [run], other_cohort).among(before.table)])
            for run in self.segmenter_runs
        ]

    def sources(self) -> list[ImageSet]:
        return [self.source]

    def measure(self, source: int, shard: int) -> pd.DataFrame:
        for model in (*self.graders.values(), *self.segmenters):
            model.to(pick_device(exact=True))
        ids = self.source.shard_table(shard)["id"]
        return pd.DataFrame(self._measure_one(name) for name in ids[~ids.isin(self._left_out_ids)])

    def _measure_one(self, image_id: str) -> dict[Any, Any]:
        labels = self.partners["input"].table.loc[self._positions["input"][image_id]]
        photograph = self._photograph(image_id)
        row: dict[Any, Any] = {
            **{name: labels[name] for name in ("id", "patient", "split", "quality", "dr_grade")},
            "patient_known": labels.get("patient_known", True),
            "degraded": "degradation" in labels or "reference" in self.partners,
            **self._grades(photograph),
            **photograph.measure(),
        }
        for segmenter, seen in zip(self.segmenters, self._ids_seen_by_segmenters, strict=True):
            if image_id not in seen:
                row |= photograph.measure_with(segmenter)
        return row

    def _grades(self, photograph: Photograph) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        images = list(photograph.versions.values())
        for name, grader in self.graders.items():
            probabilities = grader.probabilities(images, [photograph.fov] * len(images))
            for version, row in zip(photograph.versions, probabilities, strict=True):
                by_class = dict(zip(grader.classes, row.tolist(), strict=True))
                if name == "quality_grader":
                    columns[f"graded_{version}"] = grader.classes[row.argmax()]
                    columns[f"p_good_{version}"] = by_class.get(GOOD, 0.0)
                else:
                    columns |= {f"p_dr{label}_{version}": p for label, p in by_class.items()}
        return columns

    def conclude(self) -> dict[str, Any]:
        rows = pd.concat([pd.DataFrame(), *self.measured()], ignore_index=True)
        left_out = len(self.source.table) - len(rows)
        exclusions = self._exclusion_notes()
        if not len(rows):
            raise UserError(
                f"All {left_out:,} images of {self.source.path} are of patients that the enhancer "
                "or a grader was trained or validated on, or may have been.\n"
                + "\n".join([*exclusions, "Enhance and assess test patients: --where split=test."])
            )
        notes = [
            f"Scored on {len(rows):,} images of {rows['patient'].nunique():,} patients.",
            *exclusions,
            *unknown_patients_notes([rows]),
            *self._segmenter_notes(rows),
            *grade_moves(rows),
        ]
        if SEEN_BY_ENHANCER not in self.source.table:
            notes.append("`enhance` did not make this set, so its training patients are unknown.")
        dr_grader = self.graders.get("dr_grader")
        measures = summarise(rows, dr_grader.classes if dr_grader else ())
        write_csv(self.out / TABLE, rows)
        report = self.out / REPORT
        write_enhancement_report(report, rows, measures, notes, self._photograph, self.segmenters)
        return {
            "kind": "enhancement assessment",
            "images": len(rows),
            "left_out": left_out,
            "measures": measures,
            "summary": [*notes, *(text for _, text in enhancement_verdicts(measures))],
        }

    def _exclusion_notes(self) -> list[str]:
        (by_enhancer, enhanced), (by_graders, before) = self._seen_patients
        notes = by_enhancer.notes(enhanced)
        if self.grader_runs:
            remaining = before[before["id"].isin(enhanced["id"][~by_enhancer.among(enhanced)])]
            notes += [f"For the graders: {note}" for note in by_graders.notes(remaining)]
        return notes

    def _segmenter_notes(self, rows: pd.DataFrame) -> list[str]:
        return [
            f"Images left out of the measures by {builtin.display_name(run.path)}, which was or "
            f"may have been trained or validated on their patient: {count:,}."
            for run, seen in zip(self.segmenter_runs, self._ids_seen_by_segmenters, strict=True)
            if (count := rows["id"].isin(seen).sum())
        ]
