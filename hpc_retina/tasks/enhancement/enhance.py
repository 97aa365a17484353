"""`enhance`: a set's photographs through a trained enhancer."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hpc_retina.cluster.launch import launch
from hpc_retina.metrics.leakage import SEEN_BY_ENHANCER, SeenPatients
from hpc_retina.store.runs import Run
from hpc_retina.store.sets import ImageSet
from hpc_retina.tasks.apply import DerivedSetJob
from hpc_retina.tasks.enhancement.config import EnhanceSettings
from hpc_retina.tasks.enhancement.inference import enhance_photograph
from hpc_retina.tasks.enhancement.networks import Enhancer
from hpc_retina.training.devices import pick_device
from hpc_retina.training.models import model_of


def enhance(run: str | Path, **options: Any) -> Path:
    """Enhance the set `data` into the set `out`. Keywords are the command's flags."""
    return launch(EnhanceJob(EnhanceSettings.check({"run": run, **options})))


@dataclass
class EnhanceJob(DerivedSetJob):
    options: EnhanceSettings

    command = "enhance"
    uses_torch = True

    @cached_property
    def source(self) -> ImageSet:
        return ImageSet(self.options.data, self.options.where)

    @cached_property
    def run(self) -> Run:
        return Run(self.options.run, methods=["enhancer"])

    @cached_property
    def model(self) -> Enhancer:
        return model_of(self.run, Enhancer).to(pick_device(exact=True))

    @cached_property
    def _seen(self) -> SeenPatients:
        return SeenPatients(self.source, [self.run])

    def upstream(self) -> list[Path]:
        return [self.options.run, self.options.data]

    def settings(self) -> dict[str, Any]:
        return self.options.recorded("run", "data")

    def inputs(self) -> dict[str, Any]:
        return {"model": self.run.identity, "data": self.source.identity}

    def plan(self) -> list[str]:
        return [*super().plan(), *self.run.seen_notes()]

    def rows(self, shard: int) -> pd.DataFrame:
        table = super().rows(shard)
        return table.assign(**{SEEN_BY_ENHANCER: self._seen.among(table)})

    def change(
        self, image: np.ndarray, mask: np.ndarray, row: Mapping[str, Any]
    ) -> tuple[np.ndarray, Mapping[str, Any]]:
        return enhance_photograph(self.model, image, mask), {}
