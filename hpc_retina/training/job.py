"""`train`: fit one method to one or more sets."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tomli_w

from hpc_retina.cluster.attempts import JOB, RECIPE, Attempt
from hpc_retina.cluster.jobs import DistributedJob, Job
from hpc_retina.cluster.launch import launch
from hpc_retina.cluster.recipes import pinned_inputs
from hpc_retina.cluster.staging import nearest
from hpc_retina.config.base import flag
from hpc_retina.errors import UserError, suggest
from hpc_retina.store import pretrained, runs
from hpc_retina.store.atomic import checksum, write_text
from hpc_retina.store.formats import read_versioned
from hpc_retina.store.trials import BEST
from hpc_retina.training import checkpoints
from hpc_retina.training.config import MethodConfig, TrainSettings
from hpc_retina.training.data import TrainingSets, choose_data, open_sets, seen_in
from hpc_retina.training.distributed import DistributedContext
from hpc_retina.training.loop import Observer, fit
from hpc_retina.training.method import TrainingData
from hpc_retina.training.models import METHODS
from hpc_retina.training.presets import config_class, resolve_config
from hpc_retina.training.report import write_training_report
from hpc_retina.training.state import TrainState

_GRID_BYTES_PER_PIXEL = 60  # some 40 pictures in a PNG file; the report holds up to five more


def train(method: str, **options: Any) -> Path:
    """Train `method` on the sets `data` into the run `out`. Keywords are the command's flags."""
    settings = config_class(method).model_fields
    known = {*settings, *TrainSettings.model_fields}
    for name in options.keys() - known:
        raise UserError(f"{flag(name)} is not a setting of {method}. {suggest(name, known)}")
    flags = {name: options.pop(name) for name in options.keys() & settings.keys()}
    checked = TrainSettings.check(options)
    pending = checked.config is not None and _being_written(checked.config)
    config = resolve_config(method, checked.preset, None if pending else checked.config, flags)
    weights = None if pending else config.pretrained()
    backbone = pretrained.fetch(weights) if weights else None
    return launch(TrainJob(checked, method, config, backbone, flags if pending else None))


def _being_written(config: Path) -> bool:
    """A search that is being extended still holds the best.toml of its shorter self."""
    maker = Attempt.newest(config.parent)
    return bool(maker and not maker.ended) and (config.name == BEST or not config.exists())


