"""A folder is only ever continued with the settings and inputs that it was begun with."""

import json
from collections.abc import Iterator
from typing import Any

from hpc_retina.cluster.jobs import Job, Recipe
from hpc_retina.errors import UserError
from hpc_retina.registry import method_spec
from hpc_retina.store.formats import read_versioned, write_versioned
from hpc_retina.store.manifests import JOB, RECIPE


def make_recipe(job: Job, *, inputs_exist: bool = True) -> Recipe:
    """How `job` makes its folder.

    While an input is still being made, the recipe is provisional: it has no `inputs`, and only the
    settings that are known so far.
    """
    inputs = {"inputs": job.inputs()} if inputs_exist else {}
    return {"command": job.command, "settings": job.settings(), **inputs, "defaults": job.defaults}


def pin(job: Job, recipe: Recipe) -> None:
    """Record `recipe` in the folder. Settings that are not known yet keep their earlier values."""
    if "inputs" not in recipe and not _blank(job) and (earlier := _pinned(job)):
        recipe = {**earlier, **recipe, "settings": earlier["settings"] | recipe["settings"]}
    write_versioned(job.out / JOB / RECIPE, "recipe", recipe)


def _pinned(job: Job) -> Recipe | None:
    path = job.out / JOB / RECIPE
    return read_versioned(path, "recipe") if path.exists() else job.read_manifest().get("recipe")


def pinned_inputs(job: Job) -> dict[str, Any]:
    """The inputs that the folder was begun with."""
    recipe = _pinned(job) or {}
    return recipe.get("inputs", {}) if recipe.get("command") == job.command else {}


def _blank(job: Job) -> bool:
    """Whether the folder holds nothing that is worth keeping."""
    if not any(entry.name != JOB for entry in job.out.glob("[!.]*")):
        return True
    return (_pinned(job) or {}).get("command") == job.command and job.made_nothing()


def check_repeat(job: Job, recipe: Recipe, *, in_progress: bool = False) -> None:
    """Refuse to write `recipe` into a folder that holds something else."""
    out = job.out
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file. Give --out a folder.")
    recorded = _pinned(job)
    if _blank(job) and not in_progress:  # the last attempt wrote nothing, so allow new settings
        recorded = job.read_manifest().get("recipe")
    if recorded is None:
        if _blank(job):
            return
        raise UserError(f"{out} holds files that this command did not make. Choose a new --out.")
    wanted = json.loads(json.dumps(recipe))
    if differences := list(_differences(job, recorded, wanted, strict=in_progress)):
        state = "is being made" if in_progress else "was made"
        raise UserError(
            f"{job.options.out} {state} in another way: {'; '.join(differences)}.\n"
            "Repeat the command as it was, or choose a new --out."
        )


def _differences(job: Job, recorded: Recipe, wanted: Recipe, strict: bool) -> Iterator[str]:
    """Unless `strict`, the changes that the job can continue from are not counted."""
    if recorded["command"] != wanted["command"]:
        yield f"by `{recorded['command']}`, not `{wanted['command']}`"
        return

    def refused(name: str, before: Any, now: Any) -> bool:
        return before != now and (strict or not job.accepts_change(name, before))

    provisional = "inputs" not in recorded
    unrecorded = wanted["settings"] if provisional else _values_before_added(job, wanted)
    for name, value in wanted["settings"].items():
        before = recorded["settings"].get(name, unrecorded.get(name))
        if refused(name, before, value):
            yield f"{name} was {json.dumps(before)} and is now {json.dumps(value)}"
            if name == "method":  # every other setting follows from it
                return
    if not provisional and "inputs" in wanted:
        for name in {**recorded["inputs"], **wanted["inputs"]}:
            if refused(name, recorded["inputs"].get(name), wanted["inputs"].get(name)):
                yield f"the input ({name}) is not the same"


def _values_before_added(job: Job, recipe: Recipe) -> dict[str, Any]:
    values = job.options.values_before_added()
    if method := recipe["settings"].get("method"):
        values |= method_spec(method).config.values_before_added()
    return values
