"""`grade`: a class for every image of a set, and scores on patients that the model never met."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hpc_retina.cluster.launch import launch
from hpc_retina.cluster.outputs import METRICS, REPORT, TableJob
from hpc_retina.errors import UserError
from hpc_retina.metrics.bootstrap import by_patient
from hpc_retina.metrics.classification import Agreement
from hpc_retina.report.wording import interval, title
from hpc_retina.store.formats import write_versioned
from hpc_retina.store.runs import Run
from hpc_retina.store.sets import ImageSet, unknown_patients_notes
from hpc_retina.store.tables import class_name, labelled, write_csv
from hpc_retina.tasks.apply import AppliesRun, read_batches
from hpc_retina.tasks.grading.config import GradeSettings
from hpc_retina.tasks.grading.networks import Grader
from hpc_retina.tasks.grading.report import write_grading_report

GRADES = "grades.csv"
_BATCH = 16


def grade(run: str | Path, **options: Any) -> Path:
    """Grade the set `data` into the folder `out`. Keywords are the command's flags."""
    return launch(GradeJob(GradeSettings.check({"run": run, **options})))


def check_size(run: Run, images: ImageSet) -> None:
    """Enlarged images look blurred to a grader, which would call them poor."""
    if images.size < run.manifest["size"]:
        raise UserError(
            f"{images.path} holds {images.size} px images, and the grader {run.path} was trained "
            f"at {run.manifest['size']} px.\n"
            f"Ingest at that size, or train with --size {images.size}."
        )


@dataclass
class GradeJob(AppliesRun[Grader], TableJob):
    options: GradeSettings

    command = "grade"
    capability = Grader
    manifest = "grading.json"

    @property
    def _names(self) -> list[str]:
        return [class_name(self.model.target, label) for label in self.model.classes]

    def check(self, model: Grader) -> None:
        check_size(self.run, self.source)

    def sources(self) -> list[ImageSet]:
        return [self.source]

    def measure(self, source: int, shard: int) -> pd.DataFrame:
        table = self.source.shard_table(shard)
        batches = read_batches(self.source, shard, _BATCH)
        odds = np.concatenate([self.model_on_device.probabilities([*b.images]) for b in batches])
        return pd.DataFrame(
            {
                "id": table["id"].to_numpy(),
                "predicted": np.array(self.model.classes)[odds.argmax(axis=1)],
                **{f"p_{name}": odds[:, index] for index, name in enumerate(self._names)},
            }
        )

    def conclude(self) -> dict[str, Any]:
        target, classes = self.model.target, self.model.classes
        met, found = self.seen_patients, Counter[Any]()
        known: list[pd.DataFrame] = []

        def pieces() -> Iterator[pd.DataFrame]:
            for shard, rows in zip(self.source.shard_counts, self.measured(), strict=True):
                table = self.source.shard_table(shard).reset_index(drop=True)
                found.update(rows["predicted"])
                if target in table and (used := labelled(table[target])).any():
                    people = table.filter(
                        items=["patient", "patient_known", "fingerprint", "split"]
                    )
                    people = people.assign(label=table[target], met=met.among(table))
                    known.append(people.join(rows.filter(regex="^p_"))[used])
                yield rows

        write_csv(self.out / GRADES, pieces())
        counts = {name: found[label] for name, label in zip(self._names, classes, strict=True)}
        predicted = ", ".join(f"{count:,} {name}" for name, count in counts.items())
        summary = [f"{self.out / GRADES}: {target} of {found.total():,} images ({predicted})."]
        metrics = None
        if known:
            metrics = self._score(pd.concat(known))
            write_versioned(self.out / METRICS, "result", metrics)
            summary += metrics["notes"]
            summary += [f"{title(n)}: {interval(e)}" for n, e in metrics["scores"].items()]
        write_grading_report(self.out / REPORT, target, counts, metrics)
        return {"kind": "grading", "count": found.total(), "summary": summary}

    def _score(self, rows: pd.DataFrame) -> dict[str, Any]:
        model, met, table = self.model, rows["met"], rows[~rows["met"]]
        facts = {
            "target": model.target,
            "images": len(table),
            "patients": table["patient"].nunique(),
            "left_out": int(met.sum()),
        }
        notes = [
            f"Scored on {len(table):,} labelled images of {facts['patients']:,} patients.",
            *self.seen_patients.notes(rows),
            *unknown_patients_notes([table]),
        ]
        if not len(table):
            return {**facts, "notes": notes, "scores": {}}
        odds = table[[f"p_{name}" for name in self._names]].to_numpy()
        agreement = Agreement(table["label"].tolist(), odds, model.classes)
        if unlearnt := [label for label in agreement.classes if label not in model.classes]:
            notes.append(f"The grader never learnt {unlearnt}; those images count as errors.")
        return {
            **facts,
            "notes": notes,
            "scores": by_patient(table["patient"], agreement.scores),
            "classes": [class_name(model.target, label) for label in agreement.classes],
            "confusion": agreement.confusion().tolist(),
        }