@dataclass
class TrainJob(DistributedJob):
    options: TrainSettings
    method: str
    config: MethodConfig
    backbone: Path | None
    flags: dict[str, Any] | None = None
    """Kept only while `config` lacks the file that --config names."""
    search: Job | None = None
    """The search of which this is a trial."""

    command = "train"

    @cached_property
    def sets(self) -> TrainingSets:
        """Work that has begun keeps to its images, although `ingest` has appended more."""
        sets = open_sets(self.config, list(map(nearest, self.options.data)), self.options.where)
        owner = self.search or self
        if not (owner.finished() or owner.made_nothing()):
            for one, identity in zip(sets, pinned_inputs(owner).get("data", ()), strict=False):
                one.go_back_to(identity)
        return sets

    def check_sets(self) -> None:
        """A worker opens them when it starts, which may be days after the job checked them."""
        if [one.identity for one in self.sets] != pinned_inputs(self.search or self)["data"]:
            raise UserError(
                f"{' or '.join(map(str, self.options.data))} changed while the job was running.\n"
                "Put back what it held and repeat the command, or choose a new --out."
            )

    @cached_property
    def chosen(self) -> tuple[TrainingData, list[str]]:
        """The data, and sentences that give its counts."""
        data, notes = choose_data(self.sets, self.config)
        data = replace(data, pretrained=self.backbone)
        notes += [
            f"What was appended to {one.path} since training began is left out."
            for one in self.sets
            if len(one.shards) < len(one.manifest["shards"])
        ]
        return data, notes + METHODS[self.method].check(self.config, data)

    @property
    def caption(self) -> str:
        return METHODS[self.method].caption

    def upstream(self) -> Sequence[Path]:
        file = self.options.config if self.unsettled() else None
        return [*self.options.data, *([file.parent] if file else [])]

    def unsettled(self) -> bool:
        return self.flags is not None

    def settle(self) -> None:
        if self.flags is None:
            return
        options = self.options
        self.config = resolve_config(self.method, options.preset, options.config, self.flags)
        self.flags = None
        if name := self.config.pretrained():  # `tune` has put it in the cache
            self.backbone = pretrained.fetch(name, download=False)

    def settings(self) -> dict[str, Any]:
        known = None if self.flags is None else set(self.flags)
        config = self.config.model_dump(mode="json", include=known, exclude={"backbone"})
        return {"method": self.method, "where": self.options.where, **config}

    def inputs(self) -> dict[str, Any]:
        inputs: dict[str, Any] = {"data": [images.identity for images in self.sets]}
        if self.backbone:
            inputs["backbone"] = checksum(self.backbone / pretrained.WEIGHTS)
        return inputs

    def recorded_recipe(self) -> dict[str, Any] | None:
        finished_once = (self.out / runs.MANIFEST).exists()
        return runs.read_manifest(self.out)["recipe"] if finished_once else None

    def finished(self) -> bool:
        recipe = self.recorded_recipe()
        long_enough = recipe is not None and recipe["settings"]["images"] >= self.config.images
        return long_enough and runs.model_intact(self.out)

    def may_differ(self) -> Collection[str]:
        """A run can be made longer, and one that is unfinished can be ended early."""
        recipe = self.recorded_recipe()
        return (
            ["images"] if not recipe or recipe["settings"]["images"] <= self.config.images else []
        )

    def made_nothing(self) -> bool:
        return not (
            self.saved_progress() or (self.out / runs.MODEL).exists() or self.recorded_recipe()
        )

    def check_workers(self, workers: int) -> None:
        if (batch_size := self._batch_size()) and workers > batch_size:
            raise UserError(
                f"{workers} workers cannot share a batch of {batch_size} images.\n"
                "Raise --batch-size, which is global, or lower --workers."
            )

    def _batch_size(self) -> int | None:
        """While a search runs, the one that its best.toml will have, if that is known."""
        if self.flags is None or "batch_size" in self.flags or not self.options.config:
            return self.config.batch_size
        pinned = self.options.config.parent / JOB / RECIPE
        settings = read_versioned(pinned)["settings"] if pinned.exists() else {}
        varied = [settings.get("searched", ()), *settings.get("baselines", {}).values()]
        return None if any("batch_size" in one for one in varied) else settings.get("batch_size")

    def prepare(self) -> None:
        if self.made_nothing():
            checkpoints.checkpoint_path(self.out, 0).unlink(missing_ok=True)
        write_text(self.out / runs.CONFIG, self.config_text())

    def config_text(self) -> str:
        """Every setting, as a file for --config."""
        settings = self.config.model_dump(mode="json", exclude_none=True)
        return tomli_w.dumps({"method": self.method, **settings})

    def weight_bytes(self) -> tuple[int, int]:
        """Of one checkpoint, with two optimiser slots for each weight, and of the model."""
        state = TrainState(METHODS[self.method](self.config, self.chosen[0]))
        learnt = sum(weight.nbytes for weight in state.method.parameters() if weight.requires_grad)
        checkpoint = sum(tensor.nbytes for tensor in state.networks.values()) + 2 * learnt
        return checkpoint, sum(tensor.nbytes for tensor in state.kept.state_dict().values())

    def estimate(self) -> tuple[int, int]:
        (checkpoint, model), grids = self.weight_bytes(), self.config.validations
        grid = _GRID_BYTES_PER_PIXEL * min(self.chosen[0].size, 256) ** 2
        return 2 * checkpoint + model + (grids + 7) * grid, grids + 15

    def plan(self) -> list[str]:
        if (self.out / runs.MODEL).exists() and not checkpoints.saved(self.out):
            raise UserError(
                f"{self.out} has a model but no checkpoint to continue from.\n"
                "Restore its checkpoints folder, or train into a new --out."
            )
        return [f"Training {self.method} for {self.config.images:,} images.", *self.chosen[1]]

    def progress(self) -> tuple[int, int]:
        return min(runs.images_seen(self.out), self.config.images), self.config.images

    def saved_progress(self) -> int:
        return checkpoints.saved_images(self.out)

    def run(
        self,
        distributed: DistributedContext,
        should_stop: Callable[[], bool],
        observe: Observer | None = None,
    ) -> bool:
        self.check_sets()
        method, data = METHODS[self.method], self.chosen[0]
        return fit(
            self.out, method, self.config, data, distributed, should_stop, self.options, observe
        )

    def finish(self) -> None:
        (data, notes), counters = self.chosen, checkpoints.last_counters(self.out)
        runs.write_seen(self.out, seen_in(self.sets, data))
        method, validation = (
            METHODS[self.method],
            runs.validation_at(self.out, counters.kept_images),
        )
        facts: Mapping[str, Any] = {
            "method": self.method,
            "size": data.size,
            "images_seen": counters.images_seen,
            "schedule_images": counters.schedule_images,
            "model_images": counters.kept_images,
            "validation": validation,
            "warnings": method.warnings(validation),
            "notes": notes + method.conclude(self.out, data),
            "versions": {name: version(name) for name in ("hpc-retina", "torch", "numpy")},
            "recipe": self.recipe(),
        }
        write_training_report(self.out, facts, method.caption)
        runs.finish_run(self.out, facts)

    def summary(self) -> list[str]:
        run = runs.read_manifest(self.out)
        return [
            f"{self.out}: {self.method} trained for {run['images_seen']:,} images; "
            f"the model kept is the one at {run['model_images']:,}.",
            *run["warnings"],
            f"Report: {self.out / runs.REPORT}",
        ]
