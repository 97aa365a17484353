"""`logs`: print the end of the failed task's log, or of the main one."""

import re
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpc_retina.cli.config import LogsSettings
from hpc_retina.cluster.attempts import Attempt
from hpc_retina.cluster.failures import cause_in, last_allocation, logs_of
from hpc_retina.cluster.slurm.scheduler import SchedulerSilent
from hpc_retina.cluster.status import job_statuses, made_folders
from hpc_retina.console import say

_READ_S, _QUERY_S = 1, 20


def logs(folders: str | Path | Sequence[str | Path], **options: Any) -> list[Path]:
    """Returns the paths of the logs that were printed."""
    checked = LogsSettings.check({"folders": folders, **options})
    shown, live = [], []
    for status in job_statuses(made_folders(checked.folders)):
        attempt = Attempt.newest(status.folder)
        say(f"==> {status.folder}: {status.state} <==")
        if attempt and (log := _most_relevant_log(attempt)):
            with log.open(errors="replace") as file:
                say(f"{log}\n{''.join(deque(file, checked.lines))}".rstrip())
            shown.append(log)
        elif attempt and attempt.slurm_name:
            say("There is no log, since the job has not started.")
        else:
            say("It ran without Slurm, and wrote to its terminal.")
        if status.detail:
            say(status.detail)
        if attempt and status.state in ("running", "queued", "unknown"):
            live.append(attempt)
    if checked.follow and live:
        _follow(live)
    return shown


def _most_relevant_log(attempt: Attempt) -> Path | None:
    """The first log that shows a failure. If none does, the head node's log or the newest one."""
    files = logs_of(attempt)
    for log in files:
        if re.search(r"Traceback|hpc-retina: ", last_allocation(log)) or cause_in([log]):
            return log
    if attempt.distributed:
        return files[0] if files else None
    return max(files, key=lambda log: log.stat().st_mtime_ns, default=None)


def _follow(attempts: list[Attempt]) -> None:
    """Print what any of their logs gains, until they have all ended."""
    read = {log: log.stat().st_size for attempt in attempts for log in logs_of(attempt)}
    last, asked_at = None, time.monotonic()
    while attempts:
        time.sleep(_READ_S)
        current = [Attempt.read(attempt.path) for attempt in attempts]
        attempts = [attempt for attempt in current if not attempt.ended]
        if time.monotonic() - asked_at > _QUERY_S:
            with suppress(SchedulerSilent):
                attempts = [attempt for attempt in attempts if attempt.alive()]
            asked_at = time.monotonic()
        if len(attempts) < len(current):
            time.sleep(_READ_S)  # Slurm may still be passing on the job's last lines
        for log in (log for attempt in current for log in logs_of(attempt)):
            with log.open("rb") as file:
                file.seek(read.get(log, 0))
                news, read[log] = file.read(), file.tell()
            if news:
                heading, last = f"==> {log} <==\n" if log != last else "", log
                print(heading + news.decode(errors="replace"), end="", flush=True)
