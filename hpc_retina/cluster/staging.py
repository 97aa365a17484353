"""Staging: copies of a distributed job's input sets on each node's own disk."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hpc_retina.console import format_bytes, say
from hpc_retina.store.atomic import digest
from hpc_retina.store.formats import read_versioned
from hpc_retina.store.manifests import SET, require_intact

COPIES = "HPC_RETINA_COPIES"
"""The variable that tells a worker where its node's copies are."""


def nearest(path: Path) -> Path:
    """This node's copy of a set, or else the set."""
    copies = os.environ.get(COPIES)
    return copy if copies and (copy := _copy_of(path, Path(copies))).exists() else path


def _copy_of(path: Path, copies: Path) -> Path:
    return copies / digest(str(path))[:16]


@contextmanager
def staged(
    inputs: Sequence[Path], scratch: str, should_stop: Callable[[], bool]
) -> Iterator[Path | None]:
    """Yield an owner-only folder of copies, or None if the shared disk has to do."""
    sets = {
        path: read_versioned(path / SET, "set")["shards"]
        for path in inputs
        if (path / SET).exists()
    }
    if not (scratch and sets):
        yield None
        return
    place = Path(os.path.expandvars(scratch))
    size = sum(shard["bytes"] for shards in sets.values() for shard in shards)
    if not os.access(place, os.W_OK) or shutil.disk_usage(place).free < 1.1 * size:
        say(f"{place} has no room for {format_bytes(size)}, so the sets are read where they are.")
        yield None
        return
    with tempfile.TemporaryDirectory("", "hpc-retina-", place, ignore_cleanup_errors=True) as name:
        for path, shards in sets.items():
            (copy := _copy_of(path, Path(name))).joinpath("shards").mkdir(parents=True)
            for shard in shards:
                if should_stop():
                    yield None
                    return
                original = path / "shards" / shard["name"]
                require_intact(original, shard["sha256"])  # so that an error names the original
                shutil.copyfile(original, copy / "shards" / shard["name"])
            shutil.copyfile(path / SET, copy / SET)
        say(f"Copied {format_bytes(size)} of shards to {name}.")
        yield Path(name)
