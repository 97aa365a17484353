"""A folder is only ever continued with the settings and inputs that it was begun with."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hpc_retina.cluster.attempts import JOB, RECIPE
from hpc_retina.cluster.jobs import Job
from hpc_retina.errors import UserError
from hpc_retina.store.atomic import write_json
from hpc_retina.store.formats import FORMAT, read_versioned

UNSETTLED = "unsettled"
"""Marks a recipe that holds only the settings that were known at submission."""


def _pin_path(job: Job) -> Path:
    return job.out / JOB / RECIPE


def pin(job: Job, recipe: Mapping[str, Any]) -> None:
    """Record `recipe`. What it lacks, because an input does not exist yet, stays as recorded."""
    earlier = {} if _blank(job) else _pinned(job) or {}
    if earlier and recipe.get(UNSETTLED):
        recipe = {**earlier, "settings": earlier["settings"] | recipe["settings"]}
    earlier.pop(UNSETTLED, None)
    write_json(_pin_path(job), {**earlier, **recipe, "format": FORMAT})


def _pinned(job: Job) -> dict[str, Any] | None:
    path = _pin_path(job)
    return read_versioned(path) if path.exists() else job.recorded_recipe()


def pinned_inputs(job: Job) -> dict[str, Any]:
    recipe = _pinned(job) or {}
    return recipe.get("inputs", {}) if recipe.get("command") == job.command else {}


def _blank(job: Job) -> bool:
    if not any(entry.name != JOB for entry in job.out.glob("[!.]*")):
        return True
    return (_pinned(job) or {}).get("command") == job.command and job.made_nothing()


def check_repeat(job: Job, recipe: Mapping[str, Any], *, in_progress: bool = False) -> None:
    """Refuse to write `recipe` into a folder that holds something else."""
    out = job.out
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file. Give --out a folder.")
    recorded = _pinned(job)
    if _blank(job) and not in_progress:  # an attempt that made nothing binds nobody
        recorded = job.recorded_recipe()
    if recorded is None:
        if _blank(job):
            return
        raise UserError(f"{out} holds files that this command did not make. Choose a new --out.")
    wanted = json.loads(json.dumps(recipe))
    if differences := list(_differences(recorded, wanted, None if in_progress else job)):
        state = "is being made" if in_progress else "was made"
        raise UserError(
            f"{job.options.out} {state} in another way: {'; '.join(differences)}.\n"
            "Repeat the command as it was, or choose a new --out."
        )


def _differences(
    recorded: Mapping[str, Any], wanted: Mapping[str, Any], lenient: Job | None
) -> Iterator[str]:
    """With `lenient`, less the changes that this work can continue from."""
    if recorded["command"] != wanted["command"]:
        yield f"by `{recorded['command']}`, not `{wanted['command']}`"
        return
    free = lenient.may_differ() if lenient else ()
    for name, value in wanted["settings"].items():
        before = recorded["settings"].get(name, value if recorded.get(UNSETTLED) else None)
        if before != value and name not in free:
            yield f"{name} was {json.dumps(before)} and is now {json.dumps(value)}"
            if name == "method":  # every other setting follows from it
                return
    if "inputs" in recorded and "inputs" in wanted:
        for name in {**recorded["inputs"], **wanted["inputs"]}:
            before = recorded["inputs"].get(name)
            same = before == wanted["inputs"].get(name)
            if not (same or (lenient and lenient.continues(name, before))):
                yield f"the input ({name}) is not the same"
