"""Stopping attempts: with a checkpoint where there is one to save, and without a requeue."""

import shutil
import time
from collections.abc import Sequence

from hpc_retina.cluster.attempts import Attempt
from hpc_retina.cluster.failures import CANCELLED
from hpc_retina.cluster.slurm import scheduler
from hpc_retina.errors import UserError

_SAVING_S = 300
_LONGEST_PAUSE_S = 10


def stop(attempts: Sequence[Attempt]) -> None:
    """Stop the attempts, and return when all have ended.

    A running distributed job is asked through a file: scancel leaves it only seconds to save.
    """
    for attempt in attempts:
        attempt.cancel_file.touch()
    began, pause_s, told = time.monotonic(), 0.5, set()
    while attempts := [attempt for attempt in attempts if not _ended(attempt)]:
        waited_s = time.monotonic() - began
        names = [attempt.slurm_name for attempt in attempts if attempt.slurm_name]
        jobs = scheduler.jobs_named(*names) if names else []
        for attempt in attempts:
            its_jobs = [job for job in jobs if job.name == attempt.slurm_name]
            if not attempt.alive(lambda name: its_jobs):  # noqa: B023
                if not Attempt.read(attempt.path).ended:
                    shutil.rmtree(attempt.private, ignore_errors=True)
                    attempt.end(CANCELLED)
            elif attempt.slurm_name and attempt.slurm_name not in told:
                saving = attempt.distributed and any(job.state == "RUNNING" for job in its_jobs)
                if its_jobs and (not saving or waited_s > _SAVING_S):
                    scheduler.cancel(attempt.slurm_name)
                    told.add(attempt.slurm_name)
            elif waited_s > 2 * _SAVING_S:
                raise UserError(
                    f"{attempt.holder} was told to stop making {attempt.out}, and has not yet.\n"
                    "`hpc-retina status` shows when it has."
                )
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.3, _LONGEST_PAUSE_S)


def _ended(attempt: Attempt) -> bool:
    return Attempt.read(attempt.path).ended
