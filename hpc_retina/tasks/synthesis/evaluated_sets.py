"""The sets of a synthesis assessment, and the real images that it is fair to measure them by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from hpc_retina.errors import UserError
from hpc_retina.metrics.leakage import SeenPatients
from hpc_retina.store.lineage import run_behind
from hpc_retina.store.runs import Run
from hpc_retina.store.sets import ImageSet, read_manifest
from hpc_retina.store.tables import describe_where, filtered_column
from hpc_retina.tasks.synthesis.comparison import FLOOR

Where = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class EvaluatedSet:
    """A synthetic set that is being assessed."""

    name: str
    images: ImageSet
    run: Run | None
    """The run that generated it, if that was found with its patient data."""

    @property
    def condition(self) -> str | None:
        """The column whose classes it was generated for."""
        return (self.images.manifest["synthetic"] or {}).get("condition")


def open_evaluated_sets(
    paths: Sequence[Path], where: Where, given: Sequence[Path]
) -> list[EvaluatedSet]:
    """Open the sets. A synthetic one is filtered only by the column that it was conditioned on."""
    offered = [Run(path) for path in given]
    evaluated_sets: list[EvaluatedSet] = []
    for number, path in enumerate(paths, 1):
        origin = read_manifest(path)["synthetic"]
        own = {
            key: values
            for key, values in where.items()
            if not origin or filtered_column(key) == origin["condition"]
        }
        taken = path.name in (FLOOR, *(other.name for other in evaluated_sets))
        name = f"{path.name} ({number})" if taken else path.name
        evaluated_sets.append(EvaluatedSet(name, ImageSet(path, own), run_behind(path, offered)))
    for run in offered:
        if not any(
            evaluated.run and evaluated.run.identity == run.identity for evaluated in evaluated_sets
        ):
            raise UserError(f"{run.path} generated none of these sets, or has no patient_data.")
    return evaluated_sets


def open_reference(
    path: Path, where: Where, evaluated_sets: Sequence[EvaluatedSet], other_cohort: bool
) -> tuple[ImageSet, pd.Index, list[str]]:
    """The set, the positions in it that may be scored, and sentences that say why."""
    known = [evaluated.run for evaluated in evaluated_sets if evaluated.run]
    notes = []
    if known:
        filters = [run.manifest["recipe"]["settings"]["where"] for run in known]
        free = {"quality", "dr_grade"} - set(map(filtered_column, where))
        labels = {key: values for key, values in filters[0].items() if filtered_column(key) in free}
        columns = ImageSet(path).table
        inherited = {
            name: values
            for name, values in labels.items()
            if all(other.get(name) == values for other in filters)
            and columns[filtered_column(name)].max() >= 0
        }
        where = {**inherited, **where}
        if inherited:
            notes.append(f"The reference is filtered as training was: {describe_where(inherited)}.")
    images = ImageSet(path, where)
    table, seen = images.table, SeenPatients(images, known, other_cohort)
    left_out = seen.among(table)
    notes += [f"The reference has {len(table):,} real images.", *seen.notes(table)]
    unknown = [evaluated.name for evaluated in evaluated_sets if not evaluated.run]
    if unknown and not other_cohort:
        left_out |= (table["split"] != "test").to_numpy()
        notes.append(
            f"The patients behind {', '.join(unknown)} are not known (see --runs), so only the "
            "reference's test split is used."
        )
    return images, table.index[~left_out], notes
