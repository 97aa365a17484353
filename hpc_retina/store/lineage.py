"""Where a set comes from: the run that generated it, and what it passes on to derived sets."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hpc_retina.store import runs, sets
from hpc_retina.store.formats import read_versioned
from hpc_retina.store.runs import Run, Seen


def run_behind(path: Path, offered: Sequence[Run] = ()) -> Run | None:
    """The run that generated a set, if it is found with its patient data.

    It is looked for among `offered`, and then at the relative path that the set records.
    """
    if not (origin := sets.read_manifest(path).get("synthetic")):
        return None
    candidates, recorded = list(offered), path.resolve() / origin["run"]
    if (recorded / runs.MANIFEST).exists() and runs.model_intact(recorded):
        candidates.append(Run(recorded))
    for run in candidates:
        if run.identity == origin["model"] and run.seen and (run.path / runs.SCREEN).exists():
            return run
    return None


def inherited_facts(source: sets.ImageSet, derived: Path) -> dict[str, Any]:
    """What a set that is made from `source` takes over from it, as keywords for `finish_set`."""
    if origin := sets.synthetic_origin(source.manifest):
        origin["run"] = os.path.relpath(source.path.resolve() / origin["run"], derived.resolve())
    mask_kinds = source.manifest.get("mask_kinds")
    return {"cohort": source.cohort, "synthetic": origin, "mask_kinds": mask_kinds}


def teachers_seen(path: Path) -> list[Seen]:
    """The patients of the models whose predictions the set at `path` holds, if it holds any."""
    file = path / runs.SEEN
    return [Seen(**read_versioned(file, "seen"))] if file.exists() else []
