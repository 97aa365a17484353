"""`generate`: draw a synthetic set from a trained GAN or VAE."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from hpc_retina.cluster.launch import launch
from hpc_retina.errors import UserError
from hpc_retina.jobs.set_sweep import SetSweep
from hpc_retina.methods.devices import pick_device
from hpc_retina.methods.registry import model_of
from hpc_retina.methods.synthesis import Synthesiser, lit_area
from hpc_retina.settings.generate import GenerateSettings
from hpc_retina.store.runs import Run
from hpc_retina.store.sets import finish_set
from hpc_retina.store.shards import write_shard
from hpc_retina.store.splits import split_of
from hpc_retina.store.tables import UNKNOWN

_BATCH_PIXELS = {"cpu": 2**16, "cuda": 2**22}
MAX_SHARDS = 100_000


def generate(run: str | Path, **options: Any) -> Path:
    """Draw `count` images from `run` into the set `out`. Keywords are the command's flags."""
    return launch(Generation(GenerateSettings.check({"run": run, **options})))


@dataclass
class Generation(SetSweep):
    options: GenerateSettings

    command = "generate"
    uses_torch = True

    @cached_property
    def run(self) -> Run:
        return Run(self.options.run, methods=("gan", "vae"))

    @cached_property
    def model(self) -> Synthesiser:
        return model_of(self.run, Synthesiser).to(pick_device(exact=True))

    def upstream(self) -> Sequence[Path]:
        return [self.options.run]

    def settings(self) -> dict[str, Any]:
        if self.shard_count() > MAX_SHARDS:
            raise UserError(
                f"That makes {self.shard_count():,} shards, and the limit is {MAX_SHARDS:,}. "
                "Raise --shard-size."
            )
        return self.options.recorded("run")

    def inputs(self) -> dict[str, Any]:
        return {"model": self.run.identity}

    def shard_count(self) -> int:
        return math.ceil(self.options.count / self.options.shard_size)

    def plan(self) -> list[str]:
        return [f"Drawing {self.options.count:,} images from {self.options.run}."]

    def make(self, index: int, path: Path) -> None:
        options, model = self.options, self.model
        numbers = range(options.count)[index * options.shard_size :][: options.shard_size]
        batch_size = max(1, _BATCH_PIXELS[model.device.type] // model.size**2)
        with write_shard(path, model.size, gzip=True) as shard:
            for start in range(0, len(numbers), batch_size):
                batch = numbers[start : start + batch_size]
                images = model.sample(batch, options.seed)
                for number, image, mask in zip(batch, images, lit_area(images), strict=True):
                    shard.add(image, mask, self._row(number))

    def _row(self, number: int) -> dict[str, Any]:
        # Model and seed are in the id so that two synthetic sets never seem to share a patient.
        name = f"synthetic-{self.run.identity[:8]}-{self.options.seed}-{number:08}"
        return {
            "id": name,
            "patient": name,
            "split": split_of(name),
            "quality": UNKNOWN,
            "dr_grade": UNKNOWN,
        }

    def finish(self) -> None:
        finish_set(self.out, self.parts(), self.recipe(), synthetic=True)
