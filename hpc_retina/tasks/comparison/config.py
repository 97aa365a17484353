"""The settings of `compare`."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from hpc_retina.builtin import RunLocation
from hpc_retina.config.base import Input, Location, OneOrMany, Positional, Settings, flag
from hpc_retina.config.placement import OtherCohortFlag, PluginSettings, SetCommand

MAX_FOLDERS = 1000


class EnhancerScoringFlags(Settings):
    """The flags that `compare --data` passes on to the assessment of an enhancer."""

    reference: Annotated[Location | None, Input] = None
    """For enhancers: the clean set from which `degrade` made --data."""
    quality_grader: Annotated[RunLocation | None, Input] = None
    """For enhancers: builtin:quality or a run of `train grader`, for the converted ratio."""
    dr_grader: Annotated[RunLocation | None, Input] = None
    """For enhancers: a run of `train grader --target dr_grade`, for the effect on DR grading."""
    segment: bool = True
    """For enhancers: also measure vessels and new lesions, which takes most of the time."""


class CompareSettings(EnhancerScoringFlags, OtherCohortFlag, PluginSettings, SetCommand):
    """Put assessments, gradings or runs into one table, as CSV, LaTeX and HTML."""

    example = "runs/ours-seed* runs/resnet-seed* --data sets/clinic --baseline resnet --out table"

    folders: Annotated[
        list[RunLocation], OneOrMany, Positional, Input, Field(min_length=1, max_length=MAX_FOLDERS)
    ]
    """Results of `assess` or `grade`, runs or a search. Those that differ only by seed or fold
    share a row."""
    data: Annotated[Location | None, Input] = None
    """Score each grader, segmenter, layer model or enhancer on this set first (default: runs are
    compared by their validation figures and curves)."""
    baseline: str | Path | None = None
    """The row that the others are compared with: its name, or one of its folders (default: the
    first row)."""
    names: Annotated[list[str], OneOrMany] = []  # noqa: RUF012
    """A name for each row, in the order of the folders (default: from the folders' names). Rows
    that get one name become one row."""
    measures: Annotated[list[str], OneOrMany] = []  # noqa: RUF012
    """The columns of the LaTeX table, by their names in table.csv (default: the main ones)."""

    @model_validator(mode="after")
    def _check_scoring_flags(self) -> Self:
        for name in (
            () if self.data else ("where", "other_cohort", *EnhancerScoringFlags.model_fields)
        ):
            if getattr(self, name) != CompareSettings.model_fields[name].default:
                raise ValueError(f"{flag(name)} says how runs are scored, so it needs --data")
        return self
