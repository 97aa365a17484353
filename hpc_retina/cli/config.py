"""The commands that look at jobs and folders, and write no result."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from hpc_retina.config.base import BACKBONE, Location, OneOrMany, Positional, Settings

Folders = Annotated[list[Location], OneOrMany, Positional, Field(min_length=1)]


class MonitorSettings(Settings):
    """A command that looks at jobs or folders. Its switches are all off by default."""


class StatusSettings(MonitorSettings):
    """Show the state, progress and cause of failure of folders."""

    example = "runs"

    folders: Annotated[list[Location], OneOrMany, Positional] = []  # noqa: RUF012
    """The --out folders of commands, or folders above them (default: the current one)."""
    as_json: bool = False
    """Print JSON, for scripts."""


class LogsSettings(MonitorSettings):
    """Print the end of a job's log: that of the task that failed, or else the main one."""

    example = "runs/gan --follow"

    folders: Folders
    """The --out folders of commands, or folders above them."""
    lines: PositiveInt = 40
    """How many lines of the log to print."""
    follow: bool = False
    """Go on printing until the job has ended."""


class CancelSettings(MonitorSettings):
    """Stop the jobs that are making folders. Training saves a checkpoint and is not requeued."""

    example = "runs/gan"

    folders: Folders
    """The --out folders of commands, or folders above them."""


class VerifySettings(MonitorSettings):
    """Check checksums. Damaged shards are set aside, so that repeating a command rebuilds them."""

    example = "sets/clinic"

    folders: Folders
    """Sets or runs, or folders above them."""


class DoctorSettings(MonitorSettings):
    """Check this installation or, with --slurm, a profile and the nodes that it leads to."""

    example = "--slurm gpu"

    slurm: str | Location | None = None
    """The Slurm profile to check. A short test job is submitted with it."""
    folder: Location = Field(default_factory=Path.cwd)
    """Where your results will go; the nodes must see it (default: the current folder)."""
    patience: PositiveFloat = 10
    """How many minutes to wait for the test job."""
    backbone: str = BACKBONE
    """The pretrained weights to look for."""


class DemoSettings(Settings):
    """Ingest, train, generate, enhance and segment on phantoms, with no data and no network."""

    example = "--out hpc-retina-demo"

    out: Location = Field(Path("hpc-retina-demo"), validate_default=True)
    """The folder to write."""
