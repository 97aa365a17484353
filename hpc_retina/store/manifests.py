"""Manifests: the file that a folder gets last, which lists what it holds. Quick to import."""

import json
import os
import zipfile
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from hpc_retina.errors import DamagedFile, UserError
from hpc_retina.store.atomic import checksum
from hpc_retina.store.formats import migrate, read_versioned

SET, RUN, SEARCH, EXPORT = "set.json", "run.json", "search.json", "export.json"
MANIFESTS = {
    SET: "set",
    RUN: "run",
    SEARCH: "search",
    "metrics.json": "result",
    "grading.json": "result",
    "outputs.json": "result",
    EXPORT: "export",
}
"""Each manifest's name, and its kind of file."""
JOB, RECIPE = "job", "recipe.json"
DAMAGED = "damaged"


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


def recorded_shards(path: Path) -> dict[str, dict[str, Any]]:
    """By name, the shards that the set at `path` had when it was last finished, if it ever was."""
    shards = read_versioned(path / SET, "set")["shards"] if (path / SET).exists() else []
    return {shard["name"]: shard for shard in shards}


def lost_shards(path: Path, manifest: Mapping[str, Any]) -> list[Path]:
    """The shards that are missing or have changed size since the set was finished."""
    sizes = {path / "shards" / shard["name"]: shard["bytes"] for shard in manifest["shards"]}
    return [
        shard for shard, size in sizes.items() if not shard.exists() or shard.stat().st_size != size
    ]


def set_aside(shard: Path) -> None:
    """Move a damaged shard out of its set. It may be the only copy of its other images."""
    folder = shard.parents[1] / DAMAGED
    folder.mkdir(exist_ok=True)
    shard.replace(folder / shard.name)


def damaged(shard: Path, cause: object) -> DamagedFile:
    return DamagedFile(
        f"{shard} cannot be read: {cause}.\n"
        "Run `hpc-retina verify` on its set, and then repeat the command that made the set."
    )


@cache
def require_intact(shard: Path, sha256: str) -> None:
    """Check a whole shard, once in a process. HDF5 itself does not notice damaged pixels."""
    if checksum(shard) != sha256:
        raise damaged(shard, f"it does not match its checksum in {SET}")


def read_export(path: Path) -> dict[str, Any] | None:
    """The manifest of an exported folder or zip. None if `path` is not a finished export."""
    try:
        file = zipfile.Path(path, EXPORT) if path.suffix.lower() == ".zip" else path / EXPORT
        stored = json.loads(file.read_bytes())
    except (zipfile.BadZipFile, KeyError, OSError, ValueError):
        return None
    ours = isinstance(stored, dict) and stored.get("kind") == "export"
    return migrate(path, "export", stored) if ours else None


def count_by_folder(names: Iterable[str]) -> Counter[str]:
    """How many of these relative paths lie in, or are, each top-level entry."""
    return Counter(name.partition("/")[0] for name in names)


def count_exported(folder: Path) -> Counter[str]:
    """The same for the files of an exported folder. Hidden files are not counted."""
    counts = Counter(file.name for file in folder.iterdir() if file.is_file())
    for top in filter(Path.is_dir, folder.iterdir()):
        counts[top.name] = sum(name[0] != "." for *_, names in os.walk(top) for name in names)
    return counts


def export_is_whole(manifest: Mapping[str, Any], counts: Counter[str]) -> bool:
    """Whether an export with these `counts` of files holds all that its manifest lists."""
    return all(counts[name] >= count for name, count in manifest["files"].items())
