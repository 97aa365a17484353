"""Asking Slurm about jobs. Only `accounted` needs accounting."""

import os
import subprocess
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from hpc_retina.errors import UserError

_TIMEOUT_S = 60
_ENDED = frozenset(
    {
        *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"),
        *("OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
    }
)


class SchedulerSilent(UserError):
    """Slurm gave no answer, so a job may be alive or dead."""


@dataclass(frozen=True)
class SlurmJob:
    """A job, an array's task, or those of its tasks that have not started."""

    name: str
    id: str
    state: str
    reason: str = ""
    """Why it is pending."""

    @property
    def live(self) -> bool:
        return self.state not in _ENDED


def ask(*command: str) -> str:
    # SQUEUE_* and like variables filter the answer, and could hide a live job.
    filters = ("SQUEUE_", "SCANCEL_", "SINFO_", "SACCT_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(filters)}
    try:
        answer = subprocess.run(
            command, capture_output=True, text=True, timeout=_TIMEOUT_S, env=env
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SchedulerSilent(f"{command[0]} could not be run: {error}") from None
    if answer.returncode:
        raise SchedulerSilent(f"{command[0]} failed: {answer.stderr.strip()}")
    return answer.stdout


def jobs_named(*names: str) -> list[SlurmJob]:
    """The jobs that Slurm remembers, which it does for some minutes after they end."""
    # By name, because asking for an id that Slurm has forgotten fails just as an outage does.
    options = ("--all", "--states=all", "--noheader", f"--name={','.join(names)}")
    lines = ask("squeue", *options, "-o", "%j|%i|%T|%r").splitlines()
    return [SlurmJob(*line.split("|", 3)) for line in lines]


def accounted(job_ids: Collection[str]) -> list[SlurmJob]:
    """How jobs ended, however long ago. Empty at a site without accounting."""
    with suppress(SchedulerSilent):
        columns = "--format=JobName%80,JobID,State"
        lines = ask("sacct", "-XnP", f"--jobs={','.join(job_ids)}", columns).splitlines()
        rows = (line.rsplit("|", 2) for line in lines)
        return [SlurmJob(name, job_id, state.partition(" ")[0]) for name, job_id, state in rows]
    return []


@cache
def site_config() -> dict[str, str]:
    pairs = (line.partition("=") for line in ask("scontrol", "show", "config").splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def require_sight_of(cluster: str, uid: int) -> None:
    """An empty queue says nothing of a job that this user here would not be shown."""
    config = site_config()
    if config.get("ClusterName") != cluster:
        raise SchedulerSilent(f"it was submitted on another cluster, {cluster}.")
    if os.getuid() not in (0, uid) and "jobs" in config.get("PrivateData", ""):
        raise SchedulerSilent("this cluster hides other users' jobs.")


def max_array_tasks() -> int | None:
    """None where Slurm does not say, as in a dry run on a laptop."""
    with suppress(SchedulerSilent):
        config = site_config()
        options = dict(o.partition("=")[::2] for o in config["SchedulerParameters"].split(","))
        size = int(config["MaxArraySize"])
        return max(1, min(size, int(options.get("max_array_tasks", size))))
    return None


def cancel(name: str) -> None:
    ask("scancel", f"--name={name}")
