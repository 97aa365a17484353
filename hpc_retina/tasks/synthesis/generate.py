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
from hpc_retina.errors import UserError
from hpc_retina.store.runs import SCREEN, Run
from hpc_retina.store.sets import PREVIEW_BYTES, finish_set
from hpc_retina.store.shards import Chunk, deflate, open_shard, write_shard
from hpc_retina.store.tables import UNKNOWN, split_of
from hpc_retina.tasks.synthesis.config import GenerateSettings
from hpc_retina.tasks.synthesis.memorisation import Screen
from hpc_retina.tasks.synthesis.model import GenerativeModel, Samples, class_cycle
from hpc_retina.tasks.synthesis.screening import ScreenedModel
from hpc_retina.training.devices import pick_device, thread_map
from hpc_retina.training.models import model_of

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
        weights = {model.label_of(name): weight for name, weight in mix.items()}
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
        samples = self.model.sample(range(8), with_labels=True)
        packed = np.mean([len(deflate(image.tobytes())) for image in samples.pictures])
        masks = sum(len(deflate(planes[0].tobytes())) for planes in samples.masks.values())
        size = round(self.options.count * (packed + masks + _ROW_BYTES)) + PREVIEW_BYTES
        return size, self.shard_count() + 5

    def make(self, index: int, path: Path) -> None:
        options, screened = self.options, self._screened_model
        model = screened.model
        numbers = range(options.count)[index * options.shard_size :][: options.shard_size]
        batch_size = model.batch_size()
        batches = (numbers[at : at + batch_size] for at in range(0, len(numbers), batch_size))
        with write_shard(path, model.size, annotations=model.mask_names, gzip=True) as shard:

            def draw(batch: range) -> list[tuple[list[Chunk], dict[str, Any]]]:
                samples, redraws = screened.generate(batch)
                packed = []
                for at, number in enumerate(batch):
                    masks = {name: planes[at] for name, planes in samples.masks.items()}
                    row = {**self._row(number, samples, at), "redraws": redraws[at]}
                    packed.append(
                        (shard.pack(samples.pictures[at], samples.fields[at], masks), row)
                    )
                return packed

            with closing(thread_map(draw, batches)) as drawn:
                for chunks, row in chain.from_iterable(drawn):
                    shard.add_packed(chunks, row)

    def _row(self, number: int, samples: Samples, at: int) -> dict[str, Any]:
        # Model and seed are in the id so that two synthetic sets never seem to share a patient.
        name = f"synthetic-{self.run.identity[:8]}-{self.options.seed}-{number:08}"
        row: dict[str, Any] = {"id": name, "patient": name, "split": split_of(name)}
        row = {**row, "quality": UNKNOWN, "dr_grade": UNKNOWN}
        if self.model.condition:
            row[self.model.condition] = samples.classes[at]
        if samples.laterality:
            row["laterality"] = samples.laterality[at]
        return row | {f"has_{name}": True for name in samples.masks}

    def finish(self, recipe: Recipe) -> None:
        redrawn = 0
        for shard in self.parts():
            with open_shard(shard) as file:
                redrawn += int(np.count_nonzero(file["redraws"]))
        note = "Not screened: these images may be near-copies of patients' photographs."
        if self.options.screen:
            note = f"Images redrawn for being near-copies of a training image: {redrawn:,}."
        trained = self.run.manifest
        origin = {
            "run": os.path.relpath(self.run.path.resolve(), self.out.resolve()),
            "model": self.run.identity,
            "condition": self.model.condition,
            "redrawn": redrawn,
            "screen_poses": self.options.screen and self.options.screen_poses,
            "training": {
                "method": trained["method"],
                "images_seen": trained["model_images"],
                "images": trained.get("train_images"),
                "patients": trained.get("train_patients"),
                "fine_tuned": bool(trained["recipe"]["inputs"].get("init")),
                "warnings": trained["warnings"],
            },
        }
        finish_set(self.out, self.parts(), recipe, synthetic=origin, notes=[note])
