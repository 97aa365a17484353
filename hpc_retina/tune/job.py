"""`tune`: search a space on validation patients, and hand the winner to `train`."""

import shlex
import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from hpc_retina.cluster.jobs import Recipe, SearchJob
from hpc_retina.cluster.launch import launch
from hpc_retina.cluster.recipes import make_recipe
from hpc_retina.config.method import MethodConfig
from hpc_retina.console import say
from hpc_retina.errors import UserError
from hpc_retina.registry import load_plugins
from hpc_retina.store import pretrained, runs
from hpc_retina.store.atomic import write_text
from hpc_retina.store.defaults import Defaults
from hpc_retina.store.formats import write_versioned
from hpc_retina.store.manifests import SEARCH
from hpc_retina.store.origins import with_origins
from hpc_retina.store.tables import describe_where
from hpc_retina.store.trials import (
    BEST,
    TABLE,
    TRIAL,
    TRIALS,
    Trial,
    count_ended,
    ranked,
    read_trials,
    share_screen,
    trial_folder,
)
from hpc_retina.training import checkpoints
from hpc_retina.training.config import RuntimeConfig, TrainSettings
from hpc_retina.training.distributed import DistributedContext
from hpc_retina.training.job import TrainJob
from hpc_retina.training.loop import Observer
from hpc_retina.training.presets import config_text
from hpc_retina.tune.config import TuneSettings
from hpc_retina.tune.dimensions import format_value
from hpc_retina.tune.proposals import importances, propose
from hpc_retina.tune.report import summarise_search, write_search_report, write_trials_table
from hpc_retina.tune.space import Space, load_space
from hpc_retina.tune.trial import SearchHalted, admit, prune_losers, run_trial


def tune(space: str | Path, **options: Any) -> Path:
    """Search `space` on the sets `data` into the folder `out`. Keywords are the command's flags."""
    checked = TuneSettings.check({"space": space, **options})
    given = partial(checked.model_dump, exclude_none=True)
    overrides = given(include={"trials", "preset", "trial_workers"})
    flags = given(include={"images", "size", "batch_size", "seed", "backbone"})
    load_plugins(checked.plugin)
    defaults = Defaults(checked.out)
    loaded = load_space(checked.space, overrides, flags, defaults)
    configs = map(loaded.config, loaded.extremes())
    names = {name for config in configs for name in config.pretrained().values()}
    weights = {name: pretrained.fetch(name) for name in names}
    return launch(TuneJob(checked, loaded, weights, defaults=defaults.used))


