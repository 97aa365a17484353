"""`compare --data`: scoring each run on one set first, by the commands that a user would type."""

import shutil
from pathlib import Path
from typing import Any

from hpc_retina.builtin import display_name
from hpc_retina.config.base import flag
from hpc_retina.errors import UserError
from hpc_retina.registry import APPLYING_COMMANDS, COMMANDS, resolve
from hpc_retina.store.manifests import JOB
from hpc_retina.tasks.comparison.config import CompareSettings, EnhancerScoringFlags

_ENHANCE = "enhance"


def applying_command(run: Path, options: CompareSettings) -> str:
    """The command that applies the model of `run` to a set."""
    from hpc_retina.training.models import load_model  # comparing results needs no torch

    model = load_model(run)
    commands = (c for name, c in APPLYING_COMMANDS.items() if isinstance(model, resolve(name)))
    if not (command := next(commands, None)):
        raise UserError(
            f"{display_name(run)} holds a model that is not applied to a set, so --data cannot "
            "score it.\nFor a generator, run `generate` and `assess`, and compare the assessments."
        )
    if command != _ENHANCE and (unused := _enhancer_flags(options)):
        raise UserError(f"{flag(min(unused))} is for enhancers, and {display_name(run)} is none.")
    return command


def score(run: Path, options: CompareSettings, derived_set: Path, result: Path) -> None:
    """Write `result`. A model that makes a set writes `derived_set` first, which is assessed."""
    command = applying_command(run, options)
    for folder in (derived_set, result):
        # Only this task writes here, so any claim is that of a task that was killed.
        shutil.rmtree(folder / JOB / "claims", ignore_errors=True)
    shared: dict[str, Any] = {"plugin": options.plugin, "workers": 1}
    selection = options.model_dump(include={"data", "where", "other_cohort"})
    makes_set = command != "grade"
    COMMANDS[command].function(run, out=derived_set if makes_set else result, **selection, **shared)
    if command == _ENHANCE:
        shared |= {"input": options.data, "other_cohort": options.other_cohort}
        shared |= _enhancer_flags(options)
    if makes_set:
        COMMANDS["assess"].function(derived_set, out=result, **shared)


def _enhancer_flags(options: CompareSettings) -> dict[str, Any]:
    return options.model_dump(include={*EnhancerScoringFlags.model_fields}, exclude_defaults=True)
