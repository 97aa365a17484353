"""A search's trials on disk. Their folders hold the search's whole state."""

import filecmp
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from hpc_retina.store import runs
from hpc_retina.store.atomic import atomic_write
from hpc_retina.store.formats import read_versioned, write_versioned

TRIALS, TRIAL, RESULT = "trials", "trial.json", "result.json"
TABLE, BEST = "trials.csv", "best.toml"


@dataclass(frozen=True)
class Result:
    """How a trial ended."""

    state: Literal["complete", "stopped", "failed"]
    images_seen: int
    objective: float | None = None
    """The objective of the best model. Only a complete trial has one."""
    model_images: int | None = None
    measures: dict[str, float] = field(default_factory=dict)
    cause: str = ""


@dataclass
class Trial:
    """One point of a search, and how far its training has come."""

    folder: Path
    values: dict[str, Any]
    """The settings in which it differs from the base."""
    images: int
    """How many images it trains for, unless it is stopped early."""
    name: str = ""
    """Only a baseline has a name."""
    curve: list[tuple[int, float]] = field(default_factory=list)
    """The objective at each validation, by images seen."""
    hosts: list[str] = field(default_factory=list)
    threads: int = 0
    workers: int = 0
    crashes: int = 0
    """How many starts in a row have crashed without saving a checkpoint."""
    started_at: int = 0
    """How many images its newest checkpoint had seen when it last started."""
    result: Result | None = None

    @classmethod
    def read(cls, folder: Path) -> "Trial":
        ended = (folder / RESULT).exists()
        result = Result(**read_versioned(folder / RESULT, "trial result")) if ended else None
        return cls(folder, **read_versioned(folder / TRIAL, "trial"), result=result)

    @property
    def number(self) -> int:
        return int(self.folder.name)

    @property
    def state(self) -> str:
        return self.result.state if self.result else "unfinished"

    def save(self) -> None:
        values = {k: v for k, v in asdict(self).items() if k not in ("folder", "result")}
        write_versioned(self.folder / TRIAL, "trial", values)

    def end(self, result: Result) -> None:
        """Record the result, unless there is one: if a worker fails, the others fail after it."""
        try:
            write_versioned(self.folder / RESULT, "trial result", asdict(result), exclusive=True)
            self.result = result
        except FileExistsError:
            self.result = Trial.read(self.folder).result

    def at_rung(self, share: float) -> float | None:
        """The objective at the first validation from this share of its length on."""
        return next((value for seen, value in self.curve if seen >= share * self.images), None)


def trial_folder(search: Path, number: int) -> Path:
    return search / TRIALS / f"{number:04}"


def read_trials(search: Path) -> list[Trial]:
    return [Trial.read(file.parent) for file in sorted(search.glob(f"{TRIALS}/[0-9]*/{TRIAL}"))]


def count_ended(search: Path) -> int:
    return sum(1 for _ in search.glob(f"{TRIALS}/[0-9]*/{RESULT}"))


def ranked(trials: Iterable[Trial], sign: int) -> list[tuple[Trial, float]]:
    """The complete trials with their objectives, best first. A tie goes to the earlier one."""
    scored = [(t, t.result.objective) for t in trials if t.result]
    complete = [(trial, value) for trial, value in scored if value is not None]
    return sorted(complete, key=lambda pair: (-sign * pair[1], pair[0].number))


def share_screen(folder: Path) -> None:
    """Make a trial's near-copy screen a hard link to another trial's, if the two are equal.

    A screen depends only on the training images, and can take gigabytes.
    """
    screen = folder / runs.SCREEN
    others = (file for file in sorted(folder.parent.glob(f"*/{runs.SCREEN}")) if file != screen)
    if screen.exists() and (other := next(others, None)) and filecmp.cmp(screen, other, False):
        with suppress(OSError), atomic_write(screen) as scratch:  # not every filesystem can link
            scratch.hardlink_to(other)


def prune(trial: Trial) -> None:
    """Delete a losing trial's checkpoints, and the samples that the report does not show."""
    assert trial.result
    shutil.rmtree(trial.folder / runs.CHECKPOINTS, ignore_errors=True)
    for grid in (trial.folder / runs.SAMPLES).glob("[0-9]*.png"):
        if int(grid.stem) != trial.result.model_images:
            grid.unlink(missing_ok=True)
