"""`grade`: a class for every photograph, and scores on the patients that the model has not seen."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hpc_retina.builtin import display_name
from hpc_retina.cluster.launch import launch
from hpc_retina.cluster.outputs import METRICS, REPORT, TableJob, write_rows
from hpc_retina.errors import UserError
from hpc_retina.ingest.fundus.reading import read_photograph
from hpc_retina.ingest.sources import Reader
from hpc_retina.store.formats import write_versioned
from hpc_retina.store.pictures import thumbnail
from hpc_retina.store.runs import Run
from hpc_retina.store.sets import ImageSet
from hpc_retina.store.shards import open_shard, read_columns
from hpc_retina.store.tables import PREDICTED, labelled, write_csv
from hpc_retina.tasks.apply import AppliesRun, Batch, Outputs, PredictedSetJob, read_batches
from hpc_retina.tasks.comparison.results import SCORED
from hpc_retina.tasks.files import FilesJob, Row
from hpc_retina.tasks.grading.config import GradeSettings
from hpc_retina.tasks.grading.networks import Grader
from hpc_retina.tasks.grading.report import PICTURE_PX, Predictions, write_grading_report
from hpc_retina.tasks.grading.scores import Scores
from hpc_retina.tasks.source_photograph import SourceFile, SourcePhotograph

GRADES = "grades.csv"
_IDENTIFYING = ("id", "patient", "patient_known", "fingerprint", "split")
_BATCH = 16


def grade(run: str | Path, **options: Any) -> Path:
    """Grade the set `data`, or `files`, into the folder `out`. Keywords are the command's flags."""
    checked = GradeSettings.check({"run": run, **options})
    if checked.files:
        return launch(GradeFilesJob(checked))
    return launch(GradedSetJob(checked) if checked.save_set else GradeJob(checked))


def check_size(run: Run, images: ImageSet) -> None:
    """Enlarged images look blurred to a grader, which would call them poor."""
    if images.size < (size := run.manifest["size"]):
        raise UserError(
            f"{images.path} holds {images.size} px images, and the grader "
            f"{display_name(run.path)} was trained at {size} px.\n"
            f"Ingest with --size {size}, or train a grader with --size {images.size}."
        )


def _grades(
    model: Grader, images: Sequence[np.ndarray], fields: Sequence[np.ndarray]
) -> pd.DataFrame:
    """The columns `predicted` and `p_<class>`."""
    probabilities = model.probabilities(images, fields)
    grades = pd.DataFrame(probabilities, columns=[f"p_{name}" for name in model.class_names])
    grades.insert(0, "predicted", np.array(model.classes)[probabilities.argmax(axis=1)])
    return grades


class _GradesSet(AppliesRun[Grader]):
    """What the jobs that grade a set share: the table, the scores and the report."""

    command = "grade"
    capability = Grader

    def check(self, model: Grader) -> None:
        check_size(self.run, self.source)

    def write_results(self, shards: Iterable[pd.DataFrame]) -> dict[str, Any]:
        """`shards` hold the `_grades` of each shard of the source. Returns the facts to record."""
        source, model, predictions = self.source, self.model, Predictions(self.model)
        with_labels = []

        def pieces() -> Iterator[pd.DataFrame]:
            for shard, grades in zip(source.shard_counts, shards, strict=True):
                table = source.shard_table(shard)
                grades = grades.set_axis(table.index)
                predictions.add(grades, table["id"])
                if model.target in table and (used := labelled(table[model.target])).any():
                    people = table.filter(items=_IDENTIFYING).assign(label=table[model.target])
                    with_labels.append(people.join(grades)[used])
                yield table[["id"]].join(grades)

        write_csv(self.out / GRADES, pieces())
        summary = [f"{self.out / GRADES}: {predictions.describe()}", *predictions.warnings()]
        scores = Scores(model, pd.concat(with_labels), self.seen_patients) if with_labels else None
        if scores:
            write_versioned(self.out / METRICS, "result", scores.metrics)
            write_rows(self.out / SCORED, scores.rows)
            summary += scores.summary()
        pictures = {at: thumbnail(source.image(at), PICTURE_PX) for at in predictions.shown()}
        write_grading_report(self.out / REPORT, predictions, pictures, scores)
        return {"kind": "grading", "count": predictions.total, "summary": summary}


@dataclass
class GradeJob(_GradesSet, TableJob):
    """Grades a set into a table and a report."""

    options: GradeSettings

    manifest = "grading.json"

    def sources(self) -> list[ImageSet]:
        return [self.source]

    def measure(self, source: int, shard: int) -> pd.DataFrame:
        batches = read_batches(self.source, shard, _BATCH)
        return pd.concat(_grades(self.model_on_device, [*b.images], [*b.masks]) for b in batches)

    def conclude(self) -> dict[str, Any]:
        return self.write_results(self.measured())


@dataclass
class GradedSetJob(_GradesSet, PredictedSetJob[Grader]):
    """Also copies the set, with the columns `predicted_<target>` and `predicted_<target>_p_*`."""

    options: GradeSettings

    @property
    def _columns(self) -> dict[str, str]:
        """The set's name for each column of `_grades`."""
        column = PREDICTED + self.model.target
        names = [f"p_{name}" for name in self.model.class_names]
        return {"predicted": column} | {
            name: f"{column}_{name}".replace("/", "_") for name in names
        }

    def transform(self, batch: Batch) -> Outputs:
        grades = _grades(self.model_on_device, [*batch.images], [*batch.masks])
        return Outputs(columns={new: grades[old].tolist() for old, new in self._columns.items()})

    def conclude(self) -> list[str]:
        results = self.write_results(map(self._stored_grades, self.parts()))
        return [
            *results["summary"],
            f"The predictions are the column {self._columns['predicted']}.",
        ]

    def _stored_grades(self, shard: Path) -> pd.DataFrame:
        with open_shard(shard) as file:
            return read_columns(file)[list(self._columns.values())].set_axis(
                list(self._columns), axis=1
            )

    def summary(self) -> list[str]:
        return [*super().summary(), f"Report: {self.out / REPORT}"]


@dataclass
class GradeFilesJob(FilesJob[Grader]):
    """Grades the photographs of `--files`."""

    options: GradeSettings

    command = "grade"
    capability = Grader
    table = GRADES

    def decode_size(self) -> int:
        return self.model.size

    def process(self, photo: SourceFile) -> Row:
        model = self.model_on_device
        image, fov = model.crop(photo)
        row: dict[Any, Any] = _grades(model, [image], [fov]).to_dict("records")[0]
        name = model.class_names[model.classes.index(row["predicted"])]
        return {"predicted": row["predicted"], "predicted_name": name, **row}

    def conclude(self) -> list[str]:
        predictions = Predictions(self.model)
        for rows in self.rows():
            predictions.add(rows, rows["source"])
        shown = {self.listing.images[number]: number for number in predictions.shown()}
        pictures = {}
        with closing(Reader()) as reader:
            for entry, data in reader.in_order(list(shown)):
                if isinstance(data, bytes):
                    photograph, field = read_photograph(data, PICTURE_PX)
                    pictures[shown[entry]] = SourcePhotograph(photograph.image, field).crop(
                        PICTURE_PX
                    )[0]
        write_grading_report(self.out / REPORT, predictions, pictures, None)
        return [
            f"Predicted {predictions.describe()}",
            *predictions.warnings(),
            f"Report: {self.out / REPORT}",
        ]
