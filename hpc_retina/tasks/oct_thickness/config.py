"""The settings of `assess` for OCT sets."""

from typing import Annotated, Literal

from pydantic import Field

from hpc_retina.config.base import Added, Location, Settings
from hpc_retina.registry import AssessmentSpec


class ThicknessFlags(Settings):
    """The flags of `assess` for OCT scans and their segmentations."""

    fovea: Annotated[Literal["detect", "middle"] | Location, Field(union_mode="left_to_right")] = (
        "detect"
    )
    """OCT: where to centre the ETDRS grid: `detect` (the foveal pit), `middle` (of the scan), or a
    table with the columns id, fovea_scan and fovea_column, for the volumes that it lists."""
    keep_flagged: bool = False
    """OCT: measure thickness in flagged B-scans too."""
    review: Annotated[Location | None, Added(before=None)] = None
    """OCT: a table that accepts or rejects single B-scans, such as scans.csv with its column
    `decision` filled in."""
    edits: Annotated[Location | None, Added(before=None)] = None
    """OCT: a folder from `export` in which you have corrected boundaries. Your lines are measured,
    and their B-scans are marked as edited."""


THICKNESS_ASSESSMENT = AssessmentSpec(
    "an OCT set",
    ThicknessFlags,
    applies=lambda options, holds: holds == "oct",
    job_name="tasks.oct_thickness.assess:make_job",
)
