"""The settings of `segment`."""

from typing import Annotated

from hpc_retina.config.base import Input, Location, Positional
from hpc_retina.config.placement import PluginSettings, SetCommand


class SegmentSettings(PluginSettings, SetCommand):
    """Find the layer boundaries in OCT scans, with their uncertainty and a quality flag."""

    example = "runs/layers --data sets/oct --out sets/segmented"

    run: Annotated[Location, Positional, Input]
    """A run of `train layers`, or the path of Rathke's model2D.mat for circular scans."""
    data: Annotated[Location, Input]
    """The volume set to segment."""
