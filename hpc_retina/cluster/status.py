"""The state of each output folder, from its small files and one Slurm query. Quick to import."""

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

JobState = Literal["finished", "running", "queued", "failed", "cancelled", "unfinished", "unknown"]

_DEPTH = 5
_NAMES_PER_QUERY = 500


@dataclass
class JobStatus:
    """The state and progress of one output folder, as `status` shows it."""

    folder: Path
    command: str = ""
    state: JobState = "unfinished"
    job_ids: list[str] = field(default_factory=list)
    done: int | None = None
    total: int | None = None
    unit: str = ""
    per_second: float | None = None
    seconds_left: float | None = None
    restarts: int = 0
    """How often it was requeued, or its command repeated."""
    detail: str = ""
    """Why it failed, or what it waits for."""


def made_folders(roots: Iterable[Path]) -> list[Path]:
    """The folders that commands have made or are making, at or a few levels under `roots`."""
    by_real_path: dict[Path, Path] = {}
    for root in roots:
        if not os.path.isdir(root):  # noqa: PTH112
            raise UserError(f"{root} is not a folder. Give the --out of a command, or one above.")
        if not (folders := list(_walk(root, _DEPTH, above=[]))):
            raise UserError(f"No command has written to {root} or to a folder under it.")
        for folder in folders:
            real = folder.resolve()
            if real not in by_real_path or by_real_path[real].is_symlink():
                by_real_path[real] = folder
    return list(by_real_path.values())


def _walk(folder: Path, depth: int, above: list[Path]) -> Iterator[Path]:
    """Links are followed, but not those that loop or lead back up the tree."""
    try:
        real = folder.resolve(strict=True)
        if any(parent.is_relative_to(real) for parent in above):
            return
        if (folder / JOB / "claims").is_dir() or find_manifest(folder):
            yield folder
            return
        if not depth or (folder / "pyvenv.cfg").exists():
            return
        with os.scandir(folder) as entries:
            names = [entry.name for entry in entries if entry.is_symlink() or entry.is_dir()]
    except (OSError, RuntimeError):  # not a folder, closed to this user, or a loop of links
        return
    for name in sorted(names):
        if not name.startswith("."):
            yield from _walk(folder / name, depth - 1, [*above, real])


class _Queue:
    """The Slurm jobs of many attempts, from one query of the queue and one of accounting."""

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
        if ids := [job for one in attempts if one.slurm_name not in known for job in one.job_ids]:
            # Accounting may lag, and a job that the queue has forgotten is not running.
            self._jobs += [job for job in scheduler.accounted(ids) if not job.live]

    def jobs(self, name: str | None) -> list[SlurmJob]:
        if self._silence and name:
            raise self._silence
        return [job for job in self._jobs if job.name == name]


def job_statuses(folders: Sequence[Path]) -> list[JobStatus]:
    """A folder whose own files cannot be read is `unknown`, and does not hide the others."""
    attempts, statuses = {}, {}
    for folder in folders:
        try:
            attempts[folder] = Attempt.newest(folder)
        except (UserError, OSError) as error:
            statuses[folder] = JobStatus(folder, state="unknown", detail=str(error))
    queue = _Queue([attempt for attempt in attempts.values() if attempt and not attempt.ended])
    for folder, attempt in attempts.items():
        try:
            statuses[folder] = _status(folder, attempt, queue)
        except (UserError, OSError) as error:
            statuses[folder] = JobStatus(folder, state="unknown", detail=str(error))
    return [statuses[folder] for folder in folders]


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
    folder, (name, content) = status.folder, manifest or ("", {})
    missing = ""
    if name == SET and (lost := lost_shards(folder, content)):
        missing = f"{len(lost):,} of its shards are missing or damaged. "
    elif gone := [file for file in content.get("files", ()) if not (folder / file).exists()]:
        missing = f"{gone[0]} is missing. "
    zipped = folder.suffix == ".work" and folder.with_suffix("").is_file()
    if (manifest or zipped) and not missing:
        status.state, status.done = "finished", status.total
        return
    status.done = status.total = None
    status.detail = f"{missing}Repeat the command that made it."
