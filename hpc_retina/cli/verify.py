"""`verify`: check what folders hold against their checksums."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hpc_retina.cli.config import VerifySettings
from hpc_retina.cluster.attempts import Attempt
from hpc_retina.cluster.progress import forget
from hpc_retina.cluster.status import job_statuses, made_folders
from hpc_retina.console import progress, say
from hpc_retina.errors import UserError
from hpc_retina.store import runs
from hpc_retina.store.atomic import checksum
from hpc_retina.store.formats import read_versioned, write_versioned
from hpc_retina.store.manifests import JOB, RECIPE, RUN, SET

DAMAGED = "damaged"
_READERS = 4


def verify(folders: str | Path | Sequence[str | Path]) -> None:
    """Check the sets and runs at or under `folders`. Raises UserError if any is not whole."""
    checked = VerifySettings.check({"folders": folders})
    faults = []
    for status in job_statuses(made_folders(checked.folders)):
        folder, fault = status.folder, None
        if status.state in ("running", "queued", "unknown"):
            fault = "it is still being made, so it was not checked."
        elif (folder / SET).exists():
            fault = _verify_set(folder)
        elif (folder / RUN).exists() and not runs.model_intact(folder):
            fault = "its model is damaged. Repeat `train`, which saves it again from a checkpoint."
        elif status.state != "finished":
            fault = "it is not finished. Repeat the command that was making it."
        elif not (folder / RUN).exists():
            continue
        if fault:
            faults.append(f"{folder}: {fault}")
        else:
            say(f"{folder}: whole.")
    if faults:
        raise UserError("\n".join(faults))


def _verify_set(folder: Path) -> str | None:
    manifest, whole = read_versioned(folder / SET, "set"), list[bool]()
    shards = {folder / "shards" / shard["name"]: shard["sha256"] for shard in manifest["shards"]}

    def intact(shard: Path) -> bool:
        return shard.exists() and checksum(shard) == shards[shard]

    with (
        progress("shards", lambda: (len(whole), len(shards))),
        ThreadPoolExecutor(_READERS) as pool,
    ):
        for answer in pool.map(intact, shards):
            whole.append(answer)
    if not (bad := [shard for shard, good in zip(shards, whole, strict=True) if not good]):
        return None
    _set_aside(folder, manifest, bad)
    return (
        f"{len(bad):,} of {len(shards):,} shards are damaged or missing (first: {bad[0].name}). "
        f"What there is of them is now in {DAMAGED}/, and the set is unfinished.\n"
        f"Repeat the `{manifest['recipe']['command']}` command that made it, to rebuild them."
    )


def _set_aside(folder: Path, manifest: dict[str, Any], shards: Sequence[Path]) -> None:
    earlier = Attempt.newest(folder)
    if (earlier and earlier.alive()) or not (attempt := Attempt.take(folder, earlier, None)):
        raise UserError(f"Another command has begun to make {folder}. Verify it afterwards.")
    try:
        write_versioned(folder / JOB / RECIPE, "recipe", manifest["recipe"])
        forget(folder)
        (folder / DAMAGED).mkdir(exist_ok=True)
        # Shards first: without set.json, a damaged one that is left would pass for finished work.
        for shard in filter(Path.exists, shards):
            shard.replace(folder / DAMAGED / shard.name)
        (folder / SET).unlink()
    finally:
        attempt.end()
