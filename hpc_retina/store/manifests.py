"""The file that a folder gets last, and the shards that it vouches for. Quick to import."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from hpc_retina.errors import DamagedFile, UserError
from hpc_retina.store.atomic import checksum
from hpc_retina.store.formats import read_versioned

SET, RUN, SEARCH = "set.json", "run.json", "search.json"
MANIFESTS = {
    SET: "set",
    RUN: "run",
    SEARCH: "search",
    "metrics.json": "result",
    "grading.json": "result",
    "export.json": "export",
}
"""Each manifest's name, and its kind of file."""
JOB, RECIPE = "job", "recipe.json"


def find_manifest(folder: Path) -> tuple[str, dict[str, Any]] | None:
    """The name and content of the manifest in `folder`, if a command has finished there."""
    for name, kind in MANIFESTS.items():
        try:
            if "recipe" in (content := read_versioned(folder / name, kind)):
                return name, content
        except (OSError, UserError):  # absent, or some other program's
            continue
    return None


def read_recipe(folder: Path) -> dict[str, Any] | None:
    """How `folder` is being made or was made: its command, settings, defaults and inputs."""
    if (pinned := folder / JOB / RECIPE).is_file():
        return read_versioned(pinned, "recipe")
    manifest = find_manifest(folder)
    return manifest[1]["recipe"] if manifest else None


def lost_shards(path: Path, manifest: Mapping[str, Any]) -> list[Path]:
    """The shards that are missing or have changed size since the set was finished."""
    sizes = {path / "shards" / shard["name"]: shard["bytes"] for shard in manifest["shards"]}
    return [
        shard for shard, size in sizes.items() if not shard.exists() or shard.stat().st_size != size
    ]


def damaged(shard: Path, cause: object) -> DamagedFile:
    return DamagedFile(
        f"{shard} cannot be read: {cause}.\n"
        "Run `hpc-retina verify` on its set, and then repeat the command that made the set."
    )


@cache
def require_intact(shard: Path, sha256: str) -> None:
    """Once in a process. HDF5 itself would hand over damaged pixels without a word."""
    if checksum(shard) != sha256:
        raise damaged(shard, f"it does not match its checksum in {SET}")
