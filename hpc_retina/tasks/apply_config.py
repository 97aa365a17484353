"""The settings of the commands that apply a model to a set or to files."""

from typing import Annotated, Self

from pydantic import model_validator

from hpc_retina.config.base import Input, Location, OneOrMany
from hpc_retina.config.placement import OtherCohortFlag, PluginSettings, SetCommand


class ApplySettings(OtherCohortFlag, PluginSettings, SetCommand):
    """A command that takes either a set or files of photographs. A subclass adds `run`."""

    data: Annotated[Location | None, Input] = None
    """The set to read. Give this or --files."""
    files: Annotated[list[Location], OneOrMany, Input] = []  # noqa: RUF012
    """Photographs to read without a set: folders, zip or tar archives, or single files. The
    results keep their names and their size."""

    @model_validator(mode="after")
    def _check_input(self) -> Self:
        if bool(self.data) == bool(self.files):
            raise ValueError("Give either --data, for a set, or --files, for photographs")
        if self.files and self.where:
            raise ValueError("--where filters a set's columns, and --files has none")
        if self.files and self.other_cohort:
            raise ValueError("--other-cohort concerns the scores of a set, and --files has none")
        return self
