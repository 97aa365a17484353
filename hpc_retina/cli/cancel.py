"""`cancel`: stop the jobs that are making folders."""

from collections.abc import Sequence
from pathlib import Path

from hpc_retina.cli.config import CancelSettings
from hpc_retina.cluster.attempts import Attempt
from hpc_retina.cluster.cancelling import stop
from hpc_retina.cluster.status import job_statuses, made_folders
from hpc_retina.console import say
from hpc_retina.errors import UserError


def cancel(folders: str | Path | Sequence[str | Path]) -> list[Path]:
    """Returns the folders that were stopped."""
    checked = CancelSettings.check({"folders": folders})
    statuses = job_statuses(made_folders(checked.folders))
    live = [status for status in statuses if status.state in ("running", "queued")]
    attempts = [attempt for status in live if (attempt := Attempt.newest(status.folder))]
    for attempt in attempts:
        say(f"Stopping {attempt.holder}, which is making {attempt.out}.")
    stop(attempts)
    for status in statuses:
        if status.state == "unknown":
            raise UserError(status.detail)
    say("Stopped. Repeating a command continues it." if attempts else "Nothing is running there.")
    return [attempt.out for attempt in attempts]
