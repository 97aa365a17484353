"""`enhance`: a set's photographs through a trained enhancer."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpc_retina.cluster.launch import launch
from hpc_retina.metrics.leakage import SEEN_BY_ENHANCER, run_notes
from hpc_retina.tasks.apply import AppliesRun, Batch, DerivedSetJob, Outputs
from hpc_retina.tasks.enhancement.config import EnhanceSettings
from hpc_retina.tasks.enhancement.inference import enhance_photograph
from hpc_retina.tasks.enhancement.networks import Enhancer


def enhance(run: str | Path, **options: Any) -> Path:
    """Enhance the set `data` into the set `out`. Keywords are the command's flags."""
    return launch(EnhanceJob(EnhanceSettings.check({"run": run, **options})))


@dataclass
class EnhanceJob(AppliesRun[Enhancer], DerivedSetJob):
    """Enhances every photograph of a set."""

    options: EnhanceSettings

    command = "enhance"
    capability = Enhancer

    def plan(self) -> list[str]:
        return [*super().plan(), *run_notes([self.run], self.options.other_cohort)]

    def transform(self, batch: Batch) -> Outputs:
        pairs = zip(batch.images, batch.masks, strict=True)
        images = [enhance_photograph(self.model_on_device, image, mask) for image, mask in pairs]
        seen = self.seen_patients.among(batch.rows).tolist()
        return Outputs(images, columns={SEEN_BY_ENHANCER: seen})
