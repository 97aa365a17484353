"""`train`: fit one method to one or more sets."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from hpc_retina.builtin import locate
from hpc_retina.cluster.attempts import Attempt
from hpc_retina.cluster.jobs import DistributedJob, Job, Recipe
from hpc_retina.cluster.launch import launch
from hpc_retina.cluster.recipes import pinned_inputs
from hpc_retina.cluster.staging import nearest
from hpc_retina.config.base import Input, flag
from hpc_retina.config.method import MethodConfig, Pretrained
from hpc_retina.config.placement import PluginSettings
from hpc_retina.errors import UserError, suggest_setting
from hpc_retina.registry import BUILT_IN_METHODS, load_plugins, method_spec
from hpc_retina.store import pretrained, runs
from hpc_retina.store.atomic import checksum, write_text
from hpc_retina.store.defaults import Defaults
from hpc_retina.store.manifests import read_recipe
from hpc_retina.store.sets import ShardedSet, unknown_patients_notes
from hpc_retina.store.trials import BEST
from hpc_retina.training import checkpoints, finetuning
from hpc_retina.training.config import TrainSettings
from hpc_retina.training.data import TrainingData, seen_in
from hpc_retina.training.distributed import DistributedContext
from hpc_retina.training.folds import HeldOut
from hpc_retina.training.loop import Observer, fit
from hpc_retina.training.method import Method
from hpc_retina.training.models import check_architectures
from hpc_retina.training.presets import config_text, preset_values, resolve_config
from hpc_retina.training.report import write_training_report
from hpc_retina.training.state import TrainState
from hpc_retina.training.tracking import tracking

_GRID_BYTES_PER_PIXEL = 60  # some 40 pictures in a PNG file; the report holds up to five more
_DRY_RUN_LABEL_BYTES = 40 * 10**6


def train(method: str, **options: Any) -> Path:
    """Train `method` on the sets `data` into the run `out`. Keywords are the command's flags."""
    load_plugins(PluginSettings.check({"plugin": options.get("plugin", [])}).plugin)
    settings = method_spec(method).config.model_fields
    if taken := sorted(settings.keys() & TrainSettings.model_fields.keys()):
        raise UserError(f"{method} declares the setting {taken[0]}, which `train` has. Rename it.")
    known = {*settings, *TrainSettings.model_fields}
    if unknown := sorted(options.keys() - known):
        hint = suggest_setting(unknown[0], known)
        raise UserError(f"{flag(unknown[0])} is not a setting of {method}. {hint}")
    flags = {name: options.pop(name) for name in options.keys() & settings.keys()}
    checked = TrainSettings.check(options)
    defaults = Defaults(checked.out)
    preset = preset_values(method, checked.preset or "default", defaults)
    job = TrainJob(checked, method, preset, flags, defaults=defaults.used)
    if not any(map(_being_made, job.config_sources())):
        job.resolve_config(download=True)
    else:  # a job cannot download, and may wait for a day
        stated = method_spec(method).config.check({**preset, **flags})
        for name, weights in stated.pretrained().items():
            if name not in stated.marked(Input):
                pretrained.fetch(weights)
    return launch(job)


def _being_made(folder: Path) -> bool:
    attempt = Attempt.newest(folder)
    return bool(attempt and not attempt.ended)


