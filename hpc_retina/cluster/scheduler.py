"""Asking Slurm about jobs. None of it needs accounting."""

import os
import subprocess

from hpc_retina.errors import UserError

_TIMEOUT_S = 60


class SchedulerSilent(UserError):
    """Slurm gave no answer, so a job may be alive or dead."""


def _ask(*command: str) -> str:
    # SQUEUE_* variables filter the answer, and could hide a live job.
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        answer = subprocess.run(
            command, capture_output=True, text=True, timeout=_TIMEOUT_S, env=env
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SchedulerSilent(f"{command[0]} could not be run: {error}") from None
    if answer.returncode:
        raise SchedulerSilent(f"{command[0]} failed: {answer.stderr.strip()}")
    return answer.stdout


def live_jobs(name: str) -> list[str]:
    """The ids of the queued or running jobs of this name."""
    # By name, because asking for an id that Slurm has forgotten fails just as an outage does.
    return sorted(set(_ask("squeue", "--all", "--noheader", f"--name={name}", "-o", "%F").split()))


def node_names() -> list[str]:
    """The nodes of the current job."""
    return _ask("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()


def requeue() -> None:
    """Put the current job, or array task, back in the queue. Slurm then sends it SIGTERM."""
    env = os.environ
    in_array = "SLURM_ARRAY_TASK_ID" in env
    # An array's last task has the array's own id, which alone would requeue every task.
    job = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}" if in_array else None
    _ask("scontrol", "requeue", job or env["SLURM_JOB_ID"])


def cancel(job_id: str) -> None:
    _ask("scancel", job_id)
