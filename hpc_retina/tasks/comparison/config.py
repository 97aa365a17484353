"""The settings of `compare`."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from hpc_retina.builtin import RunLocation
from hpc_retina.config.base import Input, OneOrMany, Positional
from hpc_retina.config.placement import Command, PluginSettings

MAX_FOLDERS = 1000


class CompareSettings(PluginSettings, Command):
    """Put assessments, gradings or runs into one table, as CSV, LaTeX and HTML."""

    example = "results/ours-seed* results/cyclegan-seed* --baseline cyclegan --out tables/first"

    folders: Annotated[
        list[RunLocation], OneOrMany, Positional, Input, Field(min_length=1, max_length=MAX_FOLDERS)
    ]
    """Results of `assess` or `grade`, or runs. Those that differ only by seed or fold share a
    row."""
    baseline: str | Path | None = None
    """The row that the others are compared with: its name, or one of its folders (default: the
    first row)."""
    names: Annotated[list[str], OneOrMany] = []  # noqa: RUF012
    """A name for each row, in the order of the folders (default: from the folders' names). Rows
    that get one name become one row."""
    measures: Annotated[list[str], OneOrMany] = []  # noqa: RUF012
    """The columns of the LaTeX table, by their names in table.csv (default: the main ones)."""
