"""`generate`: sample a synthetic set from a trained generative model."""

import math
import os
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from hpc_retina.cluster.jobs import Recipe
from hpc_retina.cluster.launch import launch
from hpc_retina.cluster.outputs import SetJob
from hpc_retina.errors import UserError, suggest
from hpc_retina.store.runs import SCREEN, Run
from hpc_retina.store.sets import finish_set
from hpc_retina.store.shards import Chunk, deflate, open_shard, write_shard
from hpc_retina.store.tables import UNKNOWN, class_name, split_of
from hpc_retina.tasks.synthesis.config import GenerateSettings
from hpc_retina.tasks.synthesis.memorisation import Screen
from hpc_retina.tasks.synthesis.model import GenerativeModel, class_cycle
from hpc_retina.tasks.synthesis.screening import ScreenedModel
from hpc_retina.training.devices import pick_device, thread_map
from hpc_retina.training.models import model_of

_BATCH_PIXELS = {"cpu": 2**18, "cuda": 2**20}
_LARGEST_BATCH = 256
_ROW_BYTES = 500  # the mask, the columns and HDF5's index
MAX_SHARDS = 100_000


def generate(run: str | Path, **options: Any) -> Path:
    """Generate `count` images from `run` into the set `out`. Keywords are the command's flags."""
    return launch(GenerateJob(GenerateSettings.check({"run": run, **options})))


@dataclass
class GenerateJob(SetJob):
    """Generates a synthetic set. Each shard holds a fixed range of image numbers."""

    options: GenerateSettings

    command = "generate"
    uses_torch = True

    @cached_property
    def run(self) -> Run:
        return Run(self.options.run)

    @cached_property
    def model(self) -> GenerativeModel:
        return model_of(self.run, GenerativeModel)

    @cached_property
    def _class_cycle(self) -> list[int]:
        return class_cycle(self._weights(self.model))

    @cached_property
    def _screened_model(self) -> ScreenedModel:
        """Only workers load the screen, which can take gigabytes."""
        options, device = self.options, pick_device(exact=True)
        screen = Screen.load(self.run.path / SCREEN, device) if options.screen else None
        screened = ScreenedModel(
            self.model.to(device), screen, options.seed, self._class_cycle, options.screen_poses
        )
        screened.check()
        return screened

    def _weights(self, model: GenerativeModel) -> dict[int, float]:
        mix = self.options.mix
        if not mix:
            return dict(enumerate(model.counts or [1]))
        if not model.condition:
            raise UserError(
                f"--mix needs classes, and {self.run.path} was trained without any.\n"
                "Train with --condition, such as --condition dr_grade."
            )
        if mix == "equal":
            return dict.fromkeys(range(len(model.classes)), 1)
        names = {class_name(model.condition, c).lower(): at for at, c in enumerate(model.classes)}
        places = {str(label).lower(): at for at, label in enumerate(model.classes)} | names
        if name := next((name for name in mix if name not in places), None):
            raise UserError(
                f"--mix: the model learnt no {model.condition} {name}. {suggest(name, names)}"
            )
        weights = {places[name]: weight for name, weight in mix.items()}
        if len(weights) < len(mix) or not any(weights.values()):
            raise UserError("--mix: give each class once, and at least one a weight above 0.")
        return weights

    def settings(self) -> dict[str, Any]:
        if self.shard_count() > MAX_SHARDS:
            raise UserError(
                f"That makes {self.shard_count():,} shards, and the limit is {MAX_SHARDS:,}. "
                "Raise --shard-size."
            )
        return super().settings()

    def inputs(self) -> dict[str, Any]:
        self._weights(self.model)  # refuses another kind of model, and a --mix that does not fit
        if self.options.screen and not (self.run.path / SCREEN).exists() and not self.finished():
            raise UserError(
                f"{self.run.path} has no {SCREEN}, so copies of patients cannot be found.\n"
                "Generate where the whole run is, or pass --no-screen and treat the set as "
                "patient data."
            )
        return {"model": self.run.identity}

    def shard_count(self) -> int:
        return math.ceil(self.options.count / self.options.shard_size)

    def plan(self) -> list[str]:
        generating = f"Generating {self.options.count:,} images from {self.options.run}."
        return [generating, *self.run.manifest["warnings"]]

    def estimate(self) -> tuple[int, int]:
        """From a few images, since gzip saves much on smooth ones and little on noisy ones."""
        images = self.model.sample(range(8))
        packed = np.mean([len(deflate(image.tobytes())) for image in images])
        return round(self.options.count * (packed + _ROW_BYTES)), self.shard_count() + 5

    def make(self, index: int, path: Path) -> None:
        options, screened = self.options, self._screened_model
        model = screened.model
        numbers = range(options.count)[index * options.shard_size :][: options.shard_size]
        batch_size = min(max(1, _BATCH_PIXELS[model.device.type] // model.size**2), _LARGEST_BATCH)
        batches = (numbers[at : at + batch_size] for at in range(0, len(numbers), batch_size))
        with write_shard(path, model.size, gzip=True) as shard:

            def draw(batch: range) -> list[tuple[list[Chunk], dict[str, Any]]]:
                return [
                    (shard.pack(image, mask), {**self._row(number), "redraws": redraws})
                    for number, image, mask, redraws in zip(
                        batch, *screened.generate(batch), strict=True
                    )
                ]

            with closing(thread_map(draw, batches)) as drawn:
                for chunks, row in chain.from_iterable(drawn):
                    shard.add_packed(chunks, row)

    def _row(self, number: int) -> dict[str, Any]:
        # Model and seed are in the id so that two synthetic sets never seem to share a patient.
        name = f"synthetic-{self.run.identity[:8]}-{self.options.seed}-{number:08}"
        row = {"id": name, "patient": name, "split": split_of(name)}
        model, (label,) = self.model, self._screened_model.labels([number])
        drawn = {model.condition: model.classes[label]} if model.condition else {}
        return {**row, "quality": UNKNOWN, "dr_grade": UNKNOWN, **drawn}

    def finish(self, recipe: Recipe) -> None:
        redrawn = 0
        for shard in self.parts():
            with open_shard(shard) as file:
                redrawn += int(np.count_nonzero(file["redraws"]))
        note = "Not screened: these images may be near-copies of patients' photographs."
        if self.options.screen:
            note = f"Images redrawn for being near-copies of a training image: {redrawn:,}."
        origin = {
            "run": os.path.relpath(self.run.path.resolve(), self.out.resolve()),
            "model": self.run.identity,
            "condition": self.model.condition,
            "redrawn": redrawn,
        }
        finish_set(self.out, self.parts(), recipe, synthetic=origin, notes=[note])