@dataclass
class TuneJob(SearchJob):
    """Runs the trials of a search space, and writes the best settings."""

    options: TuneSettings
    space: Space
    weights: dict[str, Path]
    """The folder of each set of pretrained weights, by its name."""

    command = "tune"
    manifest = SEARCH

    @property
    def trial_workers(self) -> int:
        return self.space.trial_workers

    def _training(self, config: MethodConfig, out: Path) -> TrainJob:
        shared = self.options.model_dump(include={"data", "where", *RuntimeConfig.model_fields})
        weights = {key: self.weights[name] for key, name in config.pretrained().items()}
        options = TrainSettings(out=out, **shared)
        return TrainJob(options, self.space.method, {}, {}, config, weights, search=self)

    @cached_property
    def _base(self) -> TrainJob:
        return self._training(self.space.base, self.out)

    @property
    def _filter(self) -> str:
        """As it is typed in a shell, where a bare > would redirect."""
        return shlex.join(describe_where({key: v}) for key, v in self.options.where.items())

    def settings(self) -> dict[str, Any]:
        return {**self.space.recorded(), "where": self.options.where}

    def inputs(self) -> dict[str, Any]:
        return self._base.inputs()

    def finished(self) -> bool:
        files = all((self.out / name).exists() for name in (TABLE, BEST, runs.REPORT))
        return files and self.read_manifest().get("trials") == self.space.trials

    def accepts_change(self, name: str, recorded: Any) -> bool:
        """There can be more trials, or fewer down to those that have begun."""
        return name == "trials" and self.space.trials >= len(read_trials(self.out))

    def made_nothing(self) -> bool:
        folders = self.out.glob(f"{TRIALS}/[0-9]*/{TRIAL}")
        return not any(
            trial.curve or (not trial.result and checkpoints.saved_images(trial.folder))
            for trial in (Trial.read(file.parent) for file in folders)
        )

    def prepare(self) -> None:
        if self.made_nothing():
            for trial in read_trials(self.out):
                shutil.rmtree(trial.folder)

    def plan(self) -> list[str]:
        if self.options.dry_run:
            self._base.select_from_sample()
        data, notes = self._base.selection
        if not len(data.val):
            raise UserError(
                "None of the chosen images is in the val split, on which trials are compared.\n"
                "Loosen --where, or ingest more patients."
            )
        space = self.space
        return [
            f"Searching {', '.join(space.dimensions)} of {space.method} in {space.trials:,} "
            f"trials of up to {space.base.images:,} images, for the "
            f"{'highest' if space.objective.sign > 0 else 'lowest'} {space.measure}.",
            *notes,
        ]

    def estimate(self) -> tuple[int, int]:
        checkpoint, model = self._base.weight_bytes()
        at_once = (self.options.workers or 1) + 1
        return 2 * checkpoint * at_once + model * self.space.trials, 7 * self.space.trials + 60

    def progress(self) -> tuple[int, int]:
        return count_ended(self.out), self.space.trials

    def saved_progress(self) -> int:
        trials = read_trials(self.out)
        return sum(t.images + 1 if t.result else checkpoints.saved_images(t.folder) for t in trials)

    def next_trial(self, running: Collection[int]) -> int | None:
        trials = read_trials(self.out)
        prune_losers(self.space, [trial for trial in trials if trial.number not in running])
        write_trials_table(self.out, self.space, trials)
        for trial in trials:
            if not trial.result and trial.number not in running and admit(trial):
                return trial.number
        if len(trials) >= self.space.trials:
            return None
        name, values = propose(self.space, trials)
        images = values.get("images", self.space.base.images)
        admit(trial := Trial(trial_folder(self.out, len(trials)), values, images, name))
        words = ", ".join(f"{setting} {format_value(value)}" for setting, value in values.items())
        say(f"Trial {trial.number}{f' ({name})' if name else ''}: {words or 'the base settings'}.")
        return trial.number

    def run_trial(
        self, number: int, distributed: DistributedContext, should_stop: Callable[[], bool]
    ) -> None:
        trial = Trial.read(trial_folder(self.out, number))

        def fit(stop: Callable[[], bool], observe: Observer) -> bool:
            training = self._training(self.space.config(trial.values), trial.folder)
            try:
                training.check_sets()
            except UserError as error:
                raise SearchHalted(error) from None
            trained = training.run(distributed, stop, observe)
            if trained and distributed.is_main and not trial.result:
                self._make_run(training)
            return trained

        run_trial(self.space, trial, fit, distributed, should_stop)

    def _make_run(self, training: TrainJob) -> None:
        """Make a trial's folder a run like any other, while it still has its checkpoint."""
        training.finish(with_origins(make_recipe(training), training.upstream()))
        share_screen(training.out)

    def finish(self, recipe: Recipe) -> None:
        space, trials = self.space, read_trials(self.out)
        prune_losers(space, trials)
        write_trials_table(self.out, space, trials)
        if not (order := ranked(trials, space.objective.sign)):
            first = next(trial.result for trial in trials if trial.state == "failed")
            raise UserError(
                f"{self.out}: no trial trained to its end. The first failure: "
                f"{first and first.cause}\n{TABLE} has the others. Mend the space, in a new --out."
            )
        winner, value = order[0]
        training = self._training(space.config(winner.values), winner.folder)
        if not (winner.folder / runs.MANIFEST).exists():  # it ended under the first release
            self._make_run(training)
        heading = (
            f"# Trial {winner.number} of {len(trials)}: {space.measure} = {value!r}\n"
            f"# On a CPU, `train` repeats it exactly on the same data with --workers "
            f"{winner.workers}\n# and {winner.threads} threads for each (OMP_NUM_THREADS).\n"
        )
        if self.options.where:
            heading += f"# The data was filtered: give --where {ascii(self._filter)[1:-1]} too.\n"
        write_text(self.out / BEST, heading + config_text(space.method, training.config))
        facts = {
            "kind": "search",
            "trials": len(trials),
            "objective": space.measure,
            "best": {"trial": winner.number, "objective": value, "values": winner.values},
            "importance": importances(space, trials),
            "summary": summarise_search(space, trials),
            "notes": self._base.selection[1],
            "recipe": recipe,
        }
        write_search_report(self.out, space, trials, facts, training.method_class.caption)
        write_versioned(self.out / SEARCH, "search", facts)

    def summary(self) -> list[str]:
        facts, where = (
            self.read_manifest(),
            f" --where {self._filter}" if self.options.where else "",
        )
        return [
            *facts["summary"],
            f"Its settings, for `train {self.space.method}{where} --config`: {self.out / BEST}",
            f"Its run: {trial_folder(self.out, facts['best']['trial'])}",
            f"Report: {self.out / runs.REPORT}",
        ]
