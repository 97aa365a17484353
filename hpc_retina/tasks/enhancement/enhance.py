"""`enhance`: apply a trained enhancer to a set, or to files of photographs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpc_retina.cluster.launch import launch
from hpc_retina.ingest.export import ENHANCED_NOTE
from hpc_retina.metrics.leakage import SEEN_BY_ENHANCER, run_notes
from hpc_retina.store.shards import open_shard, read_columns
from hpc_retina.tasks.apply import AppliesRun, Batch, DerivedSetJob, Outputs
from hpc_retina.tasks.enhancement.config import EnhanceSettings
from hpc_retina.tasks.enhancement.inference import (
    CHANGE_COLUMN,
    enhance_in_place,
    enhance_photograph,
)
from hpc_retina.tasks.enhancement.networks import Enhancer
from hpc_retina.tasks.files import FilesJob, Row, SourceFile


def enhance(run: str | Path, **options: Any) -> Path:
    """Enhance the set `data`, or `files`, into `out`. Keywords are the command's flags."""
    checked = EnhanceSettings.check({"run": run, **options})
    return launch(EnhanceFilesJob(checked) if checked.files else EnhanceJob(checked))


@dataclass
class EnhanceJob(AppliesRun[Enhancer], DerivedSetJob):
    """Enhances every photograph of a set."""

    options: EnhanceSettings

    command = "enhance"
    capability = Enhancer

    def plan(self) -> list[str]:
        return [*super().plan(), *run_notes([self.run], self.options.other_cohort)]

    def prepare(self) -> None:
        """An unfinished set may have shards from before the safeguards, which are made again."""
        super().prepare()
        if self.read_manifest():
            return
        for path in self.out.glob("shards/*.h5"):  # not `parts`: the input may still be queued
            with open_shard(path) as shard:
                is_current = CHANGE_COLUMN in read_columns(shard)
            if not is_current:
                path.unlink()

    def transform(self, batch: Batch) -> Outputs:
        model, strength = self.model_on_device, self.options.strength
        pairs = zip(batch.images, batch.masks, strict=True)
        images, changes = zip(
            *(enhance_photograph(model, *p, strength) for p in pairs), strict=True
        )
        columns: dict[str, list[Any]] = {
            name: [change.columns[name] for change in changes] for name in changes[0].columns
        }
        columns[SEEN_BY_ENHANCER] = self.seen_patients.among(batch.rows).tolist()
        return Outputs(images, columns=columns)


@dataclass
class EnhanceFilesJob(FilesJob[Enhancer]):
    """Enhances photographs at their own size, and writes each under its own name."""

    options: EnhanceSettings

    command = "enhance"
    capability = Enhancer

    def process(self, photo: SourceFile) -> Row:
        change = enhance_in_place(self.model_on_device, photo, self.options.strength)
        photo.write_picture(photo.image, ENHANCED_NOTE)
        return change.columns
