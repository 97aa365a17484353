"""How far each task has come, in small files that `status` reads without opening any data."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from hpc_retina.console import Meter, polling
from hpc_retina.errors import UserError
from hpc_retina.store.formats import read_versioned, write_versioned
from hpc_retina.store.manifests import JOB

KEPT = "kept"
"""The name under which the parts that earlier attempts made are counted."""

_FIRST_S, _LATER_S = 1.0, 15.0


@dataclass
class Progress:
    """The content of one task's progress file."""

    unit: str
    done: int
    """By this task."""
    total: int
    """Of all tasks."""
    per_second: float = 0
    """Since this task last started; 0 when it has ended."""
    starts: int = 0

    def write(self, out: Path, task: str) -> None:
        write_versioned(_folder(out) / f"{task}.json", "progress", asdict(self))


def _folder(out: Path) -> Path:
    return out / JOB / "progress"


def forget(out: Path) -> None:
    shutil.rmtree(_folder(out), ignore_errors=True)


def read_progress(out: Path, task: str = "[!.]*") -> list[Progress]:
    reports = []
    for file in _folder(out).glob(f"{task}.json"):
        with suppress(FileNotFoundError):  # a new attempt has just begun
            reports.append(Progress(**read_versioned(file, "progress")))
    return reports


@contextmanager
def reporting_progress(out: Path, task: int, unit: str, meter: Meter) -> Iterator[None]:
    """Keep this task's file up to date for as long as the block runs."""
    starts = sum(earlier.starts for earlier in read_progress(out, str(task))) + 1
    progress = Progress(unit, *meter(), starts=starts)
    progress.write(out, str(task))
    # The rate counts from the first progress, so that the start-up does not drag it down.
    first: tuple[float, int] | None = None
    began = time.monotonic()

    def update() -> None:
        nonlocal first
        done, now = meter()[0], time.monotonic()
        if done == progress.done:
            return
        if first and done > progress.done:
            progress.per_second = (done - first[1]) / (now - first[0])
        else:  # also after a restart from an earlier checkpoint
            progress.per_second = max(done - progress.done, 0) / (now - began)
            first = now, done
        progress.done = done
        progress.write(out, str(task))

    try:
        with polling(update, lambda: min(_LATER_S, _FIRST_S + (time.monotonic() - began) / 20)):
            yield
    finally:
        with suppress(OSError, UserError):
            Progress(unit, *meter(), starts=starts).write(out, str(task))
