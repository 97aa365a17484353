from typing import Annotated

from hpc_retina.config.base import Location, Positional
from hpc_retina.config.placement import SetCommand


class SegmentSettings(SetCommand):
    """Find the layer boundaries in OCT scans, with their uncertainty and a quality flag."""

    run: Annotated[Location, Positional]
    """A run of `train layers`, or the path of Rathke's model2D.mat for circular scans."""
    data: Location
    """The volume set to segment."""
