"""The settings of `assess` for OCT sets."""

from typing import Annotated, Literal

from pydantic import Field

from hpc_retina.config.base import Location, Settings
from hpc_retina.registry import AssessmentSpec


class ThicknessFlags(Settings):
    """The flags of `assess` for OCT scans and their segmentations."""

    fovea: Annotated[Literal["detect", "middle"] | Location, Field(union_mode="left_to_right")] = (
        "detect"
    )
    """OCT: where the ETDRS grid is centred: on the detected fovea, on the middle of the scan, or as
    a table of id, fovea_scan and fovea_column says, for the volumes that it lists."""
    keep_flagged: bool = False
    """OCT: measure thickness in flagged B-scans too."""


THICKNESS_ASSESSMENT = AssessmentSpec(
    "an OCT set",
    ThicknessFlags,
    applies=lambda options, holds: holds == "oct",
    job_name="tasks.oct_thickness.assess:make_job",
)
