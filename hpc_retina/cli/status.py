"""`status`: where folders stand. It imports neither torch nor Ray."""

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
    """Print and return where `folders`, and those under them, stand."""
    checked = StatusSettings.check({"folders": folders, **options})
    found = job_statuses(made_folders(checked.folders or [Path.cwd()]))
    if checked.as_json:
        say(json.dumps(list(map(asdict, found)), indent=1, default=str))
        return found
    rows = [_HEADINGS, *map(_cells, found)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row, status in zip(rows, [None, *found], strict=True):
        say("  ".join(map(str.ljust, row, widths)).rstrip())
        if status and status.detail:
            say(textwrap.indent(status.detail, "    "))
    return found


def _cells(one: JobStatus) -> tuple[str, ...]:
    return (
        min(os.path.relpath(one.folder), str(one.folder), key=len),
        one.command,
        one.state,
        ",".join(one.job_ids),
        f"{one.done:,}/{one.total:,} {one.unit}" if one.total else "",
        _rate(one.per_second) if one.per_second else "",
        _duration(one.seconds_left) if one.seconds_left is not None else "",
        str(one.restarts or ""),
    )


def _rate(per_second: float) -> str:
    seconds, unit = (1, "s") if per_second >= 1 else (60, "min")
    seconds, unit = (seconds, unit) if per_second >= 1 / 60 else (3600, "h")
    return f"{per_second * seconds:,.1f}/{unit}"


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
