"""The two shapes of job. A command subclasses one of them and needs no cluster code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from hpc_retina.config.placement import Command
from hpc_retina.errors import UserError
from hpc_retina.store.formats import read_versioned
from hpc_retina.store.manifests import MANIFESTS

if TYPE_CHECKING:
    from hpc_retina.training.distributed import DistributedContext

Recipe = dict[str, Any]
"""How a folder is made: its `command`, `settings`, `defaults` and `inputs`."""


@dataclass
class Job(ABC):
    """Everything needed to make one folder.

    Only dataclass fields travel to other processes. Whatever is read from the inputs belongs in a
    `cached_property`, so that a job can be queued before its inputs exist.
    """

    options: Command
    defaults: dict[str, Any] = field(default_factory=dict, kw_only=True)
    """The presets and shipped files that the settings came from, as `Defaults.used` gives them."""

    command: ClassVar[str]
    manifest: ClassVar[str]
    """The name of the file that is written last."""
    unit: ClassVar[str]
    """What `progress` counts."""
    uses_torch: ClassVar[bool] = False
    """Whether a worker can use a GPU and several cores."""

    @property
    def out(self) -> Path:
        return self.options.out

    def upstream(self) -> Sequence[Path]:
        """The input folders that other commands make. A Slurm job waits for them."""
        return self.options.input_paths()

    def settings(self) -> dict[str, Any]:
        """What shapes the result, apart from the inputs. Reads no data."""
        return self.options.recorded()

    @abstractmethod
    def inputs(self) -> dict[str, Any]:
        """Check the inputs, and identify each by its content. Called once they all exist."""

    def read_manifest(self) -> dict[str, Any]:
        """The folder's manifest. Empty if the folder has never been finished."""
        path = self.out / self.manifest
        return read_versioned(path, MANIFESTS[self.manifest]) if path.exists() else {}

    @abstractmethod
    def finished(self) -> bool:
        """Whether the folder holds the whole result."""

    def accepts_change(self, name: str, recorded: Any) -> bool:
        """Whether the folder can be continued although this setting or input was `recorded`."""
        return False

    def made_nothing(self) -> bool:
        """Whether earlier attempts left no work to keep, so that new settings are allowed."""
        return False

    def prepare(self) -> None:  # noqa: B027
        """Runs once for each submission, before any worker starts."""

    @abstractmethod
    def plan(self) -> list[str]:
        """Sentences that say what will be done."""

    @abstractmethod
    def estimate(self) -> tuple[int, int]:
        """Roughly how many bytes and files the result will take."""

    @abstractmethod
    def progress(self) -> tuple[int, int]:
        """How many units are done, and how many there are."""

    @abstractmethod
    def finish(self, recipe: Recipe) -> None:
        """Runs once after the workers have succeeded, and writes the manifest."""

    @abstractmethod
    def summary(self) -> list[str]:
        """Sentences that say what the finished folder holds."""

    def __getstate__(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)}


class ArrayJob(Job):
    """A job array over independent parts. Each is a file that one process writes atomically."""

    unit = "shards"

    @abstractmethod
    def parts(self) -> Sequence[Path]:
        """Every part's file, in an order that all processes agree on."""

    @abstractmethod
    def make(self, index: int, path: Path) -> None:
        """Write part `index` to `path`."""

    def unfinished(self) -> list[tuple[int, Path]]:
        parts = self.parts()
        # One listing for each folder: a stat for each part is hard on a metadata server.
        written = {file for folder in {part.parent for part in parts} for file in folder.glob("*")}
        return [(index, part) for index, part in enumerate(parts) if part not in written]

    def progress(self) -> tuple[int, int]:
        total = len(self.parts())
        return total - len(self.unfinished()), total


class DistributedJob(Job):
    """Data-parallel workers in one allocation, which keep their own checkpoints."""

    unit = "images"
    uses_torch = True

    @abstractmethod
    def check_workers(self, workers: int) -> None:
        """Refuse a number of workers that the work cannot be divided among."""

    @abstractmethod
    def run(self, distributed: "DistributedContext", should_stop: Callable[[], bool]) -> bool:
        """One worker's share. True if the work is complete, False if it was told to stop."""

    @abstractmethod
    def saved_progress(self) -> int:
        """A number that grows with the work that a restart would keep."""


class SearchJob(DistributedJob):
    """A hyperparameter search: the workers are divided among trials that run side by side."""

    unit = "trials"

    @property
    @abstractmethod
    def trial_workers(self) -> int: ...

    @abstractmethod
    def next_trial(self, running: Collection[int]) -> int | None:
        """The number of an interrupted or a new trial. None if no trial can start now."""

    @abstractmethod
    def run_trial(
        self, number: int, distributed: "DistributedContext", should_stop: Callable[[], bool]
    ) -> None:
        """One worker's share of a trial. It records its own end, a failure too."""

    def check_workers(self, workers: int) -> None:
        if workers % self.trial_workers:
            raise UserError(
                f"Trials of {self.trial_workers} workers do not fit into {workers} workers in all."
                f"\nGive --workers a multiple of {self.trial_workers}, or change --trial-workers."
            )

    def run(self, distributed: "DistributedContext", should_stop: Callable[[], bool]) -> bool:
        """One trial after another, without Ray."""
        while not should_stop():
            if (number := self.next_trial(running=())) is None:
                return True
            self.run_trial(number, distributed, should_stop)
        return False
