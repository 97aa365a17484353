"""`degrade`: a set's photographs, spoilt reproducibly."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hpc_retina.cluster.launch import launch
from hpc_retina.errors import UserError
from hpc_retina.store.sets import ImageSet
from hpc_retina.tasks.apply import DerivedSetJob
from hpc_retina.tasks.enhancement.config import DegradeSettings
from hpc_retina.tasks.enhancement.degradation import degrade_photograph


def degrade(**options: Any) -> Path:
    """Degrade the set `data` into the set `out`. Keywords are the command's flags."""
    return launch(DegradeJob(DegradeSettings.check(options)))


@dataclass
class DegradeJob(DerivedSetJob):
    options: DegradeSettings

    command = "degrade"

    @cached_property
    def source(self) -> ImageSet:
        return ImageSet(self.options.data, self.options.where)

    def upstream(self) -> list[Path]:
        return [self.options.data]

    def settings(self) -> dict[str, Any]:
        return self.options.recorded("data")

    def inputs(self) -> dict[str, Any]:
        if "degradation" in self.source.shard_table(next(iter(self.source.shard_counts))):
            raise UserError(
                f"{self.options.data} has been degraded before, and a second degradation would "
                "overwrite the record of the first.\nDegrade the original set."
            )
        return {"data": self.source.identity}

    def change(
        self, image: np.ndarray, mask: np.ndarray, row: Mapping[str, Any]
    ) -> tuple[np.ndarray, Mapping[str, Any]]:
        kind = self.options.kind
        degraded, parameters = degrade_photograph(image, mask, kind, row["id"], self.options.seed)
        columns = {f"degradation_{name}": value for name, value in parameters.items()}
        return degraded, {"degradation": kind, **columns}
