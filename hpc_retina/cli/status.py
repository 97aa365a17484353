"""`status`: the state and progress of folders. It imports neither torch nor Ray."""

import json
import os
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hpc_retina.cli.config import StatusSettings
from hpc_retina.cluster.status import JobStatus, job_statuses, made_folders
from hpc_retina.console import say

_HEADINGS = ("folder", "command", "state", "jobs", "progress", "rate", "left", "restarts")


def status(folders: str | Path | Sequence[str | Path] = (), **options: Any) -> list[JobStatus]:
    """Returns a `JobStatus` for each folder."""
    checked = StatusSettings.check({"folders": folders, **options})
    statuses = job_statuses(made_folders(checked.folders or [Path.cwd()]))
    if checked.as_json:
        say(json.dumps(list(map(asdict, statuses)), indent=1, default=str))
        return statuses
    rows = [_HEADINGS, *map(_cells, statuses)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row, status in zip(rows, [None, *statuses], strict=True):
        say("  ".join(map(str.ljust, row, widths)).rstrip())
        if status and status.detail:
            say(textwrap.indent(status.detail, "    "))
    return statuses


def _cells(job: JobStatus) -> tuple[str, ...]:
    return (
        min(os.path.relpath(job.folder), str(job.folder), key=len),
        job.command,
        job.state,
        ",".join(job.job_ids),
        f"{job.done:,}/{job.total:,} {job.unit}" if job.total else "",
        _rate(job.per_second) if job.per_second else "",
        _duration(job.seconds_left) if job.seconds_left is not None else "",
        str(job.restarts or ""),
    )


def _rate(per_second: float) -> str:
    if per_second >= 1:
        return f"{per_second:,.1f}/s"
    return f"{per_second * 60:.1f}/min" if per_second >= 1 / 60 else f"{per_second * 3600:.1f}/h"


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
