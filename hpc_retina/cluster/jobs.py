"""The two shapes of work. A command subclasses one of them and needs no cluster code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from hpc_retina.config.placement import Command
from hpc_retina.errors import UserError

if TYPE_CHECKING:
    from hpc_retina.training.distributed import DistributedContext


@dataclass
class Job(ABC):
    """Everything needed to make one folder.

    Only dataclass fields travel to other processes. Whatever is read from the inputs belongs in a
    `cached_property`, so that a job reads it afresh when it starts.
    """

    options: Command

    command: ClassVar[str]
    unit: ClassVar[str]
    """What `progress` counts."""
    uses_torch: ClassVar[bool] = False
    """Whether a worker can use a GPU and several cores."""

    @property
    def out(self) -> Path:
        return self.options.out

    def upstream(self) -> Sequence[Path]:
        """The input folders that other commands make. A Slurm job waits for theirs."""
        return []

    def unsettled(self) -> bool:
        """Whether some settings are in a file that an upstream job has yet to write."""
        return False

    def settle(self) -> None:  # noqa: B027
        """Read that file. The job keeps what it read, also after a requeue."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """What shapes the result, apart from the inputs. Reads no data."""

    @abstractmethod
    def inputs(self) -> dict[str, Any]:
        """Check the data and identify each input by what it holds."""

    def recipe(self) -> dict[str, Any]:
        """How the result is made, as the folder records it."""
        return {"command": self.command, "settings": self.settings(), "inputs": self.inputs()}

    @abstractmethod
    def recorded_recipe(self) -> dict[str, Any] | None:
        """The recipe in the file that the folder gets last, if it has one."""

    @abstractmethod
    def finished(self) -> bool: ...

    def may_differ(self) -> Collection[str]:
        """The settings that this repeat may have changed, and still continue the folder."""
        return ()

    def continues(self, name: str, recorded: Any) -> bool:
        """Whether the input `name`, which differs from the `recorded` one, only adds to it."""
        return False

    def made_nothing(self) -> bool:
        """Whether the files of earlier attempts hold no work, so that any settings may follow."""
        return False

    def prepare(self) -> None:  # noqa: B027
        """Runs once for each submission, after the folder is claimed and before any worker."""

    @abstractmethod
    def plan(self) -> list[str]:
        """What will be done, with the counts it uses."""

    @abstractmethod
    def estimate(self) -> tuple[int, int]:
        """Roughly how many bytes and files the result will take."""

    @abstractmethod
    def progress(self) -> tuple[int, int]:
        """How much is done and how much there is, as the folder shows it."""

    @abstractmethod
    def finish(self) -> None:
        """Runs once after the workers have succeeded, and writes the folder's last file."""

    @abstractmethod
    def summary(self) -> list[str]:
        """What the finished folder holds."""

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


class ArrayJob(Job):
    """Independent parts, each a file that one process writes atomically."""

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
    """Workers that step together, and keep their own checkpoints."""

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
    """Trials, each trained by some of the workers while the others train theirs."""

    unit = "trials"

    @property
    @abstractmethod
    def trial_workers(self) -> int: ...

    @abstractmethod
    def next_trial(self, running: Collection[int]) -> int | None:
        """An interrupted trial or a new one. None if there is none until a running one returns."""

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