@dataclass
class TrainJob(DistributedJob):
    """Trains one model. Its settings may come from inputs: a search's best.toml, or --init."""

    options: TrainSettings
    method: str
    preset: Mapping[str, Any]
    """The values of the preset."""
    flags: Mapping[str, Any]
    """The method's settings that were given as flags."""
    resolved: MethodConfig | None = None
    """All of the method's settings. None until the inputs that they come from exist."""
    weights: Mapping[str, Path] = field(default_factory=dict)
    """The folder of each set of pretrained weights, by the name of its setting."""
    search: Job | None = None
    """The search of which this is a trial."""

    command = "train"
    manifest = runs.MANIFEST

    def config_sources(self) -> list[Path]:
        """The folders, made by other commands, from which settings are read."""
        file, init = self.options.config, self.options.init
        # A search that is being extended still holds the best.toml of its earlier trials.
        from_search = file and (file.name == BEST or not file.exists())
        taught_by = self.flags.keys() & method_spec(self.method).config.marked(Input)
        teachers = [locate(self.flags[name]) for name in sorted(taught_by)]
        return [
            *([file.parent] if file and from_search else []),
            *([init] if init else []),
            *teachers,
        ]

    def resolve_config(self, download: bool) -> None:
        """Read the settings, once. The job keeps them, also after a requeue."""
        base = dict(self.preset)
        if self.parent and not self.options.preset:
            base |= finetuning.parent_settings(self.parent)
        self.resolved = resolve_config(self.method, base, self.options.config, self.flags)
        names = self.resolved.pretrained()
        self.weights = {key: pretrained.fetch(names[key], download=download) for key in names}

    @cached_property
    def config(self) -> MethodConfig:
        if not self.resolved:
            self.resolve_config(download=False)  # the command that it waited for has fetched them
        assert self.resolved
        return self.resolved

    @property
    def method_class(self) -> type[Method[Any, Any]]:
        return method_spec(self.method).method_class(self.config)

    @cached_property
    def parent(self) -> runs.Run | None:
        return finetuning.open_parent(self.options.init, self.method) if self.options.init else None

    @cached_property
    def sets(self) -> Sequence[ShardedSet]:
        """The opened sets. A resumed run ignores images that were appended after it began."""
        open_set = self.method_class.open_set
        sets = [open_set(nearest(path), self.options.where) for path in self.options.data]
        for images in sets:
            images.checks_whole_shards = False  # a login node must not read them all
        owner = self.search or self
        if not (owner.finished() or owner.made_nothing()):
            for images, identity in zip(sets, pinned_inputs(owner).get("data", ()), strict=False):
                images.go_back_to(identity)
        return sets

    def check_sets(self) -> None:
        """A worker opens the sets when it starts, which may be days after the job checked them."""
        for images in self.sets:
            images.checks_whole_shards = True
        identities = [images.identity for images in self.sets]
        if identities != pinned_inputs(self.search or self)["data"]:
            raise UserError(
                f"{' or '.join(map(str, self.options.data))} changed while the job was running.\n"
                "Put back what it held and repeat the command, or choose a new --out."
            )

    @cached_property
    def selection(self) -> tuple[TrainingData, list[str]]:
        """The training data, and sentences that count it."""
        held_out = HeldOut(self.sets, self.options.fold) if self.options.fold else None
        data, notes = self.method_class.select_data(self.config, self.sets)
        cache = (self.search or self).out / runs.PREPARED
        data = replace(data, pretrained=self.weights, parent=self.parent, cache=cache)
        tables = [images.table for images in self.sets]
        notes += unknown_patients_notes(table[table["split"] != "test"] for table in tables)
        notes += [
            f"What was appended to {images.path} since training began is left out."
            for images in self.sets
            if len(images.shards) < len(images.manifest["shards"])
        ]
        if self.parent:
            data, left_out = finetuning.without_parents_patients(self.sets, data, self.parent)
            notes += [f"Fine-tuning from the weights of {self.parent.path.name}.", *left_out]
        if held_out:
            notes += held_out.check(self._seen(data))
        return data, notes + self.method_class.check(self.config, data)

    def _seen(self, data: TrainingData) -> list[runs.Seen]:
        """Everyone whom the model will have seen, itself or through other models."""
        earlier = [self.parent] if self.parent else []
        earlier += self.method_class.teachers(self.config, data)
        return [*seen_in(self.sets, data), *map(finetuning.inherited_patients, earlier)]

    def upstream(self) -> Sequence[Path]:
        awaited = [] if self.resolved else self.config_sources()
        return list(dict.fromkeys([*super().upstream(), *awaited]))

    def settings(self) -> dict[str, Any]:
        config, known = self.resolved, None
        if not config:
            config = method_spec(self.method).config.check({**self.preset, **self.flags})
            known = set(self.flags)
        values = config.model_dump(mode="json", include=known, exclude={*config.marked(Pretrained)})
        return {
            "method": self.method,
            **self.options.model_dump(include={"where", "fold"}),
            **values,
        }

    def inputs(self) -> dict[str, Any]:
        inputs: dict[str, Any] = {"data": [images.identity for images in self.sets]}
        for name, folder in self.weights.items():
            inputs[name] = checksum(folder / pretrained.WEIGHTS)
        if self.parent:
            inputs["init"] = self.parent.identity
        return inputs

    def _finished_length(self) -> int:
        """The --images with which the run was last finished, or 0."""
        manifest = self.read_manifest()
        return manifest["recipe"]["settings"]["images"] if manifest else 0

    def finished(self) -> bool:
        return self._finished_length() >= self.config.images and runs.model_intact(self.out)

    def accepts_change(self, name: str, recorded: Any) -> bool:
        """A run can be made longer, and one that is unfinished can be ended early."""
        if self.resolved and name in self.resolved.unused_settings():
            return True
        return name == "images" and self._finished_length() <= self.settings()["images"]

    def made_nothing(self) -> bool:
        has_model = (self.out / runs.MODEL).exists()
        return not (self.saved_progress() or has_model or self.read_manifest())

    def check_workers(self, workers: int) -> None:
        if (batch_size := self._batch_size()) and workers > batch_size:
            raise UserError(
                f"{workers} workers cannot share a batch of {batch_size} images.\n"
                "Raise --batch-size, which is global, or lower --workers."
            )

    def _batch_size(self) -> int | None:
        """While a search runs, the batch size that its best.toml will have, if that is known."""
        if "batch_size" in (settings := self.settings()):
            return settings["batch_size"]
        search = read_recipe(self.options.config.parent) if self.options.config else None
        settings = search["settings"] if search else {}
        varied = [settings.get("searched", ()), *settings.get("baselines", {}).values()]
        return (
            None if any("batch_size" in names for names in varied) else settings.get("batch_size")
        )

    def prepare(self) -> None:
        if self.made_nothing():
            checkpoints.checkpoint_path(self.out, 0).unlink(missing_ok=True)

    def select_from_sample(self) -> None:
        """For a dry run on large sets: choose the data from the labels of some shards only."""
        stride = math.ceil(sum(images.label_bytes for images in self.sets) / _DRY_RUN_LABEL_BYTES)
        if stride == 1:
            return
        sampled = replace(self)
        sampled.sets = [images.sample(stride) for images in self.sets]
        with suppress(UserError):  # the other shards may hold what is missing, so all are then read
            data, notes = sampled.selection
            note = f"The dry run checks one shard in {stride:,}, and these counts are of those."
            if len(data.val):
                self.selection = data, [note, *notes]

    def _unfitted_method(self) -> Method[Any, Any]:
        return self.method_class(self.config, replace(self.selection[0], shapes_only=True))

    def weight_bytes(self) -> tuple[int, int]:
        """The sizes of a checkpoint, with two optimiser slots for each weight, and of the model."""
        state = TrainState(self._unfitted_method())
        learnt = sum(weight.nbytes for weight in state.method.parameters() if weight.requires_grad)
        checkpoint = sum(tensor.nbytes for tensor in state.networks.values()) + 2 * learnt
        return checkpoint, sum(tensor.nbytes for tensor in state.best.state_dict().values())

    def estimate(self) -> tuple[int, int]:
        (checkpoint, model), grids = self.weight_bytes(), self.config.validations
        grid = _GRID_BYTES_PER_PIXEL * min(self.selection[0].size, 256) ** 2
        return 2 * checkpoint + model + (grids + 7) * grid, grids + 15

    def plan(self) -> list[str]:
        if (self.out / runs.MODEL).exists() and not checkpoints.saved(self.out):
            raise UserError(
                f"{self.out} has a model but no checkpoint to continue from.\n"
                "Restore its checkpoints folder, or train into a new --out."
            )
        if self.method not in BUILT_IN_METHODS:
            check_architectures(method_spec(self.method))
        if self.options.dry_run:
            self.select_from_sample()
        if self.parent:  # refuse another architecture before the job is queued
            finetuning.initialize_from_parent(self._unfitted_method(), self.parent)
        return [f"Training {self.method} for {self.config.images:,} images.", *self.selection[1]]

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
        if distributed.is_main:
            write_text(self.out / runs.CONFIG, config_text(self.method, self.config))
        method, data = self.method_class, self.selection[0]
        with ExitStack() as stack:
            if self.options.track and distributed.is_main:
                settings = self.config.model_dump(exclude={*self.config.unused_settings()})
                if self.options.fold:
                    settings["fold"] = int(self.options.fold.partition("/")[0])
                stack.enter_context(tracking(self.options.track, self.out, settings))
            return fit(
                self.out, method, self.config, data, distributed, should_stop, self.options, observe
            )

    def finish(self, recipe: Recipe) -> None:
        (data, notes), counters = self.selection, checkpoints.last_counters(self.out)
        for images in self.sets:  # what follows reads in order, and each open shard costs memory
            images.open_shards = ShardedSet.open_shards
        runs.write_seen(self.out, self._seen(data))
        method = self.method_class
        validation = runs.validation_at(self.out, counters.best_images)
        facts: Mapping[str, Any] = {
            "method": self.method,
            "size": data.size,
            "train_images": len(data.train),
            "train_patients": data.train.table["patient"].nunique(),
            "images_seen": counters.images_seen,
            "schedule_images": counters.schedule_images,
            "model_images": counters.best_images,
            "computation": counters.computation,
            "validation": validation,
            "warnings": method.warnings(validation),
            "notes": notes + method.conclude(self.out, data),
            "versions": {name: version(name) for name in ("hpc-retina", "torch", "numpy")},
            "recipe": recipe,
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
