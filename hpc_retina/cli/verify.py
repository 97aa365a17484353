"""`verify`: check what folders hold against their checksums."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hpc_retina.cli.config import VerifySettings
from hpc_retina.cluster.attempts import Attempt
from hpc_retina.cluster.progress import forget
from hpc_retina.cluster.status import JobStatus, job_statuses, made_folders
from hpc_retina.console import progress, say
from hpc_retina.errors import UserError
from hpc_retina.store import runs
from hpc_retina.store.atomic import checksum
from hpc_retina.store.formats import read_versioned
from hpc_retina.store.manifests import (
    DAMAGED,
    EXPORT,
    RUN,
    SET,
    count_exported,
    export_is_whole,
    recorded_shards,
    set_aside,
)

_READERS = 4


def verify(folders: str | Path | Sequence[str | Path]) -> None:
    """Raises `UserError` if anything is damaged."""
    checked = VerifySettings.check({"folders": folders})
    faults = []
    for status in job_statuses(made_folders(checked.folders)):
        if fault := _fault(status):
            faults.append(f"{status.folder}: {fault}")
        elif any((status.folder / name).exists() for name in (SET, RUN, EXPORT)):
            say(f"{status.folder}: whole.")
    if faults:
        raise UserError("\n".join(faults))


def _fault(status: JobStatus) -> str | None:
    folder = status.folder
    if status.state == "unknown":
        return f"it was not checked. {status.detail}"
    if status.state in ("running", "queued"):
        return "it is still being made, so it was not checked."
    if (folder / SET).exists():
        return _verify_set(folder, status.command)
    if (folder / RUN).exists() and not runs.model_intact(folder):
        return "its model is damaged. Repeat `train`, which saves it again from a checkpoint."
    if status.state != "finished":
        return "it is not finished. Repeat the command that was making it."
    if (folder / EXPORT).exists():
        manifest = read_versioned(folder / EXPORT, "export")
        if not export_is_whole(manifest, count_exported(folder)):
            return "some of its files are gone. Repeat `export`."
    return None


def _verify_set(folder: Path, command: str) -> str | None:
    recorded = recorded_shards(folder)
    shards = [folder / "shards" / name for name in recorded]
    checksums: list[str | None] = []
    with (
        progress("shards", lambda: (len(checksums), len(shards))),
        ThreadPoolExecutor(_READERS) as pool,
    ):
        for sha256 in pool.map(_checksum_if_readable, shards):
            checksums.append(sha256)
    bad = {
        shard: sha256
        for shard, sha256 in zip(shards, checksums, strict=True)
        if sha256 != recorded[shard.name]["sha256"]
    }
    if not bad:
        return None
    lines = [
        f"{len(bad):,} of {len(shards):,} shards are damaged, missing or unreadable (first: "
        f"{next(iter(bad)).name})."
    ]
    if altered := [shard for shard, sha256 in bad.items() if sha256]:
        _move_aside(folder, altered)
        lines.append(f"The {len(altered):,} damaged ones are now in {DAMAGED}/.")
    if len(altered) < len(bad):
        lines.append("If their disk is only out of reach, verify the set again when it is back.")
    return "\n".join([*lines, f"To rebuild them, repeat the `{command}` command that made it."])


def _checksum_if_readable(shard: Path) -> str | None:
    try:
        return checksum(shard)
    except OSError:
        return None


def _move_aside(folder: Path, shards: Sequence[Path]) -> None:
    """Move damaged shards away for a repeat to rebuild. `set.json` keeps their checksums."""
    earlier = Attempt.newest(folder)
    if (earlier and earlier.alive()) or not (attempt := Attempt.take(folder, earlier, None)):
        raise UserError(f"Another command has begun to make {folder}. Verify it afterwards.")
    try:
        forget(folder)
        for shard in shards:
            set_aside(shard)
    finally:
        attempt.end()
