"""The settings of `assess`: those that every assessment takes, and the flags of each kind."""

from typing import Annotated

from pydantic import Field

from hpc_retina.config.base import Input, Location, OneOrMany, Positional
from hpc_retina.config.placement import PluginSettings, SetCommand
from hpc_retina.tasks.enhancement.config import EnhancementFlags
from hpc_retina.tasks.oct_thickness.config import ThicknessFlags
from hpc_retina.tasks.synthesis.config import SynthesisFlags


class AssessSettings(ThicknessFlags, EnhancementFlags, SynthesisFlags, PluginSettings, SetCommand):
    """Measure synthetic sets, an enhanced set (with --input), or the layers of OCT scans."""

    example = "sets/synthetic --reference sets/clinic --out results/synthetic"

    sets: Annotated[list[Location], OneOrMany, Positional, Input, Field(min_length=1, max_length=8)]
    """Up to eight synthetic sets; or one enhanced set, segmentation or set of labelled scans."""
    reference: Annotated[Location | None, Input] = None
    """The real set. For an enhanced set, the clean one from which `degrade` made the input. For
    a segmentation, the set with its B-scans and labels, if that has been moved."""
