"""The settings of `assess`: those that every assessment takes, and the flags of each kind."""

from typing import Annotated

from pydantic import Field

from hpc_retina.config.base import Input, Location, OneOrMany, Positional, Settings
from hpc_retina.config.placement import PluginSettings, SetCommand
from hpc_retina.registry import AssessmentSpec
from hpc_retina.tasks.enhancement.config import EnhancementFlags
from hpc_retina.tasks.oct_thickness.config import ThicknessFlags
from hpc_retina.tasks.synthesis.config import SynthesisFlags


class AssessSettings(ThicknessFlags, EnhancementFlags, SynthesisFlags, PluginSettings, SetCommand):
    """Measure segmented photographs, synthetic sets, an enhanced set or the layers of OCT scans."""

    example = "sets/synthetic --reference sets/clinic --out results/synthetic"

    sets: Annotated[list[Location], OneOrMany, Positional, Input, Field(min_length=1, max_length=8)]
    """Up to eight synthetic sets; or one segmented set, enhanced set or set of labelled scans."""
    reference: Annotated[Location | None, Input] = None
    """The real set. For an enhanced set, the clean one from which `degrade` made the input. For
    segmented OCT, the set with its B-scans and labels, if that has been moved."""


SEGMENTATION_ASSESSMENT = AssessmentSpec(
    "a set of segmented photographs",
    Settings,
    applies=lambda options, holds: holds == "segmented photographs",
    job_name="tasks.segmentation.assess:SegmentationAssessment",
)
