"""`segment`: masks for photographs, or layer boundaries for OCT scans."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpc_retina.cluster.launch import launch
from hpc_retina.ingest.sources import Entry
from hpc_retina.metrics.leakage import run_notes
from hpc_retina.registry import method_names, method_spec, resolve
from hpc_retina.store.formats import read_versioned
from hpc_retina.store.manifests import SET, read_recipe
from hpc_retina.tasks.apply import Batch, Outputs, PredictedSetJob
from hpc_retina.tasks.files import FilesJob, Row
from hpc_retina.tasks.segmentation.config import SEEN_BY_SEGMENTER, SegmentSettings
from hpc_retina.tasks.segmentation.model import Segmenter
from hpc_retina.tasks.source_photograph import SourceFile

_MASK_BYTES = 100_000


def segment(run: str | Path, **options: Any) -> Path:
    """Segment a set, or files of photographs, into `out`. Keywords are the command's flags."""
    checked = SegmentSettings.check({"run": run, **options})
    if checked.files:
        return launch(SegmentFilesJob(checked))
    if _is_for_oct(checked.run, checked.set_path):
        return launch(resolve("tasks.oct_layers.segment:SegmentLayersJob")(checked))
    return launch(SegmentPhotographsJob(checked))


def _is_for_oct(run: Path, data: Path) -> bool:
    """The set decides. If a queued job is still to make it, the run does."""
    if (data / SET).is_file():
        return bool(read_versioned(data / SET, "set")["kind"] != "images")
    if not run.is_dir():
        return run.suffix.lower() == ".mat"
    recipe = read_recipe(run)
    method = recipe["settings"].get("method") if recipe else None
    return method in method_names() and method_spec(str(method)).config.modality == "oct"


@dataclass
class SegmentPhotographsJob(PredictedSetJob[Segmenter]):
    """Adds a model's masks to a set of photographs, beside any that another model predicted."""

    options: SegmentSettings

    command = "segment"
    capability = Segmenter
    batch_pixels = 2**21

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "modality": "fundus"}

    def prediction_names(self) -> list[str]:
        return self.model.masks

    def plan(self) -> list[str]:
        masks = f"Segmenting {', '.join(self.model.masks)} at {self.model.size} px."
        return [*super().plan(), masks, *run_notes([self.run], self.options.other_cohort)]

    def summary(self) -> list[str]:
        lines, size = super().summary(), self.model.size
        if self.source.size < size:
            lines.append(
                f"The model works at {size} px and the set has only {self.source.size}, so it "
                f"misses small structures. To find them, ingest with --size {size}."
            )
        return lines

    def transform(self, batch: Batch) -> Outputs:
        seen = self.seen_patients.among(batch.rows)
        if SEEN_BY_SEGMENTER in batch.rows:
            seen = seen | batch.rows[SEEN_BY_SEGMENTER].to_numpy(bool)
        predictions = self.model_on_device.predict(batch.images, batch.masks)
        return Outputs(predictions=predictions, columns={SEEN_BY_SEGMENTER: seen.tolist()})


@dataclass
class SegmentFilesJob(FilesJob[Segmenter]):
    """Writes each mask of each photograph as a PNG file on the photograph's own pixel grid."""

    options: SegmentSettings

    command = "segment"
    capability = Segmenter

    def output_bytes(self, entry: Entry) -> int:
        return _MASK_BYTES * len(self.model.masks)

    def process(self, photo: SourceFile) -> Row:
        for name, levels in self.model_on_device.predict_crop(photo).items():
            photo.write_mask(name, levels)
        return {}
