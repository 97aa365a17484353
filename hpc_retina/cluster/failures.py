"""Why an attempt did not finish, also when it was killed before it could say."""

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from hpc_retina.cluster.attempts import Attempt
from hpc_retina.cluster.slurm import scheduler
from hpc_retina.cluster.slurm.scheduler import SlurmJob
from hpc_retina.errors import UserError

REQUEUE_REFUSED = "hpc-retina: Slurm would not requeue the job."
CANCELLED = "Cancelled. Repeat the command to continue."

_REPEAT = "Repeat the command to continue"
_BY_STATE = {
    "OUT_OF_MEMORY": f"It ran out of memory. {_REPEAT}, with more --memory.",
    "TIMEOUT": f"It met the time limit before it could requeue. {_REPEAT}, with more --time.",
    "NODE_FAIL": f"A node failed, and Slurm did not requeue the job. {_REPEAT}.",
    "BOOT_FAIL": f"A node failed to start. {_REPEAT}.",
    "PREEMPTED": f"It was preempted, and Slurm did not requeue it. {_REPEAT}.",
    "DEADLINE": f"It met the job's deadline. {_REPEAT}.",
    "CANCELLED": CANCELLED,
}
_KILLED = f"It was killed without warning (SIGKILL), perhaps for want of memory. {_REPEAT}."
_IN_LOGS = {
    r"oom[-_]kill|Out Of Memory|Exceeded job memory": _BY_STATE["OUT_OF_MEMORY"],
    "DUE TO TIME LIMIT": _BY_STATE["TIMEOUT"],
    "DUE TO NODE FAILURE|Node failure": _BY_STATE["NODE_FAIL"],
    "DUE TO PREEMPTION": _BY_STATE["PREEMPTED"],
    re.escape(REQUEUE_REFUSED): f"Slurm would not requeue the job. {_REPEAT}.",
    r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+ \*\*\*": CANCELLED,
    r"tasks? [\d,-]+: Killed": _KILLED,
}
_TAIL_BYTES, _FULL_BYTES = 32_768, 2**20
_START = " - Starting with JobEnvironment"  # submitit's first line in each allocation


class Cancelled(UserError):
    """The user stopped the job."""

    def __init__(self, message: str = CANCELLED) -> None:
        super().__init__(message)


def reported_errors(attempt: Attempt) -> list[str]:
    """The errors that workers reported, oldest first: later ones often follow from the first."""
    with suppress(OSError):  # only its owner can read it, and it goes when the attempt ends
        files = (attempt.private / "errors").glob("*.txt")
        ordered = sorted(files, key=lambda file: file.stat().st_mtime_ns)
        return list(dict.fromkeys(file.read_text(encoding="utf-8") for file in ordered))
    return []


def logs_of(attempt: Attempt) -> list[Path]:
    """This attempt's logs. In a distributed job, the head node's comes first."""
    if attempt.slurm_name is None:
        return list(attempt.logs.glob("ray.log"))
    return [log for job in attempt.job_ids for log in sorted(attempt.logs.glob(f"{job}_*log.out"))]


def last_allocation(log: Path) -> str:
    """The end of a log, from the job's last requeue on."""
    with log.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        return file.read().decode(errors="replace").rpartition(_START)[2]


def cause_in(logs: Iterable[Path]) -> str | None:
    text = "\n".join(map(last_allocation, logs))
    return next((cause for sign, cause in _IN_LOGS.items() if re.search(sign, text)), None)


def known_jobs(attempt: Attempt) -> list[SlurmJob]:
    """The attempt's jobs, from squeue or else from sacct."""
    if not (attempt.slurm_name and attempt.job_ids):
        return []
    with suppress(scheduler.SchedulerSilent):
        if jobs := scheduler.jobs_named(attempt.slurm_name):
            return jobs
    return [job for job in scheduler.accounted(attempt.job_ids) if job.name == attempt.slurm_name]


def why_unfinished(attempt: Attempt, jobs: Sequence[SlurmJob] | None = None) -> str:
    """The cause, from the attempt's own record, from Slurm or from the logs, and the next move."""
    if attempt.failure:
        return attempt.failure
    if attempt.cancel_file.exists():
        return CANCELLED
    if errors := reported_errors(attempt):
        return errors[0]
    if shutil.disk_usage(attempt.out).free < _FULL_BYTES:
        return f"The disk that holds {attempt.out} is full. Make room, and repeat the command."
    if attempt.slurm_name is None:
        return _KILLED
    states = {job.state for job in (known_jobs(attempt) if jobs is None else jobs)}
    stated = next((cause for state, cause in _BY_STATE.items() if state in states), None)
    if cause := stated or cause_in(logs := logs_of(attempt)):
        return cause
    if not logs:
        return (
            f"It left no log: it was cancelled in the queue, or its node cannot see "
            f"{attempt.logs}. {_REPEAT}; `hpc-retina doctor` checks the nodes."
        )
    last = [line for line in last_allocation(logs[0]).splitlines() if line and "srun:" not in line]
    words = f" Its log ends: {last[-1][:300]}\n" if last else " "
    return f"It ended without saying why.{words}{_REPEAT}; `hpc-retina logs` shows more."
