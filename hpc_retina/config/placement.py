"""The settings that commands share."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, NonNegativeInt, PositiveInt

from hpc_retina.config.base import Added, Input, Location, OneOrMany, Settings


def _parse_where(value: Any) -> Any:
    """Accept `"a=1,2 b=3"`, `["a=1,2", "b=3"]` or `{"a": [1, 2], "b": 3}`."""
    if isinstance(value, str):
        value = value.split()
    if isinstance(value, list | tuple):
        terms, value = value, {}
        for term in terms:
            parts = [part.strip() for part in re.split(r"([!<>=]?=|[<>])", str(term), maxsplit=1)]
            if len(parts) < 3 or not parts[0]:
                raise ValueError(
                    "write each filter as COLUMN=VALUE[,VALUE], such as quality=good, and put one "
                    "with < or > in quotes, such as 'age>=50'"
                )
            column, sign, wanted = parts
            if sign not in ("=", "=="):
                column += sign
            if column in value:
                raise ValueError(f"{column} is given twice; list its values as {column}=A,B")
            value[column] = wanted
    if not isinstance(value, dict):
        return value
    return {
        column: sorted(
            {
                str(item).strip()
                for item in (wanted if isinstance(wanted, list | tuple) else str(wanted).split(","))
            }
        )
        for column, wanted in value.items()
    }


Where = Annotated[dict[str, list[str]], BeforeValidator(_parse_where)]
"""Filters, each from a column to its allowed values. A key may end in an operator: `age>=`."""


class Placement(Settings):
    """Where the work runs. None of this is recorded as a setting of the result."""

    workers: PositiveInt | None = None
    """Total number of processes (default: one per GPU, and at least one per node)."""
    slurm: str | Location | None = None
    """Submit to Slurm with this profile: a shipped name, such as cpu, or a TOML file."""
    wait: bool = False
    """Follow the Slurm job and exit with its result."""
    dry_run: bool = False
    """Check the inputs and print the plan and batch script; write nothing."""
    nodes: PositiveInt | None = None
    """Override the profile's number of nodes."""
    gpus: NonNegativeInt | None = None
    """Override the profile's GPUs per node."""
    cpus: PositiveInt | None = None
    """Override the profile's CPUs per node."""
    memory: str | None = None
    """Override the profile's memory per node, such as 32G."""
    time: str | int | None = None
    """Override the profile's time limit, such as 24:00:00."""
    partition: str | None = None
    """Override the profile's partition."""
    account: str | None = None
    """Override the profile's account."""
    qos: str | None = None
    """Override the profile's quality of service."""


class Command(Placement):
    """A command that writes one folder. A subclass's docstring is the command's help."""

    out: Location
    """The folder to write. Repeating the command finishes or repairs it."""

    def input_paths(self) -> list[Path]:
        """The paths that were given for the settings marked `Input`."""
        values = [getattr(self, name) for name in self.marked(Input)]
        paths = [path for v in values for path in (v if isinstance(v, list) else [v])]
        return [path for path in paths if isinstance(path, Path)]

    def recorded(self, *excluded: str) -> dict[str, Any]:
        """The settings that shape the result: not its placement, and not the paths of inputs."""
        unrecorded = {*Command.model_fields, *PluginSettings.model_fields, *self.marked(Input)}
        return self.model_dump(mode="json", exclude={*unrecorded, *excluded})


class PluginSettings(Settings):
    """For the commands that train or load a model."""

    plugin: Annotated[list[Location], OneOrMany] = []  # noqa: RUF012
    """A Python file that declares a method of your own. Repeat the flag for several files."""


class OtherCohortFlag(Settings):
    """For the commands that leave a model's own patients out of a score."""

    other_cohort: Annotated[bool, Added(before=False)] = False
    """State that none of these patients is one that the model was trained on, whatever their ids.
    Duplicates of its photographs are still left out, and the result records your statement."""


class SetCommand(Command):
    """A command that reads a set."""

    where: Where = {}  # noqa: RUF012
    """Use only matching rows: COLUMN=VALUE[,VALUE]..., such as quality=good,usable split=test.
    The operators != < <= > >= work too, in quotes ('age>=50'), and leave out unknown values."""
