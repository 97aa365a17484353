"""Where folders stand, from their small files and one question to Slurm. Quick to import."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from hpc_retina.cluster.attempts import Attempt
from hpc_retina.cluster.failures import CANCELLED, why_unfinished
from hpc_retina.cluster.progress import read_progress
from hpc_retina.cluster.slurm import scheduler
from hpc_retina.cluster.slurm.scheduler import SchedulerSilent, SlurmJob
from hpc_retina.errors import UserError
from hpc_retina.store.manifests import (
    JOB,
    SET,
    find_manifest,
    lost_shards,
    read_recipe,
)

TrainState = Literal[
    "finished", "running", "queued", "failed", "cancelled", "unfinished", "unknown"
]

_DEPTH = 5
_NAMES_PER_QUERY = 500


@dataclass
class JobStatus:
    folder: Path
    command: str = ""
    state: TrainState = "unfinished"
    job_ids: list[str] = field(default_factory=list)
    done: int | None = None
    total: int | None = None
    unit: str = ""
    per_second: float | None = None
    seconds_left: float | None = None
    restarts: int = 0
    """Requeues, and repeats of the command."""
    detail: str = ""
    """Why it failed, or what it waits for."""


def made_folders(roots: Iterable[Path]) -> list[Path]:
    """The folders that commands have made or are making, at or a few levels under `roots`."""
    found: dict[Path, None] = {}
    for root in roots:
        if not root.is_dir():
            raise UserError(f"{root} is not a folder. Give the --out of a command, or one above.")
        if not (here := list(_walk(root, _DEPTH))):
            raise UserError(f"No command has written to {root} or to a folder under it.")
        found |= dict.fromkeys(here)
    return list(found)


def _walk(folder: Path, depth: int) -> Iterator[Path]:
    if (folder / JOB / "claims").is_dir() or find_manifest(folder):
        yield folder
    elif depth and os.access(folder, os.R_OK | os.X_OK) and not (folder / "pyvenv.cfg").exists():
        with os.scandir(folder) as entries:
            names = [entry.name for entry in entries if entry.name[0] != "." and entry.is_dir()]
        for name in sorted(names):
            yield from _walk(folder / name, depth - 1)


class _Queue:
    """One query for all claims, and one of accounting for those that the queue has forgotten."""

    def __init__(self, attempts: Sequence[Attempt]) -> None:
        self._silence: SchedulerSilent | None = None
        self._jobs: list[SlurmJob] = []
        names = [attempt.slurm_name for attempt in attempts if attempt.slurm_name]
        try:
            for start in range(0, len(names), _NAMES_PER_QUERY):
                self._jobs += scheduler.jobs_named(*names[start : start + _NAMES_PER_QUERY])
        except SchedulerSilent as error:
            self._silence = error
            return
        known = {job.name for job in self._jobs}
        if ids := [job for c in attempts if c.slurm_name not in known for job in c.job_ids]:
            # Accounting may lag, and a job that the queue has forgotten is not running.
            self._jobs += [job for job in scheduler.accounted(ids) if not job.live]

    def jobs(self, name: str | None) -> list[SlurmJob]:
        if self._silence and name:
            raise self._silence
        return [job for job in self._jobs if job.name == name]


def job_statuses(folders: Sequence[Path]) -> list[JobStatus]:
    attempts = [Attempt.newest(folder) for folder in folders]
    queue = _Queue([attempt for attempt in attempts if attempt and not attempt.ended])
    return [_status(f, attempt, queue) for f, attempt in zip(folders, attempts, strict=True)]


def _status(folder: Path, attempt: Attempt | None, queue: _Queue) -> JobStatus:
    status, manifest = JobStatus(folder), find_manifest(folder)
    if recipe := read_recipe(folder):
        status.command = recipe["command"]
    if attempt:
        status.job_ids = attempt.job_ids
        status.restarts = int(attempt.path.stem)
        try:
            alive = attempt.alive(queue.jobs)
        except SchedulerSilent as error:
            status.state, status.detail = "unknown", str(error)
            return status
        attempt = Attempt.read(attempt.path)  # it may have ended since Slurm was asked
        _add_progress(status)
        if alive and not attempt.ended:
            _describe_live(status, attempt, queue.jobs(attempt.slurm_name))
            return status
        status.per_second = status.seconds_left = None
        if attempt.failure or not attempt.ended:
            jobs = [] if attempt.ended else queue.jobs(attempt.slurm_name)
            cause = why_unfinished(attempt, jobs)
            status.state = "cancelled" if cause == CANCELLED else "failed"
            status.detail = "" if cause == CANCELLED else cause
            return status
    _describe_ended(status, manifest)
    return status


def _add_progress(status: JobStatus) -> None:
    if not (reports := read_progress(status.folder)):
        return
    status.unit, status.total = reports[0].unit, max(progress.total for progress in reports)
    status.done = min(sum(progress.done for progress in reports), status.total)
    status.restarts += sum(max(progress.starts - 1, 0) for progress in reports)
    if rate := sum(progress.per_second for progress in reports):
        status.per_second, status.seconds_left = rate, (status.total - status.done) / rate


def _describe_live(status: JobStatus, attempt: Attempt, jobs: Sequence[SlurmJob]) -> None:
    live = [job for job in jobs if job.live]
    if not attempt.slurm_name:
        status.state, status.detail = "running", f"In {attempt.holder}."
    elif any(job.state in ("RUNNING", "COMPLETING") for job in live):
        status.state = "running"
    else:
        status.state, status.per_second, status.seconds_left = "queued", None, None
        reasons = {job.reason for job in live} - {"None", "Dependency"}
        inputs = [path for path in attempt.awaited if _unended(Path(path))]
        if inputs and not reasons:
            status.detail = f"Waiting for {', '.join(inputs)}."
        elif reasons:
            status.detail = f"Slurm's reason: {', '.join(sorted(reasons))}."


def _unended(folder: Path) -> bool:
    attempt = Attempt.newest(folder)
    return bool(attempt and not attempt.ended)


def _describe_ended(status: JobStatus, manifest: tuple[str, dict] | None) -> None:
    folder = status.folder
    lost = lost_shards(folder, manifest[1]) if manifest and manifest[0] == SET else []
    zipped = folder.suffix == ".work" and folder.with_suffix("").is_file()
    if (manifest or zipped) and not lost:
        status.state, status.done = "finished", status.total
        return
    status.done = status.total = None
    missing = f"{len(lost):,} of its shards are missing or damaged. " if lost else ""
    status.detail = f"{missing}Repeat the command that made it."
