"""`assess --input`: an enhanced set beside its untouched input and beside CLAHE."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from hpc_retina.cluster.outputs import REPORT, TABLE, TableJob
from hpc_retina.config.base import flag
from hpc_retina.errors import UserError
from hpc_retina.metrics.leakage import SEEN_BY_ENHANCER, SeenPatients, run_notes
from hpc_retina.store.runs import Run
from hpc_retina.store.sets import ImageSet, unknown_patients_notes
from hpc_retina.store.tables import write_csv
from hpc_retina.tasks.assessment.config import AssessSettings
from hpc_retina.tasks.enhancement.baselines import clahe
from hpc_retina.tasks.enhancement.measures import GOOD, VERSIONS, measure_photograph, summarise
from hpc_retina.tasks.enhancement.report import write_enhancement_report
from hpc_retina.tasks.enhancement.verdicts import enhancement_verdicts
from hpc_retina.tasks.grading.grade import check_size
from hpc_retina.tasks.grading.networks import Grader
from hpc_retina.training.devices import pick_device
from hpc_retina.training.models import model_of

_GRADERS = {"quality_grader": "quality", "dr_grader": "dr_grade"}


@dataclass
class EnhancementAssessment(TableJob):
    options: AssessSettings

    command = "assess"

    @cached_property
    def source(self) -> ImageSet:
        return ImageSet(self.options.sets[0], self.options.where)

    @cached_property
    def partners(self) -> dict[str, ImageSet]:
        paths = {"input": self.options.input, "reference": self.options.reference}
        return {name: ImageSet(path) for name, path in paths.items() if path}

    @cached_property
    def runs(self) -> dict[str, Run]:
        paths = {name: getattr(self.options, name) for name in _GRADERS}
        return {name: Run(path) for name, path in paths.items() if path}

    @cached_property
    def graders(self) -> dict[str, Grader]:
        return {name: model_of(run, Grader) for name, run in self.runs.items()}

    @cached_property
    def _positions(self) -> dict[str, dict[str, int]]:
        """Where each id lies in each set."""
        sets = {**self.partners, "enhanced": self.source}
        return {
            name: dict(zip(images.table["id"], images.table.index, strict=True))
            for name, images in sets.items()
        }

    def settings(self) -> dict[str, Any]:
        return {"where": self.options.where}

    def inputs(self) -> dict[str, Any]:
        for name, run in self.runs.items():
            target = self.graders[name].target
            check_size(run, self.source)
            if target != _GRADERS[name]:
                raise UserError(
                    f"{run.path} grades {target}, and {flag(name)} needs one that was trained "
                    f"with --target {_GRADERS[name]}."
                )
        child = self.source
        for name, partner in self.partners.items():
            self._check_pairing(name, partner, child)
            child = partner
        every: dict[str, ImageSet | Run] = {"set": self.source, **self.partners, **self.runs}
        return {name: one.identity for name, one in every.items()}

    def _check_pairing(self, name: str, partner: ImageSet, child: ImageSet) -> None:
        """Two sets can share their ids and still not be the pair, such as two degradations."""
        recipe = child.manifest["recipe"]
        made_from = recipe["inputs"].get("data")
        if partner.identity == child.identity:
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

    def _versions(self, image_id: str) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """A photograph's versions, and its field of view."""
        sets = {**self.partners, "enhanced": self.source}
        versions = {name: one.image(self._positions[name][image_id]) for name, one in sets.items()}
        fov = sets["input"].mask(self._positions["input"][image_id])
        return {**versions, "clahe": clahe(versions["input"], fov)}, fov

    @cached_property
    def _seen(self) -> set[str]:
        """Their ids. The input and the enhanced set may each know of other patients."""
        pairs = (self.partners["input"], self.runs.values()), (self.source, ())
        return {
            name
            for one, runs in pairs
            for name in one.table["id"][
                SeenPatients(one, runs, self.options.other_cohort).among(one.table)
            ]
        }

    def sources(self) -> list[ImageSet]:
        return [self.source]

    def measure(self, source: int, shard: int) -> pd.DataFrame:
        table = self.source.shard_table(shard)
        for grader in self.graders.values():
            grader.to(pick_device(exact=True))
        # Labels and masks are the input's: a set that another tool enhanced may have none.
        before = self.partners["input"]
        known = before.table.loc[[self._positions["input"][name] for name in table["id"]]]
        met = table["id"].isin(self._seen).to_numpy()
        rows: list[dict[Any, Any]] = []
        for position, row in known[~met].iterrows():
            assert isinstance(position, int)
            versions, fov = self._versions(row["id"])
            kinds = [kind for kind in before.annotations if row[f"has_{kind}"]]
            masks = {kind: before.annotation(kind, position) for kind in kinds}
            rows.append(
                {
                    **row[["id", "patient", "split", "quality", "dr_grade"]].to_dict(),
                    "patient_known": row.get("patient_known", True),
                    "degraded": "degradation" in row or "reference" in versions,
                    **self._grades([versions[name] for name in VERSIONS]),
                    **measure_photograph(versions, fov, masks),
                }
            )
        return pd.DataFrame(rows)

    def _grades(self, images: list[np.ndarray]) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        for name, grader in self.graders.items():
            for version, odds in zip(VERSIONS, grader.probabilities(images), strict=True):
                chances = dict(zip(grader.classes, odds.tolist(), strict=True))
                if name == "quality_grader":
                    columns[f"graded_{version}"] = grader.classes[odds.argmax()]
                    columns[f"p_good_{version}"] = chances.get(GOOD, 0.0)
                else:
                    columns |= {f"p_dr{label}_{version}": p for label, p in chances.items()}
        return columns

    def conclude(self) -> dict[str, Any]:
        rows = pd.concat([pd.DataFrame(), *self.measured()], ignore_index=True)
        left_out = len(self.source.table) - len(rows)
        unlisted = run_notes(self.runs.values(), self.options.other_cohort)
        if not len(rows):
            raise UserError(
                f"All {left_out:,} images of {self.source.path} are of patients that the enhancer "
                "or a grader was fitted or selected on, or may have been.\n"
                + "\n".join(unlisted or ["Enhance and assess test patients: --where split=test."])
            )
        notes = [
            f"Scored on {len(rows):,} images of {rows['patient'].nunique():,} patients. Left out, "
            f"since a model was fitted or selected on their patient or a duplicate: {left_out:,}.",
            *unknown_patients_notes([rows]),
        ]
        if SEEN_BY_ENHANCER not in self.source.table:
            notes.append("`enhance` did not make this set, so its training patients are unknown.")
        dr_grader = self.graders.get("dr_grader")
        measures = summarise(rows, dr_grader.classes if dr_grader else ())
        write_csv(self.out / TABLE, rows)
        write_enhancement_report(
            self.out / REPORT, rows, measures, notes, lambda name: self._versions(name)[0]
        )
        return {
            "kind": "enhancement assessment",
            "images": len(rows),
            "left_out": left_out,
            "measures": measures,
            "summary": [*notes, *(text for _, text in enhancement_verdicts(measures))],
        }
