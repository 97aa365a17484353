"""`degrade`: a set's photographs, degraded reproducibly."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpc_retina.cluster.launch import launch
from hpc_retina.errors import UserError
from hpc_retina.tasks.apply import Batch, DerivedSetJob, Outputs, ReadsSet
from hpc_retina.tasks.enhancement.config import DegradeSettings
from hpc_retina.tasks.enhancement.degradation import degrade_photograph


def degrade(**options: Any) -> Path:
    """Degrade the set `data` into the set `out`. Keywords are the command's flags."""
    return launch(DegradeJob(DegradeSettings.check(options)))


@dataclass
class DegradeJob(ReadsSet, DerivedSetJob):
    """Degrades every photograph of a set, and records the parameters in its row."""

    options: DegradeSettings

    command = "degrade"

    def inputs(self) -> dict[str, Any]:
        if "degradation" in self.source.shard_table(next(iter(self.source.shard_counts))):
            raise UserError(
                f"{self.options.data} has been degraded before, and a second degradation would "
                "overwrite the record of the first.\nDegrade the original set."
            )
        return {"data": self.source.identity}

    def transform(self, batch: Batch) -> Outputs:
        kind, images = self.options.kind, []
        columns: dict[str, list[Any]] = defaultdict(list)
        for image, mask, name in zip(batch.images, batch.masks, batch.rows["id"], strict=True):
            degraded, parameters = degrade_photograph(image, mask, kind, name, self.options.seed)
            images.append(degraded)
            columns["degradation"].append(kind)
            for parameter, value in parameters.items():
                columns[f"degradation_{parameter}"].append(value)
        return Outputs(images, columns=columns)
